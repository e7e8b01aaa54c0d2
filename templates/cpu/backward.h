// Shares a backward pass among the threads, with no locks, and in an order that repeats.
//
// With enough KV heads, a thread takes a whole one. Otherwise a head's tiles are dealt into slices, whose dK and dV
// would collide. While memory is small, each slice sums them in a copy of its own. Beyond that, several slices share
// a copy and take turns: the keys are dealt into as many parts, and in each round every slice meets another part.
#pragma once

#include "gradients.h"

#include <numeric>

namespace flexind::cpu {
namespace {

// One copy of a KV head's dK and dV. Chunks are cleared when first met, so a sparse mask touches little.
template <class Call>
class KeySums {
 public:
  using Real = typename Call::Real;

  void reserve(int64_t chunks) {
    chunks_ = allocate<KeyGradients<Call>>(chunks);
    used_.assign(chunks, false);
  }

  KeyGradients<Call>& at(int64_t chunk) {
    if (!std::exchange(used_[chunk], true)) std::memset(&chunks_[chunk], 0, sizeof(KeyGradients<Call>));
    return chunks_[chunk];
  }

  void absorb(const KeySums& other, int64_t chunk) {
    if (!other.used_[chunk]) return;
    Real* sums = reinterpret_cast<Real*>(&at(chunk));
    const Real* more = reinterpret_cast<const Real*>(&other.chunks_[chunk]);
    for (size_t i = 0; i < sizeof(KeyGradients<Call>) / sizeof(Real); i += Vec<Real>::size()) {
      (Vec<Real>::loadu(sums + i) + Vec<Real>::loadu(more + i)).store(sums + i);
    }
  }

  // Writes a chunk to the caller's tensors, and frees it for another head.
  C10_NOINLINE void write(const Call& call, int64_t kv_head, int64_t chunk) {
    const KeyGradients<Call>& sums = at(chunk);
    const int64_t b = kv_head / call.shape.kv_heads, h = kv_head % call.shape.kv_heads, base = chunk * kChunkKeys;
    for (int key = 0; key < std::min<int64_t>(kChunkKeys, call.shape.kv_len - base); ++key) {
      call.grad_key.row(b, h, base + key).store(sums.of_keys[key], Real(call.shape.scale));
      call.grad_value.row(b, h, base + key).store(sums.of_values[key], Real(1));
    }
    used_[chunk] = false;
  }

 private:
  std::unique_ptr<KeyGradients<Call>[]> chunks_;
  // Not bits: threads set neighbouring ones.
  std::vector<char> used_;
};

struct Sharing {
  int64_t copies, rounds;

  int64_t slices() const { return copies * rounds; }
};

inline Sharing share(const Tiling& tiling, int threads, int64_t chunks, int64_t chunk_bytes) {
  constexpr int64_t kBytesForEachThread = 8 << 20;
  const int64_t heads = tiling.kv_heads();
  if (heads % threads == 0 || heads >= 4 * threads) return {1, 1};
  const int64_t slices = std::min<int64_t>(threads / std::gcd<int64_t>(heads, threads), tiling.per_kv_head());
  const int64_t affordable = std::max<int64_t>(1, threads * kBytesForEachThread / (heads * chunks * chunk_bytes));
  if (slices <= affordable) return {slices, 1};
  return {affordable, std::min(ceil_div(slices, affordable), chunks)};
}

template <class Call>
class Backward {
 public:
  Backward(const Call& call, int threads, Status& status)
      : call_(call),
        status_(status),
        threads_(threads),
        chunks_(ceil_div<int64_t>(call.shape.kv_len, kChunkKeys)),
        tiling_(call, threads > 1 ? 2 * threads : 1, 32),
        sharing_(share(tiling_, threads, chunks_, sizeof(KeyGradients<Call>))),
        tasks_(tiling_.kv_heads() * sharing_.slices()),
        busy_(std::min<int64_t>(threads, tasks_)),
        strips_(ceil_div(tiling_.rows(), kStrip<typename Call::Real>)),
        workers_(allocate<GradientWorker<Call>>(busy_)),
        states_(allocate<QueryState<Call>>((sharing_.rounds > 1 ? tiling_.count() : busy_) * strips_)),
        sums_(sharing_.slices() > 1 ? tiling_.kv_heads() * sharing_.copies : busy_) {
    for (auto& sums : sums_) sums.reserve(chunks_);
    for (int64_t thread = 0; thread < busy_; ++thread) workers_[thread].reserve(call, tiling_, threads, status);
  }

