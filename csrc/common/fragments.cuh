// Warp-wide fragments of 16 rows in the register layouts of mma.sync, and their products.
//
// Lane 4 g + t holds rows g and g + 8 (its two "halves") and, of every 8 columns, 2 t and 2 t + 1.
#pragma once

#include "common/tf32.cuh"

namespace jax_na {

// 16 x kColumns in float32: at[column / 8][2 * half + column % 2].
template <int kColumns>
struct Accumulator {
  float at[kColumns / 8][4];

  // Calls act(entry, n, i) for each entry at[n][i].
  template <typename Action>
  __device__ __forceinline__ void for_each(Action act) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) act(at[i / 4][i % 4], i / 4, i % 4);
  }

  __device__ __forceinline__ void scale(const float (&by_half)[2]) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) at[n][i] *= by_half[i / 2];
    }
  }

  __device__ __forceinline__ void clear(int half) {
#pragma unroll
    for (auto& four : at) four[2 * half] = four[2 * half + 1] = 0;
  }
};

// 16 x kColumns in T, as the left operand of a product.
template <typename T, int kColumns>
struct Operand {
  static constexpr int kDepths = kColumns * sizeof(T) / 32;  // products, of 32 bytes each
  uint32_t at[kDepths][4];

  // `address`: of row lane % 16, plus 16 bytes in the upper 16 lanes.
  __device__ __forceinline__ void load(uint32_t address) {
#pragma unroll
    for (int k = 0; k < kDepths; ++k) {
      load_matrices(at[k], address + 32 * k);
#pragma unroll
      for (uint32_t& word : at[k]) word = prepare_factor<T>(word);
    }
  }
};

using Scores = Accumulator<16>;

// Keeps the compiler from moving uses of a fragment across this point, such as a wait.
template <int kColumns>
__device__ __forceinline__ void pin(Accumulator<kColumns>& fragment) {
#pragma unroll
  for (int n = 0; n < kColumns / 8; ++n) {
    float (&four)[4] = fragment.at[n];
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
  }
}

// Frees a fragment's registers until the next product overwrites them. The compiler takes each
// warpgroup product to read its result too.
template <int kColumns>
__device__ __forceinline__ void forget(Accumulator<kColumns>& fragment) {
  fragment.for_each([](float& x, int, int) { asm volatile("" : "=f"(x)); });
}

// The kPart columns of a fragment from `first` on.
template <int kPart, int kColumns>
__device__ __forceinline__ auto& part_of(Accumulator<kColumns>& whole, int first) {
  return reinterpret_cast<Accumulator<kPart>&>(whole.at[first / 8]);
}

template <int kPart, typename T, int kColumns>
__device__ __forceinline__ auto& part_of(const Operand<T, kColumns>& whole, int first) {
  return reinterpret_cast<const Operand<T, kPart>&>(whole.at[first * sizeof(T) / 32]);
}

template <typename T, int kColumns>
__device__ __forceinline__ Operand<T, kColumns> round_to(const Accumulator<kColumns>& fragment) {
  Operand<T, kColumns> rounded;
#pragma unroll
  for (int i = 0; i < 4 * rounded.kDepths; ++i) {
    if constexpr (sizeof(T) == 4) {
      const float x = fragment.at[i / 4][i % 2 * 2 + i % 4 / 2];
      rounded.at[i / 4][i % 4] = prepare_factor<T>(__float_as_uint(x));
    } else {
      const float* pair = &fragment.at[i / 2][i % 2 * 2];
      rounded.at[i / 4][i % 4] = round_pair<T>(pair[0], pair[1]);
    }
  }
  return rounded;
}

// c += a b, over 32 bytes of depth.
template <typename T>
__device__ __forceinline__ void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  if constexpr (sizeof(T) == 4) {
    mma_float<T>(c, a, b0, b1);
  } else {
    mma<T>(c, a, b0, b1);
  }
}

