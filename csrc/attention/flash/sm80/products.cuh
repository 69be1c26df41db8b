// The products of a warp with mma.sync. Reading shared memory is what limits them, so each read
// serves all of the warp's strips.
#pragma once

#include "attention/flash/tile.cuh"

namespace jax_na::attention::flash {

// The pitch is an odd number of 16-byte units, which spares ldmatrix its bank conflicts.
constexpr int kVector = kDim * sizeof(Element), kPitch = kVector + 16;

// Where the tile of an array starts, among tiles of kTokens.
template <int kTokens>
__device__ __forceinline__ constexpr int tile_offset(int array, int = 0) {
  return array * kTokens * kPitch;
}

template <int kTokens>
__device__ __forceinline__ uint32_t unit_address(uint32_t tile, int token, int unit) {
  return tile + token * kPitch + 16 * unit;
}

template <int kChannels>
using Sums = Accumulator<kChannels>;

// This lane's offset for Operand::load() and add_weighted().
__device__ __forceinline__ uint32_t own_row() {
  return lane_index() % 16 * kPitch + lane_index() / 16 * 16;
}

// A warp's rows of one array.
template <int kArray>
class Rows {
  using Depth = Operand<Element, 32 / sizeof(Element)>;

 public:
  __device__ __forceinline__ Rows(uint32_t all_rows, int warp)
      : address_(all_rows + (kArray * kTileRows + warp * 16 * kStrips) * kPitch + own_row()) {
#pragma unroll
    for (int i = 0; kRowsInRegisters && i < kStrips * kDepths; ++i)
      depths_[i / kDepths][i % kDepths] = load(i / kDepths, i % kDepths);
  }

  // Sets x to the dot product of each row with the columns from `first` on, or adds that to it.
  __device__ __forceinline__ void start_dots(Strips<Accumulator<kWidth>>& x, uint32_t columns,
                                             int first, bool add = false) const {
    const int lane = lane_index();
    const uint32_t own = columns + (first + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    if (!add) for_each_strip([&](int s) { x[s] = {}; });
#pragma unroll kRowsInRegisters || kDepths <= 16 ? kDepths : 4
    for (int k = 0; k < kDepths; ++k) {
      Strips<Depth> a;
      for_each_strip([&](int s) { a[s] = kRowsInRegisters ? depths_[s][k] : load(s, k); });
#pragma unroll
      for (int n = 0; n < kWidth / 8; n += 2) {
        uint32_t b[4];
        load_matrices(b, own + 8 * n * kPitch + 32 * k);
        for_each_strip([&](int s) {
          multiply<Element>(x[s].at[n], a[s].at[0], b[0], b[1]);
          multiply<Element>(x[s].at[n + 1], a[s].at[0], b[2], b[3]);
        });
      }
    }
  }

 private:
  static constexpr int kDepths = dim_of(kArray) * sizeof(Element) / 32;

  __device__ __forceinline__ Depth load(int strip, int k) const {
    Depth depth;
    depth.load(address_ + 16 * strip * kPitch + 32 * k);
    return depth;
  }

  uint32_t address_;
  Strips<Depth[kRowsInRegisters ? kDepths : 1]> depths_;
};

// Adds each row's weighted sum of the columns from `first` on, and from a unit on.
template <typename T, int kChannels>
__device__ __forceinline__ void start_sums(Strips<Sums<kChannels>>& sums,
                                           const Strips<Operand<T, kWidth>>& weights,
                                           uint32_t columns, int first, int unit = 0) {
#pragma unroll
  for (int column = 0; column < kWidth; column += 16) {
    const uint32_t own = columns + (first + column) * kPitch + 16 * unit + own_row();
    const auto step = [&](int s) { return part_of<16>(weights[s], column); };
    if constexpr (kStrips == 1) {
      add_weighted(sums[0], step(0), own);
    } else {
      add_weighted(sums[0], step(0), sums[1], step(1), own);
    }
  }
}

template <int kChannels>
constexpr int kGroupsOfSums = 0;

template <int kCount>
__device__ __forceinline__ void pin(Strips<Accumulator<kCount>>&) {}

}  // namespace jax_na::attention::flash
