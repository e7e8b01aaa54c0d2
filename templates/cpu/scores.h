// A strip's scores, modified and masked, and the running softmax over them. Both passes start from here.
#pragma once

#include "chunk_cache.h"

namespace flexind::cpu {
namespace {

// kBackward: the keys are also summed over, and the scores before the mod are kept.
template <class Call, bool kBackward>
class Scores {
 public:
  using Real = typename Call::Real;
  using Unit = UnitOf<Call>;
  using Mod = decltype(Call::score_mod);
  static constexpr int kWidth = kStrip<Real>, kStrips = kTileRows / kWidth, kDim = decltype(Call::query)::kDim;
  using Block = Real[kChunkKeys][kWidth];
  static constexpr int kByRowStride = spread<Real>(kChunkKeys);
  using BlockByRow = Real[kWidth][kByRowStride];

  Columns<Unit, kDim> queries[kStrips];
  const typename ChunkCache<Call, kBackward>::Copy* copy;
  Prefetcher ahead;
  Mask<Call> mask;
  alignas(64) Block block;
  // Before the mod: `raw` for a mod of the score alone, and `raw_by_row` for any other.
  alignas(64) Block raw;
  alignas(64) BlockByRow raw_by_row;
  alignas(64) BlockByRow by_row;

  void reserve(const Call& call, const Tiling& tiling, Status& status) {
    call_ = &call, status_ = &status;
    cache_.reserve(tiling);
  }

  void start(const Job& job) {
    tile_ = &job.tile;
    cache_.fit(job.chunks.size());
    ahead.clear();
  }

  template <class Tensor>
  void expect_rows(const Tensor& tensor, const Tile& tile) {
    for (int row = 0; row < tile.rows; ++row) ahead.push(tensor.row(tile.b, tile.heads[row], tile.positions[row]));
  }

  // Expects the chunk after `index` that is not known to be empty, or else the next job's first new one.
  C10_NOINLINE void expect_after(const Jobs& jobs, size_t index) {
    for (const Job* job : {&jobs.current, &jobs.next}) {
      for (size_t i = job == &jobs.current ? index + 1 : 0; i < job->chunks.size(); ++i) {
        const Chunk& chunk = job->chunks[i];
        if (job->tile.known_coverage(chunk) == Coverage::kEmpty) continue;
        if (!cache_.holds(job->tile, chunk)) return expect_keys(job->tile, chunk);
        if (job == &jobs.current) return;
      }
    }
  }

  int strips() const { return ceil_div(tile_->rows, kWidth); }
  Range rows_of(int strip) const { return {strip * kWidth, std::min(tile_->rows, (strip + 1) * kWidth)}; }

  // A function from the strip's rows to the tensor's, which yields zeros where `counts(row of the tile)` is false.
  template <class Tensor, class Counts>
  auto strip_of(const Tensor& tensor, int strip, Counts counts) const {
    return [&tensor, &tile = *tile_, first = strip * kWidth, counts](int lane) {
      const int row = first + lane;
      const bool real = row < tile.rows && counts(row);
      return real ? tensor.row(tile.b, tile.heads[row], tile.positions[row]) : Tensor::RowType::zeros();
    };
  }

  // Evaluates the mask and copies the keys and values. False if no row attends to any of them.
  C10_NOINLINE bool load(const Chunk& chunk) {
    const Coverage coverage = mask.evaluate(*call_, *tile_, chunk, strips() * kWidth, *status_);
    if (coverage == Coverage::kEmpty) return false;
    KeySet live = {};
    for (int strip = 0; strip < strips(); ++strip) {
      const auto [any, all] = mask.summarise(coverage == Coverage::kFull ? Range{0, 1} : rows_of(strip));
      needed_[strip] = any.hull().widened(kKeyStep<Unit>);
      // A mod may make NaN of a padding row's zeros, and dK and dV sum over that row too.
      const bool hides_padding = kBackward && Mod::kPresent && rows_of(strip).size() < kWidth;
      unmasked_[strip] = hides_padding ? KeySet{} : all;
      for (int word = 0; word < kChunkWords; ++word) live.words[word] |= any.words[word];
    }
    copy = &cache_.get(*call_, *tile_, chunk, live.hull().widened(kKeyStep<Unit>), live);
    if constexpr (Mod::kPresent) mod_.bind(call_->score_mod, *call_, *tile_, chunk, *status_);
    return true;
  }

  Range needed_by(int strip) const { return needed_[strip]; }

  // Fills `block` for the keys that the strip needs.
  void compute(int strip) {
    const Range range = needed_[strip];
    constexpr bool kKeepsRaw = kBackward && Mod::kPresent && Mod::kScoreOnly;
    Block& products = kKeepsRaw ? raw : block;
    copy->keys.times_columns(range, queries[strip].words, products, ScoreUnits<Call>::of_product(*call_), ahead);
    if constexpr (Mod::kPresent && Mod::kScoreOnly) {
      mod_.on_items(range.size() * kWidth, products[range.begin], products[range.begin], block[range.begin]);
    } else if constexpr (Mod::kPresent) {
      BlockByRow& before = kBackward ? raw_by_row : by_row;
      to_rows(strip, block, before);
      modify_rows(mod_, strip, before, nullptr);
      from_rows(strip, block);
    }
    fill_masked(strip, block, -kInfinity<Real>);
  }

  void to_rows(int strip, const Block& from, BlockByRow& to) const {
    const Range range = needed_[strip].widened(kLanes);
    transpose(from[range.begin], kWidth, to[0] + range.begin, kByRowStride, range.size(), kWidth);
  }