// scores += the dot product of each row with each of 16 vectors in shared memory. `vectors`: the
// address of vector lane % 8 + lane / 16 * 8, plus 16 bytes where lane / 8 is odd.
template <typename T, int kDim>
__device__ __forceinline__ void add_dot_products(Scores& scores, const Operand<T, kDim>& rows,
                                                 uint32_t vectors) {
#pragma unroll
  for (int k = 0; k < rows.kDepths; ++k) {
    uint32_t b[4];
    load_matrices(b, vectors + 32 * k);
    multiply<T>(scores.at[0], rows.at[k], b[0], b[1]);
    multiply<T>(scores.at[1], rows.at[k], b[2], b[3]);
  }
}

// Rows too wide for the registers. They stay in shared memory, and each product reads them again.
template <typename T, int kDim>
struct SharedOperand {
  static constexpr int kPiece = 128 / sizeof(T);  // channels
  uint32_t address;

  __device__ __forceinline__ void load(uint32_t from) { address = from; }

  __device__ __forceinline__ Operand<T, kPiece> piece(int number) const {
    Operand<T, kPiece> rows;
    rows.load(address + 128 * number);
    return rows;
  }
};

template <typename T, int kDim>
using RowOperand = std::conditional_t<kDim * sizeof(T) <= kWidestVectorInRegisters,
                                      Operand<T, kDim>, SharedOperand<T, kDim>>;

template <typename T, int kDim>
__device__ __forceinline__ void add_dot_products(Scores& scores, const SharedOperand<T, kDim>& rows,
                                                 uint32_t vectors) {
#pragma unroll 1
  for (int n = 0; n < kDim / rows.kPiece; ++n)
    add_dot_products(scores, rows.piece(n), vectors + 128 * n);
}

// Calls act(depth, n, b0, b1) with the right factors for the weighted sums of 16 vectors in shared
// memory, which are addressed as in Operand::load.
template <typename T, int kDim, typename Action>
__device__ __forceinline__ void for_each_factor(uint32_t vectors, Action act) {
  if constexpr (sizeof(T) == 4) {
    for_each_float_factor<kDim / 8>(vectors, act);
  } else {
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      uint32_t b[4];
      load_matrices_transposed(b, vectors + 32 * k);
      act(0, 2 * k, b[0], b[1]), act(0, 2 * k + 1, b[2], b[3]);
    }
  }
}

// sum += each row's weighted sum of those vectors.
template <typename T, int kDim>
__device__ __forceinline__ void add_weighted(Accumulator<kDim>& sum, const Operand<T, 16>& weights,
                                             uint32_t vectors) {
  for_each_factor<T, kDim>(vectors, [&](int depth, int n, uint32_t b0, uint32_t b1) {
    multiply<T>(sum.at[n], weights.at[depth], b0, b1);
  });
}

// Adds two weighted sums, and reads the vectors once.
template <typename T, int kDim>
__device__ __forceinline__ void add_weighted(Accumulator<kDim>& first,
                                             const Operand<T, 16>& of_first,
                                             Accumulator<kDim>& second,
                                             const Operand<T, 16>& of_second, uint32_t vectors) {
  for_each_factor<T, kDim>(vectors, [&](int depth, int n, uint32_t b0, uint32_t b1) {
    multiply<T>(first.at[n], of_first.at[depth], b0, b1);
    multiply<T>(second.at[n], of_second.at[depth], b0, b1);
  });
}

// The dot product of each row of a with the same row of b, as the diagonal of a matrix product.
// TF32 rounds a, as any other product does, but keeps all of b.
template <typename T, int kDim>
__device__ __forceinline__ void dot_rows(float (&by_half)[2], const Operand<T, kDim>& a,
                                         const Operand<T, kDim>& b) {
  const int row = lane_index() / 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float c[4] = {};
#pragma unroll
    for (int k = 0; k < a.kDepths; ++k) {
      if constexpr (std::is_same_v<T, Tf32>) {
        mma_tf32(c, a.at[k], b.at[k][half], b.at[k][half + 2]);  // both are prepared already
        mma_tf32(c, a.at[k], remainder_of(b.at[k][half]), remainder_of(b.at[k][half + 2]));
      } else {
        multiply<T>(c, a.at[k], b.at[k][half], b.at[k][half + 2]);
      }
    }
    by_half[half] =
        __shfl_sync(kAllLanes, row % 2 ? c[2 * half + 1] : c[2 * half], 4 * row + row / 2);
    if (std::is_same_v<T, Tf32>) by_half[half] *= 1 / kNudge;
  }
}

