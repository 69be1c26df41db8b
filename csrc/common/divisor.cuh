// Division by a number that the host knows, as one multiplication.
#pragma once

namespace jax_na {

// Returns the remainder, and leaves the quotient in `number`, which must be below 2^31.
__device__ __forceinline__ uint32_t divide(uint32_t& number, const Divisor& divisor) {
  const uint32_t high = uint64_t{number} * divisor.multiplier >> 32, whole = number;
  number = (high + whole) >> divisor.shift;
  return whole - number * divisor.by;
}

__device__ __forceinline__ uint32_t quotient(uint32_t number, const Divisor& divisor) {
  divide(number, divisor);
  return number;
}

}  // namespace jax_na
