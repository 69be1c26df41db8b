// Rows with no visible key. Their output is the mean of their values, and the values' gradient is
// the mean of the output's, so one kernel corrects the zeros that both passes leave there.
#include "attention/triangle/block.cuh"

namespace jax_na::attention::triangle {
namespace {

constexpr int kUnits = kWidestHead / 4, kRuns = 16;

// A block has one row and one head, and a thread one unit of every kRuns-th token.
template <typename T>
__global__ __launch_bounds__(kUnits* kRuns) void means_kernel(const Problem problem,
                                                              const Vectors from, const Vectors to,
                                                              float* lse) {
  constexpr int kElements = 16 / sizeof(T);
  const uint32_t row = blockIdx.x / problem.heads, head = blockIdx.x % problem.heads;
  bool sees = false;
  for (int token = threadIdx.x; token < problem.tokens; token += blockDim.x)
    sees |= key_terms(problem, row)[token] == 0;
  if (__syncthreads_or(sees)) return;
  // The row's queries may hold NaN, which has reached their log-sum-exp.
  for (int token = threadIdx.x; lse && token < problem.tokens; token += blockDim.x)
    lse[(row * problem.tokens + token) * problem.heads + head] = -INFINITY;

  const int unit = threadIdx.x % kUnits, run = threadIdx.x / kUnits;
  const int end = unit < from.head_units ? problem.tokens : 0;
  alignas(16) T elements[kElements];
  uint4& packed = reinterpret_cast<uint4&>(elements);
  float own[kElements] = {};
#pragma unroll 4
  for (int token = run; token < end; token += kRuns) {
    packed = from.data[unit_index(from, row * problem.tokens + token, head, unit)];
    for (int i = 0; i < kElements; ++i) own[i] += static_cast<float>(elements[i]);
  }
  __shared__ float sums[kElements][kRuns][kUnits];
  for (int i = 0; i < kElements; ++i) sums[i][run][unit] = own[i];
  __syncthreads();
  for (int i = 0; i < kElements; ++i) {
    float total = 0;
    for (int other = 0; other < kRuns; ++other) total += sums[i][other][unit];
    elements[i] = static_cast<T>(total / problem.tokens);
  }
  for (int token = run; token < end; token += kRuns)
    to.data[unit_index(to, row * problem.tokens + token, head, unit)] = packed;
}

}  // namespace

cudaError_t launch_means(const Problem& problem, const Vectors& from, const Vectors& to, float* lse,
                         cudaStream_t stream) {
  if (!problem.has_mask) return cudaSuccess;
  const auto kernel = problem.element == Element::kFloat16    ? means_kernel<__half>
                      : problem.element == Element::kBfloat16 ? means_kernel<__nv_bfloat16>
                                                              : means_kernel<float>;
  kernel<<<problem.batch * problem.rows * problem.heads, kUnits * kRuns, 0, stream>>>(problem, from,
                                                                                      to, lse);
  return cudaGetLastError();
}

}  // namespace jax_na::attention::triangle
