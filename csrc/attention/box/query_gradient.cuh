// The first backward pass: dQ, and the statistics of each query.
#include "attention/box/key_boxes.cuh"

namespace jax_na::attention::box {

// This lane's share of one row's out . d_out.
template <typename T, int kDim>
__device__ __forceinline__ float dot_share(const QueryGradientArrays& arrays, uint32_t token,
                                           uint32_t head) {
  float sum = 0;
#pragma unroll
  for (int unit = lane_index() % 4; unit < kDim / 8; unit += 4) {
    const auto read = [&](const Vectors& array, T(&to)[8]) {
      const uint4 x =
          array.data ? __ldg(array.data + unit_index(array, token, head, unit)) : uint4{};
      memcpy(to, &x, sizeof x);
    };
    T out[8], remainder[8], d_out[8];
    read(arrays.out, out), read(arrays.remainder, remainder), read(arrays.d_out, d_out);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sum = fmaf(float(out[i]) + float(remainder[i]), float(d_out[i]), sum);
  }
  return sum;
}

template <typename ScoreType, int kDim, bool kRpb>
struct QueryPass : KeyBoxes<kDim, 2, kRpb> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 2, kRpb>;
  using Base::kKey, Base::kValue, typename Base::Memory, typename Base::Shared;
  enum { kQuery, kDOut };
  // Keeps small weights in the range of float16 while they wait in 16 bits.
  static constexpr float kGain = std::is_same_v<T, Float16> ? 0x1p14f : 1;

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const QueryGradientArrays& arrays, const Turns&,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    float lse[2], delta[2];
    find_statistics(inputs, arrays, tile.head, tile.row_tokens(schedule), lse, delta);
    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const typename Base::KeyMasks key_masks(shared);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, tile.copy(schedule.plan));
    Accumulator<kKeysInBox> weights, gradient;
    Accumulator<kPanelWidth<kDim>> d_query = {};
    RowSums<T> sums;

    pipeline.wait_for_rows();
    for (int n = 0, boxes = Base::stage_count(schedule, tile); n < boxes; ++n) {
      const uint32_t keys = pipeline.wait_for_box(n, kKey);
      start_dot_products<T, kDim, kTileRows>(weights, pipeline.rows(kQuery), keys);
      start_dot_products<T, kDim, kTileRows>(gradient, pipeline.rows(kDOut),
                                             pipeline.wait_for_box(n, kValue));
      masks.amend(key_masks.of(pipeline, n));
      wait_for_products<1>();
      // Each path is straight code, so the search runs while the exponentials are on their way.
      const auto weigh = [&](bool hides) {
        pin(weights);
        const auto derivative =
            to_logits<kRpb>(score, weights, shared.bias, pipeline.long_stage_of(n), rpb, own_bias,
                            [&](int, int i) { return -lse[i / 2]; });
        weights.for_each([](float& weight, int, int) { weight = fast_exp2(weight); });
        if (hides) masks.hide(weights, 0);
        sums.find_heavy(weights, n * kKeysInBox);
        if (!ScoreType::kIsCapped) return;
        // The registers cannot hold the slopes too, so each weight splits into two of 16 bits: the
        // share that the slope keeps, and the rest.
        weights.for_each([&](float& weight, int line, int i) {
          const float whole = weight * kGain, kept = whole * derivative.slope(line, i);
          weight = __uint_as_float(round_pair<T>(kept, whole - kept));
        });
      };
      ScoreType::kIsCapped || masks.hides_any() ? weigh(true) : weigh(false);
      wait_for_products<0>();
      pin(gradient);
      pipeline.release(n, kValue);
      if (n + 1 == boxes) pipeline.release_rows();
      weights.for_each([&](float& x, int line, int i) {
        const float centered = gradient.at[line][i] - delta[i / 2];
        if (ScoreType::kIsCapped) {
          const float2 shares = widen_pair<T>(__float_as_uint(x));
          sums.add_saturated(i / 2, shares.y / kGain, shares.y / kGain * centered);
          x = shares.x / kGain;
        }
        x *= centered;
      });
      const auto of_products = round_to<T>(weights);
      start_weighted_sum(d_query, of_products, keys);
      sums.template add<false>(of_products);
      masks.advance();
      wait_for_products<0>();
      pin(d_query);
      pipeline.release(n, kKey);
    }
    const RowTokens rows = tile.row_tokens(schedule);
    balance_rows(d_query, delta, lse, sums, kCapped, inputs, arrays, tile.copy(schedule.plan),
                 tile.head, rows,
                 [&](uint32_t column) { return Base::locate(schedule, inputs, tile, column); });
    tile.for_each_empty_row(schedule, [&](int half) { d_query.clear(half); });
    const float factor = score.scale();
    store_rows<T>(d_query, {factor, factor}, arrays.d_query, tile.head, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!rows.inside[half] || lane_index() % 4) continue;
      arrays.statistics[tile.head * inputs.query_tokens + rows.token[half]] =
          split_statistics(lse[half], delta[half]);
    }
  }

  __device__ __forceinline__ static void find_statistics(const Inputs& inputs,
                                                         const QueryGradientArrays& arrays,
                                                         uint32_t head, const RowTokens& rows,
                                                         float (&lse)[2], float (&delta)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t token = rows.inside[half] ? rows.token[half] : 0;
      const uint32_t row = token * inputs.heads + head;
      const float sum = sum_of_quad(dot_share<T, kDim>(arrays, token, head));
      const bool dead = arrays.lse[row] < kLowestLiveLse;
      lse[half] = shift_in_base_2(arrays.lse[row]);
      delta[half] = dead ? 0 : sum - (arrays.d_lse ? arrays.d_lse[row] : 0);
    }
  }
};

using Pass = QueryPass<Score<Element, kCapped>, kDim, kRpb>;

extern "C" __device__ const int jax_na_shared_bytes = kSharedBytes<Pass>;

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_box_query_gradient(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ QueryGradientArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<Pass>(schedule, inputs, arrays, maps);
}

}  // namespace jax_na::attention::box
