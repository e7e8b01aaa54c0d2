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

  void start(const Call& call, const Tile& tile, Status& status) {
    call_ = &call;
    scores_.start(call, tile, status);
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      scores_.queries[strip].set(scores_.strip_of(call.query, strip, [](int) { return true; }), staged_);
      softmax_[strip].clear();
      sums_[strip].clear();
    }
  }

  C10_NOINLINE void add(const Chunk& chunk) {
    const Range needed = scores_.load(chunk);
    if (needed.empty()) return;
    values_.set(needed, scores_.chunk_of(call_->value, chunk));
    for (int strip = 0; strip < scores_.strips(); ++strip) {
      const Range keys = scores_.needed_by(strip);
      if (keys.empty()) continue;
      alignas(64) Real factors[kStrip<Real>];
      scores_.compute(strip);
      softmax_[strip].update(scores_.block, keys, factors);
      values_.weighted_sum(keys, scores_.block, sums_[strip].items, AddedToRescaled<Real>{factors});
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

  const Call* call_;
  TileScores scores_;
  KeyOperand<Unit, kValueDim, kChunkKeys, false, true> values_;
  StripSoftmax<Call> softmax_[TileScores::kStrips];
  StripSums<Real, kValueDim> sums_[TileScores::kStrips];
  typename Columns<Unit, TileScores::kDim>::Staged staged_;
  alignas(64) typename StripSums<Real, kValueDim>::Transposed finished_;
};

}  // namespace
}  // namespace flexind::cpu
