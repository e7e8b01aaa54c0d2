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
    FLEXIND_UNROLL
    for (int d = 0; d < round_up(kDim, kStrip<float>); d += kLanes) {
      const auto word = d < kDim ? pair_up(first.template load<float>(d), second.template load<float>(d)) : 0.f;
      word.store(words[index] + d);
    }
  }
};

// For a product that sums over rows. With one number to a word, that is the layout of Rows.
template <class Unit, int kDim, int kCount>
using Summands = std::conditional_t<Unit::kPack == 1, Rows<Unit, kDim, kCount>, RowPairs<kDim, kCount>>;

// A chunk's keys or values. `source(key)` is the caller's row.
template <class Unit, int kDim, int kCount, bool kAsRows, bool kAsSummands>
class KeyOperand {
 public:
  using Real = typename Unit::Real;
  static constexpr int kWidth = kStrip<Real>, kPack = Unit::kPack;

  template <class Source>
  C10_NOINLINE void set(Range keys, const Source& source) {
    for (int key = keys.begin; key < keys.end; key += kPack) {
      if constexpr (kHasRows) {
        for (int i = 0; i < kPack; ++i) rows_.set(key + i, source(key + i));
      }
      if constexpr (kHasPairs) pairs_.set(key / 2, source(key), source(key + 1));
    }
  }

  // results[key, strip] = factor * sum over d of this[key, d] * columns[d, strip]
  void times_columns(Range keys, const Real* columns, Real (*results)[kWidth], Real factor) const {
    using At = Strides<decltype(rows_)::kStride, 1, kWidth, kWidth>;
    multiply<Unit, At>(
        rows_.words[keys.begin], columns, results[keys.begin], keys.size(), rows_.kWords, Scaled<Real>{factor});
  }

  // results[d, strip] = finish(sum over keys of this[key, d] * weights[key, strip]). Weights are in words too.
  template <class Finish>
  void weighted_sum(Range keys, const Real (*weights)[kWidth], Real* results, Finish finish) const {
    using At = Strides<1, Summands<Unit, kDim, kCount>::kStride, kWidth, kWidth>;
    const int first = keys.begin / kPack;
    const Real* words = kPack == 1 ? rows_.words[first] : pairs_.words[first];
    multiply<Unit, At>(words, weights[first], results, kDim, keys.size() / kPack, finish);
  }

 private:
  static constexpr bool kHasRows = kAsRows || kPack == 1, kHasPairs = kAsSummands && kPack == 2;

  Rows<Unit, kDim, kHasRows ? kCount : 1> rows_;
  RowPairs<kDim, kHasPairs ? kCount : 2> pairs_;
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
