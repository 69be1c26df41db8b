// The first backward pass: dQ, and the statistics of each query.
#include "attention/biased/sm80/block.cuh"

namespace jax_na::attention::biased::sm80 {

template <typename T, int kDim>
struct QueryPass {
  using B = Block<T, kDim, false>;

  struct Row {
    Operand<T, kDim> queries[kPatches], d_out[kPatches];
    Accumulator<kDim> d_query[kPatches] = {};
    Statistics statistics[kPatches][2];
    RowSums<T> sums[kPatches];
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const QueryArrays& arrays) {
    const B block(problem);
    const auto keys = block.stream_keys(memory, buffers);
    Row rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) open(rows[r], r, block, problem, arrays);
    block.for_each_step(
        keys, [&](int r, auto tile, int number, int step, const auto& bias, Pairs pairs) {
          backpropagate(rows[r], tile, number * kTileTokens, step, bias, pairs, problem);
        });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        balance_rows(rows[r].d_query[patch], rows[r].statistics[patch], rows[r].sums[patch],
                     problem, arrays, block.row(r), block.head, block.tokens(r, patch));
      }
      block.store(rows[r].d_query, problem.scale, arrays.d_query, r);
      store_statistics(rows[r], r, block, problem, arrays);
    }
  }

  __device__ __forceinline__ static void open(Row& row, int r, const B& block,
                                              const Problem& problem, const QueryArrays& arrays) {
    Operand<T, kDim> out[kPatches];
    block.load(row.queries, problem.query, r);
    block.load(row.d_out, arrays.d_out, r);
    block.load(out, arrays.out, r);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      float delta[2];
      dot_rows(delta, row.d_out[patch], out[patch]);
      const RowTokens own = block.tokens(r, patch);
      if (sizeof(T) == 2 && arrays.remainder.data)
        add_dots(delta, row.d_out[patch], arrays.remainder, block.head, own);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t index = own.token[half] * problem.queries.heads + block.head;
        row.statistics[patch][half] = Statistics::before_delta(arrays, own.inside[half], index);
        row.statistics[patch][half].subtract(delta[half]);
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
      to[0] = row.statistics[i / 2][i % 2].shift / Score<T>(problem.scale).factor();
      to[problem.queries.padded] = row.statistics[i / 2][i % 2].minus_delta;
    }
  }

  __device__ __forceinline__ static void backpropagate(Row& row, typename B::RowTile tile,
                                                       int first_key, int step,
                                                       const Scores (&bias)[kPatches],
                                                       const Pairs& pairs, const Problem& problem) {
    Scores logits[kPatches], gradient[kPatches] = {};
    tile.spread_terms(logits, step, 0);
    add_dot_products(logits, row.queries, tile.for_products(step, 0));
    add_dot_products(gradient, row.d_out, tile.for_products(step, 1));
    to_logits(Score<T>(problem.scale), logits, bias);
    pairs.drop(gradient[0], problem.dropout.kept_factor);
    for_each_pair(logits, gradient, [&](int patch, int half, float& x, float& change) {
      const Statistics& own = row.statistics[patch][half];
      x = fast_exp2(x + own.shift);
      change = x * (change + own.minus_delta);
    });
    pairs.hide(logits[0], 0);
    pairs.hide(gradient[0], 0);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      row.sums[patch].find_heaviest(logits[patch], first_key + 16 * step);
      row.sums[patch].add(round_to<T>(gradient[patch]));
    }
    add_weighted<T>(row.d_query, gradient, tile.for_sums(step, 0));
  }
};

using Pass = QueryPass<Element, kDim>;

extern "C" __device__ const int jax_na_shared_bytes = kBuffers<Pass::B::kBytes> * Pass::B::kBytes;

extern "C" __global__ __launch_bounds__(
    32 * Pass::B::kWarps,
    kResident) void jax_na_biased_sm80_query_gradient(const __grid_constant__ Problem problem,
                                                      const __grid_constant__ QueryArrays arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, kBuffers<Pass::B::kBytes>, memory, arrays);
}

}  // namespace jax_na::attention::biased::sm80
