// A mask that keeps only those squares of 64 x 64 pairs in which some pair is visible.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

struct MaskInTiles : Term {
  static constexpr int kWords = kColumns / 32, kQuads = kTileRows / 4;

  struct Staged {
    alignas(16) uint32_t words[kWords][kTileRows];
  };

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    constexpr int kCopies = kWords * kQuads, kRounds = (kCopies - 1) / Filler::kThreads + 1;
    const TiledMask& mask = call.terms.tiled_mask;
    if (!(box.coverage & Box::kMasked * Box::kEveryGroup)) return;
    uint32_t from[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t n = round * Filler::kThreads + filler.thread();
      const uint32_t row = tile.first[2] + n % kQuads * 4, word = box.corner[2] / 32 + n / kQuads;
      const bool exists = row / 64 < mask.rows && word / 2 < mask.columns;
      const uint32_t square =
          exists ? __ldg(mask.squares + (row / 64 * mask.columns + word / 2)) : 0;
      from[round] = (2 * square + word % 2) * 16 + row % 64 / 4;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t n = round * Filler::kThreads + filler.thread();
      copy_async(shared_address(staged.words) + 16 * n, mask.bits + from[round], true, n < kCopies);
    }
  }

  __device__ __forceinline__ void hide(const Staged& staged, const Block& block,
                                       PairSet& visible) const {
    if (!(block.cuts & Box::kMasked)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      visible.bits[half] &=
          PairSet::own_bits([&](int w) { return staged.words[w][block.row(half)]; });
  }
};

}  // namespace jax_na::attention::flash
