// On Hopper, TMA can bring whole slabs into a ring of one or two buffers. No warp copies a column
// or waits for another. The last one to leave a slab starts the copy that replaces it.
#pragma once

#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

class SlabRing {
  static constexpr int kMostSlabs = 2;

 public:
  // Call this before a barrier for the block.
  __device__ __forceinline__ static void prepare() {
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int slot = 0; slot < kMostSlabs; ++slot) {
      full(slot).initialize(1);
      state().finished[slot] = 0;
    }
  }

  // One thread calls this, to fill the buffer that is `ahead` of the present one.
  __device__ __forceinline__ void fill(const RingSchedule& schedule, int ahead,
                                       uint32_t first_column, int head) const {
    const Plan& plan = schedule.plan;
    const int slot = slot_at(plan, ahead);
    copy_columns(schedule, locate_corner(schedule, first_column), head, buffer(plan, slot), 0,
                 full(slot));
  }

  // Like fill(), for a stage that reads no column.
  __device__ __forceinline__ void skip(const Plan& plan, int ahead) const {
    full(slot_at(plan, ahead)).arrive_expecting(0);
  }

  // Returns the present buffer's address.
  __device__ __forceinline__ uint32_t wait(const Plan& plan) const {
    full(slot_).wait(parity_);
    return buffer(plan, slot_);
  }

  // True in one thread of the last warp to call this, which may then refill the buffer.
  __device__ __forceinline__ bool leave() const {
    __syncwarp();
    return lane_index() == 0 && is_last_to_leave(state().finished + slot_);
  }

  __device__ __forceinline__ void advance(const Plan& plan) {
    if (++slot_ == plan.buffers) slot_ = 0, parity_ ^= 1;
  }

 private:
  // Its size keeps the buffers aligned.
  struct alignas(128) State {
    uint64_t full[kMostSlabs];
    uint32_t finished[kMostSlabs];  // warps
  };

  __device__ __forceinline__ static State& state() {
    __shared__ State shared;
    return shared;
  }

  __device__ __forceinline__ int slot_at(const Plan& plan, int ahead) const {
    return slot_ + ahead - (slot_ + ahead >= plan.buffers ? plan.buffers : 0);
  }

  __device__ __forceinline__ static Barrier full(int slot) {
    return {shared_address(state().full + slot)};
  }

  __device__ __forceinline__ static uint32_t buffer(const Plan& plan, int slot) {
    return shared_address(memory) + slot * kSources * plan.slab_bytes;
  }

  int slot_ = 0, parity_ = 0;
};

}  // namespace jax_na::attention::patch
