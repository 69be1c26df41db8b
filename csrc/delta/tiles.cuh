// Algebra on a warp's tiles of 16 x 16: `Scores` in float32, and `Tile` rounded for products.
#pragma once

#include "common/fragments.cuh"

namespace jax_na::delta {

constexpr float kNormEpsilon = 1e-6f;
constexpr int kTokenTiles = kChunk / 16;

template <typename T>
using Tile = Operand<T, 16>;

// The sum of x over lanes 0 to this one.
__device__ __forceinline__ float sum_through_lane(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_index() >= distance) x += before;
  }
  return x;
}

// Element (row, column) is make(row, column, i), where i counts this lane's eight elements.
template <typename Make>
__device__ __forceinline__ Scores tabulate(Make make) {
  Scores tile;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = lane_index() / 4 + i / 2 % 2 * 8;
    tile.at[i / 4][i % 4] = make(row, lane_index() % 4 * 2 + i / 4 * 8 + i % 2, i);
  }
  return tile;
}

__device__ __forceinline__ float element(const Scores& tile, int i) {
  return tile.at[i / 4][i % 4];
}

__device__ __forceinline__ Scores operator*(const Scores& a, const Scores& b) {
  return tabulate([&](int, int, int i) { return element(a, i) * element(b, i); });
}

__device__ __forceinline__ Scores operator*(float a, const Scores& b) {
  return tabulate([&](int, int, int i) { return a * element(b, i); });
}

__device__ __forceinline__ Scores operator+(const Scores& a, const Scores& b) {
  return tabulate([&](int, int, int i) { return element(a, i) + element(b, i); });
}

__device__ __forceinline__ Scores operator-(const Scores& a, const Scores& b) {
  return tabulate([&](int, int, int i) { return element(a, i) - element(b, i); });
}

// Spreads part `number` of a vector over a tile: an entry for each row, or for each column.
__device__ __forceinline__ Scores by_row(const float* vector, int number) {
  return tabulate([&](int row, int, int) { return vector[16 * number + row]; });
}

__device__ __forceinline__ Scores by_column(const float* vector, int number) {
  const float2* own = reinterpret_cast<const float2*>(vector) + 8 * number + lane_index() % 4;
  const float2 left = own[0], right = own[4];
  return {{{left.x, left.y, left.x, left.y}, {right.x, right.y, right.x, right.y}}};
}

// Zeroes the elements of a matrix's tile (i, j) that lie less than `gap` below its diagonal.
__device__ __forceinline__ Scores lower_part(const Scores& tile, int i, int j, int gap) {
  return tabulate([&](int row, int column, int n) {
    return row - column >= 16 * (j - i) + gap ? element(tile, n) : 0;
  });
}

// Keeps the elements below the diagonal whose row and column first differ in bit `level`.
__device__ __forceinline__ Scores of_level(const Scores& tile, int level) {
  return tabulate([&](int row, int column, int i) {
    return row > column && (row ^ column) >> level == 1 ? element(tile, i) : 0;
  });
}

// Like of_level() for a rounded tile. With kTransposed it keeps elements above the diagonal.
template <bool kTransposed, typename T>
__device__ __forceinline__ Tile<T> of_level(const Tile<T>& tile, int level) {
  const auto keeps = [&](int column) {
    const int row = lane_index() / 4;
    return (kTransposed ? row < column : row > column) && (row ^ column) >> level == 1;
  };
  const int column = lane_index() % 4 * 2;
  const uint32_t diagonal = (keeps(column) ? 0xffff : 0) | (keeps(column + 1) ? 0xffff0000 : 0);
  const auto& w = tile.at[0];
  const uint32_t corner = level == 3 ? w[1 + kTransposed] : 0;
  return {{{w[0] & diagonal, kTransposed ? 0 : corner, kTransposed ? corner : 0, w[3] & diagonal}}};
}

// A sum for each of a lane's two rows.
struct RowSums {
  float at[2] = {0, 0};

  __device__ __forceinline__ void add(const Scores& tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) at[i / 2 % 2] += element(tile, i);
  }

  // Adds other sums, each times its row's factor.
  __device__ __forceinline__ void add(const Scores& by_row, const RowSums& sums) {
    at[0] += element(by_row, 0) * sums.at[0], at[1] += element(by_row, 2) * sums.at[1];
  }

  // Stores the sums in part `number` of a vector.
  __device__ __forceinline__ void store(float* vector, int number) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_of_quad(at[half]);
      if (lane_index() % 4 == 0) vector[16 * number + 8 * half + lane_index() / 4] = sum;
    }
  }
};

__device__ __forceinline__ void store_column_sums(const Scores& tile, float* vector, int number) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sum_over_lanes<32, 4>(tile.at[i / 2][i % 2] + tile.at[i / 2][2 + i % 2]);
    if (lane_index() < 4) vector[16 * number + i / 2 * 8 + 2 * lane_index() + i % 2] = sum;
  }
}

