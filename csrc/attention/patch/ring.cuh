// On Hopper, the copy engine keeps a ring of slabs full, so no warp copies a slab or waits for
// another warp. The last one to finish a slab starts the copy that takes its place.
#pragma once

#include "attention/patch/staging.cuh"
#include "common/divisor.cuh"
#include "common/hopper.cuh"

namespace jax_na::attention::patch {

// A third array has each column's statistics or code.
constexpr int kSlabArrays = kRowsAreKeys || kDrops ? 3 : 2 * kSources;

class SlabRing {
 public:
  // Before a barrier for the block.
  __device__ __forceinline__ void prepare() const {
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int slot = 0; slot < kMaxBuffers; ++slot) {
      full(slot).initialize(1);
      state().finished[slot] = 0;
    }
  }

  // For one thread. Fills the buffer that is `ahead` of the present one.
  __device__ __forceinline__ void fill(const RingSchedule& schedule, int ahead,
                                       uint32_t first_token, int head) const {
    const Plan& plan = schedule.plan;
    const int slot = slot_ + ahead - (slot_ + ahead >= plan.buffers ? plan.buffers : 0);
    uint32_t corner[kAxes], group = first_token;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      uint32_t token = first_token;
      corner[a] = divide(token, schedule.period[a]);
      divide(corner[a], schedule.column_step[a]);
      group -= corner[a] * plan.axis[a].column_step;
    }
    constexpr int kBytes = 2 * kSources * kSlabPitch + kSlabArrays % 2 * 16;
    full(slot).arrive_expecting(plan.slab_tokens * kBytes);
#pragma unroll
    for (int i = 0; i < kSlabArrays; ++i) {
      const SlabSource& from = schedule.sources[i];
      copy_box(buffer(plan, slot) + i * second_at(plan), from.map, full(slot), 0,
               group * from.token_step + head * from.head_step, corner[2], corner[1], corner[0]);
    }
  }

  // Gives the present buffer's address.
  __device__ __forceinline__ uint32_t wait(const Plan& plan) const {
    full(slot_).wait(parity_);
    return buffer(plan, slot_);
  }

  // True in one thread of the block's last warp to call this, which may then refill the buffer.
  // The count takes the same way into shared memory as the warp's loads, so it cannot overtake
  // them. TMA writes through another proxy, and the fence orders those writes after all the loads.
  __device__ __forceinline__ bool finish() const {
    const uint32_t others = blockDim.x / 32 - 1;
    uint32_t earlier = ~0u;
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("atom.shared.inc.u32 %0, [%1], %2;"
                   : "=r"(earlier)
                   : "r"(shared_address(state().finished + slot_)), "r"(others)
                   : "memory");
    }
    if (earlier != others) return false;
    publish_stores();
    return true;
  }

  __device__ __forceinline__ void advance(const Plan& plan) {
    if (++slot_ == plan.buffers) slot_ = 0, parity_ ^= 1;
  }

 private:
  // Its size keeps the slabs aligned.
  struct alignas(kRingStateBytes) State {
    uint64_t full[kMaxBuffers];
    uint32_t finished[kMaxBuffers];  // warps
  };

  __device__ __forceinline__ static State& state() {
    __shared__ State shared;
    return shared;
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
