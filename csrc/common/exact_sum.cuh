// Sums of float32 values that come out the same in any order of addition.
//
// A value is an integer times a power of two, so it can be added without rounding to a 64-bit
// counter for its range of 16 exponents. Integer atomics commute. A counter takes 2^24 values.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/exact_sum.h"

namespace jax_na {

// Counter `bin` of sum `index` is counters[bin * count + index]. All start at zero.
struct ExactSums {
  unsigned long long* counters;
  uint32_t count;

  static constexpr int kNotFinite = kExactSumBins - 1;

  // Subnormal values count as zero.
  __device__ __forceinline__ void add(uint32_t index, float value) const {
    const uint32_t bits = __float_as_uint(value);
    const bool finite = fabsf(value) < INFINITY;
    // Only the low four bits of the exponent stay, on top of 23, which makes a whole number.
    const float whole = __uint_as_float((bits & 0x87ffffff) + (150 << 23));
    const uint32_t bin = finite ? bits >> 27 & 15 : kNotFinite;
    if (fabsf(value) < FLT_MIN) return;
    atomicAdd(counters + (uint64_t{bin} * count + index), __float2ll_rz(finite ? whole : 1));
  }

  __device__ __forceinline__ float read(uint32_t index) const {
    double total = 0, unit = 0x1p-150;
#pragma unroll
    for (int bin = 0; bin < kNotFinite; ++bin, unit *= 0x1p16) {
      total += static_cast<int64_t>(counters[uint64_t{count} * bin + index]) * unit;
    }
    return counters[uint64_t{count} * kNotFinite + index] ? NAN : static_cast<float>(total);
  }
};

static __global__ void round_sums_kernel(const ExactSums sums, float* out) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < sums.count) out[index] = sums.read(index);
}

// Clears the sums, has `launch` start the kernels that add to them, and rounds them into `out`.
template <typename Launch>
cudaError_t sum_exactly(const ExactSums& sums, float* out, cudaStream_t stream, Launch launch) {
  cudaError_t error =
      cudaMemsetAsync(sums.counters, 0, sizeof(int64_t) * kExactSumBins * sums.count, stream);
  if (!error) error = launch();
  if (error) return error;
  constexpr int kThreads = 128;
  round_sums_kernel<<<(sums.count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(sums, out);
  return cudaGetLastError();
}

}  // namespace jax_na
