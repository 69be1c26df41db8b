// A gate for each of the key's channels (KDA).
//
// The decay between two tokens no longer factors out of their dot product. So both vectors are
// decayed to a point between the tokens, which keeps every exponent at or below zero. For pairs in
// different tiles, that point is the start of the later tile. Pairs within a tile have one of four
// levels: the highest bit in which their tokens differ. Their point lies where that bit changes.
#pragma once

#include "delta/chunks.cuh"

namespace jax_na::delta {

constexpr int kLevels = 4;

// What the scans multiply in place of the queries, the keys and their factors.
template <int kDim>
struct DecayedVectors {
  TokenRows<kDim> queries, keys;  // from the chunk's start; the queries times the scale
  TokenRows<kDim> keys_to_end;
  float decay[kDim];  // over the whole chunk
};

template <int kDim>
struct ChannelTerms {
  DecayedVectors<kDim> vectors;
  StoredTile key_key[kTriangleTiles];  // L without its factor beta

  __device__ __forceinline__ static ChannelTerms& of(const Problem& problem, const Chunk& chunk,
                                                     int head) {
    static_assert(sizeof(ChannelTerms) == channel_terms_bytes(kDim));
    return static_cast<ChannelTerms*>(problem.channel_terms)[chunk.number * problem.heads + head];
  }
};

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

  // Each of the first kDim threads sums its channel's gates, and gets that channel's whole decay.
  __device__ __forceinline__ float accumulate() {
    float sum = 0;
    if (threadIdx.x >= kDim) return sum;
#pragma unroll 16
    for (auto& row : at) row[threadIdx.x] = sum += in_base_2(row[threadIdx.x]);
    return fast_exp2(sum);
  }

  // For tile i of the tokens and tile k of the channels:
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
