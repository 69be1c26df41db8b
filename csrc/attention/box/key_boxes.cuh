// What the two passes whose columns are keys have in common.
#pragma once

#include "attention/box/launch.cuh"
#include "attention/box/masks.cuh"
#include "attention/box/rpb.cuh"

namespace jax_na::attention::box {

template <int kDim, int kRowArrays, bool kRpb>
struct KeyBoxes {
  static constexpr int kStages = kDim <= 64 ? 4 : 2, kProducerRegisters = 40;
  using Memory = Pipeline<kDim, kRowArrays, kKeysInBox, kStages, kRpb>;
  enum { kKey, kValue };

  struct Shared {
    MaskWords<kKeysInBox> words;
    BoxBias bias[kRpb ? kStages : 1];
    // The key mask of each box, for each lane of a quad. One consumer releases a stage for its
    // whole warpgroup, so this ring is twice as long.
    uint32_t visible[2 * kStages][4];
  };

  template <typename Arrays>
  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const Arrays&, const Maps& maps, const Tile& tile,
                                                 const Memory& pipeline, Shared& shared) {
    const Plan& plan = schedule.plan;
    const int kv_head = blockIdx.y / (inputs.heads / inputs.kv_heads);
    if (warp_index() >= kStages) return;
    int uses = 0;
    for (int n = warp_index(); n < tile.box_count(); n += kStages) {
      const int3 corner = tile.box_corner(plan, n);
      const uint32_t hidden = find_hidden(plan, inputs.score.key_codes, tile, corner);
      int3 place = Tile::own_piece(plan, corner);
      const bool none_seen = __all_sync(kAllLanes, hidden == 15);
      const bool in_part = __any_sync(kAllLanes, hidden) && !none_seen;
      if (none_seen) place.x = -kKeysInBox;  // where the copy engine gives zeros

      const auto load = [&](int array) {
        if (in_part) {
          pipeline.load_box_in_part(n, array, plan, tile, maps, kv_head, place, hidden, uses);
        } else {
          pipeline.load_box(n, array, plan, tile, maps, kv_head, place);
        }
      };
      pipeline.wait_for_room(n, kKey);
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const uint32_t word = __ballot_sync(kAllLanes, ~hidden >> t & 1);
        if (lane_index() == 0) shared.visible[n % (2 * kStages)][t] = word;
      }
      load(kKey);
      if constexpr (kRpb) {
        shared.bias[warp_index()].fetch(plan.rpb,
                                        inputs.rpb + first_entry(plan, inputs, blockIdx.y),
                                        corner_entry(plan.rpb, tile, corner));
        pipeline.finish_extras(n);
      }
      pipeline.wait_for_room(n, kValue);
      load(kValue);
    }
  }

  // For a consumer. Also applies the key mask.
  __device__ __forceinline__ static void wait_for_keys(const Memory& pipeline, const Shared& shared,
                                                       uint32_t n, Masks<kKeysInBox>& masks) {
    pipeline.wait_for_box(n, kKey);
    masks.hide_columns(shared.visible[n % (2 * kStages)][lane_index() % 4]);
  }

 private:
  // A bit for each of this lane's own columns.
  __device__ __forceinline__ static uint32_t find_hidden(const Plan& plan, const uint32_t* codes,
                                                         const Tile& tile, int3 corner) {
    uint32_t hidden = 0;
    if (!codes) return hidden;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int token = tile.column_token(plan, corner, own_column(t));
      hidden |= uint32_t{token >= 0 && __ldg(codes + token) == 0} << t;
    }
    return hidden;
  }
};

}  // namespace jax_na::attention::box
