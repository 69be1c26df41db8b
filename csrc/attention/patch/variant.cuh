// What follows from the constants of a patch kernel, which patch/kernels.py lists.
#pragma once

#include "attention/patch/slab_job.cuh"
#include "attention/patch/slots.cuh"
#include "attention/patch/sweep_job.cuh"

namespace jax_na::attention::patch {

struct Variant {
  using Bias = std::conditional_t<kStencils, StencilBias, LookedUpBias>;
  using Schedule =
      std::conditional_t<kSweeps, SweepSchedule,
                         std::conditional_t<kTensorCopies, RingSchedule, patch::Schedule>>;
  using Job = std::conditional_t<kSweeps, SweepJob, SlabJob<Bias>>;
};

static_assert(sizeof(Variant::Job::State) <= kJobStateBytes);

constexpr bool kVisitsMove = kSweeps || kSized;  // from one item to the next
constexpr bool kPairs = kHasSlots || kDrops;     // some terms depend on both the query and the key
constexpr bool kHasKeyCodes = kHidesKeys || kDrops;
// Whether the registers have room to unroll the steps.
constexpr bool kTuned = kVector <= 256 && !std::is_same_v<Element, Float32>;

}  // namespace jax_na::attention::patch
