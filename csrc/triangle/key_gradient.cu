// The second backward pass: a warp takes 16 keys of a few rows through all queries.
#include "triangle/block.cuh"

namespace jax_na::triangle {
namespace {

template <typename T, int kDim>
struct KeyPass {
  using B = Block<T, kDim, 192, 2, 8, 1>;  // TUNE

  struct Row {
    Operand<T, kDim> keys, values;
    Accumulator<kDim> d_key = {}, d_value = {};
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             const Vectors& d_key, const Vectors& d_value) {
    const B block(problem);
    const auto queries =
        block.stream(memory, buffers, problem.query, given.d_out,
                     [&](uint32_t row) { return statistics(problem, given, row, block.head); });
    const BiasStrip strip(problem, block.item, block.head, block.first);
    Scores ahead = strip.read(0);
    Row rows[B::kRows];
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) {
      block.load(rows[r].keys, problem.key, r);
      block.load(rows[r].values, problem.value, r);
    }

    queries.run([&](int n, uint32_t buffer) {
      if (!block.has_tokens()) return;
#pragma unroll 2
      for (int step = 0; step < kSteps; ++step) {
        const Scores bias = ahead;
        ahead = strip.read(n * kSteps + step + 1);
#pragma unroll
        for (int r = 0; r < B::kRows; ++r)
          backpropagate(rows[r], B::tile(buffer, r), step, bias, problem.scale * kLog2E);
      }
    });
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) {
      // No key affects another, so hidden ones have gone through the steps like any other.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (__ldg(key_terms(problem, block.row(r)) + block.token(half)) == 0) continue;
        rows[r].d_key.clear(half);
        rows[r].d_value.clear(half);
      }
      const RowTokens own = block.tokens(r);
      store_rows<T>(rows[r].d_key, {problem.scale, problem.scale}, d_key, block.head, own);
      store_rows<T>(rows[r].d_value, {1, 1}, d_value, block.head, own);
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile, int step,
                                                       const Scores& bias, float scale) {
    Scores weights = tile.column_terms(step, 0), gradient = tile.column_terms(step, 1);
    add_dot_products(weights, row.keys, tile.for_products(step, 0));
    add_dot_products(gradient, row.values, tile.for_products(step, 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& weight = weights.at[i / 4][i % 4];
      weight = fast_exp2(fmaf(weight, scale, bias.at[i / 4][i % 4]));
      gradient.at[i / 4][i % 4] *= weight;
    }
    add_weighted(row.d_value, round_to<T>(weights), tile.for_sums(step, 1));
    add_weighted(row.d_key, round_to<T>(gradient), tile.for_sums(step, 0));
  }
};

}  // namespace

cudaError_t launch_key_gradient(const Problem& problem, const Backward& given, const Vectors& d_key,
                                const Vectors& d_value, cudaStream_t stream) {
  if (const cudaError_t error = launch<KeyPass>(problem, 1, stream, given, d_key, d_value))
    return error;
  return launch_means(problem, given.d_out, d_value, stream);
}

}  // namespace jax_na::triangle
