// The causal convolution. A thread slides a few channels' window through a chunk, so no input is
// read twice but for the chunk's edges. Every token gets the same arithmetic, wherever it lies.
#include "common/launch.cuh"
#include "common/runs.cuh"
#include "delta/filters.h"
#include "delta/sequences.cuh"

namespace jax_na::delta {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = kWidestFilter;  // a narrower filter skips the first ones
constexpr int kTogether = 8;          // tokens whose loads are in flight

__host__ __device__ inline int blocks_for_a_chunk(const Convolution& problem) {
  return (problem.channels / kFilterChannels - 1) / kThreads + 1;
}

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
        channel((blockIdx.x % blocks_for_a_chunk(problem) * kThreads + threadIdx.x) *
                kFilterChannels),
        skipped(kTaps - problem.width),
        chunk_number(blockIdx.x / blocks_for_a_chunk(problem)),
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
    const int copy = chunk_number / problem.chunks() / problem.batch_of_copy;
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

template <typename T, bool kHasReach>
__global__ __launch_bounds__(kThreads) void convolution_kernel(
    const __grid_constant__ Convolution problem, void* y) {
  using Token = typename Slider<T>::Token;
  Slider<T> s(problem);
  if (s.chunk.tokens <= 0 || s.channel >= problem.channels) return;
  s.start();
#pragma unroll 1
  for (int first = 0; first < s.chunk.tokens; first += kTogether) {
    Token x[kTogether];
    int reach[kTogether];
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      x[n] = s.read(problem.x, min(first + n, s.chunk.tokens - 1));
      if (kHasReach) reach[n] = s.reach(min(first + n, s.chunk.tokens - 1));
    }
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      s.inputs.push(x[n]);
      if (kHasReach) s.inputs.forget(reach[n]);
      const Token out = Token::of([&](int c) {
        const float z = s.mixed(c);
        return problem.activates ? z * sigmoid(z) : z;
      });
      if (first + n < s.chunk.tokens) s.write(y, first + n, out);
    }
  }
}

// An input's gradient is complete kTaps - 1 tokens later, so this runs so far past the chunk.
template <typename T, bool kHasReach>
__global__ __launch_bounds__(kThreads, 4) void convolution_gradients_kernel(
    const __grid_constant__ Convolution problem, const ConvolutionGradients arrays) {
  using Token = typename Slider<T>::Token;
  using Floats = typename Slider<T>::Floats;
  constexpr int kGroup = kTogether / 2;
  Slider<T> s(problem);
  if (s.channel >= problem.channels) return;
  float sums[kTaps + 1][kFilterChannels] = {};
  Window d_mixed;
  int reaches[kTaps] = {};                                                // of the same tokens
  const int left = s.sequence.first + s.sequence.tokens - s.chunk.first;  // tokens
  const int end = s.chunk.tokens > 0 ? s.chunk.tokens + kTaps - 1 : 0;
  if (end) s.start();
#pragma unroll 1
  for (int first = 0; first < end; first += kGroup) {
    Token x[kGroup], d_y[kGroup];
    int reach[kGroup];
#pragma unroll
    for (int n = 0; n < kGroup; ++n) {
      x[n] = s.read(problem.x, min(first + n, left - 1));
      d_y[n] = s.read(arrays.d_y, min(first + n, left - 1));
      if (kHasReach) reach[n] = s.reach(min(first + n, left - 1));
    }
#pragma unroll
    for (int n = 0; n < kGroup; ++n) {
      const int token = first + n, finished = token - (kTaps - 1);
      s.inputs.push(x[n]);
      if (kHasReach) s.inputs.forget(reach[n]);
      d_mixed.push(Floats::of([&](int c) {
        const float z = s.mixed(c), gate = sigmoid(z);
        const float slope = problem.activates ? gate * fmaf(z, 1 - gate, 1) : 1;
        return token < left ? d_y[n][c] * slope : 0;
      }));
#pragma unroll
      for (int i = 0; kHasReach && i < kTaps; ++i)
        reaches[i] = i < kTaps - 1 ? reaches[i + 1] : reach[n];
      if (token < s.chunk.tokens) {
#pragma unroll
        for (int c = 0; c < kFilterChannels; ++c) {
          sums[kTaps][c] += d_mixed.at[kTaps - 1][c];
#pragma unroll
          for (int j = 0; j < kTaps; ++j)
            sums[j][c] += d_mixed.at[kTaps - 1][c] * s.inputs.at[j][c];
        }
      }
      const Floats d_input = Floats::of([&](int c) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < kTaps; ++j) {
          const int later = kTaps - 1 - j;
          if ((j >= kTaps - 2 || j >= s.skipped) && (!kHasReach || later <= reaches[later]))
            sum += s.weight[j][c] * d_mixed.at[later][c];
        }
        return sum;
      });
      if (finished >= 0 && finished < s.chunk.tokens) {
        s.write(arrays.d_x, finished, Token::of([&](int c) { return d_input[c]; }));
      } else if (finished < 0 && finished > -problem.width && s.opens_sequence()) {
        *reinterpret_cast<Floats*>(arrays.d_state + s.state_index(finished)) = d_input;
      }
    }
  }
#pragma unroll
  for (int j = 0; j <= kTaps; ++j) {
    if (j < s.skipped) continue;
    const size_t row = size_t{s.chunk_number} * (problem.width + 1) + j - s.skipped;
    *reinterpret_cast<Floats*>(arrays.sums + row * problem.channels + s.channel) =
        Floats::of([&](int c) { return sums[j][c]; });
  }
}

int blocks(const Convolution& problem) {
  return problem.batch * problem.chunks() * blocks_for_a_chunk(problem);
}

}  // namespace

cudaError_t launch_convolution(const Convolution& problem, void* y, cudaStream_t stream) {
  return with_element(problem.element, [&](auto element) {
    using T = decltype(element);
    const auto kernel = problem.reach ? convolution_kernel<T, true> : convolution_kernel<T, false>;
    return launch_kernel(kernel, blocks(problem), kThreads, 0, stream, problem, y);
  });
}

cudaError_t launch_convolution_gradients(const Convolution& problem,
                                         const ConvolutionGradients& arrays, cudaStream_t stream) {
  return with_element(problem.element, [&](auto element) {
    using T = decltype(element);
    const auto kernel = problem.reach ? convolution_gradients_kernel<T, true>
                                      : convolution_gradients_kernel<T, false>;
    return launch_kernel(kernel, blocks(problem), kThreads, 0, stream, problem, arrays);
  });
}

}  // namespace jax_na::delta
