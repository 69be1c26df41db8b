// A decoding step updates the pool in place, and its blocks run in any order. So an initial state
// that another sequence overwrites, as in beam search, is copied out of the pool beforehand.
#include "common/launch.cuh"
#include "delta/params.h"

namespace jax_na::delta {
namespace {

constexpr int kThreads = 256;

// A block has one head of one sequence.
__global__ __launch_bounds__(kThreads) void state_copies_kernel(
    const __grid_constant__ Problem problem, const Paging paging) {
  const uint32_t sequence = blockIdx.x / problem.heads, head = blockIdx.x % problem.heads;
  const uint32_t item = sequence / problem.sequences, tokens = problem.length / problem.sequences;
  const uint32_t initial = paging.initial_slots[sequence];
  bool is_overwritten = false;
  for (uint32_t token = item * problem.length + threadIdx.x; token < (item + 1) * problem.length;
       token += kThreads) {
    is_overwritten |= paging.slots[token] == initial && token - sequence * tokens >= tokens;
  }
  is_overwritten = __syncthreads_or(is_overwritten) && initial < problem.states;
  if (head == 0 && threadIdx.x == 0) paging.is_copied[sequence] = is_overwritten;
  if (!is_overwritten) return;

  const size_t units = problem.key_dim * problem.value_dim / 4;
  const size_t state = (size_t{item} * problem.states + initial) * problem.heads + head;
  const float4* from = reinterpret_cast<const float4*>(problem.initial) + state * units;
  float4* to = reinterpret_cast<float4*>(paging.copies) + blockIdx.x * units;
#pragma unroll 4
  for (uint32_t unit = threadIdx.x; unit < units; unit += kThreads) to[unit] = __ldg(from + unit);
}

}  // namespace

cudaError_t launch_state_copies(const Problem& problem, const Paging& paging, cudaStream_t stream) {
  if (!paging.copies) return cudaSuccess;
  return launch_kernel(state_copies_kernel, problem.batch * problem.sequences * problem.heads,
                       kThreads, 0, stream, problem, paging);
}

}  // namespace jax_na::delta
