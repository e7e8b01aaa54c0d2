// Parallel loops, and errors that get out of them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>

#if defined(__SSE__) || defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace flexind::cpu {
namespace {

// Null until a thread reports an error. An exception must not leave a parallel region.
using Status = std::atomic<const char*>;

constexpr char kOutOfMemory[] = "out of memory for the attention kernel's buffers";

// Weights near the bottom of a softmax's range yield denormals, each of which costs some x86 cores 150 cycles.
struct FlushDenormals {
#if defined(__SSE__) || defined(_M_X64)
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

// Calls run(thread, task) for each task. With `fixed`, a thread gets the same tasks every time. Otherwise it claims
// runs of them, as neighbours share keys, and the runs shrink so that all threads end together.
template <class Run>
void run_tasks(int threads, int64_t tasks, bool fixed, const Run& run) {
  std::atomic<int64_t> claimed{0};
#pragma omp parallel num_threads(threads) if (threads > 1 && tasks > 1)
  {
    [[maybe_unused]] const FlushDenormals flush;
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    // Threads past the number of tasks stay idle, and need no buffers.
    for (int64_t turn = thread; thread < tasks; turn += team) {
      const int64_t count = fixed ? 1 : std::max<int64_t>(1, (tasks - claimed) / (4 * team));
      const int64_t first = fixed ? turn : claimed.fetch_add(count);
      if (first >= tasks) break;
      for (int64_t task = first; task < std::min(first + count, tasks); ++task) run(thread, task);
    }
  }
}

// Not initialised, so that pages which nobody uses are never touched.
template <class T>
std::unique_ptr<T[]> allocate(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

// A kernel's result: null, or the message of its error.
template <class Call>
const char* report(void (*kernel)(const Call&, Status&), const Call& call) {
  Status status{nullptr};
  try {
    kernel(call, status);
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
  return status;
}

}  // namespace
}  // namespace flexind::cpu
