// The forward worker for many query rows.
#pragma once

#include "forward.h"
#include "scores.h"

namespace flexind::cpu {
namespace {

template <class Call>
class StripWorker {
 public:
  using Real = typename Call::Real;
  static constexpr int kFewestRows = 64;

  static int most_tiles(const Call&) { return 1; }

  void reserve(const Call& call, const Tiling& tiling, Status& status) {
    call_ = &call, tiling_ = &tiling, status_ = &status;
    scores_.reserve(call, tiling, status);
  }

  // Calls take(job, row, result) for each row.
  template <class Take>
  void attend(const Task& task, const Take& take) {
    [[maybe_unused]] const typename Unit::Scope scope{};
    jobs_.advance(*call_, *tiling_, task.first_tile, task.first_tile + 1, *status_);
    if (jobs_.current.tile.rows == 0) return;
    start();
    const Range chunks = task.share_of(jobs_.current);
    for (int index = chunks.begin; index < chunks.end; ++index) {
      if (!scores_.load(jobs_.current.chunks[index])) continue;
      scores_.expect_after(jobs_, index);
      for (int strip = 0; strip < scores_.strips(); ++strip) add(strip);
    }
    for (int strip = 0; strip < scores_.strips(); ++strip) finish(strip, take);
  }

 private:
  using Unit = UnitOf<Call>;
  using TileScores = Scores<Call, false>;
  static constexpr int kValueDim = decltype(Call::value)::kDim;

  void start() {
    scores_.start(jobs_.current);
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      scores_.queries[strip].set(scores_.strip_of(call_->query, strip, [](int) { return true; }), staged_);
      softmax_[strip].clear();
      sums_[strip].clear();
    }
    scores_.expect_rows(call_->out, jobs_.current.tile);
    scores_.expect_rows(call_->query, jobs_.next.tile);
  }

  void add(int strip) {
    const Range keys = scores_.needed_by(strip);
    if (keys.empty()) return;
    alignas(64) Real factors[kStrip<Real>];
    scores_.compute(strip);
    softmax_[strip].update(scores_.block, keys, factors);
    const AddedToRescaled<Real> finish{factors};
    scores_.copy->values.weighted_sum(keys, scores_.block, sums_[strip].items, finish, scores_.ahead);
  }

  template <class Take>
  void finish(int strip, const Take& take) {
    const Range rows = scores_.rows_of(strip);
    const StripSoftmax<Call>& softmax = softmax_[strip];
    sums_[strip].transpose_to(finished_);
    for (int lane = 0; lane < rows.size(); ++lane) {
      const RowResult<Real> result{softmax.peaks[lane], softmax.totals[lane], finished_[lane]};
      take(jobs_.current, rows.begin + lane, result);
    }
  }

  const Call* call_;
  const Tiling* tiling_;
  Status* status_;
  Jobs jobs_;
  TileScores scores_;
  StripSoftmax<Call> softmax_[TileScores::kStrips];
  StripSums<Real, kValueDim> sums_[TileScores::kStrips];
  typename Columns<Unit, TileScores::kDim>::Staged staged_;
  alignas(64) typename StripSums<Real, kValueDim>::Transposed finished_;
};

}  // namespace
}  // namespace flexind::cpu
