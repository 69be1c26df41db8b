// What every box kernel does around its pass.
#pragma once

#include "attention/box/masks.cuh"
#include "attention/box/pipeline.cuh"
#include "attention/box/turns.cuh"
#include "attention/score.cuh"

namespace jax_na::attention::box {

// A pass has the types `Memory`, its Pipeline, and `Shared`, and the functions produce() and
// consume(). If a block takes several tiles, it has stage_count() and failed_turns() too.
template <typename Pass>
constexpr int kSharedBytes = sizeof(typename Pass::Shared) + Pass::Memory::kBytes;

template <typename Pass, typename Arrays>
__device__ __forceinline__ void run_pass(const Schedule& schedule, const Inputs& inputs,
                                         const Arrays& arrays, const Maps& maps) {
  extern __shared__ __align__(128) uint4 memory[];
  __shared__ typename Pass::Memory::Barriers barriers;
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  typename Pass::Memory pipeline(schedule, &shared + 1, barriers);
  const auto for_each_tile = [&](auto act) {
    Turns turns(schedule);
    if constexpr (kTurns == 1) {
      act(turns, Tile(schedule, blockIdx.x));
    } else {
      do {
        const Tile tile = turns.tile(schedule);
        act(turns, tile);
        pipeline.advance(Pass::stage_count(schedule, tile));
      } while (turns.advance([&](int taken) { return Pass::failed_turns(shared, taken); }));
    }
  };
  // Each warpgroup starts with 168 registers a thread; these move to where the accumulators are.
  if (is_producer()) {
    shrink_registers<Pass::kProducerRegisters>();
    for_each_tile([&](const Turns&, const Tile& tile) {
      if (threadIdx.x == 96) pipeline.load_rows(schedule.plan, tile, maps);
      __syncwarp();
      Pass::produce(schedule, inputs, arrays, maps, tile, pipeline, shared);
    });
  } else {
    grow_registers<(3 * 168 - Pass::kProducerRegisters) / 2>();
    write_words(schedule, shared.words);
    for_each_tile([&](const Turns& turns, const Tile& tile) {
      Pass::consume(schedule, inputs, arrays, turns, tile, pipeline, shared);
    });
  }
}

}  // namespace jax_na::attention::box
