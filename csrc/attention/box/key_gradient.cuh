// The second backward pass: a tile of keys goes through the queries that see it, so dK and dV
// need no atomics. Its producers also sum the rpb's gradient.
#include "attention/box/kernel.cuh"
#include "attention/box/masks.cuh"
#include "attention/box/rpb.cuh"

namespace jax_na::attention::box {

template <typename ScoreType, int kDim, bool kRpb>
struct KeyPass {
  using T = typename ScoreType::Element;
  static constexpr int kStages = kRpb && kDim > 64 ? 3 : 4, kProducerRegisters = kRpb ? 56 : 40;
  using Memory = Pipeline<kDim, 2, kQueriesInBox, kStages, true>;
  enum { kKey, kValue };
  enum { kQuery, kDOut };

  struct Shared {
    BoxGradient<T> gradient[kRpb ? kStages : 1];
    BoxBias bias[kRpb ? kStages : 1];
    float lse[kStages][kQueriesInBox], delta[kStages][kQueriesInBox];
    MaskWords<kQueriesInBox> words;
  };

  // The boxes of each query head that shares the tile's head follow each other.
  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const KeyPassArrays& arrays, const Maps& maps,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    const Plan& plan = schedule.plan;
    const uint32_t stage = warp_index(), count = tile.box_count();
    const uint32_t members = inputs.heads / inputs.kv_heads;
    if (stage >= kStages) return;
    if (kRpb) shared.gradient[stage].prepare();
    int earlier_first = -1, earlier_entry = 0;  // of the box whose gradient the stage holds
    const auto sum_gradient = [&] {
      if (!kRpb || !arrays.rpb_sums.counters || earlier_first < 0) return;
      shared.gradient[stage].add_to(arrays.rpb_sums, earlier_first, plan.rpb, earlier_entry);
    };

    uint32_t n = stage;
    for (; n < members * count; n += kStages) {
      const uint32_t head = tile.head * members + n / count;
      const int3 corner = tile.box_corner(plan, n % count);
      const int3 place = Tile::own_piece(plan, corner);
#pragma unroll
      for (int array : {kQuery, kDOut}) {
        pipeline.wait_for_room(n, array);
        pipeline.load_box(n, array, on_the_grid<kDim>(plan, tile, maps, array, head, place));
      }
      const int first = first_entry(plan, inputs, tile, head),
                entry = corner_entry(plan.rpb, tile, corner);
      if (kRpb) shared.bias[stage].fetch(plan.rpb, inputs.rpb + first, entry);
      copy_statistics(schedule, tile, corner, arrays.statistics + head * inputs.query_tokens,
                      shared);
      pipeline.finish_extras(n);
      sum_gradient();
      if (kRpb) pipeline.finish_draining(n);
      earlier_first = first, earlier_entry = entry;
    }
    if (!kRpb) return;
    pipeline.wait_for_room(n, kQuery);
    sum_gradient();
  }

  __device__ __forceinline__ static void copy_statistics(const Schedule& schedule, const Tile& tile,
                                                         int3 corner, const QueryStatistics* from,
                                                         Shared& shared) {
#pragma unroll
    for (int column = lane_index(); column < kQueriesInBox; column += 32) {
      const int token = tile.column_token(schedule, corner, column);
      const QueryStatistics terms = token >= 0 ? from[token] : QueryStatistics{};
      shared.lse[warp_index()][column] = terms.lse[0] + terms.lse[1];
      shared.delta[warp_index()][column] = terms.delta[0] + terms.delta[1];
    }
  }

  // Keys past the grid or under the mask must add nothing to the rpb's gradient.
  __device__ __forceinline__ static void hide_rows(const ScoreInputs& pairs, const RowTokens& rows,
                                                   const Memory& pipeline,
                                                   Masks<kQueriesInBox>& masks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool hidden = is_hidden(pairs, rows, half);
      if (hidden) pipeline.erase_row(half);
      if (hidden || (kRpb && !rows.inside[half])) masks.hide_row(half);
    }
    if (!pairs.key_codes) return;
    publish_stores();
    sync_named(3, kConsumers);
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const KeyPassArrays& arrays, const Turns&,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    Masks<kQueriesInBox> masks(schedule, tile, shared.words);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, tile.copy(schedule.plan));
    const int boxes = tile.box_count() * (inputs.heads / inputs.kv_heads);
    Accumulator<kQueriesInBox> weights, gradient;
    Accumulator<kPanelWidth<kDim>> d_key = {}, d_value = {};

    // The term of the column of entry [n][i].
    const auto of_column = [](const float* terms, int n, int i) {
      const float2 pair = reinterpret_cast<const float2*>(terms)[4 * n + lane_index() % 4];
      return i % 2 ? pair.y : pair.x;
    };

    const OwnBoxes own(schedule, tile);
    pipeline.wait_for_rows();
    hide_rows(inputs.score, tile.row_tokens(schedule), pipeline, masks);
    for (int box = 0; box < boxes; ++box) {
      const uint32_t queries = pipeline.wait_for_box(box, kQuery);
      if (!kRpb && boxes == tile.box_count() && !own.has(box)) {
        masks.advance();
        pipeline.pass_over(box);
        continue;
      }
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kKey), queries);
      const uint32_t d_out = pipeline.wait_for_box(box, kDOut);
      start_dot_products<T, kDim, kTileRows>(gradient, pipeline.rows(kValue), d_out);
      wait_for_products<1>();
      pin(weights);
      const int stage = pipeline.stage_of(box);
      const auto derivative =
          to_logits<kRpb>(score, weights, shared.bias, stage, rpb, own_bias,
                          [&](int n, int i) { return -of_column(shared.lse[stage], n, i); });
      weights.for_each([](float& weight, int, int) { weight = fast_exp2(weight); });
      masks.apply(weights, 0);
      wait_for_products<0>();
      pin(gradient);
      gradient.for_each([&](float& x, int n, int i) {
        x = weights.at[n][i] * (x - of_column(shared.delta[stage], n, i));
      });
      const auto rounded_weights = round_to<T>(weights), of_logits = round_to<T>(gradient);
      derivative.apply(gradient);
      const auto of_products = round_to<T>(gradient);
      start_weighted_sum(d_value, rounded_weights, d_out);
      start_weighted_sum(d_key, of_products, queries);
      masks.advance();
      if constexpr (kRpb) {
        pipeline.wait_until_drained(box);
        shared.gradient[stage].store(rpb, of_logits);
      }
      wait_for_products<0>();
      pin(d_key);
      pin(d_value);
      pipeline.release(box, kQuery);
      pipeline.release(box, kDOut);
    }
    tile.for_each_empty_row(schedule, [&](int half) { d_key.clear(half), d_value.clear(half); });
    const RowTokens rows = tile.row_tokens(schedule);
    const float factor = score.scale();
    store_rows<T>(d_key, {factor, factor}, arrays.d_key, tile.head, rows);
    store_rows<T>(d_value, {1, 1}, arrays.d_value, tile.head, rows);
  }
};

using Pass = KeyPass<Score<Element, kCapped>, kDim, kRpb>;

extern "C" __device__ const int jax_na_shared_bytes = kSharedBytes<Pass>;

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_box_key_gradient(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ KeyPassArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<Pass>(schedule, inputs, arrays, maps);
}

}  // namespace jax_na::attention::box
