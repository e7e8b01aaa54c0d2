// How the scores are cut up: tiles of query rows, each meeting chunks of keys.
#pragma once

#include "tensors.h"
#include "threads.h"

namespace flexind::cpu {
namespace {

constexpr int kTileRows = 128;
constexpr int kChunkKeys = 128;

// Rows that share a KV head and a line of the block lists. Packed heads alternate, so that few positions fill a tile.
struct Tile {
  int b, kv_head, line, rows;
  int heads[kTileRows], positions[kTileRows];
};

// The keys `base + span`. The base is a multiple of kChunkKeys, and the span lies within [0, kChunkKeys).
struct Chunk {
  int base;
  Range span;
  bool partial;
};

// Numbers the tiles of each KV head, the last queries first: under a causal mask those take longest.
class Tiling {
 public:
  // Tiles shrink, down to `fewest_rows`, until there are as many as wanted.
  Tiling(const Shape& shape, int64_t wanted, int fewest_rows) : shape_(shape) {
    while (rows_ > fewest_rows && count() < wanted) rows_ /= 2;
  }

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
  int64_t packs() const { return shape_.heads / shape_.kv_heads / shape_.packed_heads; }
  int64_t lines() const { return ceil_div(shape_.q_len, shape_.q_block); }
  int64_t line_rows() const { return std::min(shape_.q_block, shape_.q_len) * shape_.packed_heads; }
  int64_t per_line() const { return ceil_div<int64_t>(line_rows(), rows_); }

  const Shape shape_;
  int rows_ = kTileRows;
};

template <class Visit>
void cut_into_chunks(int64_t begin, int64_t end, bool partial, const Visit& visit) {
  while (begin < end) {
    const int64_t base = begin / kChunkKeys * kChunkKeys, stop = std::min(end, base + kChunkKeys);
    visit(Chunk{int(base), {int(begin - base), int(stop - base)}, partial});
    begin = stop;
  }
}

// Neighbouring blocks that follow each other in the list are joined.
template <class List, class Visit>
void walk_list(const List& list, const Shape& shape, const Tile& tile, bool partial, Status& status, const Visit& visit) {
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
    while (entry < count && end < blocks && block(entry) == end) ++entry, ++end;
    cut_into_chunks(first * shape.kv_block, std::min(end * shape.kv_block, shape.kv_len), partial, visit);
  }
}

template <class Call, class Visit>
void for_each_chunk(const Call& call, const Tile& tile, Status& status, const Visit& visit) {
  if constexpr (Call::kHasLists) {
    if (call.full.counts.data) walk_list(call.full, call.shape, tile, false, status, visit);
    walk_list(call.partial, call.shape, tile, true, status, visit);
  } else {
    cut_into_chunks(0, call.shape.kv_len, true, visit);
  }
}

}  // namespace
}  // namespace flexind::cpu
