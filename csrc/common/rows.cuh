// How a warp's 16 rows of results reach the caller's arrays, and come back from them.
#pragma once

#include "common/softmax.cuh"

namespace jax_na {

constexpr int kUnit = kHalfUnits ? 8 : 16;  // bytes

// This lane's two rows. The token of a row outside the grid means nothing.
struct RowTokens {
  uint32_t token[2];
  bool inside[2];
};

__device__ __forceinline__ uint32_t unit_index(const Vectors& array, uint32_t token, int head,
                                               int unit) {
  return token * array.token_units + (head * array.head_units + unit);
}

__device__ __forceinline__ auto* units_of(const Vectors& array) {
  return reinterpret_cast<std::conditional_t<kHalfUnits, uint2, uint4>*>(array.data);
}

// How many lanes copy a vector of so many bytes together, a unit each.
template <int kBytes>
constexpr int kLanesOfVector = kBytes <= 4 * kUnit    ? 4
                               : kBytes <= 8 * kUnit  ? 8
                               : kBytes <= 16 * kUnit ? 16
                                                      : 32;

// Whether such a vector has a unit for this one of kLanes lanes, which start at unit `first`.
template <int kBytes, int kLanes>
__device__ __forceinline__ bool has_unit(int first, int lane) {
  return first + kLanes <= kBytes / kUnit || first + lane < kBytes / kUnit;
}

// Writes `factor` times this warp's rows.
template <typename T, int kDim>
__device__ __forceinline__ void store_rows(const Accumulator<kDim>& fragment,
                                           const float (&factor)[2], const Vectors& to, int head,
                                           const RowTokens& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int units = rows.inside[half] ? to.head_units : 0;
    const auto unit = [&](int n) {
      return reinterpret_cast<uint4*>(units_of(to) + unit_index(to, rows.token[half], head, n));
    };
    if constexpr (sizeof(T) == 4) {
      store_floats(fragment.at, half, factor[half], unit(0), units);
    } else {
      store_half<T>(fragment, half, factor[half], unit(lane_index() % 4 << kHalfUnits), units);
    }
  }
}

// Writes what store_rows() has rounded away, in the same type.
template <typename T, int kDim>
__device__ __forceinline__ void store_remainders(Accumulator<kDim> fragment,
                                                 const float (&factor)[2], const Vectors& to,
                                                 int head, const RowTokens& rows) {
  fragment.scale(factor);
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i) {
    float* pair = &fragment.at[i / 2][i % 2 * 2];
    const float2 rounded = widen_pair<T>(round_pair<T>(pair[0], pair[1]));
    pair[0] -= rounded.x, pair[1] -= rounded.y;
  }
  store_rows<T>(fragment, {1, 1}, to, head, rows);
}

// Adds `factor` times a vector of so many units to one half, in the layout that store_rows() writes
// from. The vector may lie in shared memory.
template <typename T, int kDim>
__device__ __forceinline__ void add_vector(Accumulator<kDim>& fragment, int half, float factor,
                                           const uint4* vector, int units) {
  const int own = lane_index() % 4;
#pragma unroll
  for (int n = 0; n < kDim / 8; n += sizeof(T) == 4 ? 2 : 1) {
    if constexpr (sizeof(T) == 4) {
      const int column = n / 2 % 2, unit = n / 4 * 8 + 2 * own + column;
      const float4 four = unit < units ? reinterpret_cast<const float4*>(vector)[unit] : float4{};
      const float channels[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        fragment.at[n / 4 * 4 + j][2 * half + column] += factor * channels[j];
    } else {
      const float2 pair =
          widen_pair<T>(n < units ? reinterpret_cast<const uint32_t*>(vector + n)[own] : 0);
      fragment.at[n][2 * half] += factor * pair.x;
      fragment.at[n][2 * half + 1] += factor * pair.y;
    }
  }
}

// Like add_vector(), for this warp's rows of an array.
template <typename T, int kDim>
__device__ __forceinline__ void add_rows(Accumulator<kDim>& fragment, const float (&factor)[2],
                                         const Vectors& from, int head, const RowTokens& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    add_vector<T>(fragment, half, factor[half],
                  from.data + unit_index(from, rows.token[half], head, 0),
                  rows.inside[half] ? from.head_units : 0);
  }
}

// Reads this warp's rows of an array, from `first_unit` on.
template <typename T, int kDim>
__device__ __forceinline__ void load_rows(Operand<T, kDim>& to, const Vectors& from, int head,
                                          const RowTokens& rows, int first_unit = 0) {
#pragma unroll
  for (int i = 0; i < 4 * to.kDepths; ++i) {
    const auto* unit = reinterpret_cast<const uint32_t*>(
        from.data + unit_index(from, rows.token[i % 2], head, first_unit) + i / 2);
    const bool exists = rows.inside[i % 2] && first_unit + i / 2 < from.head_units;
    to.at[i / 4][i % 4] = prepare_factor<T>(exists ? __ldg(unit + lane_index() % 4) : 0);
  }
}

// Adds the dot product of each row with the same row of an array.
template <typename T, int kDim>
__device__ __forceinline__ void add_dots(float (&by_half)[2], const Operand<T, kDim>& own,
                                         const Vectors& array, int head, const RowTokens& rows,
                                         int first_unit = 0) {
  Operand<T, kDim> others;
  load_rows(others, array, head, rows, first_unit);
  float dots[2];
  dot_rows(dots, own, others);
  by_half[0] += dots[0], by_half[1] += dots[1];
}

template <typename T, int kDim>
__device__ __forceinline__ void add_dots(float (&by_half)[2], const SharedOperand<T, kDim>& own,
                                         const Vectors& array, int head, const RowTokens& rows) {
#pragma unroll 1
  for (int n = 0; n < kDim / own.kPiece; ++n)
    add_dots(by_half, own.piece(n), array, head, rows, 8 * n);
}

// Writes `kept` times the output over each row's total, and whatever else is wanted. A logit is
// `unit` times a score of the softmax.
template <typename T, int kDim>
__device__ __forceinline__ void store_attention(const Accumulator<kDim>& out,
                                                const float (&total)[2], float kept,
                                                const Softmax& softmax, float unit,
                                                const ForwardArrays& to, int heads, int head,
                                                const RowTokens& rows) {
  const auto over = [=](float x) { return x == 0 ? 0 : kept * fast_inverse(x); };
  const float factor[2] = {over(total[0]), over(total[1])};
  store_rows<T>(out, factor, to.out, head, rows);
  if constexpr (sizeof(T) == 2) {
    if (to.remainder.data) store_remainders<T>(out, factor, to.remainder, head, rows);
  }
  if (!to.lse) return;
  // A quad's four lanes split up its two rows, and the LSE and the remainder of each.
  const int half = lane_index() % 2;
  const float totals[2] = {softmax.total(0), softmax.total(1)};
  const float top = __fmul_rn(half ? softmax.top[1] : softmax.top[0], unit);
  const float rest = __fmul_rn(fast_log2(half ? totals[1] : totals[0]), kLn2), lse = top + rest;
  float* array = lane_index() & 2 ? to.lse_remainder : to.lse;
  if (!array || !(half ? rows.inside[1] : rows.inside[0])) return;
  const float remainder = lse == -INFINITY ? 0 : top - lse + rest;
  array[(half ? rows.token[1] : rows.token[0]) * heads + head] = lane_index() & 2 ? remainder : lse;
}

}  // namespace jax_na
