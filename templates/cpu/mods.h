// Runs printed mods over a chunk. Whatever the kernel's layout, a mod sees one query and lanes of keys.
//
// A printed mod is a struct with
//   Keys keys(b, kv)                 the terms that depend on the keys but not on the row,
//   auto row(b, h, q)                which computes the row's terms and returns a function
//   (keys, Inputs) -> Outcome        for the rest.
#pragma once

#include "scatter.h"
#include "tiles.h"

namespace flexind::cpu {
namespace {

// Sets of a chunk's keys are bits in words.
constexpr int kWordKeys = 32;
constexpr int kChunkWords = kChunkKeys / kWordKeys;

constexpr const char* kMaskFault = "a mask_mod indexes a captured tensor out of bounds, or divides an integer by zero";
constexpr const char* kScoreFault =
    "a score_mod indexes a captured tensor out of bounds, or divides an integer by zero";

struct NoMod {
  struct Keys {};
  static constexpr bool kPresent = false, kScoreOnly = true, kUsesHead = false;
};

template <class Real>
struct Inputs {
  Lanes<Real> score, grad;
  uint32_t live;
  Sum<Real>* sums;
};

template <class V>
struct Outcome {
  V value;
  uint32_t faults;
};

template <class V>
C10_ALWAYS_INLINE Outcome<V> outcome(V value, uint32_t faults) {
  return {value, faults};
}

inline int lowest_bit(uint32_t bits) {
  return int(c10::llvm::countTrailingZeros(bits));
}

// The keys of `range` that fall in one word.
inline uint32_t bits_of(Range range, int word) {
  const auto below = [=](int key) { return (uint64_t(1) << std::clamp(key - word * kWordKeys, 0, kWordKeys)) - 1; };
  return uint32_t(below(range.end) & ~below(range.begin));
}

struct KeySet {
  uint32_t words[kChunkWords];

  bool has(int key) const { return words[key / kWordKeys] >> key % kWordKeys & 1; }

  // From the first key to the last.
  Range hull() const {
    Range range;
    for (int word = 0; word < kChunkWords; ++word) {
      if (!words[word]) continue;
      if (range.empty()) range.begin = word * kWordKeys + lowest_bit(words[word]);
      range.end = (word + 1) * kWordKeys - int(c10::llvm::countLeadingZeros(words[word]));
    }
    return range;
  }
};

template <class Mod>
struct KeyTerms {
  typename Mod::Keys terms[kChunkKeys / kLanes];

  void compute(const Mod& mod, const Shape& shape, const Tile& tile, const Chunk& chunk) {
    if constexpr (!Mod::kScoreOnly) {
      const Range range = chunk.span.widened(kWordKeys);
      const Vec<int32_t> last(int32_t(shape.kv_len - 1));
      for (int key = range.begin; key < range.end; key += kLanes) {
        terms[key / kLanes] = mod.keys(tile.b, at::vec::minimum(Vec<int32_t>::arange(chunk.base + key, 1), last));
      }
    }
  }
};

// Which keys of a chunk count for each row of a tile.
template <class Call>
class Mask {
 public:
  using Real = typename Call::Real;
  using Mod = decltype(Call::mask_mod);
  // As wide as a score, so that a vector of words lines up with a vector of rows.
  using Word = at::vec::int_same_size_t<Real>;

  alignas(64) Word words[kChunkWords][kTileRows];

  // Rows past the tile's last, up to `padded_rows`, get no keys. An empty chunk's words are not written.
  C10_NOINLINE Coverage evaluate(
      const Call& call, const Tile& tile, const Chunk& chunk, int padded_rows, Status& status) {
    Coverage coverage = Coverage::kFull;
    int done = 1;
    for (int word = 0; word < kChunkWords; ++word) words[word][0] = bits_of(chunk.span, word);
    if constexpr (Mod::kPresent) {
      coverage = tile.known_coverage(chunk);
      if (coverage == Coverage::kUnknown || coverage == Coverage::kPartial) {
        coverage = run_mod(call, tile, chunk, status);
        done = tile.rows;
        tile.share_coverage(chunk, coverage);
      }
      if (coverage == Coverage::kEmpty) return coverage;
    }
    for (auto& of_rows : words) {
      std::fill(of_rows + done, of_rows + tile.rows, of_rows[0]);
      std::fill(of_rows + tile.rows, of_rows + padded_rows, 0);
    }
    return coverage;
  }

  // The keys that count for any of these rows, and those that count for all.
  std::pair<KeySet, KeySet> summarise(Range rows) const {
    KeySet any, all;
    for (int word = 0; word < kChunkWords; ++word) {
      uint32_t some = 0, every = ~0u;
      for (int row = rows.begin; row < rows.end; ++row) some |= words[word][row], every &= words[word][row];
      any.words[word] = some, all.words[word] = every;
    }
    return {any, all};
  }

