// Dropout by a hash of each query's seed and each key's code.
#pragma once

#include "attention/dropout.h"
#include "attention/terms/key_mask.cuh"

namespace jax_na::attention::flash {

class HashedDropout : public Term {
 public:
  static constexpr bool kDrops = true;

  using Staged = ColumnWords<uint32_t>;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& seeds, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    if (!kRowsAreKeys) return stage_key_codes(seeds, call, tile, box, filler);
    seeds.fill(call, tile, box, filler, of_query(call.inputs, 0, box.head), call.inputs.heads);
  }

  __device__ __forceinline__ void open(const Strip& strip) {
    const Inputs& inputs = strip.call.inputs;
    const RowTokens rows = strip.tokens();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t token = rows.inside[half] ? rows.token[half] : 0;
      seeds_[half] = __ldg(kRowsAreKeys ? inputs.score.key_codes + token
                                        : of_query(inputs, token, strip.tile.head));
    }
  }

  __device__ __forceinline__ void drop(const Staged& seeds, const Block& block,
                                       PairSet& kept) const {
    const auto of_column = of_entries(seeds.of[block.item()]);
    const uint32_t least = block.call.inputs.score.dropout.least_kept;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      kept.remove(i / 4, i % 4, !keeps(seeds_[i % 4 / 2], of_column(i / 4, i % 4), least));
  }

 private:
  __device__ __forceinline__ static const uint32_t* of_query(const Inputs& inputs, uint32_t token,
                                                             int head) {
    return inputs.score.query_seeds + (token * inputs.heads + head);
  }

  uint32_t seeds_[2];
};

}  // namespace jax_na::attention::flash
