// A block's job: its tiles, each warp's patch, and the order in which slabs are visited.
#pragma once

#include "neighborhood/patch/geometry.cuh"

namespace jax_na::neighborhood::patch {

// Lives in shared memory, which keeps what is rarely read out of the registers.
struct JobState {
  int2 origins[kMaxJobLength];  // each item's first row and first column, as tokens
  Patch patches[kMaxWarps];
  TileClass tile[kAxes];
  int length;
  int slabs;

  // The whole block calls this once.
  __device__ __forceinline__ void open(const Schedule& schedule, int index) {
    const Plan& plan = schedule.plan;
    const Job job = reinterpret_cast<const Job*>(schedule.words + plan.jobs_at)[index];
    TileClass classes[kAxes];
#pragma unroll
    for (int a = kAxes - 1, rest = warp_index(); a >= 0; rest /= plan.axis[a].patches, --a) {
      classes[a] = read_class(schedule, a, job.tile_class[a]);
      const PatchAxis patch = read_patch(schedule, a, classes[a], rest % plan.axis[a].patches);
      if (lane_index() == 0) patches[warp_index()].axis[a] = patch;
      if (threadIdx.x == 0) tile[a] = classes[a];
    }
    if (threadIdx.x == 0) {
      length = job.length;
      slabs = classes[0].slabs * classes[1].slabs * classes[2].slabs;
    }
    for (int item = threadIdx.x; item < job.length; item += blockDim.x) {
      uint32_t rest = job.first + item * job.stride;
      int2 origin = {0, 0};
#pragma unroll
      for (int a = kAxes - 1; a >= 0; rest /= classes[a].tiles, --a) {
        const int2 part = read_pair(schedule, classes[a].tiles_at + 2 * (rest % classes[a].tiles));
        origin.x += part.x;
        origin.y += part.y;
      }
      origins[item] = make_int2(origin.x + rest * plan.rows, origin.y + rest * plan.columns);
    }
    __syncthreads();
  }

  __device__ __forceinline__ const Patch& patch() const { return patches[warp_index()]; }
};

// This lane's two rows, as tokens from the tile's first row. Negative past the grid's edge.
struct LaneRows {
  int offset[2];

  __device__ __forceinline__ LaneRows(const Plan& plan, const JobState& job) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bool inside = true;
      uint32_t token = 0;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const uint32_t row = job.patch().axis[a].first_row + row_coordinate(plan, half, a);
        inside &= row < job.tile[a].rows;
        token += row * plan.axis[a].row_step;
      }
      offset[half] = inside ? token : -1;
    }
  }

  __device__ __forceinline__ bool inside(int half) const { return offset[half] >= 0; }

  // A row outside the grid stands in for the tile's first, so that its address is valid.
  __device__ __forceinline__ int token(const JobState& job, int item, int half) const {
    return job.origins[item].x + max(offset[half], 0);
  }
};

// One slab of one item. In the key pass, `member` counts the query heads that share a key head.
struct Stage {
  int item = 0;
  int member = 0;
  int slab[kAxes] = {0, 0, 0};

  __device__ __forceinline__ bool opens_item() const {
    return (member | slab[0] | slab[1] | slab[2]) == 0;
  }

  // Returns false when it wraps around to the first slab.
  __device__ __forceinline__ bool next_slab(const JobState& job) {
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      if (++slab[a] < job.tile[a].slabs) return true;
      slab[a] = 0;
    }
    return false;
  }

  // The stage after this one when each item is finished before the next begins.
  __device__ __forceinline__ Stage next(const JobState& job, int members = 1) const {
    Stage after = *this;
    if (job.slabs > 1 && after.next_slab(job)) return after;
    if (++after.member < members) return after;
    after.member = 0;
    ++after.item;
    return after;
  }
};

}  // namespace jax_na::neighborhood::patch
