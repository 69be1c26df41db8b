// The tiles that one block takes in turn. Its producers fetch each tile's first boxes while its
// consumers finish the one before.
#pragma once

#include "attention/box/geometry.cuh"

namespace jax_na::attention::box {

class Turns {
 public:
  __device__ __forceinline__ explicit Turns(const Schedule& schedule)
      : left_(blockIdx.x < schedule.long_blocks ? (1 << schedule.turns) - 1 : 1) {}

  __device__ __forceinline__ int number() const { return __ffs(left_) - 1; }

  __device__ __forceinline__ Tile tile(const Schedule& schedule) const {
    return {schedule, tile_in(schedule, number())};
  }

  __device__ __forceinline__ bool is_second_try() const { return left_ >> kMostTurns; }

  // Tells whether there is another. After the last, failed() gives a bit for each turn that comes
  // again.
  template <typename Failed>
  __device__ __forceinline__ bool advance(Failed failed) {
    const int taken = number() + 1;
    left_ &= left_ - 1;
    if (!left_) left_ = uniform(failed(taken)) | 1 << kMostTurns;
    return left_ != 1 << kMostTurns;
  }

 private:
  __device__ __forceinline__ static uint32_t tile_in(const Schedule& schedule, int turn) {
    if (blockIdx.x >= schedule.long_blocks)
      return blockIdx.x + schedule.long_blocks * (schedule.turns - 1);
    uint32_t wave = blockIdx.x;
    const uint32_t place = divide(wave, schedule.processors);
    return (wave * schedule.turns + turn) * schedule.processors.by + place;
  }

  uint32_t left_;  // a bit for each turn, and one more in the second try
};

}  // namespace jax_na::attention::box
