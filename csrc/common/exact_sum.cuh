// Sums of float32 values that come out the same in any order of addition.
//
// A value is an integer times a power of two, so it can be added without rounding to a 64-bit
// counter for its range of 16 exponents. Integer atomics commute. A counter takes 2^24 values.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/exact_sum.h"

namespace jax_na {

// Counter `bin` of sum `index` is counters[bin * count + index]. All start at zero.
struct ExactSums {
  unsigned long long* counters;
  int64_t count;

  static constexpr int kNotFinite = kExactSumBins - 1;

  __device__ __forceinline__ void add(int64_t index, float value) const {
    const uint32_t bits = __float_as_uint(value);
    const int field = bits >> 23 & 255;
    const int exponent = max(field, 1);
    const int64_t size = int64_t{(bits & 0x7fffff) | (field ? 0x800000 : 0)} << exponent % 16;
    if (field == 255) {
      atomicOr(counters + kNotFinite * count + index, 1ull);
    } else {
      atomicAdd(counters + exponent / 16 * count + index,
                static_cast<unsigned long long>(bits >> 31 ? -size : size));
    }
  }

  __device__ __forceinline__ float read(int64_t index) const {
    double total = 0, unit = 0x1p-150;
#pragma unroll
    for (int bin = 0; bin < kNotFinite; ++bin, unit *= 0x1p16) {
      total += static_cast<int64_t>(counters[bin * count + index]) * unit;
    }
    return counters[kNotFinite * count + index] ? NAN : static_cast<float>(total);
  }
};

}  // namespace jax_na
