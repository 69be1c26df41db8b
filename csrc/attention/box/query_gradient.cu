// The first backward pass: dQ, and the statistics of each query.
#include "attention/box/key_boxes.cuh"

namespace jax_na::attention::box {
namespace {

// This lane's share of the dot product of one row of two arrays.
template <typename T, int kDim>
__device__ __forceinline__ float dot_share(const Vectors& a, const Vectors& b, uint32_t token,
                                           uint32_t head) {
  float sum = 0;
#pragma unroll
  for (int unit = lane_index() % 4; unit < kDim / 8; unit += 4) {
    const uint4 x = __ldg(a.data + unit_index(a, token, head, unit));
    const uint4 y = __ldg(b.data + unit_index(b, token, head, unit));
    T left[8], right[8];
    memcpy(left, &x, sizeof x);
    memcpy(right, &y, sizeof y);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sum = fmaf(static_cast<float>(left[i]), static_cast<float>(right[i]), sum);
  }
  return sum;
}

template <typename ScoreType, int kDim, bool kRpb>
struct QueryPass : KeyBoxes<kDim, 2, kRpb> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 2, kRpb>;
  using Base::kKey, Base::kValue, typename Base::Memory, typename Base::Shared;
  enum { kQuery, kDOut };

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const QueryGradientArrays& arrays, const Turns&,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    float lse[2], delta[2];
    share_statistics(inputs, arrays, tile.head, tile.row_tokens(schedule), lse, delta);
    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const typename Base::KeyMasks key_masks(shared);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, tile.copy(schedule.plan));
    Accumulator<kKeysInBox> weights, gradient;
    Accumulator<kPanelWidth<kDim>> d_query = {};

    pipeline.wait_for_rows();
    for (int n = 0, boxes = Base::stage_count(schedule, tile); n < boxes; ++n) {
      const uint32_t keys = pipeline.wait_for_box(n, kKey);
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kQuery), keys);
      start_dot_products<T, kDim, kTileRows>(gradient, pipeline.rows(kDOut),
                                             pipeline.wait_for_box(n, kValue));
      masks.amend(key_masks.of(pipeline, n));
      wait_for_products<1>();
      pin(weights);
      const auto derivative =
          to_logits<kRpb>(score, weights, shared.bias, pipeline.long_stage_of(n), rpb, own_bias,
                          [&](int, int i) { return -lse[i / 2]; });
      weights.for_each([](float& weight, int, int) { weight = fast_exp2(weight); });
      derivative.apply(weights);
      masks.apply(weights, 0);
      wait_for_products<0>();
      pin(gradient);
      pipeline.release(n, kValue);
      if (n + 1 == boxes) pipeline.release_rows();
#pragma unroll
      for (int i = 0; i < kKeysInBox / 2; ++i) {
        weights.at[i / 4][i % 4] *= gradient.at[i / 4][i % 4] - delta[i % 4 / 2];
      }
      start_weighted_sum(d_query, round_to<T>(weights), keys);
      masks.advance();
      wait_for_products<0>();
      pin(d_query);
      pipeline.release(n, kKey);
    }
    tile.for_each_empty_row(schedule, [&](int half) { d_query.clear(half); });
    const float factor = score.scale();
    store_rows<T>(d_query, {factor, factor}, arrays.d_query, tile.head, tile.row_tokens(schedule));
  }

  // Works out this lane's rows' statistics, and stores them for the key pass.
  __device__ __forceinline__ static void share_statistics(const Inputs& inputs,
                                                          const QueryGradientArrays& arrays,
                                                          uint32_t head, const RowTokens& rows,
                                                          float (&lse)[2], float (&delta)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t token = rows.inside[half] ? rows.token[half] : 0;
      const uint32_t row = token * inputs.heads + head;
      const float sum = sum_of_quad(dot_share<T, kDim>(arrays.out, arrays.d_out, token, head));
      const bool dead = arrays.lse[row] < kLowestLiveLse;
      lse[half] = shift_in_base_2(arrays.lse[row]);
      delta[half] = dead ? 0 : sum - (arrays.d_lse ? arrays.d_lse[row] : 0);
      if (rows.inside[half] && lane_index() % 4 == 0) {
        arrays.statistics[head * inputs.query_tokens + token] =
            split_statistics(lse[half], delta[half]);
      }
    }
  }
};

}  // namespace

cudaError_t launch_query_gradient(const Schedule& schedule, const Inputs& inputs,
                                  const QueryGradientArrays& arrays, cudaStream_t stream) {
  return launch_over_keys<QueryPass>(schedule, inputs, arrays, {inputs.query, arrays.d_out},
                                     stream);
}

}  // namespace jax_na::attention::box
