// A thread's copies of keys and values, kept for the next tile of the same head.
#pragma once

#include "mods.h"
#include "operands.h"

namespace flexind::cpu {
namespace {

// The forward multiplies by keys and sums over values. The backward multiplies by both and sums over keys.
template <class Call, bool kBackward>
class ChunkCache {
 public:
  struct Copy {
    KeyOperand<UnitOf<Call>, decltype(Call::key)::kDim, kChunkKeys, true, kBackward> keys;
    KeyOperand<UnitOf<Call>, decltype(Call::value)::kDim, kChunkKeys, kBackward, !kBackward> values;
  };

  void reserve(const Tiling& tiling) {
    const int64_t chunks = tiling.per_kv_head() > 1 ? tiling.chunks() : 1;
    labels_.resize(std::clamp<int64_t>(kMostBytes / sizeof(Copy), 1, chunks));
    copies_ = allocate<Copy>(labels_.size());
  }

  // Uses no more slots than a tile has needed, so that the copies of a narrow mask stay near the core.
  void fit(int64_t chunks) {
    const int64_t capacity = labels_.size();
    slots_ = chunks > 2 * capacity ? 1 : int(std::clamp<int64_t>(chunks, slots_, capacity));
  }

  bool holds(const Tile& tile, const Chunk& chunk) const {
    const Label& label = labels_[slot_of(chunk)];
    return label.b == tile.b && label.kv_head == tile.kv_head && label.base == chunk.base;
  }

  // Keys that are not live become zeros: they may hold NaN, which a weight of zero would not keep out.
  const Copy& get(const Call& call, const Tile& tile, const Chunk& chunk, Range needed, const KeySet& live) {
    Label& label = labels_[slot_of(chunk)];
    if (!holds(tile, chunk)) label = {tile.b, tile.kv_head, chunk.base};
    KeySet stale;
    for (int word = 0; word < kChunkWords; ++word) {
      const uint32_t right = label.written.words[word] & ~(label.live.words[word] ^ live.words[word]);
      stale.words[word] = bits_of(needed, word) & ~right;
    }
    const Range keys = stale.hull().widened(kKeyStep<UnitOf<Call>>);
    for (int word = 0; word < kChunkWords; ++word) {
      const uint32_t rewritten = bits_of(keys, word);
      label.written.words[word] |= rewritten;
      label.live.words[word] = (label.live.words[word] & ~rewritten) | (live.words[word] & rewritten);
    }
    const auto rows_of = [&](const auto& tensor) {
      return [tensor, live, b = tile.b, head = tile.kv_head, base = chunk.base](int key) {
        return live.has(key) ? tensor.row(b, head, base + key) : decltype(tensor.row(0, 0, 0))::zeros();
      };
    };
    Copy& copy = copies_[slot_of(chunk)];
    copy.keys.set(keys, rows_of(call.key));
    copy.values.set(keys, rows_of(call.value));
    return copy;
  }

 private:
  static constexpr int64_t kMostBytes = 4 << 20;

  struct Label {
    int b = -1, kv_head = 0, base = 0;
    KeySet written = {}, live = {};
  };

  int slot_of(const Chunk& chunk) const { return chunk.base / kChunkKeys % slots_; }

  std::vector<Label> labels_;
  std::unique_ptr<Copy[]> copies_;
  int slots_ = 1;
};

}  // namespace
}  // namespace flexind::cpu
