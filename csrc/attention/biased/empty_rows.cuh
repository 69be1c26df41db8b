// Rows with no visible key. In triangle attention their output is the mean of their values, and the
// values' gradient is the mean of the output's, so one kernel corrects what both passes leave
// there.
#include "attention/biased/token_terms.cuh"
#include "common/divisor.cuh"
#include "common/rows.cuh"

namespace jax_na::attention::biased {

constexpr int kUnits = kWidestHead / 4, kRuns = 8;

// In each row with no visible key, sets every query's vector in `to.out` to the mean of `from`, or
// to zero unless the problem averages such rows. Any remainder becomes 0, and any lse -inf.
//
// A block has one row and one head, and a thread one unit of every kRuns-th token.
extern "C" __global__ __launch_bounds__(kUnits* kRuns) void jax_na_biased_empty_rows(
    const Problem problem, const Vectors from, const ForwardArrays to) {
  using T = Element;
  constexpr int kElements = 16 / sizeof(T);
  const int heads = problem.queries.heads, tokens = problem.queries.tokens;
  const uint32_t row = blockIdx.x / heads, head = blockIdx.x % heads;
  const float* terms = key_terms(problem, row, quotient(head, problem.group));
  bool sees = false;
  for (int key = threadIdx.x; key < problem.keys.tokens; key += blockDim.x) sees |= terms[key] == 0;
  if (__syncthreads_or(sees)) return;
  // The row's queries may hold NaN, which has reached their log-sum-exp.
  for (int token = threadIdx.x; to.lse && token < tokens; token += blockDim.x)
    to.lse[(row * tokens + token) * heads + head] = -INFINITY;

  const int unit = threadIdx.x % kUnits, run = threadIdx.x / kUnits;
  const int end = unit < to.out.head_units ? tokens : 0;
  alignas(16) T elements[kElements];
  uint4& packed = reinterpret_cast<uint4&>(elements);
  float own[kElements] = {};
#pragma unroll 4
  for (int token = run; problem.averages_empty_rows && token < end; token += kRuns) {
    packed = from.data[unit_index(from, row * tokens + token, head, unit)];
    for (int i = 0; i < kElements; ++i) own[i] += static_cast<float>(elements[i]);
  }
  __shared__ float sums[kElements][kRuns][kUnits];
  for (int i = 0; i < kElements; ++i) sums[i][run][unit] = own[i];
  __syncthreads();
  for (int i = 0; i < kElements; ++i) {
    float total = 0;
    for (int other = 0; other < kRuns; ++other) total += sums[i][other][unit];
    elements[i] = static_cast<T>(total / tokens);
  }
  for (int token = run; token < end; token += kRuns) {
    const uint32_t at = unit_index(to.out, row * tokens + token, head, unit);
    to.out.data[at] = packed;
    if (to.remainder.data) to.remainder.data[at] = {};
  }
}

}  // namespace jax_na::attention::biased
