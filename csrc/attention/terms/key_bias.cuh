// A float32 bias for each key. Beside a pair bias, it applies a key mask in fewer instructions.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

struct KeyBias : Term {
  static constexpr bool kAddsBias = true;

  using Staged = ColumnWords<float>;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    staged.fill(call, tile, box, filler, static_cast<const float*>(call.terms.key_bias.data));
  }

  __device__ __forceinline__ auto bias(const Staged& staged, const Block& block, int first,
                                       int source) const {
    return [=, of_column = of_entries(staged.of[block.item()] + first)](int n, int i) {
      return source == 0 ? of_column(n, i) : -0.f;
    };
  }
};

}  // namespace jax_na::attention::flash