  void run() {
    // Each thread sums its own gradients of captures, so their rounding depends on who gets which task.
    const bool fixed = Call::kDeterministic && Call::kTargets > 0;
    for (int64_t round = 0; round < sharing_.rounds; ++round) {
      run_tasks(threads_, tasks_, fixed, [&](int thread, int64_t task) { run_slice(thread, task, round); });
    }
    if (sharing_.slices() > 1) {
      run_tasks(threads_, tiling_.kv_heads() * chunks_, false, [&](int, int64_t task) {
        const int64_t kv_head = task / chunks_, chunk = task % chunks_;
        KeySums<Call>* copies = &sums_[kv_head * sharing_.copies];
        for (int64_t copy = 1; copy < sharing_.copies; ++copy) copies->absorb(copies[copy], chunk);
        copies->write(call_, kv_head, chunk);
      });
    }
    for (int64_t thread = 0; thread < busy_; ++thread) {
      for (const auto& capture : workers_[thread].captures) capture.close();
    }
  }

 private:
  void run_slice(int thread, int64_t task, int64_t round) {
    const int64_t slices = sharing_.slices(), rounds = sharing_.rounds;
    const int64_t kv_head = task / slices, slice = task % slices, part = (slice + round) % rounds;
    [[maybe_unused]] const typename UnitOf<Call>::Scope scope{};
    GradientWorker<Call>& worker = workers_[thread];
    KeySums<Call>& sums = sums_[slices > 1 ? task / rounds : thread];
    // Tiles are dealt to and fro, which gives every slice the same share of a causal mask.
    const auto dealt = [&](int64_t deal) {
      return kv_head * tiling_.per_kv_head() + deal * slices + (deal % 2 ? slices - 1 - slice : slice);
    };
    for (int64_t deal = 0; dealt(deal) < (kv_head + 1) * tiling_.per_kv_head(); ++deal) {
      worker.jobs.advance(call_, tiling_, dealt(deal), dealt(deal + 1), status_);
      const Job& job = worker.jobs.current;
      if (job.tile.rows == 0) continue;
      worker.start(&states_[(rounds > 1 ? job.index : thread) * strips_]);
      if (round == 0) worker.prepare();
      for (size_t index = 0; index < job.chunks.size(); ++index) {
        const int64_t number = job.chunks[index].base / kChunkKeys;
        if (number % rounds == part) worker.add(index, [&]() -> auto& { return sums.at(number); });
      }
      if (round == rounds - 1) worker.finish();
    }
    if (slices > 1) return;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) sums.write(call_, kv_head, chunk);
  }

  const Call& call_;
  Status& status_;
  const int threads_;
  const int64_t chunks_;
  const Tiling tiling_;
  const Sharing sharing_;
  const int64_t tasks_, busy_, strips_;
  const std::unique_ptr<GradientWorker<Call>[]> workers_;
  const std::unique_ptr<QueryState<Call>[]> states_;
  std::vector<KeySums<Call>> sums_;
};

template <class Call>
void backward(const Call& call, Status& status) {
  // Atomic additions arrive in any order.
  const bool contended =
      std::any_of(call.targets.begin(), call.targets.end(), [](auto& t) { return t.is_contended(); });
  Backward<Call>(call, Call::kDeterministic && contended ? 1 : omp_get_max_threads(), status).run();
}

}  // namespace
}  // namespace flexind::cpu
