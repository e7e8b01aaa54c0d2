// The primitives of a mod. Each takes scalars, or lanes that hold kLanes neighbouring keys.
#pragma once

#include "tiles.h"

namespace flexind::cpu {
namespace {

template <class T>
using Lanes = std::conditional_t<sizeof(T) == 4, Vec<T>, at::vec::VectorizedN<T, 2>>;

// A true lane has all bits set.
struct Bools {
  Vec<int32_t> lanes;

  // Bit i tells lane i.
  uint32_t bits() const { return ~uint32_t(at::vec::cast<float>(lanes).zero_mask()) & ((1u << kLanes) - 1); }
};

// The type that holds values of a T while a mod computes.
template <class T>
using Wide = std::conditional_t<
    std::is_class_v<T>, float, std::conditional_t<sizeof(T) < 4 && !std::is_same_v<T, bool>, int32_t, T>>;

namespace op {

template <class T>
constexpr bool kIsScalar = std::is_arithmetic_v<T>;

template <class V>
C10_ALWAYS_INLINE auto items_of(V values) {
  std::array<typename V::value_type, kLanes> items;
  values.store(items.data());
  return items;
}

template <class T>
C10_ALWAYS_INLINE Bools as_bools(Lanes<T> compared) {
  return {at::vec::VecMask<T, sizeof(T) / 4>(compared).template cast<int32_t, 1>()[0]};
}

template <class T>
C10_ALWAYS_INLINE auto splat(T value) {
  if constexpr (std::is_same_v<T, bool>) {
    return Bools{Vec<int32_t>(-int32_t(value))};
  } else {
    return Lanes<T>(value);
  }
}

// Lanes of item(0), item(1), ...
template <class Item>
C10_ALWAYS_INLINE auto lanes_of(const Item& item) {
  using T = decltype(item(0));
  constexpr bool kBool = std::is_same_v<T, bool>;
  std::conditional_t<kBool, int32_t, T> items[kLanes];
  FLEXIND_UNROLL
  for (int i = 0; i < kLanes; ++i) items[i] = item(i);
  if constexpr (kBool) {
    return Bools{Vec<int32_t>(0) - Vec<int32_t>::loadu(items)};
  } else {
    return Lanes<T>::loadu(items);
  }
}

// For what has no vector instruction.
template <class Scalar, class... V>
C10_ALWAYS_INLINE auto per_lane(const Scalar& scalar, V... operands) {
  if constexpr ((kIsScalar<V> && ...)) {
    return scalar(operands...);
  } else {
    return [&](const auto&... items) { return lanes_of([&](int i) { return scalar(items[i]...); }); }(
        items_of(operands)...);
  }
}

// Signed overflow is undefined in C++, and must wrap in a mod.
#define FLEXIND_WRAPPING(name, symbol)                                             \
  template <class V>                                                               \
  C10_ALWAYS_INLINE V name(V a, V b) {                                             \
    if constexpr (std::is_integral_v<V>) {                                         \
      return V(std::make_unsigned_t<V>(a) symbol std::make_unsigned_t<V>(b));      \
    } else {                                                                       \
      return a symbol b;                                                           \
    }                                                                              \
  }
FLEXIND_WRAPPING(add, +)
FLEXIND_WRAPPING(sub, -)
FLEXIND_WRAPPING(mul, *)
FLEXIND_WRAPPING(shl, <<)

#define FLEXIND_INFIX(name, symbol)               \
  template <class V>                              \
  C10_ALWAYS_INLINE V name(V a, V b) {            \
    if constexpr (std::is_same_v<V, Bools>) {     \
      return {a.lanes symbol b.lanes};            \
    } else {                                      \
      return V(a symbol b);                       \
    }                                             \
  }
FLEXIND_INFIX(div, /)
FLEXIND_INFIX(shr, >>)
FLEXIND_INFIX(bit_and, &)
FLEXIND_INFIX(bit_or, |)
FLEXIND_INFIX(bit_xor, ^)

#define FLEXIND_COMPARISON(name, symbol)                     \
  template <class V>                                         \
  C10_ALWAYS_INLINE auto name(V a, V b) {                    \
    if constexpr (kIsScalar<V>) {                            \
      return a symbol b;                                     \
    } else {                                                 \
      return as_bools<typename V::value_type>(a symbol b);   \
    }                                                        \
  }
FLEXIND_COMPARISON(eq, ==)
FLEXIND_COMPARISON(lt, <)
FLEXIND_COMPARISON(le, <=)

#define FLEXIND_EXTREME(name, symbol)         \
  template <class V>                          \
  C10_ALWAYS_INLINE V name(V a, V b) {        \
    if constexpr (kIsScalar<V>) {             \
      return a symbol b || a != a ? a : b;    \
    } else {                                  \
      return at::vec::name(a, b);             \
    }                                         \
  }
FLEXIND_EXTREME(minimum, <)
FLEXIND_EXTREME(maximum, >)

#define FLEXIND_FUNCTION(name)       \
  template <class V>                 \
  C10_ALWAYS_INLINE V name(V x) {    \
    if constexpr (kIsScalar<V>) {    \
      return std::name(x);           \
    } else {                         \
      return x.name();               \
    }                                \
  }
FLEXIND_FUNCTION(abs)
FLEXIND_FUNCTION(floor)
FLEXIND_FUNCTION(sqrt)
FLEXIND_FUNCTION(exp)
FLEXIND_FUNCTION(exp2)
FLEXIND_FUNCTION(log)
FLEXIND_FUNCTION(log2)
FLEXIND_FUNCTION(sin)
FLEXIND_FUNCTION(cos)
FLEXIND_FUNCTION(tanh)
FLEXIND_FUNCTION(erf)

C10_ALWAYS_INLINE Vec<float> tanh(Vec<float> x) {
  return fast_tanh(x);
}

template <class V>
C10_ALWAYS_INLINE V floordiv(V a, V b) {
  return per_lane([](auto x, auto y) { return x / y; }, a, b);
}

template <class V>
C10_ALWAYS_INLINE V mod(V a, V b) {
  return sub(a, mul(floordiv(a, b), b));
}

template <class V>
C10_ALWAYS_INLINE V where(bool condition, V a, V b) {
  return condition ? a : b;
}

template <class V>
C10_ALWAYS_INLINE V where(Bools condition, V a, V b) {
  if constexpr (std::is_same_v<V, Bools>) {
    return {where(condition, a.lanes, b.lanes)};
  } else {
    using T = typename V::value_type;
    const V mask = at::vec::VecMask<int32_t, 1>(condition.lanes).template cast<T, sizeof(T) / 4>();
    return V::blendv(b, a, mask);
  }
}

// Rounds or wraps to a To, and widens that again.
template <class To, class V>
C10_ALWAYS_INLINE auto cast(V x) {
  if constexpr (std::is_same_v<V, Bools>) {
    return where(x, splat(Wide<To>(1)), splat(Wide<To>(0)));
  } else if constexpr (std::is_same_v<V, To> || std::is_same_v<V, Lanes<To>>) {
    return x;
  } else if constexpr (std::is_same_v<V, Vec<int32_t>> && std::is_same_v<To, float>) {
    return at::vec::convert<float>(x);
  } else {
    return per_lane([](auto item) { return Wide<To>(c10::convert<To>(item)); }, x);
  }
}

// A bool tensor may hold any non-zero byte for true.
template <class T>
C10_ALWAYS_INLINE Wide<T> load(const T* item) {
  if constexpr (std::is_same_v<T, bool>) {
    return *reinterpret_cast<const uint8_t*>(item) != 0;
  } else {
    return widen<Wide<T>>(*item);
  }
}

template <class T>
C10_ALWAYS_INLINE auto load_run(const T* items) {
  if constexpr (std::is_same_v<T, bool>) {
    return lt(Vec<int32_t>(0), load_as<int32_t>(reinterpret_cast<const uint8_t*>(items)));
  } else if constexpr (sizeof(T) == 8) {
    return Lanes<T>::loadu(items);
  } else {
    return load_as<Wide<T>>(items);
  }
}

// An index that differs between lanes, and its dimension's stride.
template <class V>
struct Axis {
  V index;
  int64_t stride;
};

template <class V>
C10_ALWAYS_INLINE Axis<V> axis(V index, int64_t stride) {
  return {index, stride};
}

template <class... V>
C10_ALWAYS_INLINE std::array<int64_t, kLanes> offsets_of(Axis<V>... axes) {
  std::array<int64_t, kLanes> offsets = {};
  [[maybe_unused]] const auto advance = [&](const auto& indices, int64_t stride) {
    FLEXIND_UNROLL
    for (int i = 0; i < kLanes; ++i) offsets[i] += indices[i] * stride;
  };
  (advance(items_of(axes.index), axes.stride), ...);
  return offsets;
}

// Whether the index changes by `step` from each lane to the next.
template <class V>
C10_ALWAYS_INLINE bool steps_by(V index, int step) {
  using T = typename V::value_type;
  const V expected = add(V(items_of(index)[0]), lanes_of([=](int i) { return T(i * step); }));
  return eq(index, expected).bits() == (1u << kLanes) - 1;
}

template <class T, class... V>
auto gather(const T* base, Axis<V>... axes) {
  const auto offsets = offsets_of(axes...);
  return lanes_of([&](int i) { return op::load(base + offsets[i]); });
}

// In a contiguous dimension, most indices are the key's position or its distance from the query.
template <class T, class V>
C10_ALWAYS_INLINE auto gather_contiguous(const T* base, V index) {
  const T* first = base + items_of(index)[0];
  if (steps_by(index, 1)) {
    // A dense mask is read in short pieces of many rows. This is the row's piece for the next chunk.
    prefetch_line(first + kChunkKeys);
    return load_run(first);
  }
  if (steps_by(index, -1)) return lanes_of([&](int i) { return op::load(first - i); });
  return op::gather(base, axis(index, 1));
}

}  // namespace op
}  // namespace
}  // namespace flexind::cpu