template <typename T, int kDim>
__device__ __forceinline__ void dot_rows(float (&by_half)[2], const SharedOperand<T, kDim>& a,
                                         const SharedOperand<T, kDim>& b) {
  by_half[0] = by_half[1] = 0;
#pragma unroll 1
  for (int n = 0; n < kDim / a.kPiece; ++n) {
    float part[2];
    dot_rows(part, a.piece(n), b.piece(n));
    by_half[0] += part[0];
    by_half[1] += part[1];
  }
}

// These two reduce over the four lanes that share a row.
__device__ __forceinline__ float sum_of_quad(float x) { return sum_over_lanes<4>(x); }

__device__ __forceinline__ float max_of_quad(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// The sums of a lane's two rows of some operands, with the values that a product would take.
template <typename T>
struct RoundedSums {
  float at[4] = {};  // at[2 * half] is this lane's share

  template <bool kOnTensorCores, int kColumns>
  __device__ __forceinline__ void add(const Operand<T, kColumns>& x) {
    constexpr uint32_t kQuarters = sizeof(T) == 4               ? 0x3e800000
                                   : std::is_same_v<T, Float16> ? 0x34003400
                                                                : 0x3e803e80;
#pragma unroll
    for (const auto& words : x.at) {
      if constexpr (kOnTensorCores) {
        multiply<T>(at, words, kQuarters, kQuarters);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = widen_pair<T>(words[i]);
          at[i % 2 * 2] += pair.x + pair.y;
        }
      }
    }
  }

  __device__ __forceinline__ float total(int half) const { return sum_of_quad(at[2 * half]); }
};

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

template <typename T>
__device__ __forceinline__ Operand<T, 16> transpose(const Operand<T, 16>& tile) {
  const auto& w = tile.at[0];
  return {{{transpose_matrix(w[0]), transpose_matrix(w[2]), transpose_matrix(w[1]),
            transpose_matrix(w[3])}}};
}

// Writes 16 x 16 entries of 16 bits. The first `rows` and `units` of 8 columns exist.
template <typename T>
__device__ __forceinline__ void store_tile(Operand<T, 16> tile, uint4* corner, uint32_t row_units,
                                           int rows, int units) {
  transpose_quad(tile.at[0]);
  const int row = lane_index() / 4 + lane_index() % 2 * 8, unit = lane_index() % 4 / 2;
  store_if(row < rows && unit < units, corner + row * row_units + unit, tile.at[0]);
}

// Writes one half, times `factor`, to a row of so many units. `own` is the row's unit
// lane % 4. All lanes must call.
template <typename T, int kDim>
__device__ __forceinline__ void store_half(const Accumulator<kDim>& fragment, int half,
                                           float factor, uint4* own, int units) {
#pragma unroll
  for (int n = 0; n < kDim / 8; n += 4) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (n + i >= kDim / 8) continue;
      words[i] = round_pair<T>(fragment.at[n + i][2 * half] * factor,
                               fragment.at[n + i][2 * half + 1] * factor);
    }
    transpose_quad(words);
    if (!kHalfUnits) store_if(n + lane_index() % 4 < units, own + n, words);
#pragma unroll
    for (int i = 0; i < 2 * kHalfUnits; ++i) {
      if (2 * (n + lane_index() % 4) + i < units)
        reinterpret_cast<uint2*>(own + n)[i] = {words[2 * i], words[2 * i + 1]};
    }
  }
}

}  // namespace jax_na
