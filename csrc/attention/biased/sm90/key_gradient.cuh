// The second backward pass: a warpgroup takes 64 keys of one row through the queries.
#include "attention/biased/sm90/kernel.cuh"

namespace jax_na::attention::biased::sm90 {

template <typename T, int kDim>
struct KeyPass {
  using Work = Consumer<T, kDim, true, kDim == 32>;
  enum { kKey, kValue };
  enum { kQuery, kDOut };

  __device__ __forceinline__ static void produce(Producer<kDim>& producer, const Share& share,
                                                 const KeyArrays& arrays) {
    producer.template stream<true, 2, kQuery>(share, arrays);
  }

  __device__ __forceinline__ static void consume(Work& work, const Share& share,
                                                 const KeyArrays& arrays) {
    const Problem& problem = work.problem;
    const Rings& rings = work.rings;
    Accumulator<kDim> d_key = {}, d_value = {};
    rings.own.wait_until_full();
    work.for_each_stage([&](const Stage& stage) {
      const uint32_t queries = work.tile(stage, kQuery);
      const uint32_t d_out = work.tile(stage, kDOut);
      const auto of_column = [&](int statistic) {
        const float* terms = in_shared<Header>(stage.at).statistics[share.down][statistic];
        const uint32_t own = shared_address(terms + lane_index() % 4 * 2);
        return [own, two = uint2{}](int n, int i) mutable {
          if (i == 0) two = load_shared_pair(own + 32 * n);
          return __uint_as_float(i % 2 ? two.y : two.x);
        };
      };
      const Pairs pairs = work.pairs(stage);
      TileScores weights, gradient;
      work.start_products(weights, rings.own_tile<kDim, kOwnArrays>(work.group, kKey), queries);
      work.template wait<0>();
      pin(weights);
      work.to_logits(weights, work.bias(stage), of_column(0));
      pin(weights);
      // Any earlier, this would compete with the bias for registers.
      work.start_products(gradient, rings.own_tile<kDim, kOwnArrays>(work.group, kValue), d_out);
      weights.for_each([](float& x, int, int) { x = fast_exp2(x); });
      work.backpropagate(weights, gradient, pairs, of_column(1));
      auto kept = round_to<T>(weights);
      auto of_logits = round_to<T>(gradient);
      pairs.hide(kept, 0);
      pairs.hide(of_logits, 0);
      pairs.drop(kept);
      start_weighted_sum(d_value, kept, d_out);
      start_weighted_sum(d_key, of_logits, queries);
    });
    pin(d_key);
    pin(d_value);
    work.release_own();
    const RowTokens rows = share.tokens(problem, problem.keys);
    if (kHasPadding) {
      // No key affects another, so hidden ones have gone through the stages like any other.
      const float* terms = key_terms(problem, share.whole_row(problem), share.head);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (rows.inside[half] && __ldg(terms + Share::own_token(share.tile) + 8 * half) != 0)
          d_key.clear(half), d_value.clear(half);
      }
    }
    const float kept = problem.dropout.kept_factor;
    store_rows<T>(d_key, {problem.scale, problem.scale}, arrays.d_key, share.head, rows);
    store_rows<T>(d_value, {kept, kept}, arrays.d_value, share.head, rows);
  }
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_biased_sm90_key_gradient(
    const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
    const __grid_constant__ KeyArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<KeyPass<Element, kDim>>(problem, schedule, arrays, maps);
}

}  // namespace jax_na::attention::biased::sm90
