// The tangent pass: the tangents of the output and the log-sum-exp, both of which are known.
#include "attention/box/key_boxes.cuh"
#include "attention/tangent_sums.cuh"

namespace jax_na::attention::box {

template <typename ScoreType, int kDim, bool kRpb>
struct TangentPass : KeyBoxes<kDim, 2, kRpb, 2> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 2, kRpb, 2>;
  using Base::kKey, Base::kValue, typename Base::Memory, typename Base::Shared;
  enum { kQuery, kTangent };

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const TangentArrays& arrays, const Turns&,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    float lse[2];
    read_lse(inputs, arrays, tile.head, tile.row_tokens(schedule), lse);
    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const typename Base::KeyMasks key_masks(shared);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, tile.copy(schedule.plan));
    Accumulator<kKeysInBox> weights, changes;
    Accumulator<kPanelWidth<kDim>> sum = {};
    TangentSums<T> sums;

    pipeline.wait_for_rows();
    for (int n = 0, end = Base::stage_count(schedule, tile); n < end; n += 2) {
      const uint32_t keys = pipeline.wait_for_box(n, kKey);
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kQuery), keys);
      const uint32_t t_keys = pipeline.wait_for_box(n + 1, kKey);
      start_dot_products<T, kDim, kTileRows>(changes, pipeline.rows(kTangent), keys);
      start_dot_products<T, kDim, kTileRows>(changes, pipeline.rows(kQuery), t_keys, true);
      masks.amend(key_masks.of(pipeline, n));
      wait_for_products<2>();
      pin(weights);
      const auto derivative =
          to_logits<kRpb>(score, weights, shared.bias, pipeline.long_stage_of(n), rpb, own_bias,
                          [&](int, int i) { return -lse[i / 2]; });
      weights.for_each([](float& weight, int, int) { weight = fast_exp2(weight); });
      masks.apply(weights, 0);
      wait_for_products<0>();
      pin(changes);
      pipeline.release(n, kKey);
      pipeline.release(n + 1, kKey);
      if (n + 2 == end) pipeline.release_rows();
      if constexpr (kRpb) {
        const BoxBias& t_bias = shared.bias[pipeline.long_stage_of(n + 1)];
        score.to_tangents(changes, derivative, t_bias.of_pairs<kKeysInBox>(rpb, own_bias));
      } else {
        score.to_tangents(changes, derivative, NoBias{});
      }
      sums.weigh(changes, weights);
      const auto rounded_weights = round_to<T>(weights), rounded_changes = round_to<T>(changes);
      const uint32_t values = pipeline.wait_for_box(n, kValue);
      const uint32_t t_values = pipeline.wait_for_box(n + 1, kValue);
      start_weighted_sum(sum, rounded_changes, values);
      start_weighted_sum(sum, rounded_weights, t_values);
      sums.template add<false>(rounded_changes);
      masks.advance();
      wait_for_products<0>();
      pin(sum);
      pipeline.release(n, kValue);
      pipeline.release(n + 1, kValue);
    }
    tile.for_each_empty_row(schedule, [&](int half) { sum.clear(half), sums.clear(half); });
    const int head = tile.copy(schedule.plan) * inputs.heads + tile.head;
    sums.store(sum,
               {sink_weight(inputs.score, head, lse[0]), sink_weight(inputs.score, head, lse[1])},
               arrays, inputs.heads, tile.head, tile.row_tokens(schedule));
  }

  __device__ __forceinline__ static void read_lse(const Inputs& inputs, const TangentArrays& arrays,
                                                  uint32_t head, const RowTokens& rows,
                                                  float (&lse)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t token = rows.inside[half] ? rows.token[half] : 0;
      lse[half] = shift_in_base_2(arrays.lse[token * inputs.heads + head]);
    }
  }
};

using Pass = TangentPass<Score<Element, kCapped>, kDim, kRpb>;

extern "C" __device__ const int jax_na_shared_bytes = kSharedBytes<Pass>;

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_box_tangent(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ TangentArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<Pass>(schedule, inputs, arrays, maps);
}

}  // namespace jax_na::attention::box
