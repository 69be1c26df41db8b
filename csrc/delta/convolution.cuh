// The causal convolution.
#include "delta/slider.cuh"

namespace jax_na::delta {

extern "C" __global__ __launch_bounds__(kThreads) void jax_na_delta_convolution(
    const __grid_constant__ Convolution problem, void* y) {
  Slider s(problem);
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
      const Token out = s.filter.output(s.inputs);
      if (first + n < s.chunk.tokens) s.write(y, first + n, out);
    }
  }
}

}  // namespace jax_na::delta
