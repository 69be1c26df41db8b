// The rule one token at a time, for decoding and for batch_invariant=True.
#include "delta/token_rule.cuh"

namespace jax_na::delta {

constexpr int kTogether = 4;  // tokens, which the four lanes with the same rows prepare at once

// Keeps the state after each token in that token's slot.
template <typename R>
__device__ __forceinline__ void decode(R& recurrence, const Problem& problem, const Paging& paging,
                                       uint32_t sequence, const Vectors& out, float* pool) {
  const uint32_t tokens = problem.length / problem.sequences, slots = problem.states;
  const size_t first_slot = size_t{sequence / problem.sequences} * slots;
  const uint32_t initial = paging.initial_slots[sequence];
  const bool is_copied = paging.copies && paging.is_copied[sequence];
  uint32_t slot, token = sequence * tokens;
  typename R::Token given;
  typename R::Values values;
  const auto fetch = [&] {
    slot = paging.slots[token];
    recurrence.read(given, token, Load{});
    recurrence.read(values, token, Load{});
  };
  fetch();  // before the state, behind which these loads would queue
  // A block's warps share cache lines of the state, and move it faster when they keep in step.
  __syncthreads();
  const float* states = is_copied ? paging.copies : problem.initial;
  const size_t number = is_copied ? sequence : first_slot + initial;
  if (initial < slots) recurrence.prefetch_state(states, number);
  recurrence.load_state(states, number, initial < slots);
  auto prepared = recurrence.prepare(given);
#pragma unroll 1
  while (true) {
    typename R::Values outputs = {};
    if (slot < slots) {
      recurrence.clear_if_asked(prepared);
      outputs = recurrence.advance(prepared, values);
    }
    __syncthreads();
    if (slot < slots) recurrence.store_state(pool, first_slot + slot);
    if (lane_index() < 4) recurrence.write(out, token, outputs);
    if (++token == (sequence + 1) * tokens) return;
    fetch();
    prepared = recurrence.prepare(given);
  }
}

template <typename R>
__device__ __forceinline__ void go_through(R& recurrence, const Problem& problem,
                                           const Sequence& own, const Vectors& out, float* final) {
  recurrence.load_state(problem.initial, own.number, true);
  // Tokens come through shared memory, because ptxas waits at once for a load to registers.
  __shared__ struct {
    typename R::Token tokens[32];
    typename R::Values values[32];  // [token][lane % 4], twice
    struct {
      typename R::Prepared of_rows[8];
      uint4 padding[2];  // against bank conflicts
    } prepared[kTogether];
  } of_warps[kLongWarps];
  auto& shared = of_warps[warp_index()];
  const uint32_t end = own.first + own.tokens, mine = lane_index() % 4, rows = lane_index() / 4;
  const auto fetch = [&](uint32_t first) {
    recurrence.read(shared.tokens[lane_index()], min(first + mine, end - 1), StartCopy{});
  };
  const auto fetch_values = [&](uint32_t first) {
    recurrence.read(shared.values[lane_index()], min(first + rows % kTogether, end - 1),
                    StartCopy{});
  };
  const auto advance = [&](int n, const typename R::Values& values) {
    return recurrence.advance(shared.prepared[n].of_rows[rows], values);
  };
  // A branch between two tokens keeps them from overlapping, so most tokens do not come here.
  const auto advance_one_by_one = [&](uint32_t first, int count, auto values_of) {
#pragma unroll
    for (int n = 0; n < kTogether && n < count; ++n) {
      recurrence.clear_if_asked(shared.prepared[n].of_rows[rows]);
      const auto outputs = advance(n, values_of(n));
      if (rows == 0) recurrence.write(out, first + n, outputs);
    }
  };
  bool some_token_clears = false;
  const auto share = [&](const typename R::Prepared& own) {
    some_token_clears = __any_sync(kAllLanes, recurrence.clears(own));
    __syncwarp();
    shared.prepared[mine].of_rows[rows] = own;
    wait_for_copies();
    __syncwarp();
  };
  uint32_t first = own.first;
  if (own.tokens) {
    fetch(first);
    wait_for_copies();
    const auto prepared = recurrence.prepare(shared.tokens[lane_index()]);
    fetch(first + kTogether), fetch_values(first);
    share(prepared);
  }
#pragma unroll 1
  for (; first + kTogether <= end; first += kTogether) {
    const typename R::Token ahead = shared.tokens[lane_index()];
    typename R::Values values[kTogether], outputs;
#pragma unroll
    for (int n = 0; n < kTogether; ++n) values[n] = shared.values[4 * n + mine];
    __syncwarp();
    fetch(first + 2 * kTogether), fetch_values(first + kTogether);
    __syncwarp();  // or ptxas starts these copies last
    if (some_token_clears) {
      advance_one_by_one(first, kTogether, [&](int n) { return values[n]; });
      share(recurrence.prepare(ahead));
      continue;
    }
    const auto prepared = recurrence.prepare(ahead);
    // The lanes of all rows get the same outputs, so the first four write a token each.
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const auto found = advance(n, values[n]);
      if (n == 0 || rows == n) outputs = found;
    }
    if (rows < kTogether) recurrence.write(out, first + rows, outputs);
    share(prepared);
  }
  advance_one_by_one(first, end - first, [&](int n) { return shared.values[4 * n + mine]; });
  recurrence.store_state(final, own.number);
}

// Warps are (sequence, head, one of `tiles` tiles of channels).
extern "C" __global__ __launch_bounds__(32 * kMostWarps, 2) void jax_na_delta_recurrence(
    const __grid_constant__ Problem problem, const Paging paging, const Outputs to,
    uint32_t tiles) {
  using R = Recurrence<Element, kDim, kOwnChannels, kGatesChannels>;
  const uint32_t warp = blockIdx.x * (blockDim.x / 32) + warp_index();
  const uint32_t sequence = warp / tiles / problem.heads, item = sequence / problem.sequences;
  if (item >= problem.batch) return;
  R recurrence(problem, warp / tiles % problem.heads, warp % tiles);
  if constexpr (kIsPaged) {
    decode(recurrence, problem, paging, sequence, to.out, to.final);
  } else {
    go_through(recurrence, problem, {problem, int(item), int(sequence % problem.sequences)}, to.out,
               to.final);
  }
}

}  // namespace jax_na::delta
