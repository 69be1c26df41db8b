// Picks a kernel's instantiation from the plan and launches it.
#pragma once

#include "neighborhood/patch/bias.cuh"

namespace jax_na::neighborhood::patch {

template <typename T, int kDimension, typename BiasSource, Extras kExtrasOfPairs>
struct Variant {
  using Element = T;
  using Bias = BiasSource;
  static constexpr int kDim = kDimension;
  static constexpr int kVector = kDim * sizeof(T);  // bytes
  static constexpr Extras kExtras = kExtrasOfPairs;
  static constexpr bool kAll = kExtras == Extras::kAll;
  static constexpr int kWarps = kVector == 64 ? 16 : kVector == 128 ? 12 : 8;  // by registers

  // One variant serves every call of each type and size. The others are faster at common calls;
  // `Problem.extras` in Python knows the same list.
  static constexpr bool kPatterns = std::is_same_v<Bias, PatternBias>;
  static constexpr bool kTuned = kVector <= 256 && !std::is_same_v<T, Float32>;
  static constexpr bool kExists =
      kPatterns ? kTuned && (!kAll || kVector <= 128)
                : kAll || (kTuned && sizeof(T) == 2 && kExtras == Extras::kNone);
};

// Calls act(option) for the option with this index.
template <typename... Options, typename Action>
cudaError_t with_option(int index, Action act) {
  cudaError_t error = cudaErrorInvalidValue;
  ((index-- == 0 && (error = act(Options{}), true)) || ...);
  return error;
}

// Calls act(std::integral_constant) for the choice that equals `value`.
template <auto... kChoices, typename Value, typename Action>
cudaError_t with_constant(Value value, Action act) {
  cudaError_t error = cudaErrorInvalidValue;
  ((value == kChoices && (error = act(std::integral_constant<Value, kChoices>{}), true)) || ...);
  return error;
}

// Builds the patterns if the plan has any, then calls `launch` with the Variant that fits.
template <typename Launch>
cudaError_t with_variant(const Schedule& schedule, const Inputs& inputs, cudaStream_t stream,
                         Launch launch) {
  const Plan& plan = schedule.plan;
  if (plan.patterns) {
    if (const cudaError_t error = build_patterns(schedule, inputs, stream)) return error;
  }
  const int type = static_cast<int>(inputs.element) + plan.is_exact;
  return with_option<__half, __nv_bfloat16, Tf32, Float32>(type, [&](auto element) {
    return with_option<LookedUpBias, PatternBias>(plan.patterns > 0, [&](auto bias) {
      return with_constant<32, 64, 128, 256>(plan.kernel_dim, [&](auto dim) {
        return with_constant<Extras::kNone, Extras::kKeyMask, Extras::kAll>(
            plan.extras, [&](auto extras) {
              using V = Variant<decltype(element), decltype(dim)::value, decltype(bias),
                                decltype(extras)::value>;
              if constexpr (V::kExists) {
                if (V::kVector > kWidestVectorInRegisters && plan.buffers > 1)
                  return cudaErrorInvalidValue;
                return launch(V{});
              } else {
                return cudaErrorInvalidValue;
              }
            });
      });
    });
  });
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
