// The forward pass: a warpgroup takes 64 queries of one row through the keys.
#include "attention/biased/sm90/kernel.cuh"

namespace jax_na::attention::biased::sm90 {

// Any shift near a row's maximum will do, and after the first keys it seldom has to move. So a tile
// is first tried with the present shift, and goes again only if a weight comes out large or NaN.
struct LazySoftmax : OnlineSoftmax {
  static constexpr float kLargestSum = 4096;  // float16 holds it
  static constexpr float kLargestTop = 64;    // subtracting more beforehand would round the logits

  bool is_settled = false;  // the same in the whole warp

  // Takes weights with the present shift. Tells whether they will do.
  __device__ __forceinline__ bool accept(TileScores& weights) {
    float sums[2] = {-0.f, -0.f};
    weights.for_each([&](float& x, int, int i) { sums[i / 2] += x; });
    if (!__all_sync(kAllLanes, sums[0] + sums[1] < kLargestSum)) return false;
    sum[0] += sums[0], sum[1] += sums[1];
    return true;
  }

  // Turns logits into weights, and moves each row's shift to its maximum.
  template <int kDim>
  __device__ __forceinline__ void follow(TileScores& x, Accumulator<kDim>& out) {
    Scores parts[kTileTokens / 16];
    x.for_each([&](float& entry, int n, int i) { parts[n / 2].at[n % 2][i] = entry; });
    weigh(parts, out);
    x.for_each([&](float& entry, int n, int i) { entry = parts[n / 2].at[n % 2][i]; });
    is_settled = __all_sync(kAllLanes, fmaxf(fabsf(top[0]), fabsf(top[1])) < kLargestTop);
  }
};

template <typename T, int kDim>
struct ForwardPass {
  using Work = Consumer<T, kDim, false, kDim == 32>;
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
      Operand<T, kTileTokens> weights;
      const auto attempt = [&](auto bias, const Pairs& to_clear = {}) {
        if (!softmax.is_settled) return false;
        TileScores tried = x;
        work.to_weights(tried, bias, [&](int, int i) { return -softmax.top[i / 2]; });
        to_clear.hide(tried, 0);
        weights = round_to<T>(tried);
        return softmax.accept(tried);
      };
      const auto wait = [&] {
        work.template wait<0>();
        pin(x);
        pin(out);
      };
      bool is_weighed;
      if (kWideBias) {
        wait();
        pairs.hide(x, -INFINITY);
        is_weighed = attempt(work.wide_bias(stage));
      } else {
        if (kDim == 64) wait();  // which has no registers to spare
        NarrowBias<T> bias = work.narrow_bias(stage);
        pairs.hide(bias, -INFINITY);
        if (kDim != 64) wait();
        is_weighed = attempt(bias);
      }
      // Adding -inf leaves a hidden NaN as it is. Were that to move the shift, what padding holds
      // would change the rounding of visible weights.
      if (!is_weighed && pairs.hides) is_weighed = attempt(work.bias(stage), pairs);
      if (!is_weighed) {
        work.to_logits(x, work.bias(stage), NoBias{});
        pairs.hide(x, -INFINITY);
        softmax.follow(x, out);
        weights = round_to<T>(x);
      }
      pairs.drop(weights);
      start_weighted_sum(out, weights, work.tile(stage, kValue));
    });
    pin(out);
    work.release_own();
    if (kDrops) out.scale({problem.dropout.kept_factor, problem.dropout.kept_factor});
    store_attention<T>(out, softmax, arrays, problem.queries.heads, share.head,
                       share.tokens(problem, problem.queries));
  }
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_biased_sm90_forward(
    const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
    const __grid_constant__ ForwardArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<ForwardPass<Element, kDim>>(problem, schedule, arrays, maps);
}

}  // namespace jax_na::attention::biased::sm90
