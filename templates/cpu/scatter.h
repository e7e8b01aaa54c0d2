// Gradients of the tensors that a score_mod captures.
#pragma once

#include "lanes.h"
#include "threads.h"

#include <c10/util/llvmMathExtras.h>

#include <vector>

namespace flexind::cpu {
namespace {

template <class Real>
struct Target {
  Real* data;
  // One more than the largest offset.
  int64_t extent;
  // No two query rows reach the same element.
  bool exclusive;

  // Each thread sums a small target on its own, in double: many terms meet in every element.
  bool is_private() const { return !exclusive && extent <= (1 << 18); }
  bool is_contended() const { return !exclusive && !is_private(); }
};

// One thread's way into a target.
template <class Real>
class Sum {
 public:
  void open(const Target<Real>& target, int threads) {
    data_ = target.data;
    atomic_ = target.is_contended() && threads > 1;
    if (target.is_private()) own_.resize(target.extent);
  }

  void close() const {
    for (size_t i = 0; i < own_.size(); ++i) data_[i] += Real(own_[i]);
  }

  template <class V, class... Index>
  C10_NOINLINE void scatter(uint32_t live, V values, int64_t base, op::Axis<Index>... axes) {
    const auto items = op::items_of(values);
    if constexpr (sizeof...(axes) == 0) {
      double total = 0;
      for (int i = 0; i < kLanes; ++i) total += live >> i & 1 ? items[i] : 0;
      add(base, total);
    } else {
      const auto offsets = op::offsets_of(axes...);
      for (; live; live &= live - 1) {
        const int i = int(c10::llvm::countTrailingZeros(live));
        add(base + offsets[i], items[i]);
      }
    }
  }

 private:
  C10_ALWAYS_INLINE void add(int64_t offset, double value) {
    if (!own_.empty()) {
      own_[offset] += value;
    } else if (atomic_) {
#pragma omp atomic
      data_[offset] += Real(value);
    } else {
      data_[offset] += Real(value);
    }
  }

  Real* data_;
  bool atomic_;
  std::vector<double> own_;
};

}  // namespace
}  // namespace flexind::cpu
