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

  void reserve(const Call& call, const Tiling& tiling, Status& status) {
    call_ = &call;
    scores_.reserve(call, tiling, status);
  }

  void attend(const Jobs& jobs, size_t first, size_t end) {
    [[maybe_unused]] const typename Unit::Scope scope{};
    scores_.start(jobs.current);
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      scores_.queries[strip].set(scores_.strip_of(call_->query, strip, [](int) { return true; }), staged_);
      softmax_[strip].clear();
      sums_[strip].clear();
    }
    scores_.expect_rows(call_->out, jobs.current.tile);
    scores_.expect_rows(call_->query, jobs.next.tile);
    for (size_t index = first; index < end; ++index) {
      if (!scores_.load(jobs.current.chunks[index])) continue;
      scores_.expect_after(jobs, index);
      for (int strip = 0; strip < scores_.strips(); ++strip) add(strip);
    }
  }

  template <class Take>
  void finish(const Take& take) {
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      const Range rows = scores_.rows_of(strip);
      sums_[strip].transpose_to(finished_);
      for (int lane = 0; lane < rows.size(); ++lane) {
        const auto& softmax = softmax_[strip];
        take(rows.begin + lane, RowResult<Real>{softmax.peaks[lane], softmax.totals[lane], finished_[lane]});
      }
    }
  }

 private:
  using Unit = UnitOf<Call>;
  using TileScores = Scores<Call, false>;
  static constexpr int kValueDim = decltype(Call::value)::kDim;

  void add(int strip) {
    const Range keys = scores_.needed_by(strip);
    if (keys.empty()) return;
    alignas(64) Real factors[kStrip<Real>];
    scores_.compute(strip);
    softmax_[strip].update(scores_.block, keys, factors);
    const AddedToRescaled<Real> finish{factors};
    scores_.copy->values.weighted_sum(keys, scores_.block, sums_[strip].items, finish, scores_.ahead);
  }

  const Call* call_;
  TileScores scores_;
  StripSoftmax<Call> softmax_[TileScores::kStrips];
  StripSums<Real, kValueDim> sums_[TileScores::kStrips];
  typename Columns<Unit, TileScores::kDim>::Staged staged_;
  alignas(64) typename StripSums<Real, kValueDim>::Transposed finished_;
};

}  // namespace
}  // namespace flexind::cpu
