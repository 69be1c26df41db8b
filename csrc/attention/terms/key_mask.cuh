// The key mask where columns are keys. It also hides what lies past the last additional key.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

// Stages each key's code, which is zero if the key is hidden.
template <typename Filler>
__device__ __forceinline__ void stage_key_codes(ColumnWords<uint32_t>& to, const Call& call,
                                                const Tile& tile, const Box& box,
                                                const Filler& filler) {
  const Inputs& inputs = call.inputs;
  const uint32_t* codes = box.is_additional() ? inputs.additional.codes : inputs.score.key_codes;
  to.fill(call, tile, box, filler, codes);
}

struct KeyMask : Term {
  using Staged = ColumnWords<uint32_t>;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& codes, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    if (box.coverage & Box::kMasked * Box::kEveryGroup)
      stage_key_codes(codes, call, tile, box, filler);
  }

  __device__ __forceinline__ void hide(const Staged& codes, const Block& block,
                                       PairSet& visible) const {
    if (!(block.cuts & Box::kMasked)) return;
    const uint32_t own = PairSet::own_bits([&](int w) {
      return __ballot_sync(kAllLanes, codes.of[block.item()][32 * w + lane_index()]);
    });
    visible.bits[0] &= own, visible.bits[1] &= own;
  }
};

}  // namespace jax_na::attention::flash
