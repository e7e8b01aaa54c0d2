// Vectors, and the arithmetic on them that at::vec lacks or does too slowly.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(_MSC_VER) && !defined(__clang__)
#define FLEXIND_UNROLL
#define FLEXIND_UNROLL_FOUR
#else
#define FLEXIND_UNROLL _Pragma("GCC unroll 16")
#define FLEXIND_UNROLL_FOUR _Pragma("GCC unroll 4")
#endif

namespace flexind::cpu {
namespace {

template <class T>
using Vec = at::vec::Vectorized<T>;

constexpr int kLanes = Vec<float>::size();
constexpr double kLog2E = 1.4426950408889634;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

template <class T>
constexpr T ceil_div(T size, T step) {
  return (size + step - 1) / step;
}

constexpr int round_up(int size, int step) {
  return ceil_div(size, step) * step;
}

struct Range {
  int begin = 0, end = 0;

  bool empty() const { return begin >= end; }
  int size() const { return end - begin; }
  Range widened(int step) const { return {begin / step * step, round_up(end, step)}; }
};

// The value of each byte of an fp8 type. A lookup beats c10's conversion several times over.
template <class T>
const std::array<float, 256> kByteValues = [] {
  std::array<float, 256> values;
  for (int byte = 0; byte < 256; ++byte) values[byte] = T(uint8_t(byte), T::from_bits());
  return values;
}();

template <class To, class T>
C10_ALWAYS_INLINE To widen(T item) {
  if constexpr (sizeof(T) == 1 && std::is_class_v<T>) {
    return kByteValues<T>[item.x];
  } else {
    return static_cast<To>(item);
  }
}

template <class To, class T>
C10_ALWAYS_INLINE Vec<To> load_as(const T* items) {
  if constexpr (std::is_same_v<To, T>) {
    return Vec<To>::loadu(items);
  } else if constexpr (kIsHalf<T> && std::is_same_v<To, float>) {
    Vec<float> wide;
    at::vec::load_to_float(items, wide);
    return wide;
  } else {
    To wide[Vec<To>::size()];
    FLEXIND_UNROLL
    for (int i = 0; i < Vec<To>::size(); ++i) wide[i] = widen<To>(items[i]);
    return Vec<To>::loadu(wide);
  }
}

template <class T, class Real>
C10_ALWAYS_INLINE void store_as(T* items, Vec<Real> values) {
  if constexpr (std::is_same_v<T, Real>) {
    values.store(items);
  } else {
    at::vec::convert_from_float<T>(values, values).store(items, kLanes);
  }
}

// One instruction, where at::vec::maximum spends three on passing a NaN on.
template <class Real>
C10_ALWAYS_INLINE Vec<Real> larger(Vec<Real> a, Vec<Real> b) {
  return at::vec::clamp_min(a, b);
}

template <class Real>
Real sum_of(Vec<Real> values) {
  return at::vec::vec_reduce_all<Real>([](Vec<Real> a, Vec<Real> b) { return a + b; }, values);
}

template <class Real>
Real largest_of(Vec<Real> values) {
  return at::vec::vec_reduce_all<Real>([](Vec<Real> a, Vec<Real> b) { return larger(a, b); }, values);
}

// 2^x = power * (1 + fraction * slope), for x in [-127, 127]. The power is zero at -127.
// The slope is a minimax polynomial. Relative errors: 3e-6 and 9e-8 of 2^x, and 1e-8 of the slope itself.
// Several vectors go through each step together: one alone is a chain longer than a core looks ahead.
template <int kDegree, int kCount>
struct PowersOfTwo {
  Vec<float> powers[kCount], fractions[kCount], slopes[kCount];

  C10_ALWAYS_INLINE explicit PowersOfTwo(const Vec<float>* x) {
    constexpr float kSlopes[3][6] = {
        {0.00958285299f, 0.0559064247f, 0.240240986f, 0.693124193f},
        {0.00132647271f, 0.00967151265f, 0.0555073374f, 0.240222421f, 0.693146978f},
        {0.000154035126f, 0.00133907355f, 0.00961823749f, 0.0555035743f, 0.240226498f, 0.693147188f}};
    FLEXIND_UNROLL
    for (int i = 0; i < kCount; ++i) powers[i] = x[i].round();
    FLEXIND_UNROLL
    for (int i = 0; i < kCount; ++i) fractions[i] = x[i] - powers[i], slopes[i] = Vec<float>(kSlopes[kDegree - 3][0]);
    FLEXIND_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // The sum holds the biased exponent in its lowest bits.
      const auto exponent = at::vec::cast<int32_t>(powers[i] + Vec<float>(0x1.8p23f + 127));
      powers[i] = at::vec::cast<float>(exponent << Vec<int32_t>(23));
    }
    FLEXIND_UNROLL
    for (int term = 1; term <= kDegree; ++term) {
      const Vec<float> coefficient(kSlopes[kDegree - 3][term]);
      FLEXIND_UNROLL
      for (int i = 0; i < kCount; ++i) slopes[i] = at::vec::fmadd(slopes[i], fractions[i], coefficient);
    }
  }
};

// Replaces x by 2^x for a softmax, whose x is never large, to the precision that results of type T can show.
template <class T, class Real, int kCount>
C10_ALWAYS_INLINE void exponentiate(Vec<Real> (&x)[kCount]) {
  if constexpr (std::is_same_v<Real, double>) {
    for (auto& vector : x) vector = vector.exp2();
  } else {
    FLEXIND_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = at::vec::clamp_min(x[i], Vec<float>(-127));
    const PowersOfTwo<kIsHalf<T> ? 3 : 4, kCount> parts(x);
    FLEXIND_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x[i] = parts.powers[i] * at::vec::fmadd(parts.slopes[i], parts.fractions[i], Vec<float>(1));
    }
  }
}

// As expm1(2x) / (expm1(2x) + 2), which keeps its relative precision around zero.
C10_ALWAYS_INLINE Vec<float> fast_tanh(Vec<float> x) {
  const Vec<float> doubled = at::vec::clamp(x * Vec<float>(float(2 * kLog2E)), Vec<float>(-30), Vec<float>(30));
  const PowersOfTwo<5, 1> parts(&doubled);
  const Vec<float> power = parts.powers[0];
  const Vec<float> grown = at::vec::fmadd(power * parts.fractions[0], parts.slopes[0], power - Vec<float>(1));
  return grown / (grown + Vec<float>(2));
}

// Both counts are multiples of kLanes.
template <class T>
C10_NOINLINE void transpose(const T* from, int from_stride, T* to, int to_stride, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      at::vec::transpose_mxn<T, kLanes, kLanes>(
          from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
    }
  }
}

// A row's length in memory: an odd number of cache lines, so that a column spreads over all sets of the cache.
template <class T>
constexpr int spread(int items) {
  constexpr int kLine = 64 / sizeof(T);
  return (ceil_div(items, kLine) | 1) * kLine;
}

}  // namespace
}  // namespace flexind::cpu
