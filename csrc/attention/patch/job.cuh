// A block's job: its tiles, each warp's patch, and the order in which slabs are visited.
#pragma once

#include "attention/patch/stencil_cache.cuh"
#include "attention/rows.cuh"

namespace jax_na::attention::patch {

// The part of a slab that lies in the halo.
struct alignas(8) SlabExtent {
  int first_token;  // from the halo's first
  uint32_t last;    // packed coordinates, with the guards set
};

// Packed coordinates in a slab: tokens outside this range lie across a circular axis's seam.
struct Seams {
  uint32_t before, until;
};

// Lives in shared memory, which keeps what is rarely read out of the registers.
struct JobState {
  int2 origins[kMaxJobLength];  // each item's first row and first column, as tokens
  Patch patches[kMaxWarps];
  TileClass tile[kAxes];
  int first, stride, first_tile;  // of the Job
  uint32_t failed;                // a bit for each item, modulo 32
  SlabExtent listed_slabs[kMaxListedSlabs];
  ListedVisit listed_visits[kMaxListedVisits];  // [warp][slab]
  StencilCache cache;
};

static_assert(sizeof(JobState) == kJobStateBytes);

// One slab of one item. In the key pass, `member` counts the query heads that share a key head.
struct Stage {
  int item, member, slab;

  __device__ __forceinline__ bool opens_item() const { return (member | slab) == 0; }
};

// The batch item of one of a job's items, counted over all copies, and the tile's number in it.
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

template <typename Bias>
class BlockJob {
  // Plans with stencils have few slabs, so what each stage needs is worked out once.
  static constexpr bool kListed = std::is_same_v<Bias, StencilBias>;

 public:
  // The whole block constructs this together.
  __device__ __forceinline__ BlockJob(const Schedule& schedule, JobState& state, int index,
                                      int first_head)
      : schedule_(schedule), state_(state) {
    const Plan& plan = schedule.plan;
    const Job job = reinterpret_cast<const Job*>(schedule.words + plan.jobs_at)[index];
    TileClass tile[kAxes];
    Patch patch;
#pragma unroll
    for (int a = kAxes - 1, rest = warp_index(); a >= 0; rest /= plan.axis[a].patches, --a) {
      tile[a] = read_class(schedule, a, job.tile_class[a]);
      patch.axis[a] = read_patch(schedule, a, tile[a], rest % plan.axis[a].patches);
      if (threadIdx.x == 0) state.tile[a] = tile[a];
    }
    if (lane_index() == 0) state.patches[warp_index()] = patch;
    if (threadIdx.x == 0)
      state.first = job.first, state.stride = job.stride, state.first_tile = job.first_tile,
      state.failed = 0;
    length = uniform(job.length);
    slabs = uniform(tile[0].slabs * tile[1].slabs * tile[2].slabs);
    list_origins(job, tile);
    if (kListed && lane_index() < slabs) list_slab(lane_index(), tile, patch);
    __syncthreads();
    if (kListed) state.cache.fill(schedule, state.listed_visits, slabs, length, first_head);
    place_rows(tile, patch);
  }

  int length, slabs;

  __device__ __forceinline__ void note(int item, bool fails) const {
    if (__builtin_expect(fails, false)) atomicOr(&state_.failed, 1u << item % 32);
  }

  // The stage after this one when each item is finished before the next begins.
  __device__ __forceinline__ Stage next(const Stage& stage, int members = 1) const {
    const bool more_slabs = stage.slab + 1 < slabs;
    const bool more = more_slabs || (members > 1 && stage.member + 1 < members);
    return {stage.item + !more, more && members > 1 ? stage.member + !more_slabs : 0,
            more_slabs ? stage.slab + 1 : 0};
  }

  __device__ __forceinline__ const Patch& patch() const { return state_.patches[warp_index()]; }

  __device__ __forceinline__ Footprint footprint(int slab) const {
    return locate_footprint(schedule_, patch(), split(slab, state_.tile));
  }

  __device__ __forceinline__ Visit<Bias> visit(int slab, int head) const {
    if constexpr (kListed) {
      const ListedVisit v = state_.listed_visits[warp_index() * slabs + slab];
      const uint32_t* first = addresses(v.first_step);
      const Stencil found = state_.cache.find(schedule_.plan, warp_index() * slabs + slab, v.steps,
                                              {stencil_terms(schedule_, head, v.stencil), first});
      return {v.cell, uniform(v.steps), found.addresses, __ldg(first), Bias(found.terms)};
    } else {
      const Footprint b = footprint(slab);
      const uint32_t* first = addresses(b.first_step);
      return {b.cell, uniform(b.steps), first, __ldg(first), {schedule_, patch(), b, head}};
    }
  }

  // Only with stencils.
  __device__ __forceinline__ int stencil(int slab) const {
    return state_.listed_visits[warp_index() * slabs + slab].stencil;
  }

  __device__ __forceinline__ Place place(int item) const {
    const uint32_t tiles = state_.tile[0].tiles * state_.tile[1].tiles * state_.tile[2].tiles;
    const uint32_t index = state_.first + item * state_.stride;
    return {blockIdx.y * schedule_.plan.batch + index / tiles, state_.first_tile + index % tiles};
  }

  __device__ __forceinline__ int first_column(int item) const { return state_.origins[item].y; }

