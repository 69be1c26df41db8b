// The products of sm80/products.cuh for a whole warpgroup, whose warps all take the same tiles.
#pragma once

#include "common/hopper.cuh"
#include "delta/tiles.cuh"

namespace jax_na::delta {

// Calls act(the same registers as one accumulator).
template <int kTiles, typename Action>
__device__ __forceinline__ void side_by_side(Scores (&tiles)[kTiles], Action act) {
  Accumulator<16 * kTiles> all;
  all.for_each([&](float& x, int n, int i) { x = tiles[n / 2].at[n % 2][i]; });
  act(all);
  all.for_each([&](float& x, int n, int i) { tiles[n / 2].at[n % 2][i] = x; });
}

template <int kTiles>
__device__ __forceinline__ void pin(Scores (&tiles)[kTiles]) {
#pragma unroll
  for (Scores& tile : tiles) pin(tile);
}

class WarpgroupProducts {
 public:
  static constexpr bool kWarpsMayDiffer = false;

  __device__ __forceinline__ explicit WarpgroupProducts(uint32_t first) : first_(first >> 4) {}

  template <typename... Sums>
  __device__ __forceinline__ static void open(Sums&... sums) {
    (pin(sums), ...);
    open_products();
  }

  __device__ __forceinline__ static void close() { close_products(); }

  template <int kPending, typename... Sums>
  __device__ __forceinline__ static void wait(Sums&... sums) {
    wait_for_products<kPending>();
    (pin(sums), ...);
  }

  __device__ __forceinline__ static void publish() { publish_stores(); }

  template <bool kByRows, typename... T>
  __device__ __forceinline__ void add(int tile, Into<Scores, T>... each) const {
    (wgmma<kByRows>(T{}, each.sums, each.factor.at[0], describe<kByRows>(tile)), ...);
  }

  template <int kTiles, typename... T>
  __device__ __forceinline__ void add(int tile, Into<Scores[kTiles], T>... each) const {
    const auto add_to = [&](auto& sums, const auto& factor, auto element) {
      side_by_side(sums,
                   [&](auto& all) { wgmma<true>(element, all, factor, describe<true>(tile)); });
    };
    (add_to(each.sums, each.factor.at[0], T{}), ...);
  }

 private:
  // A stored tile is the four blocks of 8 x 8 that wgmma reads without a swizzle. It wants the
  // distance to the next along the depth, and then to the next along the sum's columns.
  template <bool kByRows>
  __device__ __forceinline__ uint64_t describe(int tile) const {
    constexpr uint32_t kUnits = sizeof(StoredTile) / 16, kDown = kUnits / 4, kRight = kUnits / 2;
    const uint32_t low = first_ + tile * kUnits + ((kByRows ? kDown : kRight) << 16);
    return low | uint64_t{kByRows ? kRight : kDown} << 32;
  }

  uint32_t first_;
};

}  // namespace jax_na::delta
