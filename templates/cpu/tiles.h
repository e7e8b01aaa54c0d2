// How the scores are cut up: tiles of query rows, each meeting chunks of keys.
#pragma once

#include "tensors.h"
#include "threads.h"

#include <utility>
#include <vector>

namespace flexind::cpu {
namespace {

constexpr int kTileRows = 128;
constexpr int kChunkKeys = 128;

enum class Coverage : uint8_t { kUnknown, kEmpty, kPartial, kFull };

// The keys `base + span`. The base is a multiple of kChunkKeys, and the span lies within [0, kChunkKeys).
struct Chunk {
  int base;
  Range span;
  bool partial;
};

// Rows that share a KV head and a line of the block lists. Packed heads alternate, so that few positions fill a tile.
struct Tile {
  int b, kv_head, line, rows;
  int heads[kTileRows], positions[kTileRows];
  // For each multiple of kChunkKeys, what other heads have found the mask to be. It may be null.
  std::atomic<Coverage>* coverages;

  Coverage known_coverage(const Chunk& chunk) const {
    if (!chunk.partial) return Coverage::kFull;
    return coverages ? coverages[chunk.base / kChunkKeys].load(std::memory_order_relaxed) : Coverage::kUnknown;
  }

  void share_coverage(const Chunk& chunk, Coverage coverage) const {
    if (coverages) coverages[chunk.base / kChunkKeys].store(coverage, std::memory_order_relaxed);
  }
};

// Numbers the tiles of each KV head, the last queries first: under a causal mask those take longest.
class Tiling {
 public:
  // Tiles shrink, down to `fewest_rows`, until there are as many as wanted.
  template <class Call>
  Tiling(const Call& call, int64_t wanted, int fewest_rows) : shape_(call.shape) {
    while (rows_ > fewest_rows && count() < wanted) rows_ /= 2;
    // With no block lists, one head finds out for the others where the mask is empty.
    using Mod = decltype(Call::mask_mod);
    const int64_t entries = shape_.batch * per_kv_head() * chunks();
    if (!Call::kHasLists && Mod::kPresent && !Mod::kUsesHead && shape_.kv_heads > 1 && entries <= kMostCoverages) {
      coverages_.reset(new std::atomic<Coverage>[entries]());
    }
  }

  int64_t chunks() const { return ceil_div<int64_t>(shape_.kv_len, kChunkKeys); }
  int rows() const { return int(std::min<int64_t>(rows_, line_rows())); }
  int64_t kv_heads() const { return shape_.batch * shape_.kv_heads; }
  int64_t per_kv_head() const { return packs() * lines() * per_line(); }
  int64_t count() const { return kv_heads() * per_kv_head(); }

  // The last line may have tiles with no rows.
  C10_NOINLINE Tile tile(int64_t index) const {
    const int64_t kv_head = index / per_kv_head(), within = per_kv_head() - 1 - index % per_kv_head();
    const int64_t line = within / packs() / per_line(), first_row = within / packs() % per_line() * rows_;
    const int64_t queries = std::min(shape_.q_block, shape_.q_len - line * shape_.q_block);
    const int packed = int(shape_.packed_heads);
    Tile tile;
    tile.b = int(kv_head / shape_.kv_heads);
    tile.kv_head = int(kv_head % shape_.kv_heads);
    tile.line = int(line);
    tile.rows = int(std::clamp<int64_t>(queries * packed - first_row, 0, rows_));
    tile.coverages = coverages_ ? &coverages_[(tile.b * per_kv_head() + within) * chunks()] : nullptr;
    const int first_head = int(tile.kv_head * packs() + within % packs()) * packed;
    int head = int(first_row % packed), position = int(line * shape_.q_block + first_row / packed);
    for (int row = 0; row < tile.rows; ++row) {
      tile.heads[row] = first_head + head;
      tile.positions[row] = position;
      if (++head == packed) head = 0, ++position;
    }
    return tile;
  }

 private:
  static constexpr int64_t kMostCoverages = 1 << 24;

  int64_t packs() const { return shape_.heads / shape_.kv_heads / shape_.packed_heads; }
  int64_t lines() const { return ceil_div(shape_.q_len, shape_.q_block); }
  int64_t line_rows() const { return std::min(shape_.q_block, shape_.q_len) * shape_.packed_heads; }
  int64_t per_line() const { return ceil_div<int64_t>(line_rows(), rows_); }

