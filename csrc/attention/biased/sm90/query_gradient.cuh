// The first backward pass: dQ, and the statistics of each query.
#include "attention/biased/sm90/kernel.cuh"

namespace jax_na::attention::biased::sm90 {

template <typename T, int kDim>
struct QueryPass {
  using Work = Consumer<T, kDim, false>;
  enum { kQuery, kDOut, kOut };
  enum { kKey, kValue };

  __device__ __forceinline__ static void produce(Producer<kDim>& producer, const Share& share,
                                                 const QueryArrays& arrays) {
    producer.template stream<false, 1, kKey>(share, arrays);
  }

  __device__ __forceinline__ static uint32_t own(const Work& work, int array) {
    return work.rings.template own_tile<kDim, kOwnArrays>(work.group, array);
  }

  __device__ __forceinline__ static void consume(Work& work, const Share& share,
                                                 const QueryArrays& arrays) {
    const Problem& problem = work.problem;
    Statistics of_row[2];
    open(of_row, work, share, arrays);
    Accumulator<kDim> d_query = {};
    RowSums<T> sums;
    work.for_each_stage([&](const Stage& stage) {
      const uint32_t keys = work.tile(stage, kKey);
      TileScores weights, gradient;
      work.start_products(weights, own(work, kQuery), keys);
      work.start_products(gradient, own(work, kDOut), work.tile(stage, kValue));
      const Pairs pairs = work.pairs(stage);
      work.template wait<1>();
      pin(weights);
      work.to_weights(weights, work.bias(stage), [&](int, int i) { return of_row[i / 2].shift; });
      if (pairs.hides) pairs.hide(weights, 0), pin(weights);
      sums.find_heaviest(weights, work.first_other(stage));
      work.backpropagate(weights, gradient, pairs,
                         [&](int, int i) { return of_row[i / 2].minus_delta; });
      auto of_logits = round_to<T>(gradient);
      pairs.hide(of_logits, 0);
      start_weighted_sum(d_query, of_logits, keys);
      sums.template add<false>(of_logits);
    });
    pin(d_query);
    work.release_own();
    const RowTokens rows = share.tokens(problem, problem.queries);
    balance_rows(d_query, of_row, sums, problem, arrays, share.whole_row(problem), share.head,
                 rows);
    store_rows<T>(d_query, {problem.scale, problem.scale}, arrays.d_query, share.head, rows);
    const bool stores = share.exists(problem, problem.queries) && lane_index() % 4 == 0;
    float* to = statistics(problem, arrays, share.whole_row(problem), share.head) +
                Share::own_token(share.tile);
#pragma unroll
    for (int half = 0; stores && half < 2; ++half) {
      to[8 * half] = of_row[half].shift;
      to[8 * half + problem.queries.padded] = of_row[half].minus_delta;
    }
  }

  // Waits for the own tiles, and works out the statistics.
  __device__ __forceinline__ static void open(Statistics (&of_row)[2], const Work& work,
                                              const Share& share, const QueryArrays& arrays) {
    const Problem& problem = work.problem;
    const RowTokens rows = share.tokens(problem, problem.queries);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t index = rows.token[half] * problem.queries.heads + share.head;
      of_row[half] = Statistics::before_delta(arrays, rows.inside[half], index);
    }
    Operand<T, kDim> d_out, out, remainder = {};
    if (arrays.remainder.data) load_rows(remainder, arrays.remainder, share.head, rows);
    work.rings.own.wait_until_full();
    load_panels<kTileTokens, kLeastPitch<kDim>>(d_out, own(work, kDOut));
    load_panels<kTileTokens, kLeastPitch<kDim>>(out, own(work, kOut));
    float delta[2], rest[2];
    dot_rows(delta, d_out, out);
    dot_rows(rest, d_out, remainder);
#pragma unroll
    for (int half = 0; half < 2; ++half) of_row[half].subtract(delta[half] + rest[half]);
  }
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_biased_sm90_query_gradient(
    const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
    const __grid_constant__ QueryArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<QueryPass<Element, kDim>>(problem, schedule, arrays, maps);
}

}  // namespace jax_na::attention::biased::sm90
