// The third backward pass: a warpgroup keeps a tile of the bias and of its gradient in registers
// while the rows go by.
#include "attention/biased/sm90/kernel.cuh"

namespace jax_na::attention::biased::sm90 {

// Calls act(n, half, index) for each two neighbouring entries that a lane has in the bias's tile.
// `item` may count over the parts.
template <typename Action>
__device__ __forceinline__ void for_each_two(const Problem& problem, const Share& share, int item,
                                             Action act) {
  const int queries = problem.queries.bias_size, pitch = problem.keys.bias_size;
  const int64_t plane = int64_t{item} * problem.bias_heads + share.head;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = Share::own_token(share.query_tile) + 8 * half, key = share.tile * kTileTokens;
    const int64_t first = ((plane * queries + query) * pitch + key) / 2 + lane_index() % 4;
    const int columns = query < queries ? pitch - key : 0;
#pragma unroll
    for (int n = 0; n < kTileTokens / 8; ++n) {
      if (8 * n < columns) act(n, half, first + 4 * n);
    }
  }
}

template <typename T, int kDim>
struct BiasPass {
  using Work = Consumer<T, kDim, false>;

  __device__ __forceinline__ static void produce(Producer<kDim>& producer, const Share& share,
                                                 const BiasArrays& arrays) {
    producer.stream_summands(share, arrays);
  }

  __device__ __forceinline__ static void consume(Work& work, const Share& share,
                                                 const BiasArrays& arrays) {
    const Problem& problem = work.problem;
    const Rings& rings = work.rings;
    const TileScores bias = load_bias(problem, share);
    TileScores sums = {};
    work.for_each_stage([&](const Stage& stage) {
      const uint32_t keys =
          stage.at + Rings::tile_offset<kDim>(rings.schedule.rows + work.group, 0);
      const Pairs pairs = work.pairs(stage);
      TileScores weights, gradient;
      work.start_products(weights, work.tile(stage, 0), keys);
      work.start_products(gradient, work.tile(stage, 1), keys + kTileBytes<kDim>);
      const auto& terms = in_shared<Header>(stage.at).statistics[share.down];
      const int own = Share::own_token(0);
      const Statistics of_row[2] = {{terms[0][own], terms[1][own]},
                                    {terms[0][own + 8], terms[1][own + 8]}};
      work.template wait<1>();
      pin(weights);
      work.to_weights(
          weights, [&](int n, int i) { return bias.at[n][i]; },
          [&](int, int i) { return of_row[i / 2].shift; });
      // A dead query may hold anything, like a hidden pair.
      const PairSet counted =
          pairs.visible.of_halves(of_row[0].shift != -INFINITY, of_row[1].shift != -INFINITY);
      const bool all_count = __all_sync(kAllLanes, counted.bits == ~0u);
      work.wait_for_gradient(gradient, pairs);
      const auto add = [&](float& sum, int n, int i) {
        sum = fmaf(weights.at[n][i], gradient.at[n][i] + of_row[i / 2].minus_delta, sum);
      };
      if (all_count) return sums.for_each(add);
      sums.for_each([&](float& sum, int n, int i) {
        if (counted.has(n, i)) add(sum, n, i);
      });
    });
    if (share.row < arrays.parts) store(sums, problem, share, arrays);
  }

  __device__ __forceinline__ static TileScores load_bias(const Problem& problem,
                                                         const Share& share) {
    TileScores bias = {};
    if (kWideBias) {
      for_each_two(problem, share, share.item, [&](int n, int half, int64_t index) {
        const float2 two = __ldg(static_cast<const float2*>(problem.bias) + index);
        bias.at[n][2 * half] = two.x, bias.at[n][2 * half + 1] = two.y;
      });
      return bias;
    }
    // All loads are on their way before the first is widened.
    uint32_t words[kTileTokens / 8][2] = {};
    for_each_two(problem, share, share.item, [&](int n, int half, int64_t index) {
      words[n][half] = __ldg(static_cast<const uint32_t*>(problem.bias) + index);
    });
    bias.for_each([&](float& x, int n, int i) { x = one_of(widen_pair<T>(words[n][i / 2]), i); });
    return bias;
  }

  __device__ __forceinline__ static void store(const TileScores& sums, const Problem& problem,
                                               const Share& share, const BiasArrays& arrays) {
    const int item = share.row * problem.items + share.item;
    for_each_two(problem, share, item, [&](int n, int half, int64_t index) {
      const float left = sums.at[n][2 * half], right = sums.at[n][2 * half + 1];
      if (arrays.is_float32) {
        static_cast<float2*>(arrays.sums)[index] = {left, right};
      } else {
        static_cast<uint32_t*>(arrays.sums)[index] = round_pair<T>(left, right);
      }
    });
  }
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_biased_sm90_bias_gradient(
    const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
    const __grid_constant__ BiasArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<BiasPass<Element, kDim>>(problem, schedule, arrays, maps);
}

}  // namespace jax_na::attention::biased::sm90
