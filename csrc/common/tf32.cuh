// Fragments of float32 on the tensor cores: the counterparts of the 16-bit functions of
// fragments.cuh.
//
// A sum over 32 channels keeps channel 8 t + 4 i + j in lane 4 g + t, at[j][2 * half + i], so that
// vectors are read and results written 16 bytes at a time.
#pragma once

#include "common/ptx.cuh"

namespace jax_na {

// The tensor cores cut off 13 bits. This factor makes that a rounding without bias, and keeps NaN.
constexpr float kNudge = 1 + 0x1.7p-12f;

__device__ __forceinline__ uint32_t nudge(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) * kNudge);
}

__device__ __forceinline__ uint32_t remainder_of(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000u));
}

// The value that a TF32 product takes for a left factor.
__device__ __forceinline__ float as_factor(float x) {
  return __uint_as_float(nudge(__float_as_uint(x)) & 0xffffe000u);
}

// Prepares a left factor, once for all its products.
template <typename T>
__device__ __forceinline__ uint32_t prepare_factor(uint32_t bits) {
  return std::is_same_v<T, Tf32> ? nudge(bits) : bits;
}

// c += a b, with a 16 x 8 and prepared, and b 8 x 8.
template <typename T>
__device__ __forceinline__ void mma_float(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                          uint32_t b1) {
  if constexpr (std::is_same_v<T, Tf32>) {
    mma_tf32(c, a, nudge(b0), nudge(b1));
  } else {
    // The tensor cores also truncate their sums, so long ones are added up outside them.
    float part[4] = {};
    mma_tf32(part, {remainder_of(a[0]), remainder_of(a[1]), remainder_of(a[2]), remainder_of(a[3])},
             b0, b1);
    mma_tf32(part, a, remainder_of(b0), remainder_of(b1));
    mma_tf32(part, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += part[i];
  }
}

// The first 16 lanes each hold a word of one column. Returns that of column 8 n + 2 t + i.
__device__ __forceinline__ uint32_t of_own_column(uint32_t by_lane, int n, int i) {
  return __shfl_sync(kAllLanes, by_lane, 8 * n + lane_index() % 4 * 2 + i);
}

// Calls act(n, fragment, b0, b1) with the right factors of a weighted sum of 16 vectors. The
// products take a lane's two columns of weights as depths t and t + 4.
template <int kFragments, typename Action>
__device__ __forceinline__ void for_each_float_factor(uint32_t vectors, Action act) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const uint32_t own = lane_index() / 4 * 16;
    const uint32_t even = of_own_column(vectors, n, 0), odd = of_own_column(vectors, n, 1);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; fragment += 4) {
      float b0[4], b1[4];
      load_shared(b0, even + own + 32 * fragment);
      load_shared(b1, odd + own + 32 * fragment);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        act(n, fragment + j, __float_as_uint(b0[j]), __float_as_uint(b1[j]));
    }
  }
}

template <int kFragments>
__device__ __forceinline__ void store_floats(const float (&sum)[kFragments][4], int half,
                                             float factor, uint4* row, int units) {
  const int own = lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kFragments / 2; ++i) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      words[j] = __float_as_uint(sum[i / 2 * 4 + j][2 * half + i % 2] * factor);
    const int unit = own + i / 2 * 8 + i % 2;
    store_if(unit < units, row + unit, words);
  }
}

}  // namespace jax_na
