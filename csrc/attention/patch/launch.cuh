// Picks a kernel's instantiation from the plan and launches it.
#pragma once

#include "attention/patch/bias.cuh"
#include "attention/patch/ring.cuh"
#include "common/launch.cuh"

namespace jax_na::attention::patch {

template <typename T, int kDimension, typename BiasSource, Extras kExtrasOfPairs,
          bool kTakesAdditional, bool kFromRing>
struct Variant {
  using Element = T;
  using Bias = BiasSource;
  static constexpr int kDim = kDimension;
  static constexpr int kVector = kDim * sizeof(T);  // bytes
  static constexpr Extras kExtras = kExtrasOfPairs;
  static constexpr bool kAdditional = kTakesAdditional;  // keys
  static constexpr bool kTensorCopies = kFromRing;
  using Schedule = std::conditional_t<kTensorCopies, RingSchedule, patch::Schedule>;
  static constexpr bool kPairs = kExtras >= Extras::kPairs;
  static constexpr int kWarps = kVector == 64 ? 16 : kVector == 128 ? 12 : 8;  // by registers
  static constexpr bool kMeanKeys = takes_mean_keys(sizeof(T), kDim);
  // Whether the registers have room to unroll the steps.
  static constexpr bool kTuned = kVector <= 256 && !std::is_same_v<T, Float32>;
  static constexpr Arithmetic kArithmetic = std::is_same_v<T, __nv_bfloat16> ? Arithmetic::kBfloat16
                                            : std::is_same_v<T, __half>      ? Arithmetic::kFloat16
                                            : std::is_same_v<T, Tf32>        ? Arithmetic::kTf32
                                                                             : Arithmetic::kFloat32;
  static constexpr bool kExists = is_compiled(kArithmetic, kDim, std::is_same_v<Bias, StencilBias>,
                                              kExtras, kAdditional, kTensorCopies);
};

template <typename V, typename Launch>
cudaError_t if_it_exists(const Plan& plan, Launch launch) {
  if constexpr (V::kExists) {
    if (V::kVector <= kWidestVectorInRegisters || plan.buffers == 1) return launch(V{});
  }
  return cudaErrorInvalidValue;
}

template <bool kRing, typename T, int kDim, typename Bias, Extras kExtras, typename Launch>
cudaError_t with_or_without_additional(const Plan& plan, Launch launch) {
  if (plan.takes_additional)
    return if_it_exists<Variant<T, kDim, Bias, kExtras, true, kRing>>(plan, launch);
  return if_it_exists<Variant<T, kDim, Bias, kExtras, false, kRing>>(plan, launch);
}

template <bool kRing, typename T, int kDim, typename Bias, typename Launch>
cudaError_t with_extras(const Plan& plan, Launch launch) {
  if (plan.extras == Extras::kNone)
    return with_or_without_additional<kRing, T, kDim, Bias, Extras::kNone>(plan, launch);
  if (plan.extras == Extras::kKeyMask)
    return with_or_without_additional<kRing, T, kDim, Bias, Extras::kKeyMask>(plan, launch);
  if (plan.extras == Extras::kPairs)
    return with_or_without_additional<kRing, T, kDim, Bias, Extras::kPairs>(plan, launch);
  return if_it_exists<Variant<T, kDim, Bias, Extras::kAll, true, kRing>>(plan, launch);
}

template <bool kRing, typename T, int kDim = 32, typename Launch>
cudaError_t with_dim(const Plan& plan, Launch launch) {
  if (plan.kernel_dim == kDim) {
    // The widest heads take longest to compile, so their exact variant stands in for TF32.
    using E = std::conditional_t<kDim == 256 && std::is_same_v<T, Tf32>, Float32, T>;
    return plan.stencils ? with_extras<kRing, E, kDim, StencilBias>(plan, launch)
                         : with_extras<kRing, E, kDim, LookedUpBias>(plan, launch);
  }
  if constexpr (kDim < 256) return with_dim<kRing, T, 2 * kDim>(plan, launch);
  return cudaErrorInvalidValue;
}

// Builds the stencils if the plan has any, then calls `launch` with the Variant that fits.
template <bool kRing, typename Launch>
cudaError_t with_variant(const Schedule& schedule, const Inputs& inputs, cudaStream_t stream,
                         Launch launch) {
  const Plan& plan = schedule.plan;
  if (plan.stencils) {
    if (const cudaError_t error = build_stencils(schedule, inputs, stream)) return error;
  }
  if (inputs.element == Element::kFloat16) return with_dim<kRing, __half>(plan, launch);
  if (inputs.element == Element::kBfloat16) return with_dim<kRing, __nv_bfloat16>(plan, launch);
  return plan.is_exact ? with_dim<kRing, Float32>(plan, launch)
                       : with_dim<kRing, Tf32>(plan, launch);
}

inline int warps_per_block(const Plan& plan) {
  return plan.axis[0].patches * plan.axis[1].patches * plan.axis[2].patches;
}

// Launches one block for each job, head and copy. Heads vary fastest, since they share cache lines.
// W is the kernel's Warp, and `columns` are the arrays of its slabs.
template <typename W, typename Kernel, typename... Arguments>
cudaError_t launch_jobs(Kernel kernel, std::initializer_list<ColumnArray> columns, int heads,
                        int shared_bytes, cudaStream_t stream, const Schedule& schedule,
                        const Inputs& inputs, const Arguments&... arguments) {
  const Plan& plan = schedule.plan;
  typename W::Variant::Schedule own = {schedule};
  if constexpr (W::Variant::kTensorCopies) {
    if (auto error = describe_ring<typename W::L>(own, columns)) return error;
  }
  const dim3 blocks(plan.jobs * heads, inputs.copies);
  return launch_kernel(kernel, blocks, 32 * warps_per_block(plan),
                       (shared_bytes + 15) / 16 * 16 + plan.cache_bytes, stream, own, inputs,
                       arguments...);
}

}  // namespace jax_na::attention::patch
