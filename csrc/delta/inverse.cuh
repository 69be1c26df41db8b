// Inverts a chunk's 1 + L in one warp, with 16 bits of precision and float32's range.
#pragma once

#include "delta/tiles.cuh"

namespace jax_na::delta {

// The sum of two bfloat16 tiles.
struct FineTile {
  Tile<Bfloat16> high, low;
};

__device__ __forceinline__ FineTile split(const Scores& tile) {
  const auto high = round_to<Bfloat16>(tile);
  return {high, round_to<Bfloat16>(tile - widen(high))};
}

__device__ __forceinline__ FineTile transpose(const FineTile& tile) {
  return {transpose(tile.high), transpose(tile.low)};
}

__device__ __forceinline__ void add_product(Scores& c, const FineTile& a, const FineTile& b) {
  add_product(c, a.low, b.high);
  add_product(c, a.high, b.low);
  add_product(c, a.high, b.high);
}

// Inverts 1 - `negated` by doubling the inverted blocks. Unlike a series in powers of L, this forms
// nothing but parts of the result, so equal keys cannot make it cancel.
__device__ __forceinline__ Scores invert_tile(const Scores& negated) {
  Scores inverse = of_level(negated, 0) + tabulate([](int i, int j, int) { return i == j; });
#pragma unroll
  for (int level = 1; level < 4; ++level) {
    const FineTile blocks = split(inverse);
    Scores right = {};
    add_product(right, transpose(blocks), split(of_level(negated, level)));
    add_product(inverse, blocks, split(right));
  }
  return inverse;
}

// negated(i, j) gives a tile of -L. Calls found(i, j, the transpose of that tile of the inverse).
template <typename Negated, typename Found>
__device__ __forceinline__ void invert_chunk(Negated negated, Found found) {
  FineTile transposed[kTriangleTiles];
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    const FineTile diagonal = split(invert_tile(negated(i, i)));
    const FineTile own = transposed[Triangle::index(i, i)] = transpose(diagonal);
    found(i, i, widen(own.high) + widen(own.low));
    Scores sums[kTokenTiles] = {};
#pragma unroll
    for (int k = 0; k < i; ++k) {
      const FineTile lower = split(negated(i, k));
#pragma unroll
      for (int j = 0; j <= k; ++j) add_product(sums[j], transposed[Triangle::index(k, j)], lower);
    }
#pragma unroll
    for (int j = 0; j < i; ++j) {
      Scores tile = {};
      add_product(tile, split(sums[j]), diagonal);
      found(i, j, tile);
      transposed[Triangle::index(i, j)] = split(tile);
    }
  }
}

template <typename T, typename Negated>
__device__ __forceinline__ void store_inverse(ChunkTerms& terms, Negated negated) {
  invert_chunk(negated, [&](int i, int j, const Scores& tile) {
    const Tile<T> rounded = round_to<T>(tile);
    store(terms.inverse[0][Triangle::index(i, j)], rounded);
    store(terms.inverse[1][Triangle::index(i, j)], round_to<T>(tile - widen(rounded)));
  });
}

}  // namespace jax_na::delta
