// The caller's tensors.
#pragma once

#include "prefetch.h"
#include "simd.h"

namespace flexind::cpu {
namespace {

// One position of one head. kDense: its stride is 1.
template <class T, int kDim, bool kDense>
struct Row {
  static constexpr int kDenseBytes = kDense ? kDim * sizeof(T) : 0;

  T* data;
  int64_t stride;

  // Stands in for a row that must not be read: past the end, or masked and perhaps full of NaN.
  static Row zeros() {
    static const std::remove_const_t<T> kZeros[kDim] = {};
    return {kZeros, 1};
  }

  // The vector that starts at `d`, with zeros past the row's end.
  template <class Real>
  C10_ALWAYS_INLINE Vec<Real> load(int d) const {
    if (is_run<Real>(d)) return load_as<Real>(data + d);
    Real items[Vec<Real>::size()] = {};
    for (int i = 0; i < std::min<int>(Vec<Real>::size(), kDim - d); ++i) items[i] = widen<Real>(at(d + i));
    return Vec<Real>::loadu(items);
  }

  // `values` holds whole vectors.
  template <class Real>
  void store(const Real* values, Real factor) const {
    for (int d = 0; d < kDim; d += Vec<Real>::size()) {
      if (is_run<Real>(d)) {
        store_as(data + d, Vec<Real>::loadu(values + d) * Vec<Real>(factor));
      } else {
        for (int i = d; i < std::min<int>(d + Vec<Real>::size(), kDim); ++i) at(i) = T(values[i] * factor);
      }
    }
  }

  // The cache lines that begin among these elements.
  C10_ALWAYS_INLINE void prefetch(int begin, int end) const {
    constexpr int kLine = kCacheLine / sizeof(T);
    const int last = kDense ? std::min(end, kDim) : 0;
    FLEXIND_UNROLL
    for (int d = round_up(begin, kLine); d < last; d += kLine) prefetch_line(data + d);
  }

  T& at(int d) const { return data[kDense ? d : d * stride]; }

 private:
  template <class Real>
  static constexpr bool is_run(int d) {
    return kDense && d + Vec<Real>::size() <= kDim;
  }
};

// (batch, heads, length, head dim)
template <class T, int kHeadDim, bool kDense>
struct Heads {
  using Item = std::remove_const_t<T>;
  using RowType = Row<T, kHeadDim, kDense>;
  static constexpr int kDim = kHeadDim;

  T* data;
  int64_t strides[4];

  RowType row(int64_t b, int64_t h, int64_t position) const {
    return {data + b * strides[0] + h * strides[1] + position * strides[2], strides[3]};
  }
};

// (batch, heads, position). An optional one has no data.
template <class T>
struct PerRow {
  T* data;
  int64_t strides[3];

  T& at(int64_t b, int64_t h, int64_t position) const {
    return data[b * strides[0] + h * strides[1] + position * strides[2]];
  }
};

template <class Count, class Index>
struct BlockList {
  PerRow<const Count> counts;
  PerRow<const Index> first_indices;
  int64_t entry_stride, entries;
};

struct Shape {
  int64_t batch, heads, kv_heads, q_len, kv_len;
  // With no block lists these are the lengths.
  int64_t q_block, kv_block;
  // How many query heads share a KV head and their block lists, and so may share a tile.
  int64_t packed_heads;
  double scale;
};

}  // namespace
}  // namespace flexind::cpu
