// Where a row's numbers for each token start: the keys' terms, and the queries' statistics.
#pragma once

namespace jax_na::attention::biased {

__device__ __forceinline__ const float* key_terms(const Problem& problem, uint32_t row,
                                                  int key_head) {
  const int heads = problem.term_heads;
  return problem.key_terms +
         (int64_t{row} * heads + min(key_head, heads - 1)) * problem.keys.padded;
}

__device__ __forceinline__ float* statistics(const Problem& problem, const Backward& given,
                                             uint32_t row, int head) {
  const Side& queries = problem.queries;
  return given.statistics + (int64_t{row} * queries.heads + head) * 2 * queries.padded;
}

}  // namespace jax_na::attention::biased