  // The token of a column of this warp's visit to a slab, counted through the visit's steps.
  __device__ __forceinline__ uint32_t column_token(int item, int slab, int column) const {
    const Plan& plan = schedule_.plan;
    const Footprint own = footprint(slab);
    const int first_step =
        kListed ? state_.listed_visits[warp_index() * slabs + slab].first_step : own.first_step;
    const uint32_t packed = read_word(schedule_, plan.coordinates_at + 16 * first_step + column);
    uint32_t token = first_column(item);
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int at = own.begin[a] + unpack_coordinate(packed, a);
      token += at * plan.axis[a].column_step;
      if (at < state_.tile[a].before) token += plan.axis[a].period;
      if (at >= state_.tile[a].until) token -= plan.axis[a].period;
    }
    return token;
  }

  // With the first token counted from the array's.
  __device__ __forceinline__ SlabExtent extent(const Stage& stage) const {
    SlabExtent slab = kListed ? state_.listed_slabs[stage.slab]
                              : measure(split(stage.slab, state_.tile), state_.tile);
    slab.first_token += first_column(stage.item);
    return slab;
  }

  // From one slab to the next.
  __device__ __forceinline__ bool seams_move() const {
    bool any = false;
#pragma unroll
    for (const TileClass& tile : state_.tile)
      any |= tile.slabs > 1 && (tile.before > 0 || tile.until < tile.halo);
    return any;
  }

  __device__ __forceinline__ Seams seams(int number) const {
    const SlabIndex slab = split(number, state_.tile);
    Seams seams = {0, 0};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const auto pack = [&](int column) {
        column -= slab.at[a] * schedule_.plan.axis[a].slab;
        return min(max(column, 0), kMaxSlabExtent) << coordinate_shift(a);
      };
      seams.before += pack(state_.tile[a].before);
      seams.until += pack(state_.tile[a].until);
    }
    return seams;
  }

  __device__ __forceinline__ RowTokens rows(int item) const {
    const uint32_t first = state_.origins[item].x;
    return {{first + row_offset_[0], first + row_offset_[1]},
            {row_offset_[0] >= 0, row_offset_[1] >= 0}};
  }

 private:
  using Tile = TileClass[kAxes];

  __device__ __forceinline__ static SlabIndex split(uint32_t slab, const Tile& tile) {
    const uint32_t line = slab / tile[2].slabs, plane = line / tile[1].slabs;
    return {{static_cast<int>(plane), static_cast<int>(line - plane * tile[1].slabs),
             static_cast<int>(slab - line * tile[2].slabs)}};
  }

  __device__ __forceinline__ SlabExtent measure(const SlabIndex& slab, const Tile& tile) const {
    SlabExtent extent = {0, kGuards - kOnes};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = schedule_.plan.axis[a];
      const int begin = slab.at[a] * axis.slab;
      extent.first_token += begin * axis.column_step;
      extent.last += min(tile[a].halo - begin, axis.slab) << coordinate_shift(a);
    }
    return extent;
  }

  __device__ __forceinline__ const uint32_t* addresses(int first_step) const {
    const int at = schedule_.plan.addresses_at + 32 * first_step + lane_index();
    return reinterpret_cast<const uint32_t*>(schedule_.words) + at;
  }

  __device__ __forceinline__ void list_origins(const Job& job, const Tile& tile) {
    const Plan& plan = schedule_.plan;
#pragma unroll 1
    for (int item = threadIdx.x; item < job.length; item += blockDim.x) {
      uint32_t rest = job.first + item * job.stride;
      int2 origin = {0, 0};
#pragma unroll
      for (int a = kAxes - 1; a >= 0; rest /= tile[a].tiles, --a) {
        const int2 part = read_pair(schedule_, tile[a].tiles_at + 2 * (rest % tile[a].tiles));
        origin.x += part.x;
        origin.y += part.y;
      }
      rest += blockIdx.y * plan.batch;
      state_.origins[item] = make_int2(origin.x + rest * plan.rows, origin.y + rest * plan.columns);
    }
  }

  __device__ __forceinline__ void list_slab(int number, const Tile& tile, const Patch& patch) {
    const SlabIndex slab = split(number, tile);
    int stencil = 0;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int patches = schedule_.plan.axis[a].patches;
      stencil += read_word(schedule_, patch.axis[a].kinds_at + slab.at[a] * patches);
    }
    const Footprint footprint = locate_footprint(schedule_, patch, slab);
    state_.listed_visits[warp_index() * slabs + number] = {
        static_cast<uint16_t>(footprint.cell), static_cast<uint16_t>(footprint.steps),
        static_cast<uint16_t>(footprint.first_step), static_cast<uint16_t>(stencil)};
    if (warp_index() == 0) state_.listed_slabs[number] = measure(slab, tile);
  }

  __device__ __forceinline__ void place_rows(const Tile& tile, const Patch& patch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bool inside = true;
      uint32_t token = 0;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const uint32_t row = patch.axis[a].first_row + row_coordinate(schedule_.plan, half, a);
        inside &= row < tile[a].rows;
        token += row * schedule_.plan.axis[a].row_step;
      }
      row_offset_[half] = inside ? static_cast<int>(token) : -1;
    }
  }

  const Schedule& schedule_;
  JobState& state_;
  int row_offset_[2];  // tokens from the tile's first row; negative outside the grid
};

}  // namespace jax_na::attention::patch
