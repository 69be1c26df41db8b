// A decoding step updates the pool in place, and its blocks run in any order. So an initial state
// that another sequence overwrites, as in beam search, is copied out of the pool beforehand.

namespace jax_na::delta {

constexpr int kThreads = 256;

// A block has one head of one sequence.
extern "C" __global__ __launch_bounds__(kThreads) void jax_na_delta_state_copies(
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

}  // namespace jax_na::delta
