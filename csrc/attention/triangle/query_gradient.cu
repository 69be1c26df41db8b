// The first backward pass: dQ, and the statistics of each query.
#include <cmath>

#include "attention/triangle/block.cuh"

namespace jax_na::attention::triangle {
namespace {

template <typename T, int kDim>
struct QueryPass {
  using B = Block<T, kDim, 1, ShapeFor<T, kDim, Shape<2, 1, 3>, Shape<1, 2, 1>>>;
  static constexpr int kPatches = B::kPatches;

  struct Row {
    Operand<T, kDim> queries[kPatches], d_out[kPatches];
    Accumulator<kDim> d_query[kPatches] = {};
    float shift[kPatches][2];  // of the logits, in base 2
    float delta[kPatches][2];
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             const Vectors& out, const float* lse,
                                             const Vectors& d_query) {
    const B block(problem);
    const auto keys = block.stream_keys(memory, buffers);
    Row rows[B::kRows];
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) open(rows[r], r, block, problem, given, out, lse);
    block.for_each_step(keys, [&](int r, auto tile, int step, const auto& bias) {
      backpropagate(rows[r], tile, step, bias, Score<T>(problem.scale));
    });
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) {
      // A dead query may hold anything, and has gone through the steps like any other.
#pragma unroll
      for (int i = 0; i < 2 * kPatches; ++i) {
        if (rows[r].shift[i / 2][i % 2] == -INFINITY) rows[r].d_query[i / 2].clear(i % 2);
      }
      block.store(rows[r].d_query, problem.scale, d_query, r);
      store_statistics(rows[r], r, block, problem, given);
    }
  }

  __device__ __forceinline__ static void open(Row& row, int r, const B& block,
                                              const Problem& problem, const Backward& given,
                                              const Vectors& outs, const float* lses) {
    Operand<T, kDim> out[kPatches];
    block.load(row.queries, problem.query, r);
    block.load(row.d_out, given.d_out, r);
    block.load(out, outs, r);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      dot_rows(row.delta[patch], row.d_out[patch], out[patch]);
      const RowTokens own = block.tokens(r, patch);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t index = own.token[half] * problem.heads + block.head;
        const float lse = own.inside[half] ? __ldg(lses + index) : -INFINITY;
        const bool dead = lse < kLowestLiveLse;
        row.shift[patch][half] = dead ? -INFINITY : -lse * kLog2E;
        if (dead) row.delta[patch][half] = 0;
      }
    }
  }

  __device__ __forceinline__ static void store_statistics(const Row& row, int r, const B& block,
                                                          const Problem& problem,
                                                          const Backward& given) {
    if (!block.has_row(r) || lane_index() % 4) return;
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i) {
      float* to = statistics(problem, given, block.row(r), block.head) + block.token(i / 2, i % 2);
      to[0] = row.shift[i / 2][i % 2] / Score<T>(problem.scale).factor();
      to[problem.padded] = -row.delta[i / 2][i % 2];
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile, int step,
                                                       const Scores (&bias)[kPatches],
                                                       const Score<T>& score) {
    Scores logits[kPatches], gradient[kPatches] = {};
    tile.spread_terms(logits, step, 0);
    add_dot_products(logits, row.queries, tile.for_products(step, 0));
    add_dot_products(gradient, row.d_out, tile.for_products(step, 1));
    to_logits(score, logits, bias);
    for_each_pair(logits, gradient, [&](int patch, int half, float logit, float& change) {
      change = fast_exp2(logit + row.shift[patch][half]) * (change - row.delta[patch][half]);
    });
    add_weighted<T>(row.d_query, gradient, tile.for_sums(step, 0));
  }
};

}  // namespace

cudaError_t launch_query_gradient(const Problem& problem, const Backward& given, const Vectors& out,
                                  const float* lse, const Vectors& d_query, cudaStream_t stream) {
  return launch<QueryPass>(problem, 1, stream, given, out, lse, d_query);
}

}  // namespace jax_na::attention::triangle
