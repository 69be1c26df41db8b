// A job whose items each have a halo of their own, which comes in one or more slabs.
#pragma once

#include "attention/patch/edges.cuh"
#include "attention/patch/job.cuh"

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

template <typename Bias>
class SlabJob : public BlockJob {
  // Plans with stencils have few slabs, so what each stage needs is worked out once.
  static constexpr bool kListed = std::is_same_v<Bias, StencilBias>;

 public:
  // Its size keeps a ring aligned.
  struct alignas(128) State : JobState, std::conditional_t<kSized, EdgeState, NoEdgeState> {
    int first, stride, first_tile;  // of the Job
    SlabExtent listed_slabs[kMaxListedSlabs];
    ListedVisit listed_visits[kMaxListedVisits];  // as the cache numbers them
  };

  // The whole block constructs this together.
  __device__ __forceinline__ SlabJob(const Schedule& schedule, State& state, int index,
                                     int first_head)
      : BlockJob(schedule, state), edges(edge_state(state)), state_(state) {
    const Job job = read_job(index);
    Tile tile;
    const Patch patch = open(job, tile);
    if (threadIdx.x == 0)
      state.first = job.first, state.stride = job.stride, state.first_tile = job.first_tile;
    slabs = uniform(tile[0].slabs * tile[1].slabs * tile[2].slabs);
#pragma unroll 1
    for (int item = threadIdx.x; item < job.length; item += blockDim.x) {
      uint32_t index = job.first + item * job.stride;
      if constexpr (kSized) {
        const uint32_t items = schedule.plan.batch * tile[0].tiles * tile[1].tiles * tile[2].tiles;
        index = (job.first + uint64_t(item) * job.stride) % items;
        state.places[item] = locate_item(schedule, index, tile);
      }
      state.origins[item] = origin_of(index, tile);
    }
    if (kListed && lane_index() < slabs) {
      const SlabIndex slab = split(lane_index(), tile);
      state.listed_visits[StencilCache::number(lane_index())] = list_visit(patch, slab);
      if (warp_index() == 0) state.listed_slabs[lane_index()] = measure(slab, tile);
    }
    __syncthreads();
    if constexpr (kSized) {
      if (warp_index() == 0) keep_own_items(state, state.origins, length, job.edges);
      edges.open(schedule.plan, patch, job.edges);
      __syncthreads();
      length = uniform(state.length);
    }
    if (kListed) state.cache.fill(schedule, state.listed_visits, slabs, length, first_head);
    place_rows(tile, patch);
  }

  __device__ __forceinline__ RowTokens rows(int item) const {
    return rows_from(state_.origins[item].x, 1u << 31);
  }

  __device__ __forceinline__ Footprint footprint(int slab) const {
    return locate_footprint(schedule_, patch(), split(slab, state_.tile));
  }

  __device__ __forceinline__ Visit<Bias> visit(const Stage& stage, int head) const {
    const int slab = stage.slab;
    if constexpr (kListed) {
      const ListedVisit v = state_.listed_visits[StencilCache::number(slab)];
      const uint32_t* first = addresses(v.first_step);
      const Stencil found = state_.cache.find(schedule_.plan, StencilCache::number(slab), v.steps,
                                              {stencil_terms(schedule_, head, v.stencil), first});
      return {v.cell, uniform(v.steps), found.addresses, __ldg(first), Bias(found.terms)};
    } else {
      const Footprint b = footprint(slab);
      const uint32_t* first = addresses(b.first_step);
      return {b.cell, uniform(b.steps), first, __ldg(first), {schedule_, patch(), b, head}};
    }
  }

  // With baked slots, returns this job's number among the jobs of its tile.
  __device__ __forceinline__ int part() const { return state_.first; }

  // Only a plan with stencils has this.
  __device__ __forceinline__ int stencil(const Stage& stage) const {
    return state_.listed_visits[StencilCache::number(stage.slab)].stencil;
  }

  __device__ __forceinline__ Place place(int item) const {
    if (kSized) return {uint32_t(state_.origins[item].x) / schedule_.plan.rows};
    const uint32_t tiles = state_.tile[0].tiles * state_.tile[1].tiles * state_.tile[2].tiles;
    const uint32_t index = state_.first + item * state_.stride;
    return {blockIdx.y * schedule_.plan.batch + index / tiles, state_.first_tile + index % tiles};
  }

  // The token of a column of this warp's visit to a slab, counted through the visit's steps.
  __device__ __forceinline__ uint32_t column_token(int item, int slab, int column) const {
    const Plan& plan = schedule_.plan;
    const Footprint own = footprint(slab);
    const int first_step =
        kListed ? state_.listed_visits[StencilCache::number(slab)].first_step : own.first_step;
    const uint32_t packed = read_word(schedule_, plan.coordinates_at + 16 * first_step + column);
    return state_.origins[item].y + column_offset(plan, state_.tile, own, packed);
  }

  // Returns a stage's slab, with its first token counted from the array's.
  __device__ __forceinline__ SlabExtent extent(const Stage& stage) const {
    SlabExtent slab = kListed ? state_.listed_slabs[stage.slab]
                              : measure(split(stage.slab, state_.tile), state_.tile);
    slab.first_token += state_.origins[stage.item].y;
    if (kSized && edges.is_outside(stage.item)) slab.last = kGuards - kOnes;
    return slab;
  }

  // Whether the seams differ from one slab to the next.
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

  Edges edges;  // used only if kSized

 private:
  __device__ __forceinline__ static EdgeState* edge_state(State& state) {
    if constexpr (kSized) return &state;
    return nullptr;
  }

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

  State& state_;
};

}  // namespace jax_na::attention::patch
