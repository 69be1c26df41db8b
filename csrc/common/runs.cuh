// A few consecutive elements of any type, moved with one instruction and used as floats.
#pragma once

#include "common/ptx.cuh"

namespace jax_na {

template <typename T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Run {
  uint32_t words[kCount * sizeof(T) / 4];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = widen_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  // Element i is make(i), rounded.
  template <typename Make>
  __device__ __forceinline__ static Run of(Make make) {
    Run run;
#pragma unroll
    for (int n = 0; n < sizeof(Run) / 4; ++n) {
      if constexpr (sizeof(T) == 4) {
        run.words[n] = __float_as_uint(make(n));
      } else {
        run.words[n] = round_pair<T>(make(2 * n), make(2 * n + 1));
      }
    }
    return run;
  }
};

// The elements of a unit of 16 bytes.
template <typename T>
__device__ __forceinline__ Run<T, 16 / sizeof(T)> elements_of(const uint4& unit) {
  return {{unit.x, unit.y, unit.z, unit.w}};
}

}  // namespace jax_na
