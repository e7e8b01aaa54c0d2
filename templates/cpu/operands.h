// Copies of the caller's rows, laid out for the products of attention.
//
// A strip is a few vectors of query rows. Scores, outputs and dQ have those rows in their lanes, so the softmax needs
// no horizontal step, keys are skipped one by one, and no head dim is padded. Only dK and dV have the head dim there.
#pragma once

#include "matmul.h"
#include "tensors.h"

namespace flexind::cpu {
namespace {

template <class Real, int kDim>
constexpr int kRowStride = spread<Real>(round_up(kDim, kStrip<Real>));

// Rows whose words run along the head dim, padded with zeros.
template <class Unit, int kDim, int kCount>
struct Rows {
  using Real = typename Unit::Real;
  static constexpr int kWords = ceil_div(kDim, Unit::kPack);
  static constexpr int kStride = kRowStride<Real, kWords>;

  alignas(64) Real words[kCount][kStride];

  template <class T, bool kDense>
  C10_ALWAYS_INLINE void set(int index, Row<T, kDim, kDense> row) {
    constexpr int kSize = Vec<Real>::size(), kCopied = round_up(kDim, kSize);
    using Item = std::conditional_t<Unit::kPack == 1, Real, c10::BFloat16>;
    Item* items = reinterpret_cast<Item*>(words[index]);
    if constexpr (Unit::kPack == 2 && kDense && std::is_same_v<T, const Item>) {
      std::memcpy(items, row.data, kDim * sizeof(Item));
      std::memset(items + kDim, 0, (kCopied - kDim) * sizeof(Item));
    } else {
      FLEXIND_UNROLL
      for (int d = 0; d < kDim; d += kSize) store_as(items + d, row.template load<Real>(d));
    }
    std::memset(items + kCopied, 0, round_up(kWords, kStrip<Real>) * sizeof(Real) - kCopied * sizeof(Item));
  }
};

// Rows of bf16, two at a time: a word holds the same element of both.
template <int kDim, int kCount>
struct RowPairs {
  static constexpr int kStride = kRowStride<float, kDim>;

  alignas(64) float words[kCount / 2][kStride];

  template <class Source>
  C10_ALWAYS_INLINE void set(int index, Source first, Source second) {
    constexpr int kPadded = round_up(kDim, kStrip<float>);
    FLEXIND_UNROLL
    for (int d = 0; d < kPadded; d += kLanes) {
      const auto word = d < kDim ? pair_up(first.template load<float>(d), second.template load<float>(d)) : 0.f;
      word.store(words[index] + d);
    }
  }
};

// A chunk's keys or values: as rows to multiply by, as summands to weight, or both.
template <class Unit, int kDim, int kCount, bool kAsRows, bool kAsSummands>
class KeyOperand {
 public:
  using Real = typename Unit::Real;
  static constexpr int kWidth = kStrip<Real>, kPack = Unit::kPack;

  // `source(key)` is the caller's row.
  template <class Source>
  C10_NOINLINE void set(Range keys, const Source& source) {
    if constexpr (kHasRows) {
      for (int key = keys.begin; key < keys.end; ++key) rows_.set(key, source(key));
    }
    if constexpr (kHasColumns) {
      for (int first = keys.begin; first < keys.end; first += kKeyStep<Unit>) {
        for (int i = 0; i < Unit::kBlock; ++i) pairs_.set(i, source(first + 2 * i), source(first + 2 * i + 1));
        transpose(pairs_.words[0], Pairs::kStride, columns_[0] + first / 2, kColumnStride, Unit::kBlock, kBlockedDim);
      }
    } else if constexpr (kHasPairs) {
      for (int key = keys.begin; key < keys.end; key += 2) pairs_.set(key / 2, source(key), source(key + 1));
    }
  }

