// Zeroes the results of tokens that lie before the first packed sequence or after the last.
#include "delta/sequences.cuh"

namespace jax_na::delta {

constexpr int kThreads = 256;

// A token has so many `words`.
extern "C" __global__ __launch_bounds__(kThreads) void jax_na_delta_clearing(
    const __grid_constant__ Packing packing, uint32_t* array, uint32_t words) {
  const auto clear = [&](size_t first, size_t end) {
    for (size_t at = first * words + blockIdx.x * kThreads + threadIdx.x; at < end * words;
         at += gridDim.x * kThreads) {
      array[at] = 0;
    }
  };
  for (int item = 0; item < packing.batch; ++item) {
    const Sequence last(packing, item, packing.sequences - 1);
    clear(item * packing.length, Sequence(packing, item, 0).first);
    clear(last.first + last.tokens, (item + 1) * packing.length);
  }
}

}  // namespace jax_na::delta
