// Fills the stencils that StencilBias reads.
#include "attention/patch/bias.cuh"

namespace jax_na::attention::patch {

constexpr int kWarps = 8;

// A block writes one head's stencil for one kind of footprint, from an example of that kind.
extern "C" __global__ __launch_bounds__(32 * kWarps) void jax_na_patch_stencils(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs) {
  const Plan& plan = schedule.plan;
  const int stencil = blockIdx.x % plan.stencils, head = blockIdx.x / plan.stencils;
  // What follows is a chain of dependent loads. Fetching their lines at once shortens it.
  const int word = 32 * threadIdx.x;
  if (word < plan.jobs_at) touch(schedule.words + word);
  if (word < plan.rpb_size) touch(inputs.rpb + rpb_head(plan, head) * plan.rpb_size + word);

  Patch patch;
  SlabIndex slab;
#pragma unroll
  for (int a = kAxes - 1, rest = stencil; a >= 0; rest /= plan.axis[a].kinds, --a) {
    const int example = plan.axis[a].examples_at + 3 * (rest % plan.axis[a].kinds);
    patch.axis[a] = read_example(schedule, a, example, slab.at[a]);
  }
  const Footprint footprint = locate_footprint(schedule, patch, slab);
  const LookedUpBias bias(schedule, patch, footprint, head);
  float4* out = stencil_terms(schedule, head, stencil);
  for (int step = warp_index(); step < footprint.steps; step += kWarps) {
    const Scores terms = bias.read(schedule, inputs.rpb, step);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      out[64 * step + 32 * n] = {terms.at[n][0], terms.at[n][1], terms.at[n][2], terms.at[n][3]};
    }
  }
}

}  // namespace jax_na::attention::patch
