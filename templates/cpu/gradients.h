// The backward worker: five products for each strip and chunk.
#pragma once

#include "scores.h"

namespace flexind::cpu {
namespace {

// What a strip of queries keeps while it meets the keys.
template <class Call>
struct QueryState {
  using Real = typename Call::Real;
  static constexpr int kWidth = kStrip<Real>;

  StripSums<Real, decltype(Call::query)::kDim> grad_query;
  // A weight is exp2(log2(e) * (score - peak) - log2_total). A row with no keys has a total of +inf.
  alignas(64) Real peaks[kWidth];
  alignas(64) Real log2_totals[kWidth];
  // The mean of the gradients of the row's weights.
  alignas(64) Real deltas[kWidth];
};

// dK and dV of the keys from one multiple of kChunkKeys to the next.
template <class Call>
struct KeyGradients {
  using Real = typename Call::Real;

  alignas(64) Real of_keys[kChunkKeys][kRowStride<Real, decltype(Call::key)::kDim>];
  alignas(64) Real of_values[kChunkKeys][kRowStride<Real, decltype(Call::value)::kDim>];
};

// A strip's queries or output gradients, in both layouts.
template <class Unit, int kDim>
class StripOperand {
 public:
  using Real = typename Unit::Real;
  static constexpr int kWidth = kStrip<Real>, kDepth = kWidth / Unit::kPack;

  template <class Source>
  void set(const Source& source, Columns<Unit, kDim>& columns) {
    columns.set(source, rows_);
    if constexpr (Unit::kPack == 2) {
      for (int row = 0; row < kDepth; ++row) pairs_.set(row, source(row), source(row + kDepth));
    }
  }

  // sums[key, d] += sum over the strip of weights[key, row] * this[row, d]. A word pairs a row with row + kDepth.
  template <int kStride>
  void add_weighted(Range keys, const Real (*weights)[kWidth], Real (*sums)[kStride], Prefetcher& ahead) const {
    const auto multiply = [&](const auto& summands) {
      using At = Strides<kWidth, 1, std::decay_t<decltype(summands)>::kStride, kStride>;
      for (int d = 0; d < kDim; d += kWidth) {
        Unit::template multiply<At>(
            weights[keys.begin], summands.words[0] + d, sums[keys.begin] + d, keys.size(), kDepth, Added<Real>{},
            ahead);
      }
    };
    if constexpr (Unit::kPack == 2) {
      multiply(pairs_);
    } else {
      multiply(rows_);
    }
  }

 private:
  Rows<Unit, kDim, kWidth> rows_;
  RowPairs<kDim, Unit::kPack == 2 ? kWidth : 2> pairs_;
};

template <class Call>
class GradientWorker {
 public:
  using Real = typename Call::Real;
  using State = QueryState<Call>;

  std::array<Sum<Real>, Call::kTargets> captures;
  Jobs jobs;

  void reserve(const Call& call, const Tiling& tiling, int threads, Status& status) {
    call_ = &call, tile_ = &jobs.current.tile, status_ = &status;
    scores_.reserve(call, tiling, status);
    for (size_t i = 0; i < captures.size(); ++i) captures[i].open(call.targets[i], threads);
  }

  // Takes up the current job.
  void start(State* states) {
    states_ = states, loaded_ = false;
    scores_.start(jobs.current);
    scores_.expect_rows(call_->grad_query, *tile_);
    scores_.expect_rows(call_->query, jobs.next.tile);
    scores_.expect_rows(call_->out, jobs.next.tile);
    scores_.expect_rows(call_->grad_out, jobs.next.tile);
  }

  // Once for each tile, before its first chunk.
  C10_NOINLINE void prepare() {
    bool recompute = std::is_same_v<Real, double>;
    for (int row = 0; row < scores_.strips() * kWidth; ++row) {
      const Real lse = row < tile_->rows ? of_row(call_->lse_log2, row) : -kInfinity<Real>;
      State& state = states_[row / kWidth];
      state.peaks[row % kWidth] = 0;
      state.log2_totals[row % kWidth] = lse == -kInfinity<Real> ? kInfinity<Real> : lse;
      state.deltas[row % kWidth] = has_keys(row) ? delta(row) : 0;
      // Under a large additive mask, fp32 has rounded the total out of the log-sum-exp.
      recompute |= Units::kNatural && has_keys(row) && std::abs(lse) > 4096;
    }
    for (int strip = 0; strip < scores_.strips(); ++strip) states_[strip].grad_query.clear();
    if constexpr (kMayRecompute) {
      if (recompute) recompute_statistics();
    }
  }

