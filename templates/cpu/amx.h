// The matrix unit of Intel's server CPUs.
#pragma once

#include "simd.h"

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__) && defined(__AMX_BF16__) && defined(__linux__)
#define FLEXIND_AMX 1

#include <sys/syscall.h>
#include <unistd.h>

namespace flexind::cpu {
namespace {

// Linux grants the tile registers on request. Some kernels and sandboxes refuse.
const bool kAmxGranted = syscall(SYS_arch_prctl, /* ARCH_REQ_XCOMP_PERM */ 0x1023, /* XTILEDATA */ 18) == 0;

// All eight tiles are 16 x 16 words. Other libraries shape them otherwise, so a task sets them up for itself.
struct AmxTiles {
  AmxTiles() {
    struct alignas(64) Config {
      uint8_t palette, unused[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Config kConfig{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    if (kAmxGranted) _tile_loadconfig(&kConfig);
  }

  ~AmxTiles() {
    if (kAmxGranted) _tile_release();
  }
};

// C[16 or 32, 32] = A B, added to what C holds if kAdds. The depth is a multiple of 16 words.
template <int kARow, int kBRow, int kCRow, bool kAdds>
C10_ALWAYS_INLINE void multiply_tiles(const float* a, const float* b, float* c, bool tall, int depth) {
  float* lower = c + 16 * kCRow;
  // GCC's tile loads do not declare that they read memory.
  asm volatile("" ::: "memory");
  if (kAdds) {
    _tile_loadd(0, c, kCRow * 4);
    _tile_loadd(1, c + 16, kCRow * 4);
  } else {
    _tile_zero(0);
    _tile_zero(1);
  }
  if (kAdds && tall) {
    _tile_loadd(2, lower, kCRow * 4);
    _tile_loadd(3, lower + 16, kCRow * 4);
  } else {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int step = 0; step < depth; step += 16, a += 16, b += 16 * kBRow) {
    _tile_loadd(4, a, kARow * 4);
    _tile_loadd(6, b, kBRow * 4);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + 16, kBRow * 4);
    _tile_dpbf16ps(1, 4, 7);
    if (!tall) continue;
    _tile_loadd(5, a + 16 * kARow, kARow * 4);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, c, kCRow * 4);
  _tile_stored(1, c + 16, kCRow * 4);
  if (!tall) return;
  _tile_stored(2, lower, kCRow * 4);
  _tile_stored(3, lower + 16, kCRow * 4);
}

}  // namespace
}  // namespace flexind::cpu
#endif
