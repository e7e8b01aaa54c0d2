// Builds block lists from a mask. A set is one batch entry and head, and every tensor is contiguous.
#pragma once

#include "mods.h"

#include <tuple>

namespace flexind::cpu {
namespace {

struct BlockAxis {
  int64_t length, block, blocks, may_be_full;

  int first(int64_t index) const { return int(index * block); }
  int end(int64_t index) const { return int(std::min(length, (index + 1) * block)); }
};

template <class Term, class T, bool kGreatest>
struct BlockSummary {
  BlockAxis axis;
  Term term;
  T* values;
};

// Null for a direction that is not wanted.
struct ListPointers {
  int32_t *partial_counts, *partial_indices, *full_counts, *full_indices;
};

// Lanes past the end repeat the last position, which changes no minimum or maximum.
inline Vec<int32_t> positions_from(int first, int end) {
  return at::vec::minimum(Vec<int32_t>::arange(first, 1), Vec<int32_t>(end - 1));
}

template <class Term, class T, bool kGreatest>
void summarise_block(const BlockSummary<Term, T, kGreatest>& summary, int64_t heads, int64_t set, int64_t block) {
  if (block >= summary.axis.blocks) return;
  const int b = int(set / heads), first = summary.axis.first(block), end = summary.axis.end(block);
  const auto body = summary.term.row(b, int(set % heads), 0);
  const auto lanes_at = [&](int start) { return body(summary.term.keys(b, positions_from(start, end)), {}).value; };
  auto extreme = lanes_at(first);
  for (int start = first + kLanes; start < end; start += kLanes) {
    extreme = kGreatest ? op::maximum(extreme, lanes_at(start)) : op::minimum(extreme, lanes_at(start));
  }
  const auto items = op::items_of(extreme);
  const auto [least, greatest] = std::minmax_element(items.begin(), items.end());
  summary.values[set * summary.axis.blocks + block] = kGreatest ? *greatest : *least;
}

template <class Call>
int evaluate_block(const Call& call, int b, int h, int64_t row, int64_t column, Status& status) {
  const int end = call.keys.end(column);
  int kind = 0;
  for (int start = call.keys.first(column); start < end; start += kLanes) {
    const auto keys = call.mask.keys(b, positions_from(start, end));
    uint32_t kept = 0, always = (1u << kLanes) - 1, faults = 0;
    for (int q = call.queries.first(row); q < call.queries.end(row); ++q) {
      const auto outcome = call.mask.row(b, h, q)(keys, {});
      kept |= outcome.value.bits(), always &= outcome.value.bits(), faults |= outcome.faults;
    }
    kind |= (kept ? Call::kFull : 0) | (always != (1u << kLanes) - 1 ? Call::kEmpty : 0);
    if (faults) status = kMaskFault;
  }
  return kind;
}

template <class Call>
void classify_row(const Call& call, int64_t line, Status& status) {
  const int64_t set = line / call.queries.blocks, row = line % call.queries.blocks;
  const int b = int(set / call.heads), h = int(set % call.heads), columns = int(call.keys.blocks);
  const auto verdict = call.verdict.row(b, h, int(row));
  for (int start = 0; start < columns; start += kLanes) {
    const auto kinds = op::items_of(verdict(call.verdict.keys(b, positions_from(start, columns)), {}).value);
    for (int column = start; column < std::min(start + kLanes, columns); ++column) {
      const int kind = kinds[column - start];
      call.kinds[line * columns + column] =
          int8_t(kind == Call::kUndecided ? evaluate_block(call, b, h, row, column, status) : kind);
    }
  }
}

template <class Call>
void list_line(const Call& call, bool by_key, int64_t line) {
  const BlockAxis &lines = by_key ? call.keys : call.queries, &entries = by_key ? call.queries : call.keys;
  const ListPointers& lists = by_key ? call.by_key : call.by_query;
  const int64_t own = line % lines.blocks, step = by_key ? lines.blocks : 1;
  const int8_t* kinds = call.kinds + (line - own) * entries.blocks + (by_key ? own : own * entries.blocks);
  const auto kind_of = [&](int64_t entry) {
    const bool may_be_full = own < lines.may_be_full && entry < entries.may_be_full;
    return kinds[entry * step] == Call::kFull && !may_be_full ? Call::kPartial : int(kinds[entry * step]);
  };
  const auto fill = [&](int wanted, int32_t* counts, int32_t* indices) {
    int32_t count = 0, listed = 0;
    for (int32_t entry = 0; entry < entries.blocks; ++entry) count += kind_of(entry) == wanted;
    counts[line] = count;
    for (int32_t entry = 0; entry < entries.blocks; ++entry) {
      indices[line * entries.blocks + (kind_of(entry) == wanted ? listed++ : count++)] = entry;
    }
  };
  fill(Call::kPartial, lists.partial_counts, lists.partial_indices);
  fill(Call::kFull, lists.full_counts, lists.full_indices);
}

template <class Call>
void build_block_lists(const Call& call, Status& status) {
  const int threads = omp_get_max_threads();
  const int64_t sets = call.batch * call.heads, blocks = std::max(call.queries.blocks, call.keys.blocks);
  const int64_t rows = sets * call.queries.blocks, columns = call.by_key.partial_counts ? sets * call.keys.blocks : 0;
  run_tasks(threads, sets * blocks, true, [&](int, int64_t task) {
    const auto each = [&](const auto&... all) { (summarise_block(all, call.heads, task / blocks, task % blocks), ...); };
    std::apply(each, call.summaries);
  });
  run_tasks(threads, rows, false, [&](int, int64_t line) { classify_row(call, line, status); });
  run_tasks(threads, rows + columns, true, [&](int, int64_t task) {
    list_line(call, task >= rows, task >= rows ? task - rows : task);
  });
}

}  // namespace
}  // namespace flexind::cpu