  // `gradients()` is called only if a row attends to a key of the chunk.
  template <class Gradients>
  C10_NOINLINE void add(size_t index, const Gradients& gradients) {
    const Chunk& chunk = jobs.current.chunks[index];
    if (!scores_.load(chunk)) return;
    load_rows();
    scores_.expect_after(jobs, index);
    if constexpr (GradMod::kPresent) grad_mod_.bind(call_->score_grad, *call_, *tile_, chunk, *status_);
    KeyGradients<Call>& sums = gradients();
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      if (!scores_.needed_by(strip).empty()) add_strip(strip, sums);
    }
  }

  // Once for each tile, after its last chunk.
  void finish() {
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      const Range rows = scores_.rows_of(strip);
      states_[strip].grad_query.transpose_to(finished_);
      for (int row = rows.begin; row < rows.end; ++row) {
        row_of(call_->grad_query, row).store(finished_[row - rows.begin], Real(has_keys(row) ? call_->shape.scale : 0));
      }
    }
  }

 private:
  using Unit = UnitOf<Call>;
  using Units = ScoreUnits<Call>;
  using TileScores = Scores<Call, true>;
  using GradMod = decltype(Call::score_grad);
  static constexpr int kWidth = kStrip<Real>, kSize = Vec<Real>::size(), kStrips = TileScores::kStrips;
  static constexpr int kKeyDim = decltype(Call::key)::kDim, kValueDim = decltype(Call::value)::kDim;
  static constexpr bool kMayRecompute = std::is_same_v<Real, double> || Units::kNatural;

  template <class Tensor>
  auto row_of(const Tensor& tensor, int row) const {
    return tensor.row(tile_->b, tile_->heads[row], tile_->positions[row]);
  }

  float of_row(const PerRow<const float>& tensor, int row) const {
    return tensor.at(tile_->b, tile_->heads[row], tile_->positions[row]);
  }

  bool has_keys(int row) const { return states_[row / kWidth].log2_totals[row % kWidth] != kInfinity<Real>; }

  Real delta(int row) const {
    const auto out = row_of(call_->out, row);
    const auto grad = row_of(call_->grad_out, row);
    Vec<Real> sums(0);
    for (int d = 0; d < kValueDim; d += kSize) {
      sums = at::vec::fmadd(out.template load<Real>(d), grad.template load<Real>(d), sums);
    }
    return sum_of(sums) - (call_->grad_lse_log2.data ? Real(kLog2E) * of_row(call_->grad_lse_log2, row) : 0);
  }

