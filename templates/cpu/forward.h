// Shares a forward pass among the threads, and writes its results. A Worker, of strips.h or decode.h, does the tasks.
#pragma once

#include "mods.h"

namespace flexind::cpu {
namespace {

// What some keys give a row: the largest score, and relative to it the sums of weights and of weighted values.
template <class Real>
struct RowResult {
  Real peak, total;
  const Real* sums;
};

template <class Call, class Real>
void write_row(const Call& call, const Tile& tile, int row, RowResult<Real> result) {
  const int b = tile.b, h = tile.heads[row], q = tile.positions[row];
  const bool has_keys = result.total != 0;
  if (has_keys) {
    call.out.row(b, h, q).store(result.sums, 1 / result.total);
  } else {
    for (int d = 0; d < call.out.kDim; ++d) call.out.row(b, h, q).at(d) = 0;
  }
  // -inf is reserved for rows with no keys.
  const Real peak = std::max<Real>(ScoreUnits<Call>::to_log2(result.peak), std::numeric_limits<float>::lowest());
  call.lse_log2.at(b, h, q) = has_keys ? float(peak + std::log2(result.total)) : -kInfinity<float>;
  if (call.max_log2.data) call.max_log2.at(b, h, q) = has_keys ? float(peak) : -kInfinity<float>;
}

// The results of each split of each tile's keys.
template <class Call>
class SplitResults {
 public:
  using Real = typename Call::Real;

  SplitResults(const Tiling& tiling, int64_t splits)
      : rows_(tiling.rows()),
        splits_(splits),
        parts_(allocate<Part>(splits > 1 ? tiling.count() * rows_ * splits : 0)) {}

  void save(int64_t tile, int row, int64_t split, RowResult<Real> result) {
    Part& part = parts_[(tile * rows_ + row) * splits_ + split];
    part.peak = result.peak, part.total = result.total;
    std::copy_n(result.sums, kPadded, part.sums);
  }

  RowResult<Real> merge(int64_t tile, int row) {
    using Units = ScoreUnits<Call>;
    Part* parts = &parts_[(tile * rows_ + row) * splits_];
    Real peak = std::numeric_limits<Real>::lowest(), total = 0;
    for (int64_t split = 0; split < splits_; ++split) peak = std::max(peak, parts[split].peak);
    for (int64_t split = 0; split < splits_; ++split) {
      const Real factor = std::exp2(Units::to_log2(parts[split].peak - peak));
      total += factor * parts[split].total;
      for (int d = 0; d < kPadded; d += Vec<Real>::size()) {
        const Vec<Real> before = split ? Vec<Real>::loadu(parts[0].sums + d) : Vec<Real>(0);
        at::vec::fmadd(Vec<Real>::loadu(parts[split].sums + d), Vec<Real>(factor), before).store(parts[0].sums + d);
      }
    }
    return {peak, total, parts[0].sums};
  }

 private:
  static constexpr int kPadded = round_up(decltype(Call::value)::kDim, kLanes);
  struct Part {
    Real peak, total, sums[kPadded];
  };

  const int64_t rows_, splits_;
  const std::unique_ptr<Part[]> parts_;
};

// Some neighbouring tiles, and one of `splits` equal shares of the chunks of each.
struct Task {
  int64_t first_tile, tiles, split, splits;

  Range share_of(const Job& job) const {
    const int64_t chunks = job.chunks.size();
    return {int(chunks * split / splits), int(chunks * (split + 1) / splits)};
  }
};

template <template <class> class WorkerOf, class Call>
void forward(const Call& call, Status& status) {
  using Worker = WorkerOf<Call>;
  const int threads = omp_get_max_threads();
  // Several tasks to a thread even out their unequal costs.
  const int64_t wanted = threads > 1 ? 4 * threads : 1;
  const Tiling tiling(call, wanted, Worker::kFewestRows);
  const int64_t most_splits = Call::kBatchInvariant ? 1 : ceil_div<int64_t>(tiling.chunks(), 2);
  const int64_t together = std::clamp<int64_t>(tiling.count() * most_splits / wanted, 1, Worker::most_tiles(call));
  const int64_t groups = ceil_div(tiling.count(), together), splits = std::min(ceil_div(wanted, groups), most_splits);
  const int64_t busy = std::min<int64_t>(threads, groups * splits);
  const auto workers = allocate<Worker>(busy);
  for (int64_t thread = 0; thread < busy; ++thread) workers[thread].reserve(call, tiling, status);
  SplitResults<Call> results(tiling, splits);

  run_tasks(threads, groups * splits, false, [&](int thread, int64_t number) {
    const int64_t first = number / splits * together;
    const Task task{first, std::min(together, tiling.count() - first), number % splits, splits};
    workers[thread].attend(task, [&](const Job& job, int row, auto result) {
      splits == 1 ? write_row(call, job.tile, row, result) : results.save(job.index, row, task.split, result);
    });
  });
  if (splits == 1) return;
  run_tasks(threads, tiling.count(), false, [&](int, int64_t index) {
    const Tile tile = tiling.tile(index);
    for (int row = 0; row < tile.rows; ++row) write_row(call, tile, row, results.merge(index, row));
  });
}

}  // namespace
}  // namespace flexind::cpu
