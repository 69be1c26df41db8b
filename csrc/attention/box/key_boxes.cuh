// What the passes whose columns are keys have in common. The boxes that cover a tile's windows are
// followed by those of the additional keys.
#pragma once

#include "attention/box/kernel.cuh"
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
    // This ring is twice as long, so that a box's entries are on their way before it has room.
    BoxBias bias[kRpb ? 2 * kStages : 1];
    // The key mask of each box, for each lane of a quad. One consumer releases a stage for its
    // whole warpgroup, so this ring is twice as long too.
    ColumnMask columns[2 * kStages][4];
  };

  __device__ __forceinline__ static int stage_count(const Schedule& schedule, const Tile& tile) {
    return kSources * (tile.box_count() + schedule.additional_boxes);
  }

  __device__ __forceinline__ static uint32_t failed_turns(const Shared&, int) { return 0; }

  template <typename Arrays>
  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const Arrays& arrays, const Maps& maps,
                                                 const Tile& tile, Memory& pipeline,
                                                 Shared& shared) {
    const Plan& plan = schedule.plan;
    const int kv_head = tile.head / (inputs.heads / inputs.kv_heads);
    if (warp_index() >= kStages) return;
    const int first_array = warp_index() % kSources * 2;
    const float* rpb = inputs.rpb;
    if constexpr (kSources == 2) rpb = first_array ? arrays.given.rpb : rpb;
    int n = pipeline.first_own_box();
    const int boxes = kSources * tile.box_count();
    // A box's mask is read while the warp waits for room for the values before, not in its own
    // time.
    uint32_t next_hidden = 0;
    const auto read_mask = [&](int box) {
      if (inputs.score.key_codes && box < boxes)
        next_hidden = find_hidden(schedule, inputs.score.key_codes, tile,
                                  tile.box_corner(plan, box / kSources));
    };
    read_mask(n);
    for (; n < boxes; n += kStages) {
      const int3 corner = tile.box_corner(plan, n / kSources);
      const uint32_t hidden = next_hidden;
      int3 place = Tile::own_piece(plan, corner);
      const bool none_seen = __all_sync(kAllLanes, hidden == 15);
      const bool in_part = __any_sync(kAllLanes, hidden) && !none_seen;
      if (none_seen) place.x = -kKeysInBox;  // where the copy engine gives zeros

      const auto load = [&](int array) {
        const auto from = on_the_grid<kDim>(plan, tile, maps, first_array + array, kv_head, place);
        if (in_part) {
          pipeline.load_box_in_part(n, array, from, hidden);
        } else {
          pipeline.load_box(n, array, from);
        }
      };
      load_keys(pipeline, shared, n, 0, hidden, load, [&](BoxBias& bias) {
        if (kSources == 2 && !rpb) return bias.clear(plan.rpb);
        bias.fetch(plan.rpb, rpb + first_entry(plan, inputs, tile, tile.head),
                   corner_entry(plan.rpb, tile, corner));
      });
      read_mask(n + kStages);
      pipeline.wait_for_room(n, kValue);
      load(kValue);
    }
    for (; n < stage_count(schedule, tile); n += kStages) {
      const int first = (n / kSources - tile.box_count()) * schedule.box_columns;
      const auto load = [&](int array) {
        pipeline.load_box(n, array,
                          {maps.additional[first_array + array],
                           kv_head * kDim,
                           {first, 0, 0},
                           1,
                           int(tile.batch)});
      };
      load_keys(pipeline, shared, n, ~0u, find_hidden(schedule, inputs.additional, tile, first),
                load, [&](BoxBias& bias) { bias.clear(plan.rpb); });
      pipeline.wait_for_room(n, kValue);
      load(kValue);
    }
  }

  // The key of a visible column, which is counted through the tile's boxes.
  __device__ __forceinline__ static KeyPlace locate(const Schedule& schedule, const Inputs& inputs,
                                                    const Tile& tile, uint32_t column) {
    const int kv_head = tile.head / (inputs.heads / inputs.kv_heads);
    const int box = column / kKeysInBox, in_box = column % kKeysInBox;
    if (box < tile.box_count()) {
      const int token = tile.column_token(schedule, tile.box_corner(schedule.plan, box), in_box);
      return place_in(inputs.key, token, kv_head);
    }
    const int key = (box - tile.box_count()) * schedule.box_columns + in_box;
    return place_in(inputs.additional.key, tile.batch * inputs.additional.count + key, kv_head);
  }

  // A consumer's view of Shared::columns.
  class KeyMasks {
   public:
    __device__ __forceinline__ explicit KeyMasks(const Shared& shared)
        : own_(keep(shared_address(&shared.columns[0][lane_index() % 4]))) {}

    // Once the keys of box n have arrived.
    __device__ __forceinline__ ColumnMask of(const Memory& pipeline, uint32_t n) const {
      const uint2 words =
          load_shared_pair(own_ + pipeline.long_stage_of(n) * sizeof(ColumnMask[4]));
      return {words.x, words.y};
    }

   private:
    const uint32_t own_;
  };

 private:
  template <typename Load, typename FillBias>
  __device__ __forceinline__ static void load_keys(const Memory& pipeline, Shared& shared, int n,
                                                   uint32_t in_every_window, uint32_t hidden,
                                                   Load load, FillBias fill_bias) {
    if constexpr (kRpb) fill_bias(shared.bias[pipeline.long_stage_of(n)]);
    pipeline.wait_for_room(n, kKey);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t visible = __ballot_sync(kAllLanes, ~hidden >> t & 1);
      if (lane_index() == 0)
        shared.columns[pipeline.long_stage_of(n)][t] = {in_every_window, visible};
    }
    load(kKey);
    if constexpr (kRpb) pipeline.finish_extras(n);
  }

  // A bit for each of this lane's own columns.
  __device__ __forceinline__ static uint32_t find_hidden(const Schedule& schedule,
                                                         const uint32_t* codes, const Tile& tile,
                                                         int3 corner) {
    uint32_t hidden = 0;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int token = tile.column_token(schedule, corner, own_column(t));
      hidden |= uint32_t{token >= 0 && __ldg(codes + token) == 0} << t;
    }
    return hidden;
  }

  // The same for the box of additional keys that starts at `first`.
  __device__ __forceinline__ static uint32_t find_hidden(const Schedule& schedule,
                                                         const AdditionalKeys& keys,
                                                         const Tile& tile, int first) {
    const int end = min(keys.count, first + schedule.box_columns);
    uint32_t hidden = 0;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int key = first + own_column(t);
      if (key >= end || (keys.codes && !__ldg(keys.codes + tile.batch * keys.count + key)))
        hidden |= 1 << t;
    }
    return hidden;
  }
};

}  // namespace jax_na::attention::box