  uint32_t lanes_at(int row, int key) const {
    return uint32_t(words[key / kWordKeys][row]) >> key % kWordKeys & ((1u << kLanes) - 1);
  }

 private:
  Coverage run_mod(const Call& call, const Tile& tile, const Chunk& chunk, Status& status) {
    keys_.compute(call.mask_mod, call.shape, tile, chunk);
    uint32_t spanned[kChunkWords], any_kept = 0, any_dropped = 0, faults = 0;
    for (int word = 0; word < kChunkWords; ++word) spanned[word] = bits_of(chunk.span, word);
    for (int row = 0; row < tile.rows; ++row) {
      if (!Mod::kUsesHead && row > 0 && tile.positions[row] == tile.positions[row - 1]) {
        for (auto& of_rows : words) of_rows[row] = of_rows[row - 1];
        continue;
      }
      const auto body = call.mask_mod.row(tile.b, tile.heads[row], tile.positions[row]);
      for (int word = 0; word < kChunkWords; ++word) {
        uint32_t kept = 0;
        if (spanned[word]) {
          FLEXIND_UNROLL
          for (int key = 0; key < kWordKeys; key += kLanes) {
            const auto outcome = body(keys_.terms[(word * kWordKeys + key) / kLanes], Inputs<Real>{});
            kept |= outcome.value.bits() << key;
            faults |= outcome.faults << key & spanned[word];
          }
        }
        words[word][row] = kept & spanned[word];
        any_kept |= kept & spanned[word], any_dropped |= ~kept & spanned[word];
      }
    }
    if (faults) status = kMaskFault;
    return !any_kept ? Coverage::kEmpty : any_dropped ? Coverage::kPartial : Coverage::kFull;
  }

  KeyTerms<Mod> keys_;
};

// A score_mod, or the gradient of one, bound to a chunk.
template <class Call, class Mod>
class ScoreMod {
 public:
  using Real = typename Call::Real;

  void bind(const Mod& mod, const Call& call, const Tile& tile, const Chunk& chunk, Status& status) {
    mod_ = &mod, tile_ = &tile, status_ = &status;
    keys_.compute(mod, call.shape, tile, chunk);
  }

  // For one row's keys, in whole lanes. The arrays are indexed by key, and `results` may be one of the others.
  void on_row(
      const Mask<Call>& mask, int row, Range keys, const Real* scores, const Real* grads, Real* results,
      Sum<Real>* sums) const {
    const auto body = mod_->row(tile_->b, tile_->heads[row], tile_->positions[row]);
    uint32_t faults = 0;
    for (int key = keys.begin; key < keys.end; key += kLanes) {
      const uint32_t live = mask.lanes_at(row, key);
      const Inputs<Real> inputs{Lanes<Real>::loadu(scores + key), Lanes<Real>::loadu(grads + key), live, sums};
      const auto outcome = body(keys_.terms[key / kLanes], inputs);
      outcome.value.store(results + key);
      faults |= outcome.faults & live;
    }
    if (faults) *status_ = kScoreFault;
  }

  // A mod that reads no index does not care how the scores are arranged.
  void on_items(int count, const Real* scores, const Real* grads, Real* results) const {
    const auto body = mod_->row(0, 0, 0);
    for (int i = 0; i < count; i += kLanes) {
      const Inputs<Real> inputs{Lanes<Real>::loadu(scores + i), Lanes<Real>::loadu(grads + i), 0, nullptr};
      body(typename Mod::Keys{}, inputs).value.store(results + i);
    }
  }

 private:
  const Mod* mod_;
  const Tile* tile_;
  Status* status_;
  KeyTerms<Mod> keys_;
};

// Scores are kept as base-2 exponents, unless a mod sees them: its -3e38 for "masked" would overflow.
template <class Call>
struct ScoreUnits {
  using Real = typename Call::Real;
  using Item = typename decltype(Call::query)::Item;
  static constexpr bool kNatural = decltype(Call::score_mod)::kPresent;

  static Real of_product(const Call& call) { return Real(call.shape.scale * (kNatural ? 1 : kLog2E)); }

  template <class V>
  static C10_ALWAYS_INLINE V to_log2(V score) {
    return kNatural ? score * V(Real(kLog2E)) : score;
  }

  // exp(score - peak). A peak of -inf, from a row with no keys so far, must pass through `finite` first.
  static C10_ALWAYS_INLINE Vec<Real> weight(Vec<Real> score, Vec<Real> peak) {
    Vec<Real> exponents[] = {to_log2(score - peak)};
    exponentiate<Item>(exponents);
    return exponents[0];
  }

  static Vec<Real> finite(Vec<Real> peak) { return larger(peak, Vec<Real>(std::numeric_limits<Real>::lowest())); }
};

}  // namespace
}  // namespace flexind::cpu
