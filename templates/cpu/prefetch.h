// Fetches rows into the cache before they are needed.
#pragma once

#include <c10/macros/Macros.h>

namespace flexind::cpu {
namespace {

constexpr int kCacheLine = 64;

C10_ALWAYS_INLINE void prefetch_line([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 2);
#endif
}

// Models keep a head's rows far apart, where the hardware does not look, and a burst of prefetches stalls as loads do.
// So rows queue here, and the products fetch a few lines between their blocks.
class Prefetcher {
 public:
  void clear() { first_ = end_ = 0; }

  template <class Row>
  void push(Row row) {
    if (Row::kDenseBytes > 0 && end_ - first_ < kCapacity) {
      const char* begin = reinterpret_cast<const char*>(row.data);
      rows_[end_++ % kCapacity] = {begin, begin + Row::kDenseBytes};
    }
  }

  C10_ALWAYS_INLINE void step() {
    if (first_ != end_) fetch();
  }

 private:
  static constexpr unsigned kCapacity = 1024;
  static constexpr int kLinesAtOnce = 8;

  C10_NOINLINE void fetch() {
    for (int lines = 0; lines < kLinesAtOnce && first_ != end_; ++first_) {
      const Bytes row = rows_[first_ % kCapacity];
      for (const char* line = row.begin; line < row.end; line += kCacheLine, ++lines) prefetch_line(line);
    }
  }

  struct Bytes {
    const char *begin, *end;
  };

  unsigned first_ = 0, end_ = 0;
  Bytes rows_[kCapacity];
};

}  // namespace
}  // namespace flexind::cpu
