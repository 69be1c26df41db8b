// For the causal convolution, a thread slides a few channels' window through a chunk, so no input
// is read twice but for the chunk's edges. Every token gets the same arithmetic, wherever it lies.
#pragma once

#include "common/runs.cuh"
#include "delta/sequences.cuh"

namespace jax_na::delta {

constexpr int kTaps = kWidestFilter;  // a narrower filter skips the first ones
constexpr int kTogether = 8;          // tokens whose loads are in flight

__device__ __forceinline__ float sigmoid(float z) {
  return fast_inverse(1 + fast_exp2(__fmul_rn(-kLog2E, z)));
}

// The last kTaps values of each channel, oldest first.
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

  // Zeroes those that lie more than `reach` before the last.
  __device__ __forceinline__ void forget(int reach) {
#pragma unroll
    for (int i = 0; i < (kTaps - 1) * kFilterChannels; ++i) {
      if (kTaps - 1 - i / kFilterChannels > reach) at[i / kFilterChannels][i % kFilterChannels] = 0;
    }
  }
};

// Tokens count from the chunk's first.
template <typename T>
struct Slider {
  using Token = Run<T, kFilterChannels>;
  using Floats = Run<float, kFilterChannels>;

  const Convolution& problem;
  const int channel, skipped;
  const uint32_t chunk_number;
  const Sequence sequence;
  const Chunk chunk;
  float weight[kTaps][kFilterChannels], bias[kFilterChannels];
  Window inputs;

  __device__ __forceinline__ explicit Slider(const Convolution& problem)
      : problem(problem),
        channel((blockIdx.x % problem.blocks_of_a_chunk * kThreads + threadIdx.x) *
                kFilterChannels),
        skipped(kTaps - problem.width),
        chunk_number(blockIdx.x / problem.blocks_of_a_chunk),
        sequence(find_sequence(problem, chunk_number)),
        chunk(sequence.chunk(static_cast<int>(chunk_number - sequence.first_chunk))) {}

  __device__ __forceinline__ bool opens_sequence() const { return chunk.first == sequence.first; }

  __device__ __forceinline__ size_t index(int token) const {
    return size_t{chunk.first + token} * problem.channels + channel;
  }

  // Of a token before the sequence.
  __device__ __forceinline__ size_t state_index(int token) const {
    return ((size_t{sequence.number} + 1) * (problem.width - 1) + token) * problem.channels +
           channel;
  }

  __device__ __forceinline__ Token read(const void* array, int token) const {
    return *reinterpret_cast<const Token*>(static_cast<const T*>(array) + index(token));
  }

  __device__ __forceinline__ int reach(int token) const {
    return problem.reach[chunk.first + token];
  }

  __device__ __forceinline__ void write(void* array, int token, const Token& value) const {
    *reinterpret_cast<Token*>(static_cast<T*>(array) + index(token)) = value;
  }

  __device__ __forceinline__ void start() {
    const int copy = chunk_number / problem.chunks / problem.batch_of_copy;
#pragma unroll
    for (int c = 0; c < kFilterChannels; ++c) {
      const size_t own = static_cast<size_t>(copy) * problem.channels + channel + c;
      bias[c] = problem.bias[own];
#pragma unroll
      for (int j = 0; j < kTaps; ++j)
        weight[j][c] = j < skipped ? 0 : problem.weight[own * problem.width + j - skipped];
    }
#pragma unroll
    for (int token = 1 - kTaps; token < 0; ++token) {
      if (token <= -problem.width) continue;
      if (opens_sequence()) {
        inputs.push(*reinterpret_cast<const Floats*>(problem.state + state_index(token)));
      } else {
        inputs.push(read(problem.x, token));
      }
    }
  }

  // Before the activation. A skipped tap is no zero weight: its input may be NaN.
  __device__ __forceinline__ float mixed(int c) const {
    float z = bias[c];
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      if (j >= kTaps - 2 || j >= skipped) z = fmaf(weight[j][c], inputs.at[j][c], z);
    }
    return z;
  }
};

}  // namespace jax_na::delta
