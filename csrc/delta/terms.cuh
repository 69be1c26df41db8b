// Works out every chunk's terms in parallel. A block takes a chunk for two value heads that share
// a key head.
#include "delta/chunks.cuh"
#include "delta/inverse.cuh"

namespace jax_na::delta {

constexpr int kWarps = 2 * kHeadsOfABlock;

template <int kDim>
struct Shared {
  TokenRows<kDim> vectors[2];  // queries, then keys
  float norms[2][kChunk];
  TokenFactors factors[kWarps / 2];
};

// The gates of tokens lane and lane + 32.
struct Gates {
  float g[2], beta[2];

  __device__ __forceinline__ Gates(const Problem& problem, const Chunk& chunk, int head) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = lane_index() + 32 * half;
      const uint32_t at = (chunk.first + token) * problem.heads + head;
      g[half] = token < chunk.tokens ? problem.g[at] : 0;
      beta[half] = token < chunk.tokens ? problem.beta[at] : 0;
    }
  }
};

__device__ __forceinline__ void find_factors(const Gates& gates, const float (&norms)[2][kChunk],
                                             float scale, TokenFactors& factors) {
  float logs[2], total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    logs[half] = total + sum_through_lane(in_base_2(gates.g[half]));
    total = __shfl_sync(kAllLanes, logs[half], 31);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = lane_index() + 32 * half;
    factors.log_decay[token] = logs[half];
    factors.beta[token] = gates.beta[half];
    factors.query_norm[token] = norms[0][token];
    factors.key_norm[token] = norms[1][token];
    factors.query_from_start[token] = fast_exp2(logs[half]) * norms[0][token] * scale;
    factors.key_from_start[token] = fast_exp2(logs[half]) * norms[1][token];
    factors.key_to_end[token] = fast_exp2(total - logs[half]) * norms[1][token];
  }
}

template <typename T, int kDim>
__device__ __forceinline__ void write_inverse(const Shared<kDim>& shared, const TokenFactors& f,
                                              ChunkTerms& terms) {
  const SharedMatrix<T, TokenRows<kDim>> keys(&shared.vectors[1]);
  store_inverse<T>(terms, [&](int i, int j) {
    __syncwarp();  // or the compiler keeps every key's tile in registers, and spills
    return (-1 * by_row(f.beta, i) * by_row(f.key_norm, i)) * by_column(f.key_norm, j) *
           decay_between(f, i, j) * dot_products(keys, i, keys, j);
  });
}

template <typename T, int kDim>
__device__ __forceinline__ void write_mixing(const Shared<kDim>& shared, const TokenFactors& f,
                                             float scale, ChunkTerms& terms) {
  const SharedMatrix<T, TokenRows<kDim>> queries(&shared.vectors[0]), keys(&shared.vectors[1]);
#pragma unroll 1
  for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll 1
    for (int j = 0; j <= i; ++j) {
      const Scores tile = (scale * by_row(f.query_norm, i)) * by_column(f.key_norm, j) *
                          decay_between(f, i, j) * dot_products(queries, i, keys, j);
      store(terms.mixing[Triangle::index(i, j)], round_to<T>(lower_part(tile, i, j, 0)));
    }
  }
  for (int n = lane_index(); n < sizeof f / sizeof(uint4); n += 32)
    reinterpret_cast<uint4*>(&terms.factors)[n] = reinterpret_cast<const uint4*>(&f)[n];
}

// A key head takes `parts` blocks.
extern "C" __global__ __launch_bounds__(32 * kWarps, 4) void jax_na_delta_terms(
    const __grid_constant__ Problem problem, ChunkTerms* all_terms, uint32_t parts) {
  using T = Element;
  __shared__ Shared<kDim> shared;
  const uint32_t members = problem.heads / problem.key_heads;
  const Chunk chunk = find_chunk_from_last(problem, blockIdx.x / parts / problem.key_heads);
  if (chunk.tokens <= 0) return;
  const int key_head = blockIdx.x / parts % problem.key_heads;
  const Copiers<32 * kWarps> copiers = {static_cast<int>(threadIdx.x)};
  copiers.fetch(shared.vectors[0], problem.query, chunk, key_head);
  copiers.fetch(shared.vectors[1], problem.key, chunk, key_head);

  // Two warps share a value head. Their roles alternate, so that no scheduler gets every inverse.
  const uint32_t pair = uniform(warp_index() / 2),
                 member = blockIdx.x % parts * (kWarps / 2) + pair;
  const bool inverts = uniform((warp_index() + __popc(blockIdx.x)) % 2);
  const int head = key_head * members + min(member, members - 1);
  const Gates gates(problem, chunk, head);
  wait_for_copies();
  __syncthreads();
  const int array = threadIdx.x / kChunk, token = threadIdx.x % kChunk;
  shared.norms[array][token] = norm_of<T>(problem, shared.vectors[array], token);
  __syncthreads();
  if (!inverts) find_factors(gates, shared.norms, problem.scale, shared.factors[pair]);
  __syncthreads();
  if (member >= members) return;
  ChunkTerms& terms = all_terms[chunk.number * problem.heads + head];
  if (inverts) {
    write_inverse<T>(shared, shared.factors[pair], terms);
  } else {
    write_mixing<T>(shared, shared.factors[pair], problem.scale, terms);
  }
}

}  // namespace jax_na::delta
