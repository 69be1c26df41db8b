// The causal convolution of a few tokens for each sequence, whose earlier inputs lie in a pool.
#include "delta/filter.cuh"

namespace jax_na::delta {

// A block takes some channels of one sequence. Sizes and indices count `Token`s.
extern "C" __global__ __launch_bounds__(kThreads) void jax_na_delta_convolution_step(
    const __grid_constant__ ConvolutionStep step, Token* y, Token* pool) {
  const size_t row = step.channels / kFilterChannels, state = (kTaps - 1) * row;
  const size_t sequence = blockIdx.x, item = sequence / step.sequences;
  const uint32_t own = blockIdx.y * kThreads + threadIdx.x;
  if (own >= row) return;
  Filter filter;
  filter.load(static_cast<const Element*>(step.weight), step.bias,
              (item * row + own) * kFilterChannels);
  pool += item * step.states * state + own;

  Window inputs;
  if (const uint32_t initial = step.initial_slots[sequence]; initial < step.states) {
    const Token* before = step.copies
                              ? static_cast<const Token*>(step.copies) + sequence * state + own
                              : pool + initial * state;
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) inputs.push(Token{before[j * row]});
  }
#pragma unroll 1
  for (size_t token = sequence * step.tokens; token < (sequence + 1) * step.tokens; ++token) {
    const Token x = static_cast<const Token*>(step.x)[token * row + own];
    Token out = {};
    if (const uint32_t slot = step.slots[token]; slot < step.states) {
      inputs.push(x);
      out = filter.output(inputs);
#pragma unroll
      for (int j = 1; j < kTaps; ++j)
        pool[slot * state + (j - 1) * row] = Token::of([&](int c) { return inputs.at[j][c]; });
    }
    y[token * row + own] = out;
  }
}

}  // namespace jax_na::delta
