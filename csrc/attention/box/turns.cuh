// The tiles that one block takes in turn. Its producers fetch each tile's first boxes while its
// consumers finish the one before.
#pragma once

#include <algorithm>

#include "attention/box/geometry.cuh"

namespace jax_na::attention::box {

constexpr int kMostTurns = 8;  // more would gain little

// Shares out the schedule's tiles, and gives the number of blocks. Tiles differ in their boxes, so
// no block takes more than a quarter of a processor's share, and the last blocks take one tile
// each.
inline uint32_t deal_tiles(Schedule& schedule, uint32_t tiles, uint32_t processors,
                           uint32_t most_turns) {
  const uint32_t rounds = tiles / processors, turns = std::clamp(rounds / 4, 1u, most_turns);
  schedule.processors = Divisor::of(processors);
  schedule.turns = turns;
  const uint32_t single = std::max<uint32_t>(turns / 2, schedule.plan.single_rounds);
  schedule.long_blocks = (rounds - std::min(single, rounds)) / turns * processors;
  return tiles - schedule.long_blocks * (turns - 1);
}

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
    const uint32_t place = schedule.processors.take_from(wave);
    return (wave * schedule.turns + turn) * schedule.processors.by + place;
  }

  uint32_t left_;  // a bit for each turn, and one more in the second try
};

}  // namespace jax_na::attention::box