template <typename T>
__device__ __forceinline__ Scores widen(const Tile<T>& tile) {
  return tabulate([&](int, int, int i) {
    const float2 pair = widen_pair<T>(tile.at[0][i / 2]);
    return i % 2 ? pair.y : pair.x;
  });
}

// A sum, or an array of them, and the left factor of what is to be added.
template <typename Sums, typename T>
struct Into {
  Sums& sums;
  const Tile<T>& factor;

  __device__ __forceinline__ Into(Sums& sums, const Tile<T>& factor) : sums(sums), factor(factor) {}
};

// c += a b^T.
template <typename T>
__device__ __forceinline__ void add_product(Scores& c, const Tile<T>& a, const Tile<T>& b) {
  mma<T>(c.at[0], a.at[0], b.at[0][0], b.at[0][2]);
  mma<T>(c.at[1], a.at[0], b.at[0][1], b.at[0][3]);
}

template <typename T>
__device__ __forceinline__ void store(StoredTile& to, const Tile<T>& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to.words[i][lane_index()] = tile.at[0][i];
}

template <typename T>
__device__ __forceinline__ Tile<T> load(const StoredTile& from) {
  Tile<T> tile;
#pragma unroll
  for (int i = 0; i < 4; ++i) tile.at[0][i] = from.words[i][lane_index()];
  return tile;
}

// A matrix in shared memory, read tile by tile. `Layout::offset` says where a tile lies.
template <typename T, typename Layout>
struct SharedMatrix {
  // This lane's address in the first tile, and that which swaps its second and third 8 x 8 matrix.
  uint32_t own, swapped;

  __device__ __forceinline__ explicit SharedMatrix(const void* first)
      : SharedMatrix(shared_address(first)) {}

  __device__ __forceinline__ explicit SharedMatrix(uint32_t first)
      : own(first + Layout::lane_offset(lane_index())),
        swapped(first + Layout::lane_offset(lane_index() % 8 + lane_index() / 16 * 8 +
                                            lane_index() / 8 % 2 * 16)) {}

  // Tile (i, j), and its transpose. As the right factor of a product, the first needs moves between
  // registers, and as the left one the second.
  __device__ __forceinline__ Tile<T> tile(int i, int j) const {
    Tile<T> tile;
    load_matrices(tile.at[0], own + Layout::offset(i, j));
    return tile;
  }

  __device__ __forceinline__ Tile<T> transposed(int i, int j) const {
    uint32_t w[4];
    load_matrices_transposed(w, own + Layout::offset(i, j));
    return {{{w[0], w[2], w[1], w[3]}}};
  }

  // These two return the tile and its transpose without those moves.
  __device__ __forceinline__ Tile<T> right(int i, int j) const {
    uint32_t w[4];
    load_matrices(w, swapped + Layout::offset(i, j));
    return {{{w[0], w[2], w[1], w[3]}}};
  }

  __device__ __forceinline__ Tile<T> transposed_left(int i, int j) const {
    Tile<T> tile;
    load_matrices_transposed(tile.at[0], swapped + Layout::offset(i, j));
    return tile;
  }
};

// A chunk's vectors. An odd number of units in a row keeps ldmatrix free of bank conflicts.
template <int kChannels>
struct TokenRows {
  static constexpr int kUnits = kChannels / 8, kPitch = 16 * (kUnits + 1);
  uint4 at[kChunk][kUnits + 1];

  __device__ static int lane_offset(int lane) { return lane % 16 * kPitch + (lane & 16); }
  __device__ static int offset(int i, int j) { return 16 * i * kPitch + 32 * j; }
};

template <int kColumnTiles>
struct Rectangle {
  __device__ static int lane_offset(int lane) { return 16 * lane; }
  __device__ static int offset(int i, int j) { return (i * kColumnTiles + j) * sizeof(StoredTile); }
};

struct Triangle {
  __device__ static int index(int i, int j) { return i * (i + 1) / 2 + j; }
  __device__ static int lane_offset(int lane) { return 16 * lane; }
  __device__ static int offset(int i, int j) { return index(i, j) * sizeof(StoredTile); }
};

// Tile (i, j) of the dot products of two chunks' vectors.
template <typename T, int kDim>
__device__ __forceinline__ Scores dot_products(const SharedMatrix<T, TokenRows<kDim>>& rows, int i,
                                               const SharedMatrix<T, TokenRows<kDim>>& columns,
                                               int j) {
  Scores sum = {};
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) add_product(sum, rows.tile(i, k), columns.right(j, k));
  return sum;
}

// Tile (i, j) of D, the decay between two tokens. Above the diagonal it means nothing.
__device__ __forceinline__ Scores decay_between(const TokenFactors& factors, int i, int j) {
  const Scores logs = by_row(factors.log_decay, i) - by_column(factors.log_decay, j);
  return tabulate([&](int, int, int n) { return fast_exp2(element(logs, n)); });
}

}  // namespace jax_na::delta
