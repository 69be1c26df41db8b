// Picks a kernel's instantiation from the plan and launches it.
#pragma once

#include "neighborhood/patch/bias.cuh"

namespace jax_na::neighborhood::patch {

template <typename T, int kDimension, typename BiasSource>
struct Variant {
  using Element = T;
  using Bias = BiasSource;
  static constexpr int kDim = kDimension;
};

template <typename T, typename Bias, typename Launch>
cudaError_t with_dim(int dim, Launch launch) {
  switch (dim) {
    case 32:
      return launch(Variant<T, 32, Bias>{});
    case 64:
      return launch(Variant<T, 64, Bias>{});
    case 128:
      return launch(Variant<T, 128, Bias>{});
    default:
      return cudaErrorInvalidValue;
  }
}

template <typename Bias, typename Launch>
cudaError_t with_element(Element element, int dim, Launch launch) {
  return element == Element::kFloat16 ? with_dim<__half, Bias>(dim, launch)
                                      : with_dim<__nv_bfloat16, Bias>(dim, launch);
}

// Builds the patterns if the plan has any, then calls `launch` with the Variant that fits.
template <typename Launch>
cudaError_t with_variant(const Schedule& schedule, const Inputs& inputs, cudaStream_t stream,
                         Launch launch) {
  const Plan& plan = schedule.plan;
  if (plan.patterns == 0)
    return with_element<LookedUpBias>(inputs.element, plan.kernel_dim, launch);
  if (const cudaError_t error = build_patterns(schedule, inputs, stream)) return error;
  return with_element<PatternBias>(inputs.element, plan.kernel_dim, launch);
}

inline int warps_per_block(const Plan& plan) {
  return plan.axis[0].patches * plan.axis[1].patches * plan.axis[2].patches;
}

// Launches one block for each job, head and copy. Heads vary fastest, since they share cache lines.
template <typename Kernel, typename... Arguments>
cudaError_t launch_jobs(Kernel kernel, int heads, int shared_bytes, cudaStream_t stream,
                        const Schedule& schedule, const Inputs& inputs,
                        const Arguments&... arguments) {
  // Always ask for the card's whole allowance: a limit fitted to this launch could be lowered by
  // another host thread before the launch happens.
  int device, allowance;
  cudaFuncAttributes attributes;
  cudaError_t error = cudaGetDevice(&device);
  if (!error)
    error = cudaDeviceGetAttribute(&allowance, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (!error) error = cudaFuncGetAttributes(&attributes, kernel);
  if (!error) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 allowance - static_cast<int>(attributes.sharedSizeBytes));
  }
  if (error) return error;
  const Plan& plan = schedule.plan;
  const dim3 blocks(plan.jobs * heads, inputs.copies);
  kernel<<<blocks, 32 * warps_per_block(plan), shared_bytes, stream>>>(schedule, inputs,
                                                                       arguments...);
  return cudaGetLastError();
}

}  // namespace jax_na::neighborhood::patch
