// What the two passes whose columns are keys have in common.
#pragma once

#include "neighborhood/box/launch.cuh"
#include "neighborhood/box/table.cuh"

namespace jax_na::neighborhood::box {

template <int kDim, int kRowArrays, bool kTable>
struct KeyBoxes {
  static constexpr int kStages = kDim <= 64 ? 4 : 2, kProducerRegisters = 40;
  using Memory = Pipeline<kDim, kRowArrays, kKeysInBox, kStages, kTable>;
  enum { kKey, kValue };

  struct Shared {
    MaskWords<kKeysInBox> words;
    BoxBias bias[kTable ? kStages : 1];
  };

  template <typename Arrays>
  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const Arrays&, const Maps& maps, const Tile& tile,
                                                 const Memory& pipeline, Shared& shared) {
    const Plan& plan = schedule.plan;
    const int kv_head = blockIdx.y / (inputs.heads / inputs.kv_heads);
    if (warp_index() >= kStages) return;
    for (int n = warp_index(); n < tile.box_count(); n += kStages) {
      const int3 corner = tile.box_corner(plan, n);
      pipeline.load_box(n, kKey, plan, tile, maps, kv_head, corner);
      if constexpr (kTable) {
        shared.bias[warp_index()].fetch(plan.table,
                                        inputs.table + first_entry(plan, inputs, blockIdx.y),
                                        corner_entry(plan.table, tile, corner));
        pipeline.finish_extras(n);
      }
      pipeline.load_box(n, kValue, plan, tile, maps, kv_head, corner);
    }
  }
};

}  // namespace jax_na::neighborhood::box
