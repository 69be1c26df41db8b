// For the causal convolution, a thread slides a few channels' window through a chunk, so no input
// is read twice but for the chunk's edges.
#pragma once

#include "delta/filter.cuh"
#include "delta/sequences.cuh"

namespace jax_na::delta {

constexpr int kTogether = 8;  // tokens whose loads are in flight

// Tokens count from the chunk's first.
struct Slider {
  using Floats = Run<float, kFilterChannels>;

  const Convolution& problem;
  const int channel;
  const uint32_t chunk_number;
  const Sequence sequence;
  const Chunk chunk;
  Filter filter;
  Window inputs;

  __device__ __forceinline__ explicit Slider(const Convolution& problem)
      : problem(problem),
        channel((blockIdx.x % problem.blocks_of_a_chunk * kThreads + threadIdx.x) *
                kFilterChannels),
        chunk_number(blockIdx.x / problem.blocks_of_a_chunk),
        sequence(find_sequence(problem, chunk_number)),
        chunk(sequence.chunk(static_cast<int>(chunk_number - sequence.first_chunk))) {}

  __device__ __forceinline__ bool opens_sequence() const { return chunk.first == sequence.first; }

  __device__ __forceinline__ size_t index(int token) const {
    return size_t{chunk.first + token} * problem.channels + channel;
  }

  // For a token before the sequence, which lies in the initial state.
  __device__ __forceinline__ size_t state_index(int token) const {
    return ((size_t{sequence.number} + 1) * (kTaps - 1) + token) * problem.channels + channel;
  }

  __device__ __forceinline__ Token read(const void* array, int token) const {
    return *reinterpret_cast<const Token*>(static_cast<const Element*>(array) + index(token));
  }

  __device__ __forceinline__ int reach(int token) const {
    return problem.reach[chunk.first + token];
  }

  __device__ __forceinline__ void write(void* array, int token, const Token& value) const {
    *reinterpret_cast<Token*>(static_cast<Element*>(array) + index(token)) = value;
  }

  __device__ __forceinline__ void start() {
    const size_t copy = chunk_number / problem.chunks / problem.batch_of_copy;
    filter.load(problem.weight, problem.bias, copy * problem.channels + channel);
#pragma unroll
    for (int token = 1 - kTaps; token < 0; ++token) {
      if (opens_sequence()) {
        inputs.push(*reinterpret_cast<const Floats*>(problem.state + state_index(token)));
      } else {
        inputs.push(read(problem.x, token));
      }
    }
  }
};

}  // namespace jax_na::delta
