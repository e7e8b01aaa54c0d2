// The one matrix product of all kernels, and the arithmetic units that can run it.
//
// An operand is made of words. A word is one number, or for the bf16 units two that are neighbours along the
// dimension which the product sums over.
#pragma once

#include "amx.h"
#include "prefetch.h"
#include "simd.h"

namespace flexind::cpu {
namespace {

// The width of a product's result, in vectors. With kProductRows it fills the registers.
constexpr int kStripVectors = kLanes == 4 ? 4 : 2;
constexpr int kProductRows = kLanes == 16 ? 8 : 6;

template <class Real>
constexpr int kStrip = kStripVectors * Vec<Real>::size();

// What becomes of a product: each maps the result's address, its vector in the strip and the sum to the new value.
template <class Real>
struct Scaled {
  Real factor;
  Vec<Real> operator()(const Real*, int, Vec<Real> sum) const { return sum * Vec<Real>(factor); }
};

template <class Real>
struct Added {
  Vec<Real> operator()(const Real* old, int, Vec<Real> sum) const { return Vec<Real>::loadu(old) + sum; }
};

template <class Real>
struct ScaledAndAdded {
  Real factor;
  Vec<Real> operator()(const Real* old, int, Vec<Real> sum) const {
    return at::vec::fmadd(sum, Vec<Real>(factor), Vec<Real>::loadu(old));
  }
};

template <class Real>
struct AddedToRescaled {
  const Real* factors;
  Vec<Real> operator()(const Real* old, int vector, Vec<Real> sum) const {
    return at::vec::fmadd(Vec<Real>::loadu(old), Vec<Real>::loadu(factors + vector * Vec<Real>::size()), sum);
  }
};

// In words: between rows of A, along a row of A, between rows of B, between rows of the result.
template <int kARow, int kAStep, int kBRow, int kCRow>
struct Strides {
  static constexpr int a_row = kARow, a_step = kAStep, b_row = kBRow, c_row = kCRow;
};

// Broadcasts words of A against vectors of B.
template <class Unit, class At, int kRows, class Real, class Finish>
C10_NOINLINE void multiply_in_registers(
    const Real* a, const Real* b, Real* c, int rows, int depth, Finish finish, Prefetcher& ahead) {
  constexpr int kSize = Vec<Real>::size();
  // Two blocks of four rows keep the pipelines fuller than blocks of six and two.
  for (; rows >= kRows && !(kRows == 6 && rows == 8); rows -= kRows, a += kRows * At::a_row, c += kRows * At::c_row) {
    ahead.step();
    Vec<Real> sums[kRows][kStripVectors];
    FLEXIND_UNROLL
    for (int i = 0; i < kRows * kStripVectors; ++i) sums[i / kStripVectors][i % kStripVectors] = Vec<Real>(0);
    const Real *column = a, *row = b;
    FLEXIND_UNROLL_FOUR
    for (int step = 0; step < depth; ++step, column += At::a_step, row += At::b_row) {
      Vec<Real> right[kStripVectors];
      FLEXIND_UNROLL
      for (int v = 0; v < kStripVectors; ++v) right[v] = Vec<Real>::loadu(row + v * kSize);
      FLEXIND_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vec<Real> left(column[i * At::a_row]);
        FLEXIND_UNROLL
        for (int v = 0; v < kStripVectors; ++v) sums[i][v] = Unit::multiply_add(left, right[v], sums[i][v]);
      }
    }
    FLEXIND_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FLEXIND_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        Real* result = c + i * At::c_row + v * kSize;
        finish(result, v, sums[i][v]).store(result);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_in_registers<Unit, At, (kRows > 4 ? 4 : kRows / 2)>(a, b, c, rows, depth, finish, ahead);
  }
}

// A unit's `multiply` computes one strip of a result: C[rows, strip] = finish(A[rows, depth] B[depth, strip]).
template <class T>
struct FmaUnit {
  using Real = T;
  // Lives for as long as a task multiplies.
  struct Scope {};
  // Numbers in a word, and what rows and depths are a multiple of.
  static constexpr int kPack = 1, kBlock = 1;

  static C10_ALWAYS_INLINE Vec<Real> multiply_add(Vec<Real> a, Vec<Real> b, Vec<Real> sum) {
    return at::vec::fmadd(a, b, sum);
  }

  template <class At, class... Arguments>
  static void multiply(Arguments&&... arguments) {
    multiply_in_registers<FmaUnit, At, kProductRows>(arguments...);
  }
};

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
struct DotUnit {
  using Real = float;
  struct Scope {};
  static constexpr int kPack = 2, kBlock = 1;

  static C10_ALWAYS_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)__m512(a), (__m512bh)__m512(b));
  }

  template <class At, class... Arguments>
  static void multiply(Arguments&&... arguments) {
    multiply_in_registers<DotUnit, At, kProductRows>(arguments...);
  }
};
#else
using DotUnit = FmaUnit<float>;
#endif

#if defined(FLEXIND_AMX)
struct AmxUnit {
  using Real = float;
  using Scope = AmxTiles;
  static constexpr int kPack = 2, kBlock = 16;

  template <class At, class Finish>
  static C10_NOINLINE void multiply(
      const float* a, const float* b, float* c, int rows, int depth, Finish finish, Prefetcher& ahead) {
    static_assert(At::a_step == 1);
    if (!kAmxGranted) return DotUnit::multiply<At>(a, b, c, rows, depth, finish, ahead);
    for (; rows > 0; rows -= 32, a += 32 * At::a_row, c += 32 * At::c_row) {
      ahead.step();
      if constexpr (std::is_same_v<Finish, Added<float>>) {
        multiply_tiles<At::a_row, At::b_row, At::c_row, true>(a, b, c, rows > 16, depth);
      } else {
        alignas(64) float sums[32][32];
        multiply_tiles<At::a_row, At::b_row, 32, false>(a, b, sums[0], rows > 16, depth);
        ahead.step();
        for (int row = 0; row < std::min(rows, 32); ++row) {
          FLEXIND_UNROLL
          for (int v = 0; v < kStripVectors; ++v) {
            float* result = c + row * At::c_row + v * kLanes;
            finish(result, v, Vec<float>::loadu(sums[row] + v * kLanes)).store(result);
          }
        }
      }
    }
  }
};
#else
using AmxUnit = DotUnit;
#endif

template <class Call>
using UnitOf = std::conditional_t<Call::kBf16Products, AmxUnit, FmaUnit<typename Call::Real>>;

// Ranges of keys are widened to multiples of this. The softmax takes two keys at a time.
template <class Unit>
constexpr int kKeyStep = 2 * Unit::kBlock;

// Words of two bf16 numbers, rounded to nearest.
C10_ALWAYS_INLINE Vec<float> pair_up(Vec<float> first, Vec<float> second) {
  using Ints = Vec<int32_t>;
  const auto rounded = [](Vec<float> x) { return at::vec::cast<int32_t>(x) + Ints(0x8000); };
  return at::vec::cast<float>((rounded(first) >> Ints(16) & Ints(0xffff)) | (rounded(second) & Ints(~0xffff)));
}

}  // namespace
}  // namespace flexind::cpu
