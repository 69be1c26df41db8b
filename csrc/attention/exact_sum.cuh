// Sums of float32 values that come out the same in any order of addition.
//
// A value is an integer times a power of two, so it can be added without rounding to a 64-bit
// counter for its range of 16 exponents. Integer atomics commute. A counter takes 2^24 values.
#pragma once

namespace jax_na::attention {

constexpr int kNotFiniteBin = kExactSumBins - 1;

// Subnormal values count as zero. Where a counter may get more values, `shrink` is a power of two
// below 1, which rounds their lowest bits away. The sum is then that much smaller.
__device__ __forceinline__ void add_exactly(const ExactSums& sums, uint32_t index, float value,
                                            float shrink = 1) {
  const uint32_t bits = __float_as_uint(value);
  const bool finite = fabsf(value) < INFINITY;
  // Only the low four bits of the exponent stay, on top of 23, which makes a whole number.
  const float whole = __uint_as_float((bits & 0x87ffffff) + (150 << 23));
  const uint32_t bin = finite ? bits >> 27 & 15 : kNotFiniteBin;
  if (fabsf(value) < FLT_MIN) return;
  atomicAdd(sums.counters + (uint64_t{bin} * sums.count + index),
            __float2ll_rn(finite ? whole * shrink : 1));
}

__device__ __forceinline__ float read_sum(const ExactSums& sums, uint32_t index) {
  double total = 0, unit = 0x1p-150;
#pragma unroll
  for (int bin = 0; bin < kNotFiniteBin; ++bin, unit *= 0x1p16) {
    total += static_cast<int64_t>(sums.counters[uint64_t{sums.count} * bin + index]) * unit;
  }
  return sums.counters[uint64_t{sums.count} * kNotFiniteBin + index] ? NAN
                                                                     : static_cast<float>(total);
}

}  // namespace jax_na::attention
