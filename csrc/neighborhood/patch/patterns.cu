// Fills the patterns that PatternBias reads.
#include "neighborhood/patch/bias.cuh"

namespace jax_na::neighborhood::patch {
namespace {

constexpr int kWarps = 8;

// A block writes one head's pattern for one kind of box, from an example of that kind.
__global__ __launch_bounds__(32 *
                             kWarps) void pattern_kernel(const __grid_constant__ Schedule schedule,
                                                         const __grid_constant__ Inputs inputs) {
  const Plan& plan = schedule.plan;
  const int pattern = blockIdx.x % plan.patterns, head = blockIdx.x / plan.patterns;
  // What follows is a chain of dependent loads. Fetching their lines at once shortens it.
  const int word = 32 * threadIdx.x;
  if (word < plan.jobs_at) touch(schedule.words + word);
  if (word < plan.table_size) touch(inputs.table + table_head(plan, head) * plan.table_size + word);

  Patch patch;
  SlabIndex slab;
#pragma unroll
  for (int a = kAxes - 1, rest = pattern; a >= 0; rest /= plan.axis[a].kinds, --a) {
    const int example = plan.axis[a].examples_at + 3 * (rest % plan.axis[a].kinds);
    const TileClass tile = read_class(schedule, a, read_word(schedule, example));
    slab.at[a] = read_word(schedule, example + 1);
    patch.axis[a] = read_patch(schedule, a, tile, read_word(schedule, example + 2));
  }
  const Box box = locate_box(schedule, patch, slab);
  const LookedUpBias bias(schedule, patch, box, head);
  float4* out = pattern_terms(schedule, head, pattern);
  for (int step = warp_index(); step < box.steps; step += kWarps) {
    const Scores terms = bias.read(schedule, inputs, step);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      out[64 * step + 32 * n] = {terms.at[n][0], terms.at[n][1], terms.at[n][2], terms.at[n][3]};
    }
  }
}

}  // namespace

cudaError_t build_patterns(const Schedule& schedule, const Inputs& inputs, cudaStream_t stream) {
  const dim3 blocks(schedule.plan.patterns * (inputs.table ? inputs.heads : 1),
                    inputs.table ? inputs.copies : 1);
  pattern_kernel<<<blocks, 32 * kWarps, 0, stream>>>(schedule, inputs);
  return cudaGetLastError();
}

}  // namespace jax_na::neighborhood::patch
