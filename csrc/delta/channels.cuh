// A gate for each of the key's channels (KDA).
//
// The decay between two tokens no longer factors out of their dot product. So both vectors are
// decayed to a point between the tokens, which keeps every exponent at or below zero. For pairs in
// different tiles, that point is the start of the later tile. Pairs within a tile have one of four
// levels: the highest bit in which their tokens differ. Their point lies where that bit changes.
#pragma once

#include "common/runs.cuh"
#include "delta/chunks.cuh"

namespace jax_na::delta {

constexpr int kLevels = 4;
constexpr int kLogWarps = 2 * kTokenTiles;  // in a block that has the logs

using Four = Run<float, 4>;

__device__ __forceinline__ Four operator+(const Four& a, const Four& b) {
  return Four::of([&](int c) { return a[c] + b[c]; });
}

// The written keys are those with which the updates enter the state.
enum Array : int { kQueries, kKeys, kWrittenKeys };

__device__ __forceinline__ ChannelTerms& channel_terms(const Problem& problem, const Chunk& chunk,
                                                       int head) {
  return static_cast<ChannelTerms*>(problem.channel_terms)[chunk.number * problem.heads + head];
}

// For each token and channel, the decay from the chunk's start through that token, in base 2.
template <int kDim>
struct alignas(16) ChannelLogs {
  float at[kChunk][kDim + 8];  // the padding spares a tile's reads their bank conflicts

  // Brings the gates themselves.
  template <int kThreads>
  __device__ __forceinline__ void fetch(const Problem& problem, const Chunk& chunk, int head) {
    constexpr int kUnits = kDim / 4;
    const int unit = threadIdx.x % kUnits;
#pragma unroll
    for (int n = 0; n < kChunk; n += kThreads / kUnits) {
      const int row = n + threadIdx.x / kUnits;
      const size_t gates = size_t{chunk.first + row} * problem.heads + head;
      copy_async(shared_address(&at[row][4 * unit]),
                 reinterpret_cast<const uint4*>(problem.g + gates * problem.key_dim) + unit,
                 row < chunk.tokens && 4 * unit < problem.key_dim);
    }
  }

  // Turns the gates into their running sums. The whole block of kLogWarps calls this once its
  // copies have arrived, and must pass a barrier afterwards.
  __device__ __forceinline__ void accumulate() {
    Four sum = {};
    for_own_tokens(
        [&](Four& x, int) { x = sum = sum + Four::of([&](int c) { return in_base_2(x[c]); }); });
    __syncthreads();
    const Four before = sum_of_warps(0, warp_index(), kWarpTokens - 1);
    __syncthreads();
    for_own_tokens([&](Four& x, int) { x = before + x; });
  }

  // Like accumulate(), for the sums over each token and the later ones, which start from a vector.
  // Calls found(token, first channel, four sums).
  template <typename Found>
  __device__ __forceinline__ void sum_backwards(const float* start, Found found) {
    Four sum = {};
    for_own_tokens<true>([&](Four& x, int) { x = sum = sum + x; });
    __syncthreads();
    const Four after = sum_of_warps(warp_index() + 1, kLogWarps, 0) + own_four(start);
    for_own_tokens([&](Four& x, int token) { found(token, 4 * lane_index(), after + x); });
  }

  __device__ __forceinline__ float whole_decay(int channel) const {
    return fast_exp2(at[kChunk - 1][channel]);
  }

  // These return decays for tile i of the tokens and tile k of the channels.
  __device__ __forceinline__ Scores from_start(int i, int k) const { return exp2(own(i, k)); }

  __device__ __forceinline__ Scores from(int token, int i, int k) const {
    return exp2(own(i, k) - by_column(at[token], k));
  }

  __device__ __forceinline__ Scores until(int token, int i, int k) const {
    return exp2(by_column(at[token], k) - own(i, k));
  }

  __device__ __forceinline__ Scores to_point_of_level(int level, int i, int k) const {
    const Scores logs =
        own(i, k) - of_rows(k, [&](int row) { return 16 * i + ((row >> level | 1) << level) - 1; });
    return exp2(tabulate([&](int row, int, int n) {
      return row >> level & 1 ? element(logs, n) : -element(logs, n);
    }));
  }

 private:
  static constexpr int kWarpTokens = kChunk / kLogWarps;

  __device__ __forceinline__ static Four own_four(const float* vector) {
    return reinterpret_cast<const Four*>(vector)[lane_index() % (kDim / 4)];
  }

  // A warp has a run of the tokens, and a lane four channels.
  template <bool kBackwards = false, typename Action>
  __device__ __forceinline__ void for_own_tokens(Action act) {
    if (4 * lane_index() >= kDim) return;
#pragma unroll
    for (int n = 0; n < kWarpTokens; ++n) {
      const int token = warp_index() * kWarpTokens + (kBackwards ? kWarpTokens - 1 - n : n);
      act(reinterpret_cast<Four*>(at[token])[lane_index()], token);
    }
  }

  // Adds up one token of each of these warps' runs.
  __device__ __forceinline__ Four sum_of_warps(int first, int end, int token) const {
    Four sum = {};
#pragma unroll
    for (int warp = 0; warp < kLogWarps; ++warp) {
      if (first <= warp && warp < end) sum = sum + own_four(at[warp * kWarpTokens + token]);
    }
    return sum;
  }

  __device__ __forceinline__ static Scores exp2(const Scores& logs) {
    return tabulate([&](int, int, int n) { return fast_exp2(element(logs, n)); });
  }

  __device__ __forceinline__ Scores own(int i, int k) const {
    return of_rows(k, [&](int row) { return 16 * i + row; });
  }

  template <typename Token>
  __device__ __forceinline__ Scores of_rows(int k, Token token) const {
    const Scores upper = by_column(at[token(lane_index() / 4)], k);
    const Scores lower = by_column(at[token(lane_index() / 4 + 8)], k);
    return tabulate([&](int, int, int n) { return element(n / 2 % 2 ? lower : upper, n); });
  }
};

// A chunk's queries or keys, times their norms.
template <typename T, int kDim>
struct Normalized {
  SharedMatrix<T, TokenRows<kDim>> vectors;
  const float* norms;

  __device__ __forceinline__ Normalized(const TokenRows<kDim>& rows, const float* norms)
      : vectors(&rows), norms(norms) {}

  __device__ __forceinline__ Scores tile(int i, int k) const {
    return by_row(norms, i) * widen(vectors.tile(i, k));
  }
};

}  // namespace jax_na::delta
