// The loop over a job's stages, for each of the two ways in which slabs arrive.
#pragma once

#include "attention/patch/ring.cuh"
#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

// In an attempt after the first, once a slab has arrived. attention/retry.cuh explains it.
__device__ __forceinline__ void quarantine_slab(const Plan& plan, uint32_t buffer,
                                                int summed_vector) {
  __syncthreads();
#pragma unroll 1
  for (int cell = threadIdx.x; cell < plan.slab_tokens; cell += blockDim.x) {
#pragma unroll 1
    for (int vector = 0; vector < 2 * kSources; ++vector) {
      const uint32_t first = buffer + vector / 2 * plan.slab_bytes + cell * kSlabPitch;
      const uint32_t own = first + vector % 2 * second_at(plan);
      const uint32_t tail = (kTensorCopies ? buffer + 16 * cell : first) + 2 * second_at(plan);
      const uint32_t delta = shared_address(&in_shared<QueryStatistics>(tail).delta);
      if (!kRowsAreKeys && vector % 2 != summed_vector) continue;
      quarantine<Element>(
          kDim, [=](int n) { return own + 16 * n; },
          kRowsAreKeys ? delta : first + (1 - vector % 2) * second_at(plan));
    }
  }
  if constexpr (kTensorCopies) publish_stores();
  __syncthreads();
}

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
__device__ __forceinline__ void run_stages_together(W& warp, int length, Stage stage, Pass& pass) {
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
__device__ __forceinline__ void run_stages(W& warp, int length, Stage stage, Pass& pass) {
  if constexpr (kTensorCopies) {
    run_stages_from_ring(warp, length, stage, pass);
  } else {
    run_stages_together(warp, length, stage, pass);
  }
}

// Runs a pass on the job, or a careful one on the items that have a bit in `wanted`, modulo 32.
template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_items(W& warp, uint32_t wanted, Pass& pass) {
  if constexpr (!kCareful) return run_stages(warp, warp.job.length, Stage{}, pass);
  for (int first = 0, end = 0; kCareful && first < warp.job.length; first = ++end) {
    while (end < warp.job.length && wanted >> end % 32 & 1) ++end;
    run_stages(warp, end, Stage{first}, pass);
  }
}

// It starts from the kernel's arguments in a function of its own, so that it takes no register from
// the first attempt.
template <typename Pass, typename... Arrays>
__device__ __noinline__ void try_again(Attempt attempt, uint32_t failed, JobState& state,
                                       SlabRing& ring, const Variant::Schedule& schedule,
                                       const Inputs& inputs, const Arrays&... arrays) {
  __syncthreads();
  typename Pass::W warp(schedule, inputs, state);
  warp.ring = ring;
  Pass(warp, attempt, arrays...).run(failed);
  ring = warp.ring;
}

// Runs Pass<false> on the block's job, and then Pass<true>, the careful one, where that has failed.
template <template <bool> class Pass, bool kHasExactAttempt = false, typename... Arrays>
__device__ __forceinline__ void run_attempts(const Variant::Schedule& schedule,
                                             const Inputs& inputs, const Arrays&... arrays) {
  __shared__ JobState state;
  typename Pass<false>::W warp(schedule, inputs, state);
  if constexpr (kTensorCopies) warp.ring.prepare();
  Pass<false>(warp, Attempt::kFirst, arrays...).run(~0u);
  __syncthreads();
  const uint32_t failed = state.failed;
  if (!failed) return;
  SlabRing ring = warp.ring;
#pragma unroll 1
  for (int attempt = kHasExactAttempt ? 1 : 2; attempt <= 2; ++attempt)
    try_again<Pass<true>>(Attempt(attempt), failed, state, ring, schedule, inputs, arrays...);
}

}  // namespace jax_na::attention::patch
