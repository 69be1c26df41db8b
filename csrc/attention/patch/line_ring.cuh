// On Hopper, a block sweeps along the grid, and TMA brings each line into a ring of buffers. No
// warp with a patch copies a column or waits for another. With kProducer, one more warp starts the
// copies. Otherwise the last warp to leave a buffer starts the one that refills it.
#pragma once

#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

// A warp's place in the ring. It counts buffers from the kernel's start, and every warp goes
// through them all. The barriers form a longer ring, so a warp may leave buffers that it skips
// before they have arrived.
class LineRing {
  static constexpr int kBarriers = 4 * kMaxBuffers;

 public:
  // Call this before a barrier for the block.
  __device__ __forceinline__ static void prepare() {
    if (lane_index() == 0) landed().initialize(1);
#pragma unroll 1
    for (int n = threadIdx.x; n < kBarriers; n += blockDim.x) {
      full(n).initialize(1);
      if (kProducer) vacant(n).initialize(consumer_warps());
      if (!kProducer) state().finished[n] = 0;
    }
  }

  // The whole block calls this before the stages from `stage` to item `end`.
  template <bool kCareful, typename W>
  __device__ __forceinline__ void start(const W& warp, const Stage& stage, int end) {
    if (kCareful || kSummedSteps) {  // which may not be the kernel's first stages
      __syncthreads();
      const int moved = released_ - warp.job.stop(stage.item).first_buffer;
      __syncthreads();
#pragma unroll 1
      for (int item = stage.item + threadIdx.x; item < end; item += blockDim.x)
        warp.job.stop(item).first_buffer += moved;
      __syncthreads();
    }
    if (threadIdx.x == 0) {
      state().run = {warp.first_column_head(), warp.job.skipped(stage.slab), stage.item, end - 1,
                     warp.job.end_buffer(end - 1)};
    }
    publish_stores();
    __syncthreads();
    if (kProducer) return;
#pragma unroll 1
    for (int ahead = warp_index(); ahead < warp.schedule.sweep.buffers.by; ahead += blockDim.x / 32)
      fill<kCareful>(warp, released_ + ahead, stage.item);
  }

  // The producer warp calls this in place of the stages from `item` on.
  template <bool kCareful, typename W>
  __device__ __forceinline__ void produce(const W& warp, int item) {
    const int buffers = warp.schedule.sweep.buffers.by;
#pragma unroll 1
    for (; released_ < state().run.end_buffer; ++released_) {
      while (item < state().run.last_item && warp.job.stop(item + 1).first_buffer <= released_)
        ++item;
      if (const int earlier = released_ - buffers; earlier >= 0) {
        wait_for(earlier);  // which all may have skipped
        vacant(earlier).wait(earlier / kBarriers % 2);
      }
      fill<kCareful>(warp, released_, item);
    }
  }

  __device__ __forceinline__ void wait_until(int buffer) {
#pragma unroll 1
    for (; arrived_ < buffer; ++arrived_) wait_for(arrived_);
  }

  // Each lane leaves one buffer. The warp has come to `item`.
  template <bool kCareful, typename W>
  __device__ __forceinline__ void release_until(const W& warp, int buffer, int item) {
    __syncwarp();
    const bool leaves = released_ + lane_index() < buffer;
    if (kProducer) {
      if (leaves) vacant(released_ + lane_index()).arrive();
    } else {
      uint32_t* count = state().finished + uint32_t(released_ + lane_index()) % kBarriers;
      uint32_t last = __ballot_sync(kAllLanes, leaves && is_last_to_leave(count));
#pragma unroll 1
      for (; last; last &= last - 1) {
        const int left = released_ + __ffs(last) - 1;
        if (left >= arrived_) wait_for(left);  // which all may have skipped
        fill<kCareful>(warp, left + warp.schedule.sweep.buffers.by,
                       max(item - 1, state().run.first_item));
      }
    }
    released_ = buffer;
  }

 private:
  struct Run {
    int head, skipped, first_item, last_item, end_buffer;
  };

  // Its size keeps the buffers aligned.
  struct alignas(128) State {
    uint64_t full[kBarriers], vacant[kProducer ? kBarriers : 1];
    uint64_t landed[kMaxWarps];  // for a buffer that the warp must still quarantine
    uint32_t finished[kProducer ? 1 : kBarriers];  // warps
    Run run;
  };

  __device__ __forceinline__ static State& state() {
    __shared__ State shared;
    return shared;
  }

  __device__ __forceinline__ static Barrier full(uint32_t buffer) {
    return {shared_address(state().full + buffer % kBarriers)};
  }

  __device__ __forceinline__ static void wait_for(uint32_t buffer) {
    full(buffer).wait(buffer / kBarriers % 2);
  }

  __device__ __forceinline__ static Barrier vacant(uint32_t buffer) {
    return {shared_address(state().vacant + buffer % kBarriers)};
  }

  __device__ __forceinline__ static Barrier landed() {
    return {shared_address(state().landed + warp_index())};
  }

  // The buffer belongs to `item` or a later one.
  template <bool kCareful, typename W>
  __device__ __forceinline__ void fill(const W& warp, int buffer, int item) {
    const Sweep& sweep = warp.schedule.sweep;
    if (buffer >= state().run.end_buffer) return;
    uint32_t round = buffer;
    const int cells = sweep.line_cells << sweep.log_lines,
              cell = divide(round, sweep.buffers) * cells;
    if (lane_index() == 0)
      start_copies(warp, buffer, item, cell, kCareful ? landed() : full(buffer));
    __syncwarp();
    if constexpr (kCareful) {
      landed().wait(landings_++ % 2);
      quarantine_cells(warp.schedule.plan, shared_address(memory), cell, cells, lane_index(), 32);
      publish_stores();
      full(buffer).arrive_for_warp();
    }
  }

  template <typename W>
  __device__ __forceinline__ static void start_copies(const W& warp, int buffer, int item, int cell,
                                                      Barrier arrived) {
    const Plan& plan = warp.schedule.plan;
    const Sweep& sweep = warp.schedule.sweep;
    const Run run = state().run;
#pragma unroll 1
    while (item < run.last_item && warp.job.stop(item + 1).first_buffer <= buffer) ++item;
    Stop stop = warp.job.stop(item);
    uint32_t own = buffer - stop.first_buffer, member = 0;
    if (kRowsAreKeys && sweep.member_buffers.by)
      member = own, own = divide(member, sweep.member_buffers);
    const int line = (own << sweep.log_lines) + run.skipped;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) stop.corner.at[a] += line * plan.axis[a].is_swept;
    copy_columns(warp.schedule, stop.corner, run.head + member, shared_address(memory), cell,
                 arrived);
  }

  int arrived_ = 0, released_ = 0;
  uint32_t landings_ = 0;
};

}  // namespace jax_na::attention::patch
