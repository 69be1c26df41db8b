// A block's job: its tiles, and each warp's patch in them.
#pragma once

#include "attention/patch/stencil_cache.cuh"
#include "attention/rows.cuh"

namespace jax_na::attention::patch {

// Lives in shared memory, which keeps what is rarely read out of the registers.
struct JobState {
  int2 origins[kMaxJobLength];  // each item's first row and first column, as tokens
  Patch patches[kMaxWarps];
  StencilCache cache;
  TileClass tile[kAxes];
  uint32_t failed;  // a bit for each item, modulo 32
};

// One slab of one item. In the key pass, `member` counts the query heads that share a key head.
struct Stage {
  int item, member, slab;

  __device__ __forceinline__ bool opens_item() const { return (member | slab) == 0; }
};

// The batch item of one of a job's items, counted over all copies. Unless the block sweeps, also
// the tile's number in it.
struct Place {
  uint32_t batch, tile;
};

// A warp's visit to one slab: where each step's columns lie, and their bias.
template <typename Bias>
struct Visit {
  int cell, steps;
  const uint32_t* addresses;  // this lane's, 32 words from one step to the next
  uint32_t first_address;
  Bias bias;
};

// What slab_job.cuh and sweep_job.cuh have in common.
class BlockJob {
 public:
  int length, slabs;

  __device__ __forceinline__ void note(int item, bool fails) const {
    if (__builtin_expect(fails, false)) atomicOr(&common_.failed, 1u << item % 32);
  }

  // The stage after this one when each item is finished before the next begins.
  __device__ __forceinline__ Stage next(const Stage& stage, int members = 1) const {
    const bool more_slabs = stage.slab + 1 < slabs;
    const bool more = more_slabs || (members > 1 && stage.member + 1 < members);
    return {stage.item + !more, more && members > 1 ? stage.member + !more_slabs : 0,
            more_slabs ? stage.slab + 1 : 0};
  }

  __device__ __forceinline__ const Patch& patch() const { return common_.patches[warp_index()]; }

 protected:
  using Tile = TileClass[kAxes];

  __device__ __forceinline__ BlockJob(const Schedule& schedule, JobState& state)
      : schedule_(schedule), common_(state) {}

  __device__ __forceinline__ Job read_job(int index) const {
    return reinterpret_cast<const Job*>(schedule_.words + schedule_.plan.jobs_at)[index];
  }

  // Reads the job's class of tiles, and returns this warp's patch.
  __device__ __forceinline__ Patch open(const Job& job, Tile& tile) {
    const Plan& plan = schedule_.plan;
    Patch patch;
#pragma unroll
    for (int a = kAxes - 1, rest = warp_index(); a >= 0; rest /= plan.axis[a].patches, --a) {
      tile[a] = read_class(schedule_, a, job.tile_class[a]);
      patch.axis[a] = read_patch(schedule_, a, tile[a], rest % plan.axis[a].patches);
      if (threadIdx.x == 0) common_.tile[a] = tile[a];
    }
    if (lane_index() == 0) common_.patches[warp_index()] = patch;
    if (threadIdx.x == 0) common_.failed = 0;
    length = uniform(job.length);
    return patch;
  }

  // Returns a tile's first row and first column, given its index in [batch, *tiles].
  __device__ __forceinline__ int2 origin_of(uint32_t index, const Tile& tile) const {
    const Plan& plan = schedule_.plan;
    int2 origin = {0, 0};
#pragma unroll
    for (int a = kAxes - 1; a >= 0; index /= tile[a].tiles, --a) {
      const int2 part = read_pair(schedule_, tile[a].tiles_at + 2 * (index % tile[a].tiles));
      origin.x += part.x;
      origin.y += part.y;
    }
    index += blockIdx.y * plan.batch;
    return make_int2(origin.x + index * plan.rows, origin.y + index * plan.columns);
  }

  __device__ __forceinline__ ListedVisit list_visit(const Patch& patch,
                                                    const SlabIndex& slab) const {
    int stencil = 0;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int patches = schedule_.plan.axis[a].patches;
      stencil += read_word(schedule_, patch.axis[a].kinds_at + slab.at[a] * patches);
    }
    const Footprint footprint = locate_footprint(schedule_, patch, slab);
    return {static_cast<uint16_t>(footprint.cell), static_cast<uint16_t>(footprint.steps),
            static_cast<uint16_t>(footprint.first_step), static_cast<uint16_t>(stencil)};
  }

  __device__ __forceinline__ const uint32_t* addresses(int first_step) const {
    const int at = schedule_.plan.addresses_at + 32 * first_step + lane_index();
    return reinterpret_cast<const uint32_t*>(schedule_.words) + at;
  }

  // Along a swept axis, each item says where its rows end.
  __device__ __forceinline__ void place_rows(const Tile& tile, const Patch& patch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bool inside = true;
      uint32_t token = 0;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const uint32_t row = patch.axis[a].first_row + row_coordinate(schedule_.plan, half, a);
        inside &= row < tile[a].rows || (kSweeps && schedule_.plan.axis[a].is_swept);
        token += row * schedule_.plan.axis[a].row_step;
      }
      row_offset_[half] = inside ? token : ~0u;
    }
  }

  // Rows lie in the grid up to `limit` tokens after the tile's first.
  __device__ __forceinline__ RowTokens rows_from(uint32_t first, uint32_t limit) const {
    return {{first + row_offset_[0], first + row_offset_[1]},
            {row_offset_[0] < limit, row_offset_[1] < limit}};
  }

  const Schedule& schedule_;

 private:
  JobState& common_;
  uint32_t row_offset_[2];  // tokens from the tile's first row; all ones outside the grid
};

}  // namespace jax_na::attention::patch
