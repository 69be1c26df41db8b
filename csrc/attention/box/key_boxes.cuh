// What the passes whose columns are keys have in common. The boxes that cover a tile's windows are
// followed by those of the additional keys.
#pragma once

#include "attention/box/launch.cuh"
#include "attention/box/masks.cuh"
#include "attention/box/rpb.cuh"

namespace jax_na::attention::box {

// With two kSources, each box takes two stages: its tangents follow it.
template <int kDim, int kRowArrays, bool kRpb, int kSources = 1>
struct KeyBoxes {
  static constexpr int kStages = kDim <= 64 ? 4 : 2, kProducerRegisters = 40;
  using Memory = Pipeline<kDim, kRowArrays, kKeysInBox, kStages, kRpb>;
  enum { kKey, kValue };

  struct Shared {
    MaskWords<kKeysInBox> words;
    BoxBias bias[kRpb ? kStages : 1];
    // The key mask of each box, for each lane of a quad. One consumer releases a stage for its
    // whole warpgroup, so this ring is twice as long.
    ColumnMask columns[2 * kStages][4];
  };

  __device__ __forceinline__ static int box_count(const Inputs& inputs, const Tile& tile) {
    return tile.box_count() + (inputs.additional.count + kKeysInBox - 1) / kKeysInBox;
  }

  template <typename Arrays>
  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const Arrays& arrays, const Maps& maps,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    int uses = 0;
    fill_ring(schedule, inputs, arrays, maps, tile, pipeline, shared, 0, uses);
  }

  // Takes all boxes through the ring, after the `earlier` ones. `uses` is for load_box_in_part().
  template <typename Arrays>
  __device__ __forceinline__ static void fill_ring(const Schedule& schedule, const Inputs& inputs,
                                                   const Arrays& arrays, const Maps& maps,
                                                   const Tile& tile, const Memory& pipeline,
                                                   Shared& shared, int earlier, int& uses) {
    const Plan& plan = schedule.plan;
    const int kv_head = blockIdx.y / (inputs.heads / inputs.kv_heads);
    if (warp_index() >= kStages) return;
    const int first_array = warp_index() % kSources * 2;
    const float* rpb = inputs.rpb;
    if constexpr (kSources == 2) rpb = first_array ? arrays.given.rpb : rpb;
    int n = earlier + Memory::stage_of(warp_index() - earlier);
    for (; n - earlier < kSources * tile.box_count(); n += kStages) {
      const int3 corner = tile.box_corner(plan, (n - earlier) / kSources);
      const uint32_t hidden = find_hidden(plan, inputs.score.key_codes, tile, corner);
      int3 place = Tile::own_piece(plan, corner);
      const bool none_seen = __all_sync(kAllLanes, hidden == 15);
      const bool in_part = __any_sync(kAllLanes, hidden) && !none_seen;
      if (none_seen) place.x = -kKeysInBox;  // where the copy engine gives zeros

      const auto load = [&](int array) {
        const auto from = on_the_grid<kDim>(plan, tile, maps, first_array + array, kv_head, place);
        if (in_part) {
          pipeline.load_box_in_part(n, array, from, hidden, uses);
        } else {
          pipeline.load_box(n, array, from);
        }
      };
      fill_stage(pipeline, shared, n, 0, hidden, load, [&](BoxBias& bias) {
        if (kSources == 2 && !rpb) return bias.clear(plan.rpb);
        bias.fetch(plan.rpb, rpb + first_entry(plan, inputs, blockIdx.y),
                   corner_entry(plan.rpb, tile, corner));
      });
    }
    for (; n - earlier < kSources * box_count(inputs, tile); n += kStages) {
      const int first = ((n - earlier) / kSources - tile.box_count()) * kKeysInBox;
      const auto load = [&](int array) {
        pipeline.load_box(n, array,
                          {maps.additional[first_array + array], kv_head * kDim, {first, 0, 0}, 1});
      };
      fill_stage(pipeline, shared, n, ~0u, find_hidden(inputs.additional, first), load,
                 [&](BoxBias& bias) { bias.clear(plan.rpb); });
    }
  }

  // For a consumer. Also applies the key mask.
  __device__ __forceinline__ static void wait_for_keys(const Memory& pipeline, const Shared& shared,
                                                       uint32_t n, Masks<kKeysInBox>& masks) {
    pipeline.wait_for_box(n, kKey);
    masks.amend(shared.columns[n % (2 * kStages)][lane_index() % 4]);
  }

 private:
  template <typename Load, typename FillBias>
  __device__ __forceinline__ static void fill_stage(const Memory& pipeline, Shared& shared, int n,
                                                    uint32_t in_every_window, uint32_t hidden,
                                                    Load load, FillBias fill_bias) {
    pipeline.wait_for_room(n, kKey);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t visible = __ballot_sync(kAllLanes, ~hidden >> t & 1);
      if (lane_index() == 0) shared.columns[n % (2 * kStages)][t] = {in_every_window, visible};
    }
    load(kKey);
    if constexpr (kRpb) {
      fill_bias(shared.bias[warp_index()]);
      pipeline.finish_extras(n);
    }
    pipeline.wait_for_room(n, kValue);
    load(kValue);
  }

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

  // The same for the box of additional keys that starts at `first`.
  __device__ __forceinline__ static uint32_t find_hidden(const AdditionalKeys& keys, int first) {
    uint32_t hidden = 0;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int key = first + own_column(t);
      if (key >= keys.count || (keys.codes && !__ldg(keys.codes + blockIdx.z * keys.count + key)))
        hidden |= 1 << t;
    }
    return hidden;
  }
};

// Launches a pass of one source, whose rows come from these arrays.
template <template <typename, int, bool> class Pass, typename Arrays>
cudaError_t launch_over_keys(const Schedule& schedule, const Inputs& in, const Arrays& arrays,
                             std::initializer_list<Vectors> rows, cudaStream_t stream) {
  return launch<Pass>(schedule, in, arrays,
                      {{in.heads, rows},
                       {in.kv_heads, {in.key, in.value}},
                       {in.kv_heads, {in.additional.key, in.additional.value}}},
                      stream);
}

}  // namespace jax_na::attention::box
