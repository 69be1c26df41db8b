// The second backward pass: a warp takes some keys of a few rows through all queries.
#include "attention/biased/sm80/block.cuh"

namespace jax_na::attention::biased::sm80 {

template <typename T, int kDim>
struct KeyPass {
  using B = Block<T, kDim, true>;

  struct Row {
    Operand<T, kDim> keys[kPatches], values[kPatches];
    Accumulator<kDim> d_key[kPatches] = {}, d_value[kPatches] = {};
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const KeyArrays& arrays) {
    const B block(problem);
    // Without bounds or a mask, queries are padding only in a row whose keys are all hidden, and
    // those are cleared below.
    const auto queries = block.stream(
        memory, buffers, problem.query, arrays.d_out, kHasPadding && (kBounded || kMasked),
        [&](uint32_t row, int head) { return statistics(problem, arrays, row, head); });
    Row rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      block.load(rows[r].keys, problem.key, r);
      block.load(rows[r].values, problem.value, r);
    }
    block.for_each_step(queries,
                        [&](int r, auto tile, int, int step, const auto& bias, Pairs pairs) {
                          backpropagate(rows[r], tile, step, bias, pairs, problem);
                        });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      // No key affects another, so hidden ones have gone through the steps like any other.
      const float* terms = key_terms(problem, block.row(r), block.head);
#pragma unroll
      for (int i = 0; i < 2 * kPatches; ++i) {
        if (__ldg(terms + block.token(i / 2, i % 2)) == 0) continue;
        rows[r].d_key[i / 2].clear(i % 2);
        rows[r].d_value[i / 2].clear(i % 2);
      }
      block.store(rows[r].d_key, problem.scale, arrays.d_key, r);
      block.store(rows[r].d_value, kDrops ? problem.dropout.kept_factor : 1, arrays.d_value, r);
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile, int step,
                                                       const Scores (&bias)[kPatches],
                                                       const Pairs& pairs, const Problem& problem) {
    Scores weights[kPatches], gradient[kPatches] = {}, minus_delta[kPatches];
    tile.spread_terms(weights, step, 0);
    // Without dropout, the product can start from this term too.
    tile.spread_terms(kDrops ? minus_delta : gradient, step, 1);
    add_dot_products(weights, row.keys, tile.for_products(step, 0));
    add_dot_products(gradient, row.values, tile.for_products(step, 1));
    to_logits(Score<T>(problem.scale), weights, bias);
    if constexpr (kDrops) {
      pairs.drop(gradient[0], problem.dropout.kept_factor);
      for_each_pair(gradient, minus_delta, [](int, int, float& sum, float term) { sum += term; });
    }
    for_each_pair(weights, gradient, [](int, int, float& weight, float& change) {
      weight = fast_exp2(weight);
      change *= weight;
    });
    pairs.hide(gradient[0], 0);
    pairs.hide(weights[0], 0);
    pairs.drop(weights[0]);
    add_weighted<T>(row.d_value, weights, tile.for_sums(step, 1));
    add_weighted<T>(row.d_key, gradient, tile.for_sums(step, 0));
  }
};

using Pass = KeyPass<Element, kDim>;

extern "C" __device__ const int jax_na_shared_bytes = kBuffers<Pass::B::kBytes> * Pass::B::kBytes;

extern "C" __global__ __launch_bounds__(
    32 * Pass::B::kWarps,
    kResident) void jax_na_biased_sm80_key_gradient(const __grid_constant__ Problem problem,
                                                    const __grid_constant__ KeyArrays arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, kBuffers<Pass::B::kBytes>, memory, arrays);
}

}  // namespace jax_na::attention::biased::sm80
