// Launches the variant of a pass that fits a call.
#pragma once

#include <algorithm>

#include "attention/biased/sm80/block.cuh"
#include "common/launch.cuh"

namespace jax_na::attention::biased::sm80 {

// A pass is a class with the type B, which is like Block, and run(problem, buffers, memory,
// arrays).
template <typename Pass, typename Arrays>
__global__ __launch_bounds__(32 * Pass::B::kWarps, Pass::B::kResident) void biased_kernel(
    const __grid_constant__ Problem problem, int buffers, const __grid_constant__ Arrays arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, buffers, memory, arrays);
}

// The plain variants take a bias and the keys' terms alone. `_is_plain` in Python agrees.
inline bool is_plain(const Problem& p) {
  return !(p.bounds || p.visible.words || p.drops() || p.queries.shares_bias ||
           p.keys.shares_bias || p.bias_heads != p.queries.heads || p.group.by > 1);
}

template <template <typename, int, bool> class Pass, typename T, typename Arrays>
cudaError_t launch_for_type(const Problem& problem, const Plan& plan, const Arrays& arrays,
                            int copies, cudaStream_t stream) {
  const auto run = [&](auto pass) {
    using B = typename decltype(pass)::B;
    const int buffers = std::clamp(plan.shared_bytes / B::kResident / B::kBytes, 1, 3);
    return launch_kernel(biased_kernel<decltype(pass), Arrays>, dim3(B::count(problem), copies),
                         32 * B::kWarps, buffers * B::kBytes, stream, problem, buffers, arrays);
  };
  const int dim = std::max(problem.query.head_units, problem.value.head_units) * 16 / sizeof(T);
  if (dim > 64) return run(Pass<T, 128, true>{});
  if (!is_plain(problem)) return run(Pass<T, 64, true>{});
  return dim > 32 ? run(Pass<T, 64, false>{}) : run(Pass<T, 32, false>{});
}

// `copies` is the launch's second axis.
template <template <typename, int, bool> class Pass, typename Arrays>
cudaError_t launch_pass(const Problem& problem, const Plan& plan, const Arrays& arrays, int copies,
                        cudaStream_t stream) {
  const auto run = problem.element == Element::kFloat16 ? launch_for_type<Pass, __half, Arrays>
                   : problem.element == Element::kBfloat16
                       ? launch_for_type<Pass, __nv_bfloat16, Arrays>
                   : problem.is_exact ? launch_for_type<Pass, Float32, Arrays>
                                      : launch_for_type<Pass, Tf32, Arrays>;
  return run(problem, plan, arrays, copies, stream);
}

}  // namespace jax_na::attention::biased::sm80
