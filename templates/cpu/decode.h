// The forward worker for a few query rows. It is bound by memory, so it reads keys and values once, where they lie.
#pragma once

#include "forward.h"

namespace flexind::cpu {
namespace {

// One tile's sums, to which chunks are added in steps of a word of keys.
template <class Call>
class Decoder {
 public:
  using Real = typename Call::Real;
  using KeyRow = typename decltype(Call::key)::RowType;

  void start(const Call& call, const Tile& tile, Status& status) {
    call_ = &call, tile_ = &tile, status_ = &status;
    const Vec<Real> scale(Units::of_product(call));
    for (int row = 0; row < kRows; ++row) {
      const int source = std::min(row, tile.rows - 1);
      const auto query = call.query.row(tile.b, tile.heads[source], tile.positions[source]);
      for (int d = 0; d < kKeyDim; d += kSize) (query.template load<Real>(d) * scale).store(queries_[row] + d);
      peaks_[row] = -kInfinity<Real>, totals_[row] = Vec<Real>(0);
    }
    std::memset(sums_, 0, sizeof(sums_));
  }

  // `following` is the first key that the thread will read after this chunk.
  C10_NOINLINE void add(const Chunk& chunk, KeyRow following) {
    if (mask_.evaluate(*call_, *tile_, chunk, kRows, *status_) == Coverage::kEmpty) return;
    if constexpr (Mod::kPresent) mod_.bind(call_->score_mod, *call_, *tile_, chunk, *status_);
    const KeySet live = mask_.summarise({0, kRows}).first;
    const int end = live.hull().end;
    for (int word = 0; word < kChunkWords; ++word) {
      if (!live.words[word]) continue;
      const int first = word * kWordKeys, next = first + kWordKeys;
      Step step{chunk.base + first, word, next < end ? key_row(chunk.base + next) : following};
      for (uint32_t bits = live.words[word]; bits; bits &= bits - 1) step.keys[step.count++] = lowest_bit(bits);
      multiply_keys(step);
      for (int row = 0; row < kRows; ++row) update_softmax(step, row);
      add_values<0>(step);
    }
  }

  KeyRow key_row(int key) const { return call_->key.row(tile_->b, tile_->kv_head, key); }
  RowResult<Real> result(int row) const { return {peaks_[row], sum_of(totals_[row]), sums_[row]}; }

 private:
  using Mod = decltype(Call::score_mod);
  using Units = ScoreUnits<Call>;
  static constexpr int kRows = Call::kDecodeRows, kSize = Vec<Real>::size();
  static constexpr int kKeyDim = decltype(Call::key)::kDim, kValueDim = decltype(Call::value)::kDim;
  // So many vectors to a row make about eight independent sums.
  static constexpr int kAtOnce = kRows > 4 ? 1 : kRows > 2 ? 2 : 4;

  // The keys of one word that any row attends to. The others are never read.
  struct Step {
    int base, word;
    KeyRow following;
    int count = 0, keys[kWordKeys];
  };

