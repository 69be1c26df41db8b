// Batch items with lengths of their own.
//
// Near an item's end, windows are not those of a tile's class. So each tile is also in an edge
// class, whose windows hold those at any length, and whose warps mask them with the item's own. A
// job keeps the tiles that belong to its class. Tiles outside an item only get zeros.
#pragma once

#include "attention/patch/bias.cuh"
#include "attention/rows.cuh"

namespace jax_na::attention::patch {

struct alignas(16) ItemPlace {
  int first_window[kAxes];  // in Schedule::item_windows
  uint32_t state;           // the sum of the axes' `tile_states`, which edges.py describes

  __device__ __forceinline__ bool is_outside() const {
    return !keeps_guards((state | kGuards) - kOnes);
  }
};

// Lives in shared memory.
struct EdgeState {
  ItemPlace places[kMaxJobLength];
  int2 windows[kMaxWarps][16 + kAxes - 1];  // of a patch's rows, axis after axis
  int length;
};

struct NoEdgeState {};

// Takes an index in [batch, *tiles] of one class.
__device__ __forceinline__ ItemPlace locate_item(const Schedule& schedule, uint32_t index,
                                                 const TileClass (&tile)[kAxes]) {
  const Plan& plan = schedule.plan;
  int2 along[kAxes];
#pragma unroll
  for (int a = kAxes - 1; a >= 0; index /= tile[a].tiles, --a)
    along[a] = read_pair(schedule, tile[a].tiles_at + 2 * (tile[a].tiles + index % tile[a].tiles));
  index += blockIdx.y * plan.batch;
  ItemPlace place = {};
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    place.first_window[a] = index * schedule.windows_of_item + along[a].x;
    place.state += __ldg(schedule.tile_states + (index * schedule.states_of_item + along[a].y));
  }
  return place;
}

// One warp calls this, to move the job's own tiles to the front. `edges` has the guard bits of its
// class. Those outside go last, because their stages are too short to hide the next tile's copies.
__device__ __forceinline__ void keep_own_items(EdgeState& state, int2* origins, int candidates,
                                               uint32_t edges) {
  constexpr int kEach = kMaxJobLength / 32;
  ItemPlace places[kEach];
  int2 firsts[kEach];
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int item = min(32 * n + lane_index(), candidates - 1);
    places[n] = state.places[item], firsts[n] = origins[item];
  }
  __syncwarp();
  int kept = 0;
#pragma unroll
  for (int i = 0; i < 2 * kEach; ++i) {
    const int n = i % kEach;
    const bool outside = places[n].is_outside();
    const bool keeps = 32 * n + lane_index() < candidates && outside == (i >= kEach) &&
                       (outside ? 0 : places[n].state & kGuards) == edges;
    const uint32_t lanes = __ballot_sync(kAllLanes, keeps);
    const int to = kept + __popc(lanes & (1u << lane_index()) - 1);
    if (keeps) state.places[to] = places[n], origins[to] = firsts[n];
    kept += __popc(lanes);
  }
  if (lane_index() == 0) state.length = kept;
}

// A warp's view of its job's items.
class Edges {
 public:
  __device__ __forceinline__ explicit Edges(EdgeState* state) : state_(state) {}

  __device__ __forceinline__ void open(const Plan& plan, const Patch& patch, uint32_t edges) {
    edges_ = uniform(edges);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      after_row_[half] = kOnes;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        after_row_[half] += patch.axis[a].first_row + row_coordinate(plan, half, a)
                            << coordinate_shift(a);
      }
    }
  }

  __device__ __forceinline__ bool is_edge() const { return edges_; }

  __device__ __forceinline__ bool is_outside(int item) const {
    return state_->places[item].is_outside();
  }

  __device__ __forceinline__ bool has_row(int item, int half) const {
    return keeps_guards((state_->places[item].state | kGuards) - after_row_[half]);
  }

  // Starts to copy the windows of this warp's rows. Those that the item lacks are empty.
  __device__ __forceinline__ void fetch(const Schedule& schedule, const Patch& patch,
                                        int item) const {
    if (!is_edge()) return;
    const ItemPlace place = state_->places[item];
    int row = lane_index();
#pragma unroll
    for (int a = 0; a < kAxes; row -= 1 << schedule.plan.axis[a++].log_patch) {
      const AxisPlan& axis = schedule.plan.axis[a];
      if (uint32_t(row) >> axis.log_patch) continue;
      const int in_tile = patch.axis[a].first_row + row;
      const bool exists = in_tile < unpack_coordinate(place.state, a);
      const int2* from =
          schedule.item_windows + (place.first_window[a] + exists * in_tile * axis.dilation);
      copy_async(shared_address(&state_->windows[warp_index()][lane_index()]),
                 reinterpret_cast<const uint2*>(from), exists, true);
    }
  }

  // Call this once the windows have arrived. Along its other axes, the class has the right ones.
  __device__ __forceinline__ WindowMask mask(const Plan& plan, const Footprint& footprint) const {
    return WindowMask(footprint, [&](int half, int a) {
      if (!(edges_ >> coordinate_shift(a) + kCoordinateBits - 1 & 1)) return make_int2(0, 1 << 30);
      int at = row_coordinate(plan, half, a);
#pragma unroll
      for (int outer = 0; outer < a; ++outer) at += 1 << plan.axis[outer].log_patch;
      return state_->windows[warp_index()][at];
    });
  }

 private:
  EdgeState* const state_;
  uint32_t edges_;         // as in the Job
  uint32_t after_row_[2];  // the packed coordinates of this lane's rows in the tile, plus one
};

}  // namespace jax_na::attention::patch