  const Shape shape_;
  int rows_ = kTileRows;
  std::unique_ptr<std::atomic<Coverage>[]> coverages_;
};

template <class Visit>
void cut_into_chunks(int64_t begin, int64_t end, bool partial, const Visit& visit) {
  while (begin < end) {
    const int64_t base = begin / kChunkKeys * kChunkKeys, stop = std::min(end, base + kChunkKeys);
    visit(Chunk{int(base), {int(begin - base), int(stop - base)}, partial});
    begin = stop;
  }
}

// Neighbouring blocks that follow each other in the list are joined, unless the bits must not depend on their places.
template <bool kJoins, class List, class Visit>
void walk_list(
    const List& list, const Shape& shape, const Tile& tile, bool partial, Status& status, const Visit& visit) {
  const int64_t count = list.counts.at(tile.b, tile.heads[0], tile.line);
  if (count < 0 || count > list.entries) {
    status = "the BlockMask has a block count that is negative, or larger than its list of block indices";
    return;
  }
  const auto* indices = &list.first_indices.at(tile.b, tile.heads[0], tile.line);
  const auto block = [&](int64_t entry) { return int64_t(indices[entry * list.entry_stride]); };
  const int64_t blocks = ceil_div(shape.kv_len, shape.kv_block);
  for (int64_t entry = 0; entry < count;) {
    const int64_t first = block(entry++);
    if (first < 0 || first >= blocks) {
      status = "the BlockMask has a block index out of bounds: it is negative, or past the last key";
      return;
    }
    int64_t end = first + 1;
    while (kJoins && entry < count && end < blocks && block(entry) == end) ++entry, ++end;
    cut_into_chunks(first * shape.kv_block, std::min(end * shape.kv_block, shape.kv_len), partial, visit);
  }
}

// What the mask's bounds prove of the rectangle around the tile and the chunk.
template <class Call>
Coverage proven_coverage(const Call& call, const Tile& tile, const Chunk& chunk) {
  const int heads =
      decltype(Call::mask_mod)::kUsesHead ? int(std::min<int64_t>(tile.rows, call.shape.packed_heads)) : 1;
  bool any = false, all = true;
  for (int row = 0; row < heads; ++row) {
    const auto [may_keep_any, keeps_all] = call.bounds.of(
        tile.b, tile.heads[row], tile.positions[0], tile.positions[tile.rows - 1], chunk.base + chunk.span.begin,
        chunk.base + chunk.span.end - 1);
    any |= may_keep_any, all &= keeps_all;
  }
  return all ? Coverage::kFull : any ? Coverage::kUnknown : Coverage::kEmpty;
}

template <class Call, class Visit>
void for_each_chunk(const Call& call, const Tile& tile, Status& status, const Visit& visit) {
  if constexpr (Call::kHasLists) {
    if (call.full.counts.data) walk_list<!Call::kBatchInvariant>(call.full, call.shape, tile, false, status, visit);
    walk_list<!Call::kBatchInvariant>(call.partial, call.shape, tile, true, status, visit);
  } else if constexpr (decltype(Call::mask_mod)::kPresent) {
    cut_into_chunks(0, call.shape.kv_len, true, [&](const Chunk& chunk) {
      const Coverage coverage = proven_coverage(call, tile, chunk);
      if (coverage != Coverage::kEmpty) visit(Chunk{chunk.base, chunk.span, coverage != Coverage::kFull});
    });
  } else {
    cut_into_chunks(0, call.shape.kv_len, false, visit);
  }
}

// A tile and its chunks.
struct Job {
  int64_t index = -1;
  Tile tile;
  std::vector<Chunk> chunks;

  // Past the last tile, a job has no rows.
  template <class Call>
  C10_NOINLINE void load(const Call& call, const Tiling& tiling, int64_t wanted, Status& status) {
    if (std::exchange(index, wanted) == wanted) return;
    chunks.clear();
    tile.rows = 0;
    if (index < tiling.count()) tile = tiling.tile(index);
    if (tile.rows == 0) return;
    try {
      for_each_chunk(call, tile, status, [&](const Chunk& chunk) { chunks.push_back(chunk); });
    } catch (const std::bad_alloc&) {
      status = kOutOfMemory;
    }
  }
};

// The job that a thread works on, and the one that it will probably get next.
struct Jobs {
  Job current, next;

  template <class Call>
  void advance(const Call& call, const Tiling& tiling, int64_t index, int64_t next_index, Status& status) {
    if (next.index == index) std::swap(current, next);
    current.load(call, tiling, index, status);
    next.load(call, tiling, next_index, status);
  }
};

}  // namespace
}  // namespace flexind::cpu