  // Leaves each dot product as a vector, still to be summed.
  void multiply_keys(const Step& step) {
    const auto keys = call_->key;
    const auto values = call_->value;
    const int b = tile_->b, head = tile_->kv_head;
    for (int first = 0; first < step.count; first += kAtOnce) {
      int taken[kAtOnce];
      Vec<Real> sums[kAtOnce][kRows];
      FLEXIND_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        taken[i] = step.keys[std::min(first + i, step.count - 1)];
        values.row(b, head, step.base + taken[i]).prefetch(0, kValueDim);
        FLEXIND_UNROLL
        for (int row = 0; row < kRows; ++row) sums[i][row] = Vec<Real>(0);
      }
      for (int d = 0; d < kKeyDim; d += kSize) {
        FLEXIND_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const Vec<Real> key = keys.row(b, head, step.base + taken[i]).template load<Real>(d);
          FLEXIND_UNROLL
          for (int row = 0; row < kRows; ++row) {
            sums[i][row] = at::vec::fmadd(key, Vec<Real>::loadu(queries_[row] + d), sums[i][row]);
          }
        }
      }
      FLEXIND_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        FLEXIND_UNROLL
        for (int row = 0; row < kRows; ++row) sums[i][row].store(products_[row][taken[i]]);
      }
    }
  }

  // Sums the products, and leaves the row's weights in their place among the scores.
  void update_softmax(const Step& step, int row) {
    Real* scores = scores_[row] + step.word * kWordKeys;
    sum_products(row, scores);
    if constexpr (Mod::kPresent) {
      const Range keys{step.word * kWordKeys, (step.word + 1) * kWordKeys};
      if (row < tile_->rows) mod_.on_row(mask_, row, keys, scores_[row], scores_[row], scores_[row], nullptr);
    }
    uint32_t masked = ~uint32_t(mask_.words[step.word][row]);
    for (; masked; masked &= masked - 1) scores[lowest_bit(masked)] = -kInfinity<Real>;

    Vec<Real> peaks(peaks_[row]);
    for (int key = 0; key < kWordKeys; key += kSize) peaks = larger(peaks, Vec<Real>::loadu(scores + key));
    const Real peak = largest_of(peaks);
    const Vec<Real> shift = Units::finite(peak);
    factors_[row] = Units::weight(peaks_[row], shift);
    peaks_[row] = peak;
    totals_[row] = totals_[row] * factors_[row];
    for (int key = 0; key < kWordKeys; key += kSize) {
      const Vec<Real> weights = Units::weight(Vec<Real>::loadu(scores + key), shift);
      totals_[row] = totals_[row] + weights;
      weights.store(scores + key);
    }
  }

  void sum_products(int row, Real* scores) const {
    for (int key = 0; key < kWordKeys; key += kSize) {
      Vec<Real> sums[kSize];
      FLEXIND_UNROLL
      for (int i = 0; i < kSize; ++i) sums[i] = Vec<Real>::loadu(products_[row][key + i]);
      // Each round halves the vectors, and the lanes that a key's sum is spread over.
      FLEXIND_UNROLL
      for (int count = kSize / 2; count > 0; count /= 2) {
        FLEXIND_UNROLL
        for (int i = 0; i < count; ++i) {
          const auto [even, odd] = at::vec::deinterleave2(sums[2 * i], sums[2 * i + 1]);
          sums[i] = even + odd;
        }
      }
      sums[0].store(scores + key);
    }
  }

  // Adds a slice of the head dim that fits the registers, and goes on to the next.
  template <int kFirst>
  void add_values(const Step& step) {
    constexpr int kVectors = std::min(kAtOnce * (kRows == 1 ? 2 : 1), ceil_div(kValueDim - kFirst, kSize));
    constexpr int kNext = kFirst + kVectors * kSize;
    const auto values = call_->value;
    const int b = tile_->b, head = tile_->kv_head;
    const int64_t key_stride = call_->key.strides[2];
    Vec<Real> sums[kRows][kVectors];
    FLEXIND_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors, v = i % kVectors;
      sums[row][v] = Vec<Real>::loadu(sums_[row] + kFirst + v * kSize) * factors_[row];
    }
    for (int i = 0; i < step.count; ++i) {
      const int key = step.keys[i];
      KeyRow{step.following.data + i * key_stride}.prefetch(kFirst * kKeyDim / kValueDim, kNext * kKeyDim / kValueDim);
      FLEXIND_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<Real> value = values.row(b, head, step.base + key).template load<Real>(kFirst + v * kSize);
        FLEXIND_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][v] = at::vec::fmadd(value, Vec<Real>(scores_[row][step.word * kWordKeys + key]), sums[row][v]);
        }
      }
    }
    FLEXIND_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors].store(sums_[i / kVectors] + kFirst + i % kVectors * kSize);
    }
    if constexpr (kNext < kValueDim) add_values<kNext>(step);
  }

  const Call* call_;
  const Tile* tile_;
  Status* status_;
  Mask<Call> mask_;
  ScoreMod<Call, Mod> mod_;
  alignas(64) Real queries_[kRows][round_up(kKeyDim, kLanes)];
  alignas(64) Real products_[kRows][kWordKeys][kSize];
  alignas(64) Real scores_[kRows][kChunkKeys];
  alignas(64) Real sums_[kRows][round_up(kValueDim, kLanes)];
  Vec<Real> totals_[kRows], factors_[kRows];
  Real peaks_[kRows];
};

// Where the heads of a position lie side by side, one head alone would visit a new page for every row. So several
// heads take turns, a chunk at a time.
template <class Call>
class DecodeWorker {
 public:
  static constexpr int kFewestRows = kTileRows;

  static int most_tiles(const Call& call) {
    const bool side_by_side = call.key.strides[1] < call.key.strides[2];
    return side_by_side ? int(std::min<int64_t>(call.shape.kv_heads, kMostTiles)) : 1;
  }

  void reserve(const Call& call, const Tiling& tiling, Status& status) {
    call_ = &call, tiling_ = &tiling, status_ = &status;
  }

  // Calls take(job, row, result) for each row.
  template <class Take>
  void attend(const Task& task, const Take& take) {
    int turns = 0;
    for (int i = 0; i < task.tiles; ++i) {
      jobs_[i].load(*call_, *tiling_, task.first_tile + i, *status_);
      if (jobs_[i].tile.rows > 0) decoders_[i].start(*call_, jobs_[i].tile, *status_);
      shares_[i] = task.share_of(jobs_[i]);
      turns = std::max(turns, shares_[i].size());
    }
    for (int turn = 0; turn < turns; ++turn) {
      for (int i = 0; i < task.tiles; ++i) take_turn(i, turn, int(task.tiles));
    }
    for (int i = 0; i < task.tiles; ++i) {
      for (int row = 0; row < jobs_[i].tile.rows; ++row) take(jobs_[i], row, decoders_[i].result(row));
    }
  }

 private:
  static constexpr int kMostTiles = 8;

  const Chunk* chunk_of(int i, int turn) const {
    return turn < shares_[i].size() ? &jobs_[i].chunks[shares_[i].begin + turn] : nullptr;
  }

  void take_turn(int i, int turn, int tiles) {
    const Chunk* chunk = chunk_of(i, turn);
    if (!chunk) return;
    const int next = (i + 1) % tiles;
    const Chunk* after = chunk_of(next, turn + (next == 0));
    decoders_[i].add(
        *chunk, after ? decoders_[next].key_row(after->base + after->span.begin) : decoders_[i].key_row(0));
  }

  const Call* call_;
  const Tiling* tiling_;
  Status* status_;
  Job jobs_[kMostTiles];
  Range shares_[kMostTiles];
  Decoder<Call> decoders_[kMostTiles];
};

}  // namespace
}  // namespace flexind::cpu