  // Rows with no keys become zeros: padding may hold NaN, which a weight of zero would not keep out of dK and dV.
  void load_rows() {
    if (std::exchange(loaded_, true)) return;
    const auto counts = [this](int row) { return has_keys(row); };
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      queries_[strip].set(scores_.strip_of(call_->query, strip, counts), scores_.queries[strip]);
      grad_outs_[strip].set(scores_.strip_of(call_->grad_out, strip, counts), grad_out_columns_[strip]);
    }
  }

  void recompute_statistics() {
    StripSoftmax<Call> softmax[kStrips];
    alignas(64) Real factors[kWidth];
    load_rows();
    for (auto& of_strip : softmax) of_strip.clear();
    for (const Chunk& chunk : jobs.current.chunks) {
      if (!scores_.load(chunk)) continue;
      for (int strip = 0; strip < scores_.strips(); ++strip) {
        if (scores_.needed_by(strip).empty()) continue;
        scores_.compute(strip);
        softmax[strip].update(scores_.block, scores_.needed_by(strip), factors);
      }
    }
    for (int row = 0; row < tile_->rows; ++row) {
      if (!has_keys(row)) continue;
      states_[row / kWidth].peaks[row % kWidth] = softmax[row / kWidth].peaks[row % kWidth];
      states_[row / kWidth].log2_totals[row % kWidth] = std::log2(softmax[row / kWidth].totals[row % kWidth]);
    }
  }

  void add_strip(int strip, KeyGradients<Call>& sums) {
    const Range keys = scores_.needed_by(strip);
    Prefetcher& ahead = scores_.ahead;
    scores_.compute(strip);
    scores_.copy->values.times_columns(keys, grad_out_columns_[strip].words, grads_, 1, ahead);
    differentiate_softmax(keys, states_[strip]);
    if constexpr (GradMod::kPresent) differentiate_mod(strip);
    scores_.fill_masked(strip, grads_, 0);
    if constexpr (Unit::kPack == 2) pair_up_weights(keys);
    grad_outs_[strip].add_weighted(keys, scores_.block, sums.of_values, ahead);
    queries_[strip].add_weighted(keys, grads_, sums.of_keys, ahead);
    const auto& by_keys = Unit::kPack == 2 ? grad_pairs_ : grads_;
    scores_.copy->keys.weighted_sum(keys, by_keys, states_[strip].grad_query.items, Added<Real>{}, ahead);
  }

  // Scores become weights, and the weights' gradients become the scores'.
  void differentiate_softmax(Range keys, const State& state) {
    for (int key = keys.begin; key < keys.end; key += 2) {
      Real *scores = scores_.block[key], *grads = grads_[key];
      const auto of_rows = [](const Real* items, int i) { return Vec<Real>::loadu(items + i % kStripVectors * kSize); };
      Vec<Real> weights[2 * kStripVectors];
      FLEXIND_UNROLL
      for (int i = 0; i < 2 * kStripVectors; ++i) {
        Vec<Real> score = Vec<Real>::loadu(scores + i * kSize);
        if constexpr (kMayRecompute) score = Units::to_log2(score - of_rows(state.peaks, i));
        weights[i] = score - of_rows(state.log2_totals, i);
      }
      exponentiate<typename Units::Item>(weights);
      FLEXIND_UNROLL
      for (int i = 0; i < 2 * kStripVectors; ++i) {
        weights[i].store(scores + i * kSize);
        (weights[i] * (Vec<Real>::loadu(grads + i * kSize) - of_rows(state.deltas, i))).store(grads + i * kSize);
      }
    }
  }

  void differentiate_mod(int strip) {
    const Range keys = scores_.needed_by(strip);
    constexpr bool kRawByKey = TileScores::Mod::kScoreOnly;
    if constexpr (kRawByKey && GradMod::kScoreOnly) {
      grad_mod_.on_items(keys.size() * kWidth, scores_.raw[keys.begin], grads_[keys.begin], grads_[keys.begin]);
    } else {
      if constexpr (kRawByKey) scores_.to_rows(strip, scores_.raw, scores_.raw_by_row);
      scores_.to_rows(strip, grads_, scores_.by_row);
      scores_.modify_rows(grad_mod_, strip, scores_.raw_by_row, captures.data());
      scores_.from_rows(strip, grads_);
    }
  }

  // dQ sums over keys, and dK and dV over rows, so each needs its own pairs.
  void pair_up_weights(Range keys) {
    const auto pair = [](const Real* first, const Real* second, Real* words) {
      pair_up(Vec<Real>::loadu(first), Vec<Real>::loadu(second)).store(words);
    };
    for (int key = keys.begin; key < keys.end; key += 2) {
      for (int lane = 0; lane < kWidth; lane += kSize) {
        pair(grads_[key] + lane, grads_[key + 1] + lane, grad_pairs_[key / 2] + lane);
      }
      for (Real* of_key : {grads_[key], grads_[key + 1], scores_.block[key], scores_.block[key + 1]}) {
        pair(of_key, of_key + kSize, of_key);
      }
    }
  }

  const Call* call_;
  const Tile* tile_;
  State* states_;
  Status* status_;
  bool loaded_;
  TileScores scores_;
  StripOperand<Unit, kKeyDim> queries_[kStrips];
  StripOperand<Unit, kValueDim> grad_outs_[kStrips];
  Columns<Unit, kValueDim> grad_out_columns_[kStrips];
  ScoreMod<Call, GradMod> grad_mod_;
  alignas(64) typename TileScores::Block grads_;
  alignas(64) typename TileScores::Block grad_pairs_;
  alignas(64) typename StripSums<Real, kKeyDim>::Transposed finished_;
};

}  // namespace
}  // namespace flexind::cpu
