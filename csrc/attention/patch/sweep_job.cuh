// A job whose items follow each other along the swept axis, and share the lines of their halos.
//
// The instructions between two visits take as long as several steps, so the job lists beforehand
// all that it can.
#pragma once

#include "attention/patch/job.cuh"
#include "attention/patch/tensor_copies.cuh"

namespace jax_na::attention::patch {

// An item. Buffers are counted through the whole job, and its lines from its first buffer.
struct alignas(16) Stop {
  int first_buffer, visits_at;
  uint32_t first_row, row_limit;
  Corner corner;  // of that buffer
};

// A warp's visit, which `Course.visits` in courses.py describes.
struct PackedVisit {
  uint32_t word;

  __device__ __forceinline__ int first_kept() const { return word & 0xff; }
  __device__ __forceinline__ int end_buffer() const { return word >> 8 & 0xff; }
  __device__ __forceinline__ int kind() const { return word >> 16 & 31; }
  __device__ __forceinline__ int line() const { return word >> 21; }
};

class SweepJob : public BlockJob {
 public:
  // Its `origins` have the buffers that each item needs, in place of the first row. Its size
  // keeps the ring aligned.
  struct alignas(128) State : JobState {
    Stop stops[kMaxJobLength];
  };

  // The whole block constructs this together.
  __device__ __forceinline__ SweepJob(const SweepSchedule& schedule, State& state, int index,
                                      int first_head)
      : BlockJob(schedule, state), sweep_(schedule.sweep), state_(state) {
    // What follows is a chain of dependent loads. Fetching their lines at once shortens it.
    if (32 * threadIdx.x < schedule.plan.jobs_at) touch(schedule.words + 32 * threadIdx.x);
    const Job job = read_job(index);
    Tile tile;
    const Patch patch = open(job, tile);
    slabs = uniform(job.course.slabs);
    list_stops(job, tile);
    const bool has_kind = lane_index() < job.course.kinds && warp_index() < consumer_warps();
    const int own = StencilCache::number(lane_index());
    if (has_kind) listed(own) = list_kind(job, patch);
    __syncthreads();
    state.cache.fill(schedule, &listed(0), job.course.kinds, length, first_head);
    if (has_kind) {
      const ListedVisit v = listed(own);
      const Stencil found = state.cache.find(
          schedule.plan, own, v.steps,
          {stencil_terms(schedule, first_head, v.stencil), addresses(v.first_step)});
      stencils(own) = {found.terms - lane_index(), found.addresses - lane_index()};
    }
    __syncwarp();
    place_rows(tile, patch);
  }

  __device__ __forceinline__ Stop& stop(int item) const { return state_.stops[item]; }

  __device__ __forceinline__ int first_buffer(const Stage& stage) const {
    return stop(stage.item).first_buffer + stage.member * sweep_.member_buffers.by;
  }

  __device__ __forceinline__ int end_buffer(int item) const {
    return stop(item).first_buffer + state_.origins[item].x;
  }

  __device__ __forceinline__ PackedVisit packed(const Stage& stage) const {
    const int at = stop(stage.item).visits_at + StencilCache::number(stage.slab);
    return {static_cast<uint32_t>(read_word(schedule_, at))};
  }

  PackedVisit present;  // which the loop over the stages reads ahead

  __device__ __forceinline__ Visit<StencilBias> visit(const Stage& stage, int) const {
    const Plan& plan = schedule_.plan;
    const int number = StencilCache::number(present.kind());
    const ListedVisit v = listed(number);
    const Stencil first = stencils(number);
    // Stencils that differ between the members are not cached.
    const int of_member = plan.rpb_size ? 64 * plan.stencils * plan.most_steps : 0;
    const uint32_t* own = first.addresses + lane_index();
    uint32_t line = (first_buffer(stage) << sweep_.log_lines) + present.line();
    const int cell = v.cell + divide(line, sweep_.ring_lines) * sweep_.line_cells;
    return {cell, uniform(v.steps), own, *own,
            StencilBias(first.terms + (stage.member * of_member + lane_index()))};
  }

  __device__ __forceinline__ int stencil(const Stage&) const {
    return listed(StencilCache::number(present.kind())).stencil;
  }

  __device__ __forceinline__ RowTokens rows(int item) const {
    return rows_from(stop(item).first_row, stop(item).row_limit);
  }

  __device__ __forceinline__ Place place(int item) const {
    return {stop(item).first_row / schedule_.plan.rows};
  }

  // Along the swept axis, the result holds only if the job's tiles are all of one class.
  __device__ __forceinline__ Footprint footprint(int slab) const {
    const AxisPlan* axis = schedule_.plan.axis;
    const SlabIndex index = {
        {slab * axis[0].is_swept, slab * axis[1].is_swept, slab * axis[2].is_swept}};
    return locate_footprint(schedule_, patch(), index);
  }

  // The token of a column of this warp's visit to a slab, counted through the visit's steps.
  __device__ __forceinline__ uint32_t column_token(int item, int slab, int column) const {
    const Plan& plan = schedule_.plan;
    const PackedVisit own = packed({item, 0, slab});
    const int first_step = listed(StencilCache::number(own.kind())).first_step;
    const uint32_t place = read_word(schedule_, plan.coordinates_at + 16 * first_step + column);
    uint32_t token = state_.origins[item].y;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int begin = plan.axis[a].is_swept ? own.line() + skipped(slab) : patch().axis[a].begin;
      token += (begin + unpack_coordinate(place, a)) * plan.axis[a].column_step;
    }
    return token;
  }

  // The rpb pass takes one slab through all items, so its ring starts so many lines later.
  __device__ __forceinline__ int skipped(int slab) const {
    return kSummedSteps ? slab * sweep_.slab_lines : 0;
  }

 private:
  __device__ __forceinline__ Stencil& stencils(int number) const {
    return reinterpret_cast<Stencil*>(memory + schedule_.plan.list_at / 16)[number];
  }

  __device__ __forceinline__ ListedVisit& listed(int number) const {
    return reinterpret_cast<ListedVisit*>(&stencils(sweep_.listed_visits))[number];
  }

  __device__ __forceinline__ void list_stops(const Job& job, const Tile& tile) const {
    const auto* tiles = reinterpret_cast<const CourseTile*>(schedule_.words + job.course.tiles_at);
    const int before = tiles[job.skipped].first_buffer;
#pragma unroll 1
    for (int item = threadIdx.x; item < job.length; item += blockDim.x) {
      const int lap = uint32_t(job.skipped + item) / job.course.tiles;
      const CourseTile own = tiles[job.skipped + item - lap * job.course.tiles];
      const int2 across = origin_of(job.first + lap * job.stride, tile);
      const uint32_t column = across.y + own.column;
      const Stop found = {lap * job.course.buffers + own.first_buffer - before, own.visits_at,
                          uint32_t(across.x + own.row), uint32_t(own.row_limit),
                          locate_corner(static_cast<const RingSchedule&>(schedule_), column)};
      state_.stops[item] = found, state_.origins[item] = {own.buffers, int(column)};
    }
  }

  // Each lane takes one of the course's kinds.
  __device__ __forceinline__ ListedVisit list_kind(const Job& job, Patch patch) const {
    SlabIndex slab = {};
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int example = job.course.examples_at + 3 * lane_index();
      if (schedule_.plan.axis[a].is_swept)
        patch.axis[a] = read_example(schedule_, a, example, slab.at[a]);
    }
    return list_visit(patch, slab);
  }

  const Sweep& sweep_;
  State& state_;
};

}  // namespace jax_na::attention::patch
