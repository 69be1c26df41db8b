// Arrays with a bit for each pair: a mask, and the weights that Flax's dropout keeps.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

// The array's last axis counts boxes.
__device__ __forceinline__ void keep_only(const Planes& array, const Block& block, PairSet& set) {
  struct alignas(kColumns / 8) Words {
    uint32_t at[kColumns / 32];
  };
  const Tile& tile = block.tile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(tile.first[2] + block.row(half), block.call.schedule.axis[2].rows - 1);
    const Words words =
        *entry_of<Words>(array, tile.batch_of(block.item()), block.box.query_head(tile), row,
                         uint32_t(block.box.corner[2]) / kColumns);
    set.bits[half] &= PairSet::own_bits([&](int w) { return words.at[w]; });
  }
}

template <Planes TermArguments::* kArray>
struct PairMask : Term {
  __device__ __forceinline__ void hide(const Staged&, const Block& block, PairSet& visible) const {
    if (block.cuts & Box::kMasked) keep_only(block.call.terms.*kArray, block, visible);
  }
};

template <Planes TermArguments::* kArray>
struct DropoutMask : Term {
  static constexpr bool kDrops = true;

  __device__ __forceinline__ void drop(const Staged&, const Block& block, PairSet& kept) const {
    keep_only(block.call.terms.*kArray, block, kept);
  }
};

}  // namespace jax_na::attention::flash
