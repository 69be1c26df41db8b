// The L2 norm. The order of a row's sum depends on its size alone.
#include "common/runs.cuh"

namespace jax_na::delta {

// 2^log_lanes lanes share a row. A longer row is read twice, the second time from the cache.
// With kBackward, the result is the gradient of x.
extern "C" __global__ __launch_bounds__(kThreads) void jax_na_delta_norm(const Norm norm,
                                                                         int log_lanes,
                                                                         const uint4* d_y,
                                                                         uint4* result) {
  using T = Element;
  constexpr int kCount = 16 / sizeof(T);
  using Unit = Run<T, kCount>;
  const uint32_t lanes = 1 << log_lanes, own = threadIdx.x & (lanes - 1);
  const uint32_t row = blockIdx.x * (kThreads >> log_lanes) + (threadIdx.x >> log_lanes);
  const uint32_t units = row < norm.rows ? norm.units : 0, first = row * norm.units;
  const auto read = [&](const uint4* array, uint32_t n) {
    return elements_of<T>(__ldg(array + first + n));
  };
  float squares = 0, along = 0;
#pragma unroll 1
  for (uint32_t n = own; n < units; n += lanes) {
    const Unit x = read(norm.x, n), gradient = kBackward ? read(d_y, n) : Unit{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      squares = fmaf(x[i], x[i], squares);
      along = fmaf(x[i], gradient[i], along);
    }
  }
  for (int bit = 1; bit < lanes; bit *= 2) {
    squares += __shfl_xor_sync(kAllLanes, squares, bit);
    if (kBackward) along += __shfl_xor_sync(kAllLanes, along, bit);
  }
  const float inverse = rsqrtf(squares + norm.epsilon), removed = inverse * (inverse * along);
#pragma unroll 1
  for (uint32_t n = own; n < units; n += lanes) {
    const Unit x = read(norm.x, n), gradient = kBackward ? read(d_y, n) : Unit{};
    const Unit found = Unit::of(
        [&](int i) { return inverse * (kBackward ? fmaf(-removed, x[i], gradient[i]) : x[i]); });
    store_if(true, result + first + n, found.words);
  }
}

}  // namespace jax_na::delta
