// The products of a warpgroup on Hopper. They run in the background until they are waited for.
#pragma once

#include "attention/flash/tile.cuh"
#include "common/hopper.cuh"

namespace jax_na::attention::flash {

static_assert(kStrips == 1 && kWidth == kColumns);
// NVRTC before 13.3 overwrites registers that nothing reads but the products inside a loop. The
// overlapped forward also reads its rows before its loop.
static_assert(!kRowsInRegisters || kOverlaps);

// Vectors lie in whole panels. Dot products stop at kDim, and the sums past it are not used.
constexpr int kPanelWidth = kDim <= 32 ? 32 : kPanelChannels, kPitch = 2 * kPanelWidth;

__device__ __forceinline__ constexpr int panels_of(int channels) {
  return (channels + kPanelWidth - 1) / kPanelWidth;
}

__device__ __forceinline__ constexpr int token_bytes(int array) {
  return panels_of(dim_of(array)) * kPitch;
}

// Where an item's tile of an array starts, among tiles of kTokens.
template <int kTokens>
__device__ __forceinline__ constexpr int tile_offset(int array, int item = 0) {
  const int before = (array + 1) / 2 * token_bytes(0) + array / 2 * token_bytes(1);
  return kTokens * (kItems * before + item * token_bytes(array));
}

template <int kTokens>
__device__ __forceinline__ uint32_t unit_address(uint32_t tile, int token, int unit) {
  constexpr int kUnits = kPitch / 16;
  return tile + (unit / kUnits * kTokens + token) * kPitch +
         (unit ^ token / (8 / kUnits)) % kUnits * 16;
}

template <int kChannels>
using Sums = Accumulator<panels_of(kChannels) * kPanelWidth>;

// A warpgroup's rows of one array.
template <int kArray>
class Rows {
 public:
  __device__ __forceinline__ Rows(uint32_t all_rows, int warp) {
    const uint32_t group = warp / 4, item = kItems > 1 ? group / kAcross : 0;
    address_ =
        all_rows + tile_offset<kTileRows>(kArray, item) + (group - item * kAcross) * 64 * kPitch;
    if constexpr (kRowsInRegisters) load_panels<kTileRows, kPitch>(operand_, address_);
  }

  // Starts x = the dot product of each row with each column, or with `add` x += that.
  __device__ __forceinline__ void start_dots(Strips<Accumulator<kWidth>>& x, uint32_t columns, int,
                                             bool add = false) const {
    if constexpr (kRowsInRegisters) {
      start_dot_products<kPitch>(x[0], operand_, columns, add);
    } else {
      start_dot_products<Element, dim_of(kArray), kTileRows, kPitch>(x[0], address_, columns, add);
    }
  }

  // Like start_dots(), over this slice's half of the channels.
  __device__ __forceinline__ void start_half_dots(Strips<Accumulator<kWidth>>& x,
                                                  uint32_t columns) const {
    const uint32_t skipped = slice_index() * kPitch / 2;
    start_dot_products<Element, kDim, kTileRows, kPitch, kPanelWidth / 2>(x[0], address_ + skipped,
                                                                          columns + skipped);
  }

 private:
  uint32_t address_;
  Operand<Element, dim_of(kArray)> operand_;
};

// Starts sums += each row's weighted sum of the columns, from a unit on. One product takes 128
// channels at most.
template <int kAll>
__device__ __forceinline__ void start_sums(Strips<Accumulator<kAll>>& sums,
                                           const Strips<Operand<Element, kWidth>>& weights,
                                           uint32_t columns, int, int unit = 0) {
  constexpr int kFirst = kAll < 128 ? kAll : 128;
  columns += 16 * unit * kColumns;
  start_weighted_sum(part_of<kFirst>(sums[0], 0), weights[0], columns);
  if constexpr (kAll > 128) {
    start_weighted_sum(part_of<kAll == 192 ? 64 : 128>(sums[0], 128), weights[0],
                       columns + 2 * kColumns * kPitch);
  }
}

// How many groups of products start_sums() starts.
template <int kChannels>
constexpr int kGroupsOfSums = kChannels > 128 ? 2 : 1;

template <int kCount>
__device__ __forceinline__ void pin(Strips<Accumulator<kCount>>& x) {
  jax_na::pin(x[0]);
}

}  // namespace jax_na::attention::flash
