// The gradients of the arrays that a score function reads. Each comes out the same on every run.
//
// A pass sums those of its rows, and the query pass those of the heads too. Except with atomics,
// each row gets sums of its own, [batch, heads, tokens, length], which XLA adds up as needed.
#pragma once

#include "attention/exact_sum.cuh"
#include "attention/terms/values.cuh"

namespace jax_na::attention::flash {

// A lane's place in the shared memory that is kept for its strip.
__device__ __forceinline__ int lane_of_tile(const Strip& strip) {
  return 32 * strip.index + lane_index();
}

// Returns where the sums of this lane's row go, or null. A hidden key keeps its zeros.
template <typename V>
__device__ __forceinline__ float* sums_of_row(const Strip& strip, int half) {
  const Inputs& inputs = strip.call.inputs;
  const RowTokens rows = strip.tokens();
  if (!rows.inside[half] || (kRowsAreKeys && is_hidden(inputs.score, rows, half))) return nullptr;
  const ValueArray& array = V::array(strip.call);
  const uint32_t batch = strip.tile.batch, heads = kRowsAreKeys ? inputs.kv_heads : inputs.heads;
  const uint64_t line = uint64_t{batch * heads + strip.tile.head} * array.summed_rows;
  return array.sums + (line + rows.token[half] - batch * array.summed_rows) * array.length;
}

// An object takes add(strip, its memory, n, i, index, gradient) for each entry of a fragment, then
// finish(), and at the tile's end close(). Every gradient of a hidden pair is zero.
template <typename V, Summing = V::kSumming>
struct ValueSums {
  struct Kept {};

  __device__ __forceinline__ void open(const Strip&, Kept&) {}
  __device__ __forceinline__ void finish() {}
  __device__ __forceinline__ void close(const Strip&, const Kept&) const {}
};

template <typename V>
using NoSums = ValueSums<V, Summing::kNone>;

// For a single entry.
template <typename V>
struct ValueSums<V, Summing::kInRegister> : NoSums<V> {
  using typename NoSums<V>::Kept;

  __device__ __forceinline__ void add(const Block&, Kept&, int, int i, int, float gradient) {
    sums[i / 2] += gradient;
  }

  __device__ __forceinline__ void close(const Strip& strip, const Kept&) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = sum_of_quad(sums[half]);
      float* to = sums_of_row<V>(strip, half);
      if (to && lane_index() % 4 == 0) *to = total;
    }
  }

  float sums[2] = {};
};

// For a short table with any index: each lane has a bin for each entry, in shared memory.
template <typename V>
struct ValueSums<V, Summing::kInBins> : NoSums<V> {
  struct Kept {
    float bins[V::kLength][2][2 * kTileRows];
  };

  __device__ __forceinline__ void open(const Strip& strip, Kept& kept) {
    if (slice_index() > 0) return;
#pragma unroll 1
    for (auto& bin : kept.bins) bin[0][lane_of_tile(strip)] = bin[1][lane_of_tile(strip)] = 0;
  }

  __device__ __forceinline__ void add(const Block& block, Kept& kept, int, int i, int index,
                                      float gradient) {
    kept.bins[index][i / 2][lane_of_tile(block)] += gradient;
  }

  __device__ __forceinline__ void close(const Strip& strip, const Kept& kept) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* to = sums_of_row<V>(strip, half);
#pragma unroll 1
      for (int index = 0; index < V::array(strip.call).length; ++index) {
        const float total = sum_of_quad(kept.bins[index][half][lane_of_tile(strip)]);
        if (to && lane_index() % 4 == 0) to[index] = total;
      }
    }
  }
};

// For an index that depends on the column alone: the tensor cores multiply the gradients by a
// matrix with a one for each column, at its index.
template <typename V>
struct ValueSums<V, Summing::kByProducts> : NoSums<V> {
  using typename NoSums<V>::Kept;
  // Each piece holds eight more bits of a gradient.
  static constexpr int kPieces = std::is_same_v<Element, Bfloat16>  ? 1
                                 : std::is_same_v<Element, Float32> ? 3
                                                                    : 2;
  // Indices are compared as float16 from 2 on. That gives its one, which as bfloat16 is 2^-7.
  static constexpr uint32_t kBoth = 0x10001, kTwo = 0x4000;
  static constexpr float kInverseOfOne = 0x1p7f;

  __device__ __forceinline__ void add(const Block&, Kept&, int n, int i, int index,
                                      float gradient) {
    gradients.at[n][i] = gradient;
    if (i == 0) indices[n] = index + (kTwo + 7 - lane_index() / 4) * kBoth;
    if (i == 1) indices[n] += index << 16;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto rounded = round_to<Bfloat16>(gradients);
#pragma unroll
      for (int k = 0; k < kWidth / 16; ++k) {
#pragma unroll
        for (int n = 0; n < V::kLength / 8; ++n) {
          const uint32_t own = (kTwo + 7 + 8 * n) * kBoth;
          mma<Bfloat16>(sums.at[n], rounded.at[k], ones_where_equal(indices[2 * k], own),
                        ones_where_equal(indices[2 * k + 1], own));
        }
      }
      gradients.for_each([&](float& x, int n, int i) {
        const float2 two = widen_pair<Bfloat16>(rounded.at[n / 2][n % 2 * 2 + i / 2]);
        x -= i % 2 ? two.y : two.x;
      });
    }
  }

  __device__ __forceinline__ void close(const Strip& strip, const Kept&) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2* to = reinterpret_cast<float2*>(sums_of_row<V>(strip, half));
#pragma unroll
      for (int n = 0; to && n < V::kLength / 8; ++n) {
        const float* two = &sums.at[n][2 * half];
        to[4 * n + lane_index() % 4] = {two[0] * kInverseOfOne, two[1] * kInverseOfOne};
      }
    }
  }

  Accumulator<V::kLength> sums = {};
  Accumulator<kWidth> gradients;
  uint32_t indices[kWidth / 8];
};

// For any other table. The sums have the array's own layout.
template <typename V>
struct ValueSums<V, Summing::kByAtomics> : NoSums<V> {
  using typename NoSums<V>::Kept;

  __device__ __forceinline__ void open(const Strip& strip, Kept&) {
    const RowTokens rows = strip.tokens();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Tile& tile = strip.tile;
      first[half] = V::offset(strip.call, tile.batch, tile.head, rows.token[half]);
      counts[half] =
          rows.inside[half] && !(kRowsAreKeys && is_hidden(strip.call.inputs.score, rows, half));
    }
  }

  __device__ __forceinline__ void add(const Block& block, Kept&, int, int i, int index,
                                      float gradient) {
    const ValueArray& array = V::array(block.call);
    if (counts[i / 2]) add_exactly(array.exact, first[i / 2] + index, gradient, array.shrink);
  }

  uint32_t first[2];
  bool counts[2];
};

}  // namespace jax_na::attention::flash
