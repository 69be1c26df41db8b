// Moves rows and slabs from the caller's layout into shared memory, one stage ahead of their use.
#pragma once

#include "common/tiles.cuh"
#include "neighborhood/patch/job.cuh"

namespace jax_na::neighborhood::patch {

// One head of a [tokens, heads, dim] array.
template <typename T>
struct HeadView {
  T* first;
  int stride;
  int dim;

  __device__ __forceinline__ T* at(int token) const { return first + int64_t{token} * stride; }
};

template <typename T, typename Void>
__device__ __forceinline__ HeadView<T> view_head(Void* array, int heads, int dim, int head) {
  return {static_cast<T*>(array) + head * dim, heads * dim, dim};
}

// Shared memory holds one or two slabs, then 16 rows for each warp. A token's vectors lie side by
// side, followed by 16 bytes for its statistics. Those also make the pitch an odd number of
// 16-byte units, so that ldmatrix reads tokens that differ modulo 8 without a bank conflict.
template <int kDim, int kRowVectors>
struct Layout {
  static constexpr int kVector = 2 * kDim;
  static constexpr int kColumnPitch = 2 * kVector + 16;
  static constexpr int kRowPitch = kRowVectors * kVector + 16;

  __host__ __device__ static int slab_bytes(const Plan& plan) {
    return plan.slab_tokens * kColumnPitch;
  }

  static int bytes(const Plan& plan, int warps) {
    return plan.buffers * slab_bytes(plan) + warps * 16 * kRowPitch;
  }
};

// Neighbouring quads of lanes write tokens 4 apart, which lie in opposite halves of the banks.
__device__ __forceinline__ int spread(int index) { return index % 8 / 2 + index % 2 * 4; }

// A warp's own rows.
template <typename T, int kDim, int kVectors>
class RowBuffer {
  using L = Layout<kDim, kVectors>;

 public:
  __device__ __forceinline__ RowBuffer(const Plan& plan, const void* memory)
      : first_(shared_address(memory) + plan.buffers * L::slab_bytes(plan) +
               warp_index() * 16 * L::kRowPitch) {}

  __device__ __forceinline__ void fetch(int vector, int half, const HeadView<const T>& from,
                                        int token, bool inside) const {
#pragma unroll
    for (int block = 0; block < kDim; block += 32) {
      const int column = block + lane_index() % 4 * 8;
      const bool read = inside && column < from.dim;
      copy_async<16>(own_row(half) + vector * L::kVector + 2 * column,
                     from.at(token) + (read ? column : 0), read);
    }
  }

  __device__ __forceinline__ void load(int vector, Operand<T, kDim>& to) const {
    const int lane = lane_index();
    to.load(first_ + (spread(lane) + (lane & 8)) * L::kRowPitch + vector * L::kVector + (lane & 16));
  }

  __device__ __forceinline__ uint32_t statistics(int half) const {
    return own_row(half) + kVectors * L::kVector;
  }

 private:
  __device__ __forceinline__ uint32_t own_row(int half) const {
    return first_ + (spread(lane_index() / 4) + 8 * half) * L::kRowPitch;
  }

  uint32_t first_;
};

// The whole block copies the part of a stage's slab that lies in the halo. `statistics` is
// indexed by token.
template <typename T, int kDim, bool kWithStatistics = false>
__device__ __forceinline__ void fetch_slab(const Schedule& schedule, const JobState& job,
                                           const Stage& stage, uint32_t buffer,
                                           const HeadView<const T>& first,
                                           const HeadView<const T>& second,
                                           const QueryStatistics* statistics = nullptr) {
  using L = Layout<kDim, 0>;
  constexpr int kLanes = kDim / 8;  // for each token
  const Plan& plan = schedule.plan;
  int origin = job.origins[stage.item].y;
  uint32_t last = kGuards - kOnes;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    const int begin = stage.slab[a] * plan.axis[a].slab;
    origin += begin * plan.axis[a].column_step;
    last += min(job.tile[a].halo - begin, plan.axis[a].slab) << coordinate_shift(a);
  }
  const int column = threadIdx.x % kLanes * 8;
  const bool read_first = column < first.dim, read_second = column < second.dim;
  const T* first_origin = first.at(origin) + (read_first ? column : 0);
  const T* second_origin = second.at(origin) + (read_second ? column : 0);
  const int begin = kLanes == 4 ? warp_index() * 8 + spread(lane_index() / 4) : threadIdx.x / kLanes;
#pragma unroll 2
  for (int slot = begin; slot < plan.slab_tokens; slot += blockDim.x / kLanes) {
    const int2 token = read_pair(schedule, plan.slab_tokens_at + 2 * slot);
    if (((last - token.y) & kGuards) != kGuards) continue;
    const uint32_t to = buffer + slot * L::kColumnPitch + 2 * column;
    copy_async<16>(to, first_origin + int64_t{token.x} * first.stride, read_first);
    copy_async<16>(to + L::kVector, second_origin + int64_t{token.x} * second.stride, read_second);
    if (kWithStatistics && column == 0) {
      copy_async<16>(to + 2 * L::kVector, statistics + (origin + token.x), true);
    }
  }
}

// A warp's visit to one slab: where each step's columns lie, and their bias.
template <int kDim, typename Bias>
class Visit {
 public:
  Visit() = default;

  __device__ __forceinline__ Visit(const Schedule& schedule, const Inputs& inputs,
                                   const JobState& job, const Stage& stage, int head) {
    const Box box = locate_box(schedule, job.patch(), stage.slab);
    steps = box.steps;
    bias = Bias(schedule, inputs, job.patch(), stage.slab, box, head);
    corner_ = box.slot * kPitch + (lane_index() & 16);
    slots_at_ = schedule.plan.slots_at + box.first_column + lane_index() % 16;
  }

  // This lane's address for ldmatrix, in the first of the columns' two vectors.
  __device__ __forceinline__ uint32_t columns(const Schedule& schedule, uint32_t buffer,
                                              int step) const {
    return buffer + corner_ + __ldg(schedule.words + slots_at_ + 16 * step) * kPitch;
  }

  int steps;
  Bias bias;

 private:
  static constexpr int kPitch = Layout<kDim, 0>::kColumnPitch;
  uint32_t corner_;
  int slots_at_;
};

// Runs a pass over the stages from `stage` to the end of the job. The pass supplies:
//   next(stage)             the stage after this one
//   fetch(stage, buffer)    start the stage's copies
//   open(stage)             take rows out of their buffer, which the next fetch may overwrite
//   compute(stage, buffer)
// With one buffer, only other blocks on the multiprocessor cover the wait for the copies.
template <int kDim, typename Pass>
__device__ __forceinline__ void run_stages(const Plan& plan, const JobState& job,
                                           const void* memory, Stage stage, Pass& pass) {
  uint32_t buffer = shared_address(memory);
  const uint32_t swap = buffer ^ (buffer + (plan.buffers - 1) * Layout<kDim, 0>::slab_bytes(plan));
  for (bool fetched = false; stage.item < job.length; stage = pass.next(stage), buffer ^= swap) {
    if (!fetched) {
      __syncthreads();
      pass.fetch(stage, buffer);
    }
    wait_for_copies();
    __syncthreads();
    pass.open(stage);
    fetched = swap != 0;
    if (const Stage ahead = pass.next(stage); fetched && ahead.item < job.length) {
      __syncwarp();
      pass.fetch(ahead, buffer ^ swap);
    }
    pass.compute(stage, buffer);
  }
}

}  // namespace jax_na::neighborhood::patch