  // Replaces `by_row`, which a gradient also reads, by the mod's results.
  template <class Bound>
  void modify_rows(const Bound& mod, int strip, const BlockByRow& scores, Sum<Real>* sums) {
    const Range rows = rows_of(strip), range = needed_[strip].widened(kLanes);
    for (int lane = 0; lane < rows.size(); ++lane) {
      mod.on_row(mask, rows.begin + lane, range, scores[lane], by_row[lane], by_row[lane], sums);
    }
    for (int lane = rows.size(); lane < kWidth; ++lane) std::memset(by_row[lane], 0, sizeof(by_row[lane]));
  }

  void from_rows(int strip, Block& to) const {
    const Range range = needed_[strip].widened(kLanes);
    transpose(by_row[0] + range.begin, kByRowStride, to[range.begin], kWidth, kWidth, range.size());
  }

  void fill_masked(int strip, Block& items, Real filler) const {
    using Words = Vec<typename Mask<Call>::Word>;
    for (int word = 0; word < kChunkWords; ++word) {
      uint32_t ragged = bits_of(needed_[strip], word) & ~unmasked_[strip].words[word];
      for (; ragged; ragged &= ragged - 1) {
        const Words bit(ragged & -ragged);
        Real* of_key = items[word * kWordKeys + lowest_bit(ragged)];
        FLEXIND_UNROLL
        for (int lane = 0; lane < kWidth; lane += Words::size()) {
          const Words kept = (Words::loadu(&mask.words[word][strip * kWidth + lane]) & bit) == bit;
          Vec<Real>::blendv(filler, Vec<Real>::loadu(of_key + lane), at::vec::cast<Real>(kept)).store(of_key + lane);
        }
      }
    }
  }

 private:
  void expect_keys(const Tile& tile, const Chunk& chunk) {
    for (int key = chunk.base + chunk.span.begin; key < chunk.base + chunk.span.end; ++key) {
      ahead.push(call_->key.row(tile.b, tile.kv_head, key));
      ahead.push(call_->value.row(tile.b, tile.kv_head, key));
    }
  }

  const Call* call_;
  const Tile* tile_;
  Status* status_;
  ChunkCache<Call, kBackward> cache_;
  KeySet unmasked_[kStrips];
  Range needed_[kStrips];
  ScoreMod<Call, Mod> mod_;
};

// Each row's largest score so far, and the sum of its weights relative to that.
template <class Call>
struct StripSoftmax {
  using Real = typename Call::Real;
  using Units = ScoreUnits<Call>;
  static constexpr int kWidth = kStrip<Real>, kSize = Vec<Real>::size(), kPack = UnitOf<Call>::kPack;

  alignas(64) Real peaks[kWidth];
  alignas(64) Real totals[kWidth];

  void clear() {
    std::fill_n(peaks, kWidth, -kInfinity<Real>);
    std::fill_n(totals, kWidth, Real(0));
  }

  // Replaces the scores by words of weights. Earlier sums must be multiplied by `factors`.
  C10_NOINLINE void update(Real (*block)[kWidth], Range keys, Real* factors) {
    Vec<Real> shifts[kStripVectors], sums[kStripVectors];
    raise_peaks(block, keys, shifts, factors);
    FLEXIND_UNROLL
    for (int v = 0; v < kStripVectors; ++v) sums[v] = Vec<Real>(0);
    for (int key = keys.begin; key < keys.end; key += 2) {
      Vec<Real> weights[2 * kStripVectors];
      FLEXIND_UNROLL
      for (int i = 0; i < 2 * kStripVectors; ++i) {
        weights[i] = Units::to_log2(Vec<Real>::loadu(block[key] + i * kSize) - shifts[i % kStripVectors]);
      }
      exponentiate<typename Units::Item>(weights);
      FLEXIND_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Vec<Real> first = weights[v], second = weights[kStripVectors + v];
        sums[v] = sums[v] + (first + second);
        if constexpr (kPack == 2) {
          pair_up(first, second).store(block[key / 2] + v * kSize);
        } else {
          first.store(block[key] + v * kSize);
          second.store(block[key + 1] + v * kSize);
        }
      }
    }
    FLEXIND_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Vec<Real> factor = Vec<Real>::loadu(factors + v * kSize);
      at::vec::fmadd(Vec<Real>::loadu(totals + v * kSize), factor, sums[v]).store(totals + v * kSize);
    }
  }

 private:
  C10_ALWAYS_INLINE void raise_peaks(const Real (*block)[kWidth], Range keys, Vec<Real>* shifts, Real* factors) {
    FLEXIND_UNROLL
    for (int v = 0; v < kStripVectors; ++v) shifts[v] = Vec<Real>::loadu(peaks + v * kSize);
    for (int key = keys.begin; key < keys.end; key += 2) {
      const Real *first = block[key], *second = block[key + 1];
      FLEXIND_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        shifts[v] =
            larger(shifts[v], larger(Vec<Real>::loadu(first + v * kSize), Vec<Real>::loadu(second + v * kSize)));
      }
    }
    FLEXIND_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Vec<Real> before = Vec<Real>::loadu(peaks + v * kSize);
      shifts[v].store(peaks + v * kSize);
      shifts[v] = Units::finite(shifts[v]);
      Units::weight(before, shifts[v]).store(factors + v * kSize);
    }
  }
};

}  // namespace
}  // namespace flexind::cpu
