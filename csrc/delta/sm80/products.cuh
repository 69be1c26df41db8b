// Products of a warp's tiles with stored ones, in a form that Hopper can run in the background.
#pragma once

#include "delta/tiles.cuh"

namespace jax_na::delta {

// These finish at once. sm90/products.cuh has the same members.
class WarpProducts {
 public:
  static constexpr bool kWarpsMayDiffer = true;  // in which products they take

  // Tiles are counted from this address in shared memory.
  __device__ __forceinline__ explicit WarpProducts(uint32_t first) : tiles_(first) {}

  // A group of products lies between these two. It adds to the given sums only.
  template <typename... Sums>
  __device__ __forceinline__ static void open(Sums&...) {}
  __device__ __forceinline__ static void close() {}

  // Waits until at most kPending groups are unfinished, none of which adds to these sums.
  template <int kPending, typename... Sums>
  __device__ __forceinline__ static void wait(Sums&...) {}

  // Each thread whose copies the products are about to read calls this before the block's barrier.
  __device__ __forceinline__ static void publish() {}

  // For each Into, sum += a b^T with a stored tile b, or with kByRows sum += a b.
  template <bool kByRows, typename... T>
  __device__ __forceinline__ void add(int tile, Into<Scores, T>... each) const {
    const SharedMatrix<Element, Rectangle<1>> stored(tiles_);
    const auto b = kByRows ? stored.transposed(tile, 0) : stored.right(tile, 0);
    (add_product(each.sums, each.factor, b), ...);
  }

  // Adds a b for as many stored tiles from this one on as there are sums.
  template <int kTiles, typename... T>
  __device__ __forceinline__ void add(int tile, Into<Scores[kTiles], T>... each) const {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) add<true>(tile + n, Into{each.sums[n], each.factor}...);
  }

 private:
  uint32_t tiles_;
};

}  // namespace jax_na::delta
