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
constexpr int kPanels = (kDim + kPanelWidth - 1) / kPanelWidth;

template <int kTokens>
constexpr int kTileBytes = kTokens * kPanels * kPitch;

template <int kTokens>
__device__ __forceinline__ uint32_t unit_address(uint32_t tile, int token, int unit) {
  constexpr int kUnits = kPitch / 16;
  return tile + (unit / kUnits * kTokens + token) * kPitch +
         (unit ^ token / (8 / kUnits)) % kUnits * 16;
}

using Sums = Accumulator<kPanels * kPanelWidth>;

// A warpgroup's rows of one array.
class Rows {
 public:
  __device__ __forceinline__ Rows(uint32_t all_rows, int array, int warp) {
    const uint32_t group = warp / 4, item = kItems > 1 ? group / kAcross : 0;
    address_ = all_rows + (array * kItems + item) * kTileBytes<kTileRows> +
               (group - item * kAcross) * 64 * kPitch;
    if constexpr (kRowsInRegisters) load_panels<kTileRows, kPitch>(operand_, address_);
  }

  // Starts x = the dot product of each row with each column, or with `add` x += that.
  __device__ __forceinline__ void start_dots(Strips<Accumulator<kWidth>>& x, uint32_t columns, int,
                                             bool add = false) const {
    if constexpr (kRowsInRegisters) {
      start_dot_products<kPitch>(x[0], operand_, columns, add);
    } else {
      start_dot_products<Element, kDim, kTileRows, kPitch>(x[0], address_, columns, add);
    }
  }

 private:
  uint32_t address_;
  Operand<Element, kDim> operand_;
};

// Starts sums += each row's weighted sum of the columns. One product takes 128 channels at most.
__device__ __forceinline__ void start_sums(Strips<Sums>& sums,
                                           const Strips<Operand<Element, kWidth>>& weights,
                                           uint32_t columns, int) {
  constexpr int kAll = kPanels * kPanelWidth, kFirst = kAll < 128 ? kAll : 128;
  start_weighted_sum(part_of<kFirst>(sums[0], 0), weights[0], columns);
  if constexpr (kAll > 128) {
    start_weighted_sum(part_of<kAll == 192 ? 64 : 128>(sums[0], 128), weights[0],
                       columns + 2 * kColumns * kPitch);
  }
}

constexpr int kGroupsOfSums = kDim > 128 ? 2 : 1;  // of products, that start_sums() starts

template <int kCount>
__device__ __forceinline__ void pin(Strips<Accumulator<kCount>>& x) {
  jax_na::pin(x[0]);
}

}  // namespace jax_na::attention::flash
