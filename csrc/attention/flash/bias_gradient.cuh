// The third backward pass: each warp keeps a block of a pair bias and of its gradient in registers,
// while the batch items, heads and tokens that share that block go by.
#include "attention/flash/pairs.cuh"
#include "common/runs.cuh"

namespace jax_na::attention::flash {

static_assert(kStrips == 1 && kSlices == 1);

// Calls act(n, half, index) for each two neighbouring entries that a lane has in one plane of an
// array like the bias. `index` counts such twos.
template <typename Action>
__device__ __forceinline__ void for_each_two(const Strip& strip, int64_t item, Action act) {
  const BiasMatrix& bias = strip.call.arrays.bias;
  const Tile& tile = strip.tile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = tile.first[2] + strip.row(half);
    const int64_t line = (item * bias.heads + tile.head) * bias.queries + query;
    const int64_t first = (line * bias.keys + tile.column) / 2 + lane_index() % 4;
    const int columns = query < bias.queries ? bias.keys - tile.column : 0;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      if (8 * n < columns) act(n, half, first + 4 * n);
    }
  }
}

__device__ __forceinline__ void sum_gradients(const Call& call, const Tile& first,
                                              Pipeline& pipeline) {
  const BiasGradientArrays& arrays = call.arrays;
  const Strip own = {call, first, uint32_t(pipeline.warp)};
  const int item = quotient(first.batch, call.schedule.run);
  Run<BiasEntry, 2> twos[kColumns / 8][2] = {};
  for_each_two(own, item, [&](int n, int half, int64_t index) {
    twos[n][half] = static_cast<const Run<BiasEntry, 2>*>(arrays.bias.arrays[0])[index];
  });
  Accumulator<kColumns> bias, sums = {};
  bias.for_each([&](float& x, int n, int i) { x = twos[n][i / 2][i % 2]; });
  if (kColumns <= 64) jax_na::pin(bias);  // or it is widened again in every stage

  for_each_stage(pipeline, [&](const Stage& whole) {
    const Extras& extras = whole.extras();
    Pairs pairs(call, extras.tile, Attempt::kFirst, pipeline.warp);
    const Dots<> dots(whole.rows(), pipeline.warp);
    const QueryStatistics* rows = extras.statistics + 16 * pipeline.warp + lane_index() / 4;
    const float shift[2] = {rows[0].shift, rows[8].shift},
                delta[2] = {rows[0].delta, rows[8].delta};
    Strips<Scores> weights, gradient;
    const auto start = [&](const Stage& stage) {
      dots.start(weights, gradient, pipeline, pairs, stage);
    };
    for_each_part(whole, pairs, start, [&](const Stage& stage) {
      PairSet counted = pairs.visible(0, stage);
      Normalizer normalizer[2] = {{shift[0]}, {shift[1]}};
      // A huge LSE has NaN for its shift.
      const bool is_unusual =
          __any_sync(kAllLanes, !(shift[0] < kMaskedRowShift && shift[1] < kMaskedRowShift));
      bool has_huge = false;
      if (__builtin_expect(is_unusual, false)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t index =
              pairs.strip(0).tokens().token[half] * call.inputs.heads + extras.tile.head;
          normalizer[half] = Normalizer::of(call.inputs, shift[half], index);
          // A query that sees no key may hold anything, like a hidden pair.
          if (normalizer[half].sees_nothing()) counted.bits[half] = 0;
        }
        has_huge = __any_sync(kAllLanes, normalizer[0].huge != 0 || normalizer[1].huge != 0);
      }
      dots.wait_for_first(weights, gradient, pipeline);
      const auto others = pairs.bias(0, stage);
      const Chain chain = pairs.to_weights<true>(
          0, stage, weights[0],
          [&](int n, int i) { return others(n, i) + bias.at[stage.first / 8 + n][i]; },
          [&](int, int i) { return normalizer[i / 2]; }, has_huge);
      chain.through_function(weights[0]);
      pin(weights);
      pipeline.wait<0>();
      pin(gradient);
      pairs.drop(0, gradient[0], stage);
      const auto add = [&](bool checks) {
        pin(gradient);
        to_logit_gradients(
            gradient[0], weights[0], [&](int, int i) { return -delta[i / 2]; },
            pairs.kept_factor());
        gradient[0].for_each([&](float x, int n, int i) {
          if (!checks || counted.has(n, i)) sums.at[stage.first / 8 + n][i] += x;
        });
      };
      pairs.hides() || is_unusual ? add(true) : add(false);
    });
  });

  sums.for_each([&](float& sum, int n, int i) { sum = bias.at[n][i] == -INFINITY ? 0 : sum; });
  const int64_t plane = int64_t{first.part * kItems + own.item()} * arrays.items + item;
  for_each_two(own, plane, [&](int n, int half, int64_t index) {
    static_cast<Run<BiasSum, 2>*>(arrays.sums)[index] =
        Run<BiasSum, 2>::of([&](int i) { return sums.at[n][2 * half + i]; });
  });
}

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_flash_bias_gradient(
    const __grid_constant__ Call call) {
  run_pass(call, [&](const Tile& tile, Attempt, Pipeline& pipeline) {
    sum_gradients(call, tile, pipeline);
    return false;
  });
}

}  // namespace jax_na::attention::flash
