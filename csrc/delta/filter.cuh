// The causal convolution's arithmetic for one token. Every kernel uses it, so they give equal bits.
#pragma once

#include "common/runs.cuh"

namespace jax_na::delta {

__device__ __forceinline__ float sigmoid(float z) {
  return fast_inverse(1 + fast_exp2(__fmul_rn(-kLog2E, z)));
}

// The last kTaps values of each of a thread's channels, oldest first.
struct Window {
  float at[kTaps][kFilterChannels] = {};

  template <typename Values>
  __device__ __forceinline__ void push(const Values& values) {
#pragma unroll
    for (int c = 0; c < kFilterChannels; ++c) {
#pragma unroll
      for (int j = 0; j < kTaps - 1; ++j) at[j][c] = at[j + 1][c];
      at[kTaps - 1][c] = values[c];
    }
  }

  // Zeroes the values that lie more than `reach` before the last.
  __device__ __forceinline__ void forget(int reach) {
#pragma unroll
    for (int i = 0; i < (kTaps - 1) * kFilterChannels; ++i) {
      if (kTaps - 1 - i / kFilterChannels > reach) at[i / kFilterChannels][i % kFilterChannels] = 0;
    }
  }
};

using Token = Run<Element, kFilterChannels>;

struct Filter {
  float weight[kTaps][kFilterChannels], bias[kFilterChannels];

  // The arrays are [channels, kTaps] and [channels]. A null `biases` counts as zeros.
  template <typename Weight>
  __device__ __forceinline__ void load(const Weight* weights, const float* biases, size_t channel) {
    const auto* runs =
        reinterpret_cast<const Run<Weight, kFilterChannels>*>(weights + channel * kTaps);
#pragma unroll
    for (int n = 0; n < kTaps; ++n) {
      const auto run = runs[n];
#pragma unroll
      for (int i = 0; i < kFilterChannels; ++i) {
        const int entry = n * kFilterChannels + i;
        weight[entry % kTaps][entry / kTaps] = run[i];
      }
    }
#pragma unroll
    for (int c = 0; c < kFilterChannels; ++c) bias[c] = biases ? biases[channel + c] : 0;
  }

  // Returns one channel's result before the activation.
  __device__ __forceinline__ float mixed(const Window& inputs, int c) const {
    float z = bias[c];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) z = fmaf(weight[j][c], inputs.at[j][c], z);
    return z;
  }

  __device__ __forceinline__ Token output(const Window& inputs) const {
    return Token::of([&](int c) {
      const float z = mixed(inputs, c);
      return kActivates ? z * sigmoid(z) : z;
    });
  }
};

}  // namespace jax_na::delta