  // results[key, strip] = factor * sum over d of this[key, d] * columns[d, strip]
  void times_columns(Range keys, const Real* columns, Real (*results)[kWidth], Real factor, Prefetcher& ahead) const {
    // A BLAS sums a wide head in runs. In fp32, one chain of 512 products has twice its rounding error.
    constexpr int kDepth = round_up(Plain::kWords, Unit::kBlock), kRun = kPack == 1 ? 128 : kDepth;
    const auto multiply = [&](int first, auto finish) {
      Unit::template multiply<Strides<Plain::kStride, 1, kWidth, kWidth>>(
          rows_.words[keys.begin] + first, columns + first * kWidth, results[keys.begin], keys.size(),
          std::min(kRun, kDepth - first), finish, ahead);
    };
    multiply(0, Scaled<Real>{factor});
    if constexpr (kDepth > kRun) {
      for (int first = kRun; first < kDepth; first += kRun) multiply(first, ScaledAndAdded<Real>{factor});
    }
  }

  // results[d, strip] = finish(sum over keys of this[key, d] * weights[key, strip]). Weights are in words too.
  template <class Finish>
  void weighted_sum(Range keys, const Real (*weights)[kWidth], Real* results, Finish finish, Prefetcher& ahead) const {
    const int first = keys.begin / kPack;
    const auto multiply = [&](auto at, const Real* words) {
      Unit::template multiply<decltype(at)>(
          words, weights[first], results, kBlockedDim, keys.size() / kPack, finish, ahead);
    };
    if constexpr (kHasColumns) {
      multiply(Strides<kColumnStride, 1, kWidth, kWidth>{}, columns_[0] + first);
    } else if constexpr (kHasPairs) {
      multiply(Strides<1, Pairs::kStride, kWidth, kWidth>{}, pairs_.words[first]);
    } else {
      multiply(Strides<1, Plain::kStride, kWidth, kWidth>{}, rows_.words[first]);
    }
  }

 private:
  // Summands are the rows themselves when a word is one number, and pairs of rows otherwise. A unit that loads whole
  // blocks needs those transposed.
  static constexpr bool kHasRows = kAsRows || kPack == 1, kHasPairs = kAsSummands && kPack == 2;
  static constexpr bool kHasColumns = kHasPairs && Unit::kBlock > 1;
  static constexpr int kBlockedDim = round_up(kDim, Unit::kBlock), kColumnStride = spread<Real>(kCount / 2);
  using Plain = Rows<Unit, kDim, kHasRows ? kCount : 1>;
  using Pairs = RowPairs<kDim, kHasColumns ? kKeyStep<Unit> : kHasPairs ? kCount : 2>;

  Plain rows_;
  Pairs pairs_;
  alignas(64) Real columns_[kHasColumns ? kBlockedDim : 1][kColumnStride];
};

// A strip's queries or output gradients, with the rows in the lanes.
template <class Unit, int kDim>
struct Columns {
  using Real = typename Unit::Real;
  using Staged = Rows<Unit, kDim, kStrip<Real>>;
  static constexpr int kWidth = kStrip<Real>, kWords = round_up(Staged::kWords, kLanes);

  alignas(64) Real words[kWords * kWidth];

  template <class Source>
  C10_NOINLINE void set(const Source& source, Staged& staged) {
    for (int row = 0; row < kWidth; ++row) staged.set(row, source(row));
    transpose(staged.words[0], Staged::kStride, words, kWidth, kWidth, kWords);
  }
};

// A strip's outputs or dQ while they are summed, with the rows in the lanes.
template <class Real, int kDim>
struct StripSums {
  static constexpr int kWidth = kStrip<Real>, kPadded = round_up(kDim, kLanes);
  using Transposed = Real[kWidth][kPadded];

  alignas(64) Real items[kPadded * kWidth];

  void clear() { std::memset(items, 0, sizeof(items)); }
  void transpose_to(Transposed& rows) const { transpose(items, kWidth, rows[0], kPadded, kPadded, kWidth); }
};

}  // namespace
}  // namespace flexind::cpu
