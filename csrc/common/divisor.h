// Division by a number that the host knows, as one multiplication on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_na {

struct Divisor {
  uint32_t by, multiplier, shift;

  static Divisor of(uint32_t by) {
    uint32_t shift = 0;
    while (uint64_t{1} << shift < by) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - by;
    return {by, static_cast<uint32_t>((excess << 32) / by + 1), shift};
  }

  // Returns the remainder, and leaves the quotient in `number`, which must be below 2^31.
  __host__ __device__ uint32_t take_from(uint32_t& number) const {
    const uint32_t high = uint64_t{number} * multiplier >> 32, whole = number;
    number = (high + whole) >> shift;
    return whole - number * by;
  }

  __host__ __device__ uint32_t quotient(uint32_t number) const {
    take_from(number);
    return number;
  }
};

}  // namespace jax_na
