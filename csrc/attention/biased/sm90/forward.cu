// The forward pass: a warpgroup takes 64 queries of one row through the keys.
#include <cfloat>

#include "attention/biased/sm90/launch.cuh"

namespace jax_na::attention::biased::sm90 {
namespace {

// Any shift near a row's maximum will do, and after the first keys it seldom has to move. So the
// logits arrive with the present shift subtracted, and it moves only if a weight comes out large.
struct LazySoftmax : OnlineSoftmax {
  static constexpr float kLargestSum = 4096;  // float16 holds it
  static constexpr float kLargestTop = 64;    // subtracting more beforehand would round the logits

  __device__ __forceinline__ bool is_usual(int half) const {
    return fabsf(top[half]) < kLargestTop;
  }

  // What the logits are to arrive with.
  __device__ __forceinline__ float shift(int half) const { return is_usual(half) ? -top[half] : 0; }

  // The weights are unnormalized and rounded.
  template <typename T, int kDim>
  __device__ __forceinline__ Operand<T, kTileTokens> weigh(TileScores& x, Accumulator<kDim>& out) {
    Operand<T, kTileTokens> weights;
    bool follows = __any_sync(kAllLanes, !is_usual(0) || !is_usual(1));
    float sums[2];
#pragma unroll 1
    while (true) {
      if (follows) follow(x, out);
      sums[0] = sums[1] = 0;
#pragma unroll
      for (int pair = 0; pair < kTileTokens / 4; ++pair) {
        const float* two = &x.at[pair / 2][pair % 2 * 2];
        const float left = fast_exp2(two[0]), right = fast_exp2(two[1]);
        sums[pair % 2] += left + right;
        weights.at[pair / 4][pair % 4] = round_pair<T>(left, right);
      }
      if (follows || __all_sync(kAllLanes, sums[0] + sums[1] < kLargestSum)) break;
      follows = true;
    }
    sum[0] += sums[0], sum[1] += sums[1];
    return weights;
  }

 private:
  // Moves each row's shift to its maximum.
  template <int kDim>
  __device__ __forceinline__ void follow(TileScores& x, Accumulator<kDim>& out) {
    float high[2], shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier = high[half] = top[half] + shift(half);
#pragma unroll
      for (auto& four : x.at)
        high[half] = fmaxf(high[half], fmaxf(four[2 * half], four[2 * half + 1]));
      high[half] = max_of_quad(high[half]);
      sum[half] *= shrink[half] = fast_exp2(earlier - high[half]);
      top[half] = high[half] - shift(half);
    }
    out.scale(shrink);
    x.for_each([&](float& entry, int, int i) { entry -= high[i / 2]; });
  }
};

template <typename T, int kDim>
struct ForwardPass {
  static constexpr int kGroups = kDim <= 64 ? 4 : 3, kOwnArrays = 1;
  using Work = Consumer<T, kDim, false>;
  enum { kKey, kValue };

  __device__ __forceinline__ static void produce(Producer<kDim>& producer, const Share& share,
                                                 const ForwardArrays&) {
    producer.template stream<false, 1, kValue>(share, {});
  }

  __device__ __forceinline__ static void consume(Work& work, const Share& share,
                                                 const ForwardArrays& arrays) {
    const Problem& problem = work.problem;
    Accumulator<kDim> out = {};
    LazySoftmax softmax;
    const uint32_t queries = uniform(work.rings.template own_tile<kDim, kOwnArrays>(work.group, 0));
    work.rings.own.wait_until_full();
    work.for_each_stage([&](const Stage& stage) {
      TileScores x;
      work.start_products(x, queries, work.tile(stage, kKey));
      const Pairs pairs = work.pairs(stage);
      wait_for_products<0>();
      pin(x);
      work.to_logits(x, stage, [&](int, int i) { return softmax.shift(i / 2); });
      pairs.hide(x, -INFINITY);
      auto weights = softmax.weigh<T>(x, out);
      pairs.drop(weights);
      start_weighted_sum(out, weights, work.tile(stage, kValue));
      wait_for_products<0>();
      pin(out);
    });
    work.release_own();
    if (problem.drops()) out.scale({problem.dropout.kept_factor, problem.dropout.kept_factor});
    store_attention<T>(out, softmax, arrays.out, arrays.lse, problem.queries.heads, share.head,
                       share.tokens(problem, problem.queries));
  }
};

}  // namespace

cudaError_t launch(const Problem& problem, const Plan& plan, const ForwardArrays& arrays,
                   cudaStream_t stream) {
  const cudaError_t error = launch_pass<ForwardPass>(
      problem, plan, arrays, over_keys(problem, {problem.query}, {problem.key, problem.value}),
      stream);
  if (error || !problem.averages_empty_rows) return error;
  return fill_empty_rows(problem, problem.value, arrays.out, arrays.lse, stream);
}

}  // namespace jax_na::attention::biased::sm90
