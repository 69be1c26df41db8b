// What a pass does when a row's result comes out wrong. The first attempt only looks for that.
//
// A hidden pair has weight zero, but zero times NaN is NaN. So later attempts quarantine each
// column that is not finite: the vector that is summed with weights becomes zero, and a NaN goes
// where only the rows that see the column take it in. Those rows keep their first result, and the
// others get the bits that they would get without the NaN.
#pragma once

#include "common/rows.cuh"

namespace jax_na::attention {

// Only the forward pass has the exact attempt, whose softmax takes logits of any size. The careful
// one follows it with the arithmetic of the first, and overwrites each row that this gets right.
enum class Attempt { kFirst, kExact, kCareful };

// Whether this lane's part of a row is finite in the first kDim columns.
template <int kDim, int kColumns>
__device__ __forceinline__ bool is_finite(const Accumulator<kColumns>& x, int half) {
  float zeros[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i)
    zeros[i % 2] = fmaf(x.at[i / 2][2 * half + i % 2], 0, zeros[i % 2]);
  return zeros[0] == zeros[1];
}

// Returns whether this lane finds a wrong row. A later attempt must not store those, so this
// removes them from `rows`. All lanes must call.
template <typename IsRight>
__device__ __forceinline__ bool screen(RowTokens& rows, Attempt attempt, IsRight is_right) {
  bool fails = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool is_wrong = !is_right(half) & rows.inside[half];
    fails |= is_wrong;
    if (attempt == Attempt::kFirst) continue;
    if (__ballot_sync(kAllLanes, is_wrong) >> (lane_index() & ~3) & 15) rows.inside[half] = false;
  }
  return fails;
}

// Returns a word with a bit set unless all numbers in this one are finite.
template <typename T>
__device__ __forceinline__ uint32_t mark_unless_finite(uint32_t word) {
  constexpr uint32_t kExponents = sizeof(T) == 4               ? 0x7f800000
                                  : std::is_same_v<T, Float16> ? 0x7c007c00
                                                               : 0x7f807f80;
  constexpr uint32_t kLowestBits = kExponents & ~(kExponents << 1);
  return (word & kExponents) + kLowestBits & kExponents + kLowestBits;  // the carries
}

template <typename T, int kColumns>
__device__ __forceinline__ bool is_finite(const Operand<T, kColumns>& x) {
  uint32_t marks = 0;
#pragma unroll
  for (int i = 0; i < 4 * x.kDepths; ++i) marks |= mark_unless_finite<T>(x.at[i / 4][i % 4]);
  return !marks;
}

// Zeroes a vector in shared memory if it is not finite, and then writes a NaN to `marker`.
// unit(n) is the address of its n-th 16 bytes.
template <typename T, typename Unit>
__device__ __forceinline__ void quarantine(int dim, Unit unit, uint32_t marker) {
  const int units = dim * sizeof(T) / 16;
  uint32_t marks = 0;
#pragma unroll 1
  for (int word = 0; word < 4 * units; ++word)
    marks |= mark_unless_finite<T>(load_shared_word(unit(word / 4) + word % 4 * 4));
  if (!marks) return;
#pragma unroll 1
  for (int n = 0; n < units; ++n) store_shared_unit(unit(n), 0);
  in_shared<uint32_t>(marker) = 0x7fff7fff;  // NaN in every type
}

}  // namespace jax_na::attention
