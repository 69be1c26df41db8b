// Widens float8_e4m3fn exactly, on any card.
#pragma once

#include "common/ptx.cuh"

namespace jax_na {

// Takes one half of a word. Its bits move to their places in T, and a product corrects the
// exponent.
template <typename T>
__device__ __forceinline__ uint32_t widen_two_float8(uint32_t four, int half) {
  uint32_t signed_bytes, wide;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(signed_bytes)
      : "r"(four), "r"(0), "r"(half ? 0xb3a2 : 0x9180));
  if constexpr (std::is_same_v<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(wide)
        : "r"(signed_bytes << 7 & 0xbf80bf80), "r"(0x5c005c00), "r"(0x80008000));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(wide)
        : "r"(signed_bytes << 4 & 0x87f087f0), "r"(0x7b807b80), "r"(0x80008000));
  }
  return wide;
}

// Takes sixteen numbers. A NaN among them becomes one in the first.
template <typename T>
__device__ __forceinline__ void widen_float8(uint4 (&wide)[sizeof(T)], uint4 narrow) {
  const uint32_t words[4] = {narrow.x, narrow.y, narrow.z, narrow.w};
  uint32_t pairs[8], carries = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) pairs[i] = widen_two_float8<T>(words[i / 2], i % 2);
#pragma unroll
  for (const uint32_t word : words) carries |= (word & 0x7f7f7f7f) + 0x01010101;
  if (carries & 0x80808080) pairs[0] |= 0x7fff;
#pragma unroll
  for (int n = 0; n < sizeof(T); ++n) {
    const uint32_t* own = pairs + 8 / sizeof(T) * n;
    if constexpr (sizeof(T) == 2) {
      wide[n] = {own[0], own[1], own[2], own[3]};
    } else {
      wide[n] = {own[0] << 16, own[0] & 0xffff0000, own[1] << 16, own[1] & 0xffff0000};
    }
  }
}

}  // namespace jax_na
