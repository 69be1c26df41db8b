// The L2 norm. The order of a row's sum depends on its size alone.
#include "common/launch.cuh"
#include "common/runs.cuh"
#include "delta/filters.h"

namespace jax_na::delta {
namespace {

constexpr int kThreads = 256;

// 2^log_lanes lanes share a row. A longer row is read twice, the second time from the cache.
template <typename T, bool kBackward>
__global__ __launch_bounds__(kThreads) void norm_kernel(const Norm norm, int log_lanes,
                                                        const uint4* d_y, uint4* result) {
  constexpr int kCount = 16 / sizeof(T);
  using Unit = Run<T, kCount>;
  const uint32_t lanes = 1 << log_lanes, own = threadIdx.x & (lanes - 1);
  const uint32_t row = blockIdx.x * (kThreads >> log_lanes) + (threadIdx.x >> log_lanes);
  const uint32_t units = row < norm.rows ? norm.units : 0, first = row * norm.units;
  const auto read = [&](const uint4* array, uint32_t n) {
    const uint4 unit = __ldg(array + first + n);
    return Unit{{unit.x, unit.y, unit.z, unit.w}};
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

}  // namespace

cudaError_t launch_norm(const Norm& norm, const uint4* d_y, uint4* result, cudaStream_t stream) {
  int log_lanes = 0;
  while (log_lanes < 5 && 1u << log_lanes < norm.units) ++log_lanes;
  return with_element(norm.element, [&](auto element) {
    using T = decltype(element);
    return launch_kernel(d_y ? norm_kernel<T, true> : norm_kernel<T, false>,
                         (norm.rows - 1) / (kThreads >> log_lanes) + 1, kThreads, 0, stream, norm,
                         log_lanes, d_y, result);
  });
}

}  // namespace jax_na::delta
