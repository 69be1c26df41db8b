// The second backward pass: a warp takes some keys of a few rows through all queries.
#include "attention/triangle/block.cuh"

namespace jax_na::attention::triangle {
namespace {

template <typename T, int kDim>
struct KeyPass {
  using B = Block<T, kDim, 2, ShapeFor<T, kDim, Shape<2, 1, 3>, Shape<1, 1, 1>>>;
  static constexpr int kPatches = B::kPatches;

  struct Row {
    Operand<T, kDim> keys[kPatches], values[kPatches];
    Accumulator<kDim> d_key[kPatches] = {}, d_value[kPatches] = {};
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             const Vectors& d_key, const Vectors& d_value) {
    const B block(problem);
    // Queries are padding only in a row whose keys are all hidden, and those are cleared below.
    const auto queries =
        block.stream(memory, buffers, problem.query, given.d_out, false,
                     [&](uint32_t row) { return statistics(problem, given, row, block.head); });
    Row rows[B::kRows];
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) {
      block.load(rows[r].keys, problem.key, r);
      block.load(rows[r].values, problem.value, r);
    }
    block.for_each_step(queries, [&](int r, auto tile, int step, const auto& bias) {
      backpropagate(rows[r], tile, step, bias, Score<T>(problem.scale));
    });
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) {
      // No key affects another, so hidden ones have gone through the steps like any other.
#pragma unroll
      for (int i = 0; i < 2 * kPatches; ++i) {
        if (__ldg(key_terms(problem, block.row(r)) + block.token(i / 2, i % 2)) == 0) continue;
        rows[r].d_key[i / 2].clear(i % 2);
        rows[r].d_value[i / 2].clear(i % 2);
      }
      block.store(rows[r].d_key, problem.scale, d_key, r);
      block.store(rows[r].d_value, 1, d_value, r);
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile, int step,
                                                       const Scores (&bias)[kPatches],
                                                       const Score<T>& score) {
    Scores weights[kPatches], gradient[kPatches];
    tile.spread_terms(weights, step, 0);
    tile.spread_terms(gradient, step, 1);
    add_dot_products(weights, row.keys, tile.for_products(step, 0));
    add_dot_products(gradient, row.values, tile.for_products(step, 1));
    to_logits(score, weights, bias);
    for_each_pair(weights, gradient, [](int, int, float& weight, float& change) {
      weight = fast_exp2(weight);
      change *= weight;
    });
    add_weighted<T>(row.d_value, weights, tile.for_sums(step, 1));
    add_weighted<T>(row.d_key, gradient, tile.for_sums(step, 0));
  }
};

}  // namespace

cudaError_t launch_key_gradient(const Problem& problem, const Backward& given, const Vectors& d_key,
                                const Vectors& d_value, cudaStream_t stream) {
  if (const cudaError_t error = launch<KeyPass>(problem, 1, stream, given, d_key, d_value))
    return error;
  return launch_means(problem, given.d_out, d_value, nullptr, stream);
}

}  // namespace jax_na::attention::triangle
