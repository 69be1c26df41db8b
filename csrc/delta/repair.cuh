// A chunk's matrix products carry a token's NaN to the tokens before it. Such a NaN also stays in
// the state, so this kernel follows the scan and goes token by token wherever the final state is
// not finite. It leaves the finite outputs as they are.
#include "delta/token_rule.cuh"

namespace jax_na::delta {

// Warps are (sequence, head, one of `tiles` tiles of channels).
extern "C" __global__ __launch_bounds__(32 * kWarps) void jax_na_delta_repair(
    const __grid_constant__ Problem problem, const Outputs found, uint32_t tiles) {
  using R = Recurrence<Element, kDim, kOwnChannels, kGatesChannels>;
  const uint32_t warp = blockIdx.x * kWarps + warp_index();
  const uint32_t number = warp / tiles / problem.heads;
  if (number / problem.sequences >= problem.batch) return;
  R recurrence(problem, warp / tiles % problem.heads, warp % tiles);
  recurrence.load_state(found.final, number, true);
  if (recurrence.has_finite_state()) return;

  const Sequence own(problem, number / problem.sequences, number % problem.sequences);
  recurrence.load_state(problem.initial, number, true);
#pragma unroll 1
  for (uint32_t token = own.first; token < own.first + own.tokens; ++token) {
    typename R::Token given;
    typename R::Values values;
    recurrence.read(given, token, Load{});
    recurrence.read(values, token, Load{});
    const auto prepared = recurrence.prepare(given);
    recurrence.clear_if_asked(prepared);
    const auto outputs = recurrence.advance(prepared, values);
    if (lane_index() < 4) recurrence.repair(found.out, token, outputs);
  }
}

}  // namespace jax_na::delta
