// In triangle attention, a batch item whose keys are all hidden outputs the mean of its values, and
// the values' gradient is the mean of the output's. This kernel writes either over the zeros that a
// pass has left there.
#include "common/rows.cuh"
#include "common/runs.cuh"

namespace jax_na::attention::flash {

constexpr int kUnits = 32, kRuns = 8;

// A block has one item and one head, and a thread one unit of every kRuns-th token at a time.
extern "C" __global__ __launch_bounds__(kUnits* kRuns) void jax_na_flash_empty_rows(
    const uint32_t* key_codes, int tokens, int heads, const Vectors from, const Vectors to) {
  constexpr int kElements = 16 / sizeof(Element);
  using Unit = Run<Element, kElements>;
  const uint32_t first = blockIdx.x / heads * tokens, head = blockIdx.x % heads;
  bool sees = false;
  for (int key = threadIdx.x; key < tokens; key += blockDim.x) sees |= key_codes[first + key] != 0;
  if (__syncthreads_or(sees)) return;

  __shared__ float sums[kElements][kRuns][kUnits];
  const int run = warp_index();
  for (int unit = lane_index(); unit - lane_index() < to.head_units; unit += kUnits) {
    const int end = unit < to.head_units ? tokens : 0;
    const auto at = [&](const Vectors& array, int token) {
      return reinterpret_cast<Unit*>(array.data + unit_index(array, first + token, head, unit));
    };
    float own[kElements] = {};
#pragma unroll 4
    for (int token = run; token < end; token += kRuns) {
      const Unit x = *at(from, token);
      for (int i = 0; i < kElements; ++i) own[i] += x[i];
    }
    __syncthreads();
    for (int i = 0; i < kElements; ++i) sums[i][run][lane_index()] = own[i];
    __syncthreads();
    const Unit mean = Unit::of([&](int i) {
      float total = 0;
      for (const auto& of_run : sums[i]) total += of_run[lane_index()];
      return total / tokens;
    });
    for (int token = run; token < end; token += kRuns) *at(to, token) = mean;
  }
}

}  // namespace jax_na::attention::flash
