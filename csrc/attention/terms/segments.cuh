// Compares segment ids, for the rows whose range may hold columns of other segments.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

class Segments : public Term {
 public:
  using Staged = ColumnWords<int>;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& ids, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    if (!(box.coverage & Box::kEveryGroup)) return;
    ids.fill(call, tile, box, filler, call.inputs.ranges.column_segments);
  }

  __device__ __forceinline__ void open(const Strip& strip) {
    is_mixed_ = __any_sync(kAllLanes, range(strip, 0).is_mixed | range(strip, 1).is_mixed);
  }

  // This is rare, so it spares registers rather than time.
  __device__ __forceinline__ void hide(const Staged& ids, const Block& block,
                                       PairSet& visible) const {
    if (__builtin_expect(!is_mixed_, true)) return;
    const int own[2] = {range(block, 0).segment, range(block, 1).segment};
    const auto of_column = of_entries(ids.of[block.item()]);
#pragma unroll 1
    for (int n = 0; n < kColumns / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visible.remove(n, i, of_column(n, i) != own[i / 2]);
    }
  }

 private:
  __device__ __forceinline__ static const RowRange& range(const Strip& strip, int half) {
    return *strip.tile.range(strip.call, strip.item(), strip.row(half));
  }

  bool is_mixed_;  // in some row of the warp
};

}  // namespace jax_na::attention::flash
