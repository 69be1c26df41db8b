// The second backward pass: a tile of keys goes through the queries that see it, so dK and dV
// need no atomics. Its producers also sum the table's gradient.
#include "neighborhood/box/launch.cuh"
#include "neighborhood/box/masks.cuh"
#include "neighborhood/box/table.cuh"

namespace jax_na::neighborhood::box {
namespace {

struct KeyPassArrays : KeyGradientArrays {
  ExactSums table_sums;  // without counters if the table is not differentiated
};

template <typename T, int kDim, bool kTable>
struct KeyPass {
  static constexpr int kStages = kTable && kDim == 128 ? 3 : 4,
                       kProducerRegisters = kTable ? 56 : 40;
  using Memory = Pipeline<kDim, 2, kQueriesInBox, kStages, true>;
  enum { kKey, kValue };
  enum { kQuery, kDOut };

  struct Shared {
    BoxGradient<T> gradient[kTable ? kStages : 1];
    BoxBias bias[kTable ? kStages : 1];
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
    if (kTable) shared.gradient[stage].prepare();
    int earlier_first = -1, earlier_entry = 0;  // of the box whose gradient the stage holds
    const auto sum_gradient = [&] {
      if (!kTable || !arrays.table_sums.counters || earlier_first < 0) return;
      shared.gradient[stage].add_to(arrays.table_sums, earlier_first, plan.table, earlier_entry);
    };

    uint32_t n = stage;
    for (; n < members * count; n += kStages) {
      const uint32_t head = blockIdx.y * members + n / count;
      const int3 corner = tile.box_corner(plan, n % count);
      const int3 place = Tile::own_piece(plan, corner);
#pragma unroll
      for (int array : {kQuery, kDOut}) {
        pipeline.wait_for_room(n, array);
        pipeline.load_box(n, array, plan, tile, maps, head, place);
      }
      const int first = first_entry(plan, inputs, head),
                entry = corner_entry(plan.table, tile, corner);
      if (kTable) shared.bias[stage].fetch(plan.table, inputs.table + first, entry);
      copy_statistics(plan, tile, corner, arrays.statistics + head * inputs.query_tokens, shared);
      pipeline.finish_extras(n);
      sum_gradient();
      if (kTable) pipeline.finish_draining(n);
      earlier_first = first, earlier_entry = entry;
    }
    if (!kTable) return;
    pipeline.wait_for_room(n, kQuery);
    sum_gradient();
  }

  __device__ __forceinline__ static void copy_statistics(const Plan& plan, const Tile& tile,
                                                         int3 corner, const QueryStatistics* from,
                                                         Shared& shared) {
#pragma unroll
    for (int column = lane_index(); column < kQueriesInBox; column += 32) {
      const int token = tile.column_token(plan, corner, column);
      const QueryStatistics terms = token >= 0 ? from[token] : QueryStatistics{};
      shared.lse[warp_index()][column] = terms.lse[0] + terms.lse[1];
      shared.delta[warp_index()][column] = terms.delta[0] + terms.delta[1];
    }
  }

  // Keys past the grid or under the mask must add nothing to the table's gradient.
  __device__ __forceinline__ static void hide_rows(const PairInputs& pairs, const RowTokens& rows,
                                                   const Memory& pipeline,
                                                   Masks<kQueriesInBox>& masks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool hidden = is_hidden(pairs, rows, half);
      if (hidden) pipeline.erase_row(half);
      if (hidden || (kTable && !rows.inside[half])) masks.hide_row(half);
    }
    if (!pairs.key_codes) return;
    publish_stores();
    sync_named(3, kConsumers);
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const KeyPassArrays& arrays, const Tile& tile,
                                                 const Memory& pipeline, Shared& shared) {
    Masks<kQueriesInBox> masks(schedule, tile, shared.words);
    const TablePlan& table = schedule.plan.table;
    const int own_bias = BoxBias::own_offset(table);
    const float scale = __ldg(inputs.scale + copy_index(schedule.plan)) * kLog2E;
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

    const OwnBoxes own(schedule, tile);
    pipeline.wait_for_rows();
    hide_rows(inputs.pairs, tile.row_tokens(schedule.plan), pipeline, masks);
    for (int box = 0; box < boxes; ++box) {
      const uint32_t queries = pipeline.wait_for_box(box, kQuery);
      if (!kTable && boxes == tile.box_count() && !own.has(box)) {
        masks.advance();
        pipeline.pass_over(box);
        continue;
      }
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kKey), queries);
      const uint32_t d_out = pipeline.wait_for_box(box, kDOut);
      start_dot_products<T, kDim, kTileRows>(gradient, pipeline.rows(kValue), d_out);
      wait_for_products<1>();
      pin(weights);
      const int stage = Memory::stage_of(box);
      if (kTable) shared.bias[stage].apply(table, own_bias, weights, scale);
      with_columns(shared.lse[stage], [&](int n, int i, float lse) {
        weights.at[n][i] = fast_exp2(fmaf(weights.at[n][i], kTable ? 1 : scale, -lse));
      });
      masks.apply(weights, 0);
      wait_for_products<0>();
      pin(gradient);
      with_columns(shared.delta[stage], [&](int n, int i, float delta) {
        gradient.at[n][i] = weights.at[n][i] * (gradient.at[n][i] - delta);
      });
      const auto rounded_weights = round_to<T>(weights), rounded_gradient = round_to<T>(gradient);
      start_weighted_sum(d_value, rounded_weights, d_out);
      start_weighted_sum(d_key, rounded_gradient, queries);
      masks.advance();
      if constexpr (kTable) {
        pipeline.wait_until_drained(box);
        shared.gradient[stage].store(table, rounded_gradient);
      }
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
                                const KeyGradientArrays& arrays, const TableGradientArrays& table,
                                cudaStream_t stream) {
  const ExactSums sums = {table.counters, table_entries(inputs, schedule.plan.table.size)};
  const auto run = [&] {
    return launch<KeyPass>(schedule, inputs, KeyPassArrays{arrays, sums},
                           {inputs.key, inputs.value}, {inputs.query, arrays.d_out}, stream);
  };
  return table.counters ? sum_exactly(sums, table.d_table, stream, run) : run();
}

}  // namespace jax_na::neighborhood::box
