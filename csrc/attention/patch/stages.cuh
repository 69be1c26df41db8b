// The loop over a job's stages, for each of the three ways in which columns arrive.
#pragma once

#include "attention/patch/line_ring.cuh"
#include "attention/patch/slab_ring.cuh"

namespace jax_na::attention::patch {

using Ring = std::conditional_t<kSweeps, LineRing, SlabRing>;

// With either ring, a pass's fetch() brings only the warp's own rows, and settle() need not wait
// for the block.
template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_stages_from_lines(W& warp, int length, Stage stage,
                                                      Pass& pass) {
  if (stage.item >= length) return;
  auto& job = warp.job;
  const bool produces = kProducer && warp_index() == consumer_warps();
  if (!produces) warp.fetch(pass, stage, 0), job.present = job.packed(stage);
  warp.ring.template start<kCareful>(warp, stage, length);
  if (produces) return warp.ring.template produce<kCareful>(warp, stage.item);
  wait_for_copies();
  sync_named(1, 32 * consumer_warps());  // for the cached stencils
  while (true) {
    const int first = job.first_buffer(stage);
    warp.ring.template release_until<kCareful>(warp, first + job.present.first_kept(), stage.item);
    wait_for_copies();
    pass.settle(stage, 0);
    pass.open(stage);
    __syncwarp();
    const Stage ahead = pass.next(stage);
    const int end = first + job.present.end_buffer();
    if (ahead.item < length) warp.fetch(pass, ahead, 0), job.present = job.packed(ahead);
    warp.ring.wait_until(end);
    pass.compute(stage, shared_address(memory));
    if (ahead.item >= length) break;
    stage = ahead;
  }
  warp.ring.template release_until<kCareful>(warp, job.end_buffer(length - 1), length - 1);
  warp.ring.wait_until(job.end_buffer(length - 1));
}

// The whole block calls this, once a slab has arrived.
__device__ __forceinline__ void quarantine_slab(const Plan& plan, uint32_t buffer) {
  __syncthreads();
  quarantine_cells(plan, buffer, 0, plan.slab_tokens, threadIdx.x, blockDim.x);
  if constexpr (kTensorCopies) publish_stores();
  __syncthreads();
}

template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_stages_from_slabs(W& warp, int length, Stage stage,
                                                      Pass& pass) {
  const Plan& plan = warp.schedule.plan;
  const auto fill = [&](int buffer, int stages_ahead) {
    Stage coming = stage;
#pragma unroll 1
    for (int n = 0; n < stages_ahead; ++n) coming = pass.next(coming);
    if (coming.item >= length) return;
    if (warp.is_outside(coming.item)) return warp.ring.skip(plan, buffer);
    warp.ring.fill(warp.schedule, buffer, warp.extent(coming).first_token,
                   warp.first_column_head() + coming.member);
  };
  publish_stores();
  __syncthreads();
  if (threadIdx.x < plan.buffers) fill(threadIdx.x, threadIdx.x);
  if (stage.item < length) warp.fetch(pass, stage, 0);
  wait_for_copies();
  __syncthreads();  // for the cached stencils
  for (; stage.item < length; stage = pass.next(stage), warp.ring.advance(plan)) {
    wait_for_copies();
    pass.settle(stage, 0);
    pass.open(stage);
    __syncwarp();
    if (const Stage ahead = pass.next(stage); ahead.item < length) warp.fetch(pass, ahead, 0);
    const uint32_t buffer = warp.ring.wait(plan);
    if (kCareful) quarantine_slab(plan, buffer);
    pass.compute(stage, buffer);
    if (warp.ring.leave()) fill(0, plan.buffers);
    __syncwarp();
  }
}

// With one buffer, only other blocks on the multiprocessor cover the wait for the copies.
template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_stages_together(W& warp, int length, Stage stage, Pass& pass) {
  const Plan& plan = warp.schedule.plan;
  uint32_t buffer = uniform(shared_address(memory));
  const uint32_t swap =
      uniform(buffer ^ (buffer + (plan.buffers - 1) * kSources * plan.slab_bytes));
  for (bool fetched = false; stage.item < length; stage = pass.next(stage), buffer ^= swap) {
    if (!fetched) {
      __syncthreads();
      warp.fetch(pass, stage, buffer);
    }
    wait_for_copies();
    pass.settle(stage, buffer);
    pass.open(stage);
    fetched = swap != 0;
    if (const Stage ahead = pass.next(stage); fetched && ahead.item < length) {
      __syncwarp();
      warp.fetch(pass, ahead, buffer ^ swap);
    }
    if (kCareful) quarantine_slab(plan, buffer);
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
template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_stages(W& warp, int length, Stage stage, Pass& pass) {
  if constexpr (kSweeps) {
    run_stages_from_lines<kCareful>(warp, length, stage, pass);
  } else if constexpr (kTensorCopies) {
    run_stages_from_slabs<kCareful>(warp, length, stage, pass);
  } else {
    run_stages_together<kCareful>(warp, length, stage, pass);
  }
}

// Runs a pass on the job, or a careful one on the items that have a bit in `wanted`, modulo 32.
template <bool kCareful, typename W, typename Pass>
__device__ __forceinline__ void run_items(W& warp, uint32_t wanted, Pass& pass) {
  if constexpr (!kCareful) return run_stages<false>(warp, warp.job.length, Stage{}, pass);
  for (int first = 0, end = 0; kCareful && first < warp.job.length; first = ++end) {
    while (end < warp.job.length && wanted >> end % 32 & 1) ++end;
    run_stages<true>(warp, end, Stage{first}, pass);
  }
}

// It starts from the kernel's arguments in a function of its own, so that it takes no register from
// the first attempt.
template <typename Pass, typename... Arrays>
__device__ __noinline__ void try_again(Attempt attempt, uint32_t failed, Variant::Job::State& state,
                                       Ring& ring, const Variant::Schedule& schedule,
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
  __shared__ Variant::Job::State state;
  typename Pass<false>::W warp(schedule, inputs, state);
  if (kSized && warp.job.length == 0) return;
  if constexpr (kTensorCopies) Ring::prepare();
  Pass<false>(warp, Attempt::kFirst, arrays...).run(~0u);
  __syncthreads();
  const uint32_t failed = state.failed;
  if (!failed) return;
  Ring ring = warp.ring;
#pragma unroll 1
  for (int attempt = kHasExactAttempt ? 1 : 2; attempt <= 2; ++attempt)
    try_again<Pass<true>>(Attempt(attempt), failed, state, ring, schedule, inputs, arrays...);
}

}  // namespace jax_na::attention::patch
