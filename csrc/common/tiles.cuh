// Warp-wide tiles of 16 rows in the register layouts of mma.sync, and their products.
//
// Lane 4 g + t holds rows g and g + 8 (its two "halves") and, of every 8 columns, 2 t and 2 t + 1.
#pragma once

#include "common/ptx.cuh"

namespace jax_na {

// 16 x kColumns in float32: at[column / 8][2 * half + column % 2].
template <int kColumns>
struct Accumulator {
  float at[kColumns / 8][4];

  __device__ __forceinline__ void scale(const float (&by_half)[2]) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) at[n][i] *= by_half[i / 2];
    }
  }
};

// 16 x kColumns in T, as the left operand of a product.
template <typename T, int kColumns>
struct Operand {
  uint32_t at[kColumns / 16][4];

  // `address`: of row lane % 16, plus 16 bytes in the upper 16 lanes.
  __device__ __forceinline__ void load(uint32_t address) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) load_matrices(at[k], address + 32 * k);
  }
};

using Scores = Accumulator<16>;

template <typename T, int kColumns>
__device__ __forceinline__ Operand<T, kColumns> round_to(const Accumulator<kColumns>& tile) {
  Operand<T, kColumns> rounded;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    const float* pair = &tile.at[i / 2][i % 2 * 2];
    rounded.at[i / 4][i % 4] = round_pair<T>(pair[0], pair[1]);
  }
  return rounded;
}

// scores += the dot product of each row with each of 16 vectors in shared memory. `vectors`: the
// address of vector lane % 8 + lane / 16 * 8, plus 16 bytes where lane / 8 is odd.
template <typename T, int kDim>
__device__ __forceinline__ void add_dot_products(Scores& scores, const Operand<T, kDim>& rows,
                                                 uint32_t vectors) {
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    uint32_t b[4];
    load_matrices(b, vectors + 32 * k);
    mma<T>(scores.at[0], rows.at[k], b[0], b[1]);
    mma<T>(scores.at[1], rows.at[k], b[2], b[3]);
  }
}

// sum += each row's weighted sum of 16 vectors in shared memory, addressed as in Operand::load.
template <typename T, int kDim>
__device__ __forceinline__ void add_weighted(Accumulator<kDim>& sum, const Operand<T, 16>& weights,
                                             uint32_t vectors) {
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    uint32_t b[4];
    load_matrices_transposed(b, vectors + 32 * k);
    mma<T>(sum.at[2 * k], weights.at[0], b[0], b[1]);
    mma<T>(sum.at[2 * k + 1], weights.at[0], b[2], b[3]);
  }
}

// The dot product of each row of a with the same row of b, as the diagonal of a matrix product.
template <typename T, int kDim>
__device__ __forceinline__ void dot_rows(float (&by_half)[2], const Operand<T, kDim>& a,
                                         const Operand<T, kDim>& b) {
  const int row = lane_index() / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float c[4] = {};
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) mma<T>(c, a.at[k], b.at[k][half], b.at[k][half + 2]);
    by_half[half] =
        __shfl_sync(kAllLanes, row % 2 ? c[2 * half + 1] : c[2 * half], 4 * row + row / 2);
  }
}

// Transposes the 4 x 4 words that four neighbouring lanes hold.
__device__ __forceinline__ void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

// Writes one half, times `factor`, to a row of so many 16-byte units. `own` is the row's unit
// lane % 4. All lanes must call.
template <typename T, int kDim>
__device__ __forceinline__ void store_half(const Accumulator<kDim>& tile, int half, float factor,
                                           uint4* own, int units) {
#pragma unroll
  for (int n = 0; n < kDim / 8; n += 4) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] =
          round_pair<T>(tile.at[n + i][2 * half] * factor, tile.at[n + i][2 * half + 1] * factor);
    }
    transpose_quad(words);
    store_if(n + lane_index() % 4 < units, own + n, words);
  }
}

}  // namespace jax_na
