// The second backward pass: a tile of keys goes through the queries that see it, so dK and dV
// need no atomics.
#include "neighborhood/box/launch.cuh"

namespace jax_na::neighborhood::box {
namespace {

template <typename T, int kDim>
struct KeyPass {
  static constexpr int kStages = 4;
  using Memory = Pipeline<kDim, 2, kQueriesInBox, kStages, 1>;
  enum { kKey, kValue };
  enum { kQuery, kDOut };

  struct Shared {
    alignas(8) float lse[kStages][kQueriesInBox], delta[kStages][kQueriesInBox];
    MaskWords<kQueriesInBox> words;
  };

  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const KeyGradientArrays& arrays, const Maps& maps,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    const Plan& plan = schedule.plan;
    const auto copy_statistics = [&](int stage, int3 corner, uint32_t head) {
      const int corners[kAxes] = {corner.z, corner.y, corner.x};
#pragma unroll
      for (int column = lane_index(); column < kQueriesInBox; column += 32) {
        uint32_t token = blockIdx.z;
        bool inside = true;
#pragma unroll
        for (int a = 0; a < kAxes; ++a) {
          const int at =
              corners[a] + coordinate<&AxisPlan::log_box>(plan, column, a) * plan.axis[a].dilation;
          token = token * plan.axis[a].columns + at;
          inside &= at < plan.axis[a].columns;
        }
        const QueryStatistics terms =
            inside ? arrays.statistics[head * inputs.query_tokens + token] : QueryStatistics{};
        shared.lse[stage][column] = terms.lse[0] + terms.lse[1];
        shared.delta[stage][column] = terms.delta[0] + terms.delta[1];
      }
    };
    const int members = inputs.heads / inputs.kv_heads;
    pipeline.produce(plan, tile, maps, blockIdx.y * members, members, copy_statistics);
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const KeyGradientArrays& arrays, const Tile& tile,
                                                 const Memory& pipeline, Shared& shared) {
    Masks<kQueriesInBox> masks(schedule, tile, shared.words);
    const float scale = __ldg(inputs.scale) * kLog2E;
    const int boxes = tile.box_count() * (inputs.heads / inputs.kv_heads);
    Accumulator<kQueriesInBox> weights, gradient;
    Accumulator<kPanelWidth<kDim>> d_key = {}, d_value = {};

    // Calls act(n, i, term) for each entry [n][i] of a tile, with its column's term.
    const auto with_columns = [](const float* terms, auto act) {
#pragma unroll
      for (int n = 0; n < kQueriesInBox / 8; ++n) {
        const float2 pair = reinterpret_cast<const float2*>(terms)[4 * n + lane_index() % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) act(n, i, i % 2 ? pair.y : pair.x);
      }
    };

    pipeline.wait_for_rows();
    for (int box = 0; box < boxes; ++box) {
      const uint32_t queries = pipeline.wait_for_box(box, kQuery);
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kKey), queries);
      const uint32_t d_out = pipeline.wait_for_box(box, kDOut);
      start_dot_products<T, kDim, kTileRows>(gradient, pipeline.rows(kValue), d_out);
      masks.advance();
      wait_for_products<1>();
      pin(weights);
      with_columns(shared.lse[Memory::stage_of(box)], [&](int n, int i, float lse) {
        weights.at[n][i] = fast_exp2(fmaf(weights.at[n][i], scale, -lse));
      });
      masks.apply(weights, 0);
      wait_for_products<0>();
      pin(gradient);
      with_columns(shared.delta[Memory::stage_of(box)], [&](int n, int i, float delta) {
        gradient.at[n][i] = weights.at[n][i] * (gradient.at[n][i] - delta);
      });
      const auto rounded_weights = round_to<T>(weights), rounded_gradient = round_to<T>(gradient);
      start_weighted_sum(d_value, rounded_weights, d_out);
      start_weighted_sum(d_key, rounded_gradient, queries);
      wait_for_products<0>();
      pin(d_key);
      pin(d_value);
      pipeline.release(box, kQuery);
      pipeline.release(box, kDOut);
    }
    const RowTokens rows = tile.row_tokens(schedule.plan);
    const float factor = scale * kLn2;
    store_rows<T>(d_key, {factor, factor}, arrays.d_key, blockIdx.y, rows);
    store_rows<T>(d_value, {1, 1}, arrays.d_value, blockIdx.y, rows);
  }
};

}  // namespace

cudaError_t launch_key_gradient(const Schedule& schedule, const Inputs& inputs,
                                const KeyGradientArrays& arrays, cudaStream_t stream) {
  return launch<KeyPass>(schedule, inputs, arrays, {inputs.key, inputs.value},
                         {inputs.query, arrays.d_out}, stream);
}

}  // namespace jax_na::neighborhood::box
