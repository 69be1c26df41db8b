// The products of fragments.cuh for several patches of 16 rows at once. Reading shared memory is
// what limits these kernels, and here each read serves every patch.
#pragma once

#include "attention/score.cuh"

namespace jax_na::attention::biased::sm80 {

template <typename T, int kDim, int kPatches>
__device__ __forceinline__ void add_dot_products(Scores (&scores)[kPatches],
                                                 const Operand<T, kDim> (&rows)[kPatches],
                                                 uint32_t vectors) {
#pragma unroll
  for (int k = 0; k < Operand<T, kDim>::kDepths; ++k) {
    uint32_t b[4];
    load_matrices(b, vectors + 32 * k);
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i)
      multiply<T>(scores[i / 2].at[i % 2], rows[i / 2].at[k], b[i % 2 * 2], b[i % 2 * 2 + 1]);
  }
}

// Rounds the weights to T.
template <typename T, int kDim, int kPatches>
__device__ __forceinline__ void add_weighted(Accumulator<kDim> (&sums)[kPatches],
                                             const Scores (&weights)[kPatches], uint32_t vectors) {
  if constexpr (kPatches == 1) {
    add_weighted(sums[0], round_to<T>(weights[0]), vectors);
  } else {
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      uint32_t b[4];
      load_matrices_transposed(b, vectors + 32 * k);
#pragma unroll
      for (int i = 0; i < 2 * kPatches; ++i) {
        mma<T>(sums[i / 2].at[2 * k + i % 2], round_to<T>(weights[i / 2]).at[0], b[i % 2 * 2],
               b[i % 2 * 2 + 1]);
      }
    }
  }
}

// Calls act(patch, half, entry of a, entry of b) for each of this lane's pairs.
template <int kPatches, typename B, typename Action>
__device__ __forceinline__ void for_each_pair(Scores (&a)[kPatches], B (&b)[kPatches], Action act) {
#pragma unroll
  for (int i = 0; i < 8 * kPatches; ++i)
    act(i / 8, i % 4 / 2, a[i / 8].at[i / 4 % 2][i % 4], b[i / 8].at[i / 4 % 2][i % 4]);
}

// These kernels take a scale and a bias alone, so the derivative is `score.scale()`.
template <typename T, int kPatches>
__device__ __forceinline__ void to_logits(const Score<T>& score, Scores (&products)[kPatches],
                                          const Scores (&bias)[kPatches]) {
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) score.to_logits(products[patch], bias[patch]);
}

}  // namespace jax_na::attention::biased::sm80
