// The gradients of the causal convolution.
#include "delta/slider.cuh"

namespace jax_na::delta {

// An input's gradient is complete kTaps - 1 tokens later, so this runs so far past the chunk.
extern "C" __global__ __launch_bounds__(kThreads, 4) void jax_na_delta_convolution_gradients(
    const __grid_constant__ Convolution problem, const ConvolutionGradients arrays) {
  using Floats = Slider::Floats;
  constexpr int kGroup = kTogether / 2;
  Slider s(problem);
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
        const float z = s.filter.mixed(s.inputs, c), gate = sigmoid(z);
        const float slope = kActivates ? gate * fmaf(z, 1 - gate, 1) : 1;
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
          if (!kHasReach || later <= reaches[later])
            sum += s.filter.weight[j][c] * d_mixed.at[later][c];
        }
        return sum;
      });
      if (finished >= 0 && finished < s.chunk.tokens) {
        s.write(arrays.d_x, finished, Token::of([&](int c) { return d_input[c]; }));
      } else if (finished < 0 && s.opens_sequence()) {
        *reinterpret_cast<Floats*>(arrays.d_state + s.state_index(finished)) = d_input;
      }
    }
  }
#pragma unroll
  for (int j = 0; j <= kTaps; ++j) {
    const size_t row = size_t{s.chunk_number} * (kTaps + 1) + j;
    *reinterpret_cast<Floats*>(arrays.sums + row * problem.channels + s.channel) =
        Floats::of([&](int c) { return sums[j][c]; });
  }
}

}  // namespace jax_na::delta
