// The first backward pass: dQ, and the statistics of each query.
#include <cmath>

#include "triangle/block.cuh"

namespace jax_na::triangle {
namespace {

// `LOWEST_LIVE_LSE` in Python. Below it, rounding has swallowed the logits.
constexpr float kLowestLiveLse = -0x1p24f;

template <typename T, int kDim>
struct QueryPass {
  using B = Block<T, kDim, 256, 1, 8, 1>;  // TUNE

  struct Row {
    Operand<T, kDim> queries, d_out;
    Accumulator<kDim> d_query = {};
    float shift[2];  // of the logits, in base 2
    float delta[2];
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             const Vectors& out, const float* lse,
                                             const Vectors& d_query) {
    const B block(problem);
    const auto keys = block.stream_keys(memory, buffers);
    const BiasStrip strip(problem, block.item, block.head, block.first);
    Scores ahead = strip.read(0);
    Row rows[B::kRows];
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) open(rows[r], r, block, problem, given, out, lse);

    keys.run([&](int n, uint32_t buffer) {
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
      store_rows<T>(rows[r].d_query, {problem.scale, problem.scale}, d_query, block.head,
                    block.tokens(r));
    }
  }

  __device__ __forceinline__ static void open(Row& row, int r, const B& block,
                                              const Problem& problem, const Backward& given,
                                              const Vectors& outs, const float* lses) {
    Operand<T, kDim> out;
    block.load(row.queries, problem.query, r);
    block.load(row.d_out, given.d_out, r);
    block.load(out, outs, r);
    dot_rows(row.delta, row.d_out, out);
    const RowTokens own = block.tokens(r);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lse = own.inside[half]
                            ? __ldg(lses + (own.token[half] * problem.heads + block.head))
                            : -INFINITY;
      const float shift = lse < kLowestLiveLse ? -INFINITY : -lse;
      row.shift[half] = shift * kLog2E;
      if (!block.has_row(r) || lane_index() % 4 >= 2) continue;
      float* to = statistics(problem, given, block.row(r), block.head) + block.token(half);
      to[lane_index() % 2 * problem.padded] =
          lane_index() % 2 ? -row.delta[half] : shift / problem.scale;
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile, int step,
                                                       const Scores& bias, float scale) {
    Scores scores = tile.column_terms(step, 0), gradient = {};
    add_dot_products(scores, row.queries, tile.for_products(step, 0));
    add_dot_products(gradient, row.d_out, tile.for_products(step, 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float logit = fmaf(scores.at[i / 4][i % 4], scale, bias.at[i / 4][i % 4]);
      float& change = gradient.at[i / 4][i % 4];
      change = fast_exp2(logit + row.shift[i % 4 / 2]) * (change - row.delta[i % 4 / 2]);
    }
    add_weighted(row.d_query, round_to<T>(gradient), tile.for_sums(step, 0));
  }
};

}  // namespace

cudaError_t launch_query_gradient(const Problem& problem, const Backward& given, const Vectors& out,
                                  const float* lse, const Vectors& d_query, cudaStream_t stream) {
  return launch<QueryPass>(problem, 1, stream, given, out, lse, d_query);
}

}  // namespace jax_na::triangle
