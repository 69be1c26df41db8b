// The loop over a job's stages, for each of the two ways in which slabs arrive.
#pragma once

#include "attention/patch/ring.cuh"
#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

// Here a pass's fetch() brings only the warp's own rows, and settle() need not wait for the block.
template <typename W, typename Pass>
__device__ __forceinline__ void run_stages_from_ring(W& warp, int length, Stage stage, Pass& pass) {
  const Plan& plan = warp.schedule.plan;
  const auto fill = [&](int buffer, int stages_ahead) {
    Stage coming = stage;
#pragma unroll 1
    for (int n = 0; n < stages_ahead; ++n) coming = pass.next(coming);
    if (coming.item >= length) return;
    warp.ring.fill(warp.schedule, buffer, warp.job.extent(coming).first_token,
                   warp.column_head(coming));
  };
  publish_stores();
  __syncthreads();
  if (threadIdx.x < plan.buffers) fill(threadIdx.x, threadIdx.x);
  if (stage.item < length) pass.fetch(stage, 0);
  wait_for_copies();
  __syncthreads();  // for the cached stencils
  for (; stage.item < length; stage = pass.next(stage), warp.ring.advance(plan)) {
    wait_for_copies();
    pass.settle(stage, 0);
    pass.open(stage);
    __syncwarp();
    if (const Stage ahead = pass.next(stage); ahead.item < length) pass.fetch(ahead, 0);
    pass.compute(stage, warp.ring.wait(plan));
    if (warp.ring.finish()) fill(0, plan.buffers);
    __syncwarp();
  }
}

// With one buffer, only other blocks on the multiprocessor cover the wait for the copies.
template <typename W, typename Pass>
__device__ __forceinline__ void run_stages_together(W& warp, int length, const void* memory,
                                                    Stage stage, Pass& pass) {
  const Plan& plan = warp.schedule.plan;
  uint32_t buffer = uniform(shared_address(memory));
  const uint32_t swap =
      uniform(buffer ^ (buffer + (plan.buffers - 1) * kSources * plan.slab_bytes));
  for (bool fetched = false; stage.item < length; stage = pass.next(stage), buffer ^= swap) {
    if (!fetched) {
      __syncthreads();
      pass.fetch(stage, buffer);
    }
    wait_for_copies();
    pass.settle(stage, buffer);
    pass.open(stage);
    fetched = swap != 0;
    if (const Stage ahead = pass.next(stage); fetched && ahead.item < length) {
      __syncwarp();
      pass.fetch(ahead, buffer ^ swap);
    }
    pass.compute(stage, buffer);
  }
}

// Runs a pass over the stages from `stage` to the end of the job. The pass supplies:
//   next(stage)             the stage after this one
//   fetch(stage, buffer)    start the stage's copies
//   settle(stage, buffer)   amend what this warp has copied, then wait for the whole block
//   open(stage)             take rows out of their buffer, which with two buffers the next fetch
//                           may overwrite
//   compute(stage, buffer)
template <typename W, typename Pass>
__device__ __forceinline__ void run_stages(W& warp, int length, const void* memory, Stage stage,
                                           Pass& pass) {
  if constexpr (kTensorCopies) {
    run_stages_from_ring(warp, length, stage, pass);
  } else {
    run_stages_together(warp, length, memory, stage, pass);
  }
}

}  // namespace jax_na::attention::patch
