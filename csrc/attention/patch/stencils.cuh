// Fills the stencils that StencilBias reads. With baked slots, each footprint has a stencil of its
// own, which includes its slots.
#include "attention/patch/slots.cuh"

namespace jax_na::attention::patch {

constexpr int kWarps = 8;

// Returns the query of a step's entry [n][i], in the first batch item and the first tile of the
// class.
__device__ __forceinline__ uint32_t query_token(const Schedule& schedule,
                                                const TileClass (&tile)[kAxes], const Patch& patch,
                                                const Footprint& footprint, int step, int n,
                                                int i) {
  const Plan& plan = schedule.plan;
  const int column = 16 * (footprint.first_step + step) + 8 * n + lane_index() % 4 * 2 + i % 2;
  uint32_t token = kRowsAreKeys ? column_offset(plan, tile, footprint,
                                                read_word(schedule, plan.coordinates_at + column))
                                : 0;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    const int row = patch.axis[a].first_row + row_coordinate(plan, i / 2, a);
    token += read_word(schedule, tile[a].tiles_at + kRowsAreKeys) +
             (kRowsAreKeys ? 0 : row * plan.axis[a].row_step);
  }
  return token;
}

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
  TileClass tile[kAxes];
#pragma unroll
  for (int a = kAxes - 1, rest = stencil; a >= 0; rest /= plan.axis[a].kinds, --a) {
    const int example = plan.axis[a].examples_at + 3 * (rest % plan.axis[a].kinds);
    patch.axis[a] = read_example(schedule, a, example, slab.at[a]);
    tile[a] = read_class(schedule, a, read_word(schedule, example));
  }
  const Footprint footprint = locate_footprint(schedule, patch, slab);
  const LookedUpBias bias(schedule, patch, footprint, head);
  SlotIndex index;
  if (kHasSlots) index.visit(plan, patch, footprint);
  float4* out = stencil_terms(schedule, head, stencil);
  for (int step = warp_index(); step < footprint.steps; step += kWarps) {
    StepTerms found = {bias.read(schedule, inputs.rpb, step)};
    if (kHasSlots) {
      index.find(schedule, step, found, [&](int n, int i) {
        if (!found.is_visible(4 * n + i)) return 0u;
        const uint32_t query = query_token(schedule, tile, patch, footprint, step, n, i);
        return __ldg(inputs.score.slot_origins + (query * inputs.heads + head));
      });
      load_slots(inputs.score, found), add_slots(found);
    }
    const Scores& terms = found.bias;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      out[64 * step + 32 * n] = {terms.at[n][0], terms.at[n][1], terms.at[n][2], terms.at[n][3]};
    }
  }
}

}  // namespace jax_na::attention::patch
