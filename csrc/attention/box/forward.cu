// The forward pass: two warpgroups of 64 queries take turns on the tensor cores, and each works
// out one box's weights while the previous box's values are being summed.
#include <cfloat>
#include <cmath>

#include "attention/box/key_boxes.cuh"
#include "common/fixed_shift.cuh"

namespace jax_na::attention::box {
namespace {

// As OnlineSoftmax, but it saves a multiplication for each score by keeping maxima unscaled, and
// leaves the rescaling of the output until that is out of the tensor cores.
//
// With kSettles, a row's shift follows its maximum only until that is no longer far below zero,
// which is usually in the first box that it sees.
template <bool kSettles>
struct BoxSoftmax {
  static constexpr float kLeastSettled = -24;

  OnlineSoftmax state;
  bool never_settles[2] = {!kSettles, !kSettles};
  bool rescales;  // the same in all lanes
  float shrink[2];

  // `scale` is positive.
  __device__ __forceinline__ void weigh(Accumulator<kKeysInBox>& scores, float scale) {
    const auto follows = [&](int half) {
      return !kSettles || never_settles[half] || state.top[half] * scale < kLeastSettled;
    };
    rescales = !kSettles || __any_sync(kAllLanes, follows(0) || follows(1));
    if (rescales) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float high = state.top[half];
#pragma unroll
        for (int n = 0; n < kKeysInBox / 8; ++n) {
          high = fmaxf(high, fmaxf(scores.at[n][2 * half], scores.at[n][2 * half + 1]));
        }
        high = max_of_quad(high);
        if (!follows(half)) high = state.top[half];
        shrink[half] = fast_exp2((state.top[half] - high) * scale);
        state.top[half] = high;
        state.sum[half] *= shrink[half];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shift = -state.top[half] * scale;
#pragma unroll
      for (int i = 0; i < kKeysInBox / 4; ++i) {
        float& score = scores.at[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, scale, shift));
        state.sum[half] += score;
      }
    }
  }

  // The warp's rows that have overflowed. Each pair of lanes has a bit for each half.
  template <int kDim>
  __device__ __forceinline__ uint32_t failures(const Accumulator<kDim>& out) const {
    bool fails[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = state.total(half);
      fails[half] = max_of_quad(total != 0 && !is_in_range(total, out, half));
    }
    return __ballot_sync(kAllLanes, lane_index() % 2 ? fails[1] : fails[0]);
  }

  __device__ __forceinline__ void never_settle(uint32_t failures) {
    never_settles[0] = failures >> (lane_index() & ~1) & 1;
    never_settles[1] = failures >> (lane_index() | 1) & 1;
  }
};

template <typename ScoreType, int kDim, bool kRpb>
struct ForwardPass : KeyBoxes<kDim, 1, kRpb> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 1, kRpb>;
  using Base::kKey, Base::kValue, typename Base::Memory;

  static constexpr bool kSettles = kCanFixShift<T>;

  struct Shared : Base::Shared {
    uint32_t failed_rows[kMostTurns][kConsumers / 32];  // as BoxSoftmax::failures()
  };

  // For the whole block, after its first try of each tile.
  __device__ __forceinline__ static uint32_t failed_turns(const Shared& shared, int taken) {
    if (!kSettles) return 0;
    __syncwarp();
    sync_named(4, kThreads);
    uint32_t any = 0;
    if (lane_index() < taken) {
      for (const uint32_t rows : shared.failed_rows[lane_index()]) any |= rows;
    }
    return __ballot_sync(kAllLanes, any);
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const ForwardArrays& arrays, const Turns& turns,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, tile.copy(schedule.plan));
    const OnlineSoftmax first_state =
        score.start_softmax(inputs.score, tile.copy(schedule.plan) * inputs.heads + tile.head);
    // Unscaled maxima must start within range, or else far below every logit.
    const float start = first_state.top[0];
    const bool scale_first =
        kRpb || !score.only_scales() || (start != -FLT_MAX && fabsf(start) > 1e9f);
    const float scale = scale_first ? 1 : score.factor();
    BoxSoftmax<kSettles> softmax;
    const int group = consumer_group(), boxes = Base::stage_count(schedule, tile);
    Accumulator<kKeysInBox> scores;
    Accumulator<kPanelWidth<kDim>> out = {};
    Operand<T, kKeysInBox> weights;
    Operand<T, kDim> queries;

    const auto start_scores = [&](int n) {
      start_dot_products(scores, queries, pipeline.box(n, kKey));
    };
    const auto start_values = [&](int n) {
      if (softmax.rescales) out.scale(softmax.shrink);
      start_weighted_sum(out, weights, pipeline.wait_for_box(n, kValue));
    };
    const auto weigh = [&](int n) {
      pipeline.release(n, kKey);
      pin(scores);
      if (scale_first)
        to_logits<kRpb>(score, scores, shared.bias, pipeline.long_stage_of(n), rpb, own_bias,
                        NoBias{});
      masks.apply(scores, -INFINITY);
      masks.advance();
      softmax.weigh(scores, scale);
    };

    softmax.state = first_state;
    for (float& top : softmax.state.top)
      top = scale_first ? top : fmaxf(__fdividef(top, scale), -1e30f);
    uint32_t& failed_rows = shared.failed_rows[turns.number()][warp_index() - 4];
    if (kSettles && turns.is_second_try()) softmax.never_settle(failed_rows);
    // Group 0 has the tensor cores first, and the groups then alternate through all their tiles.
    if (group == 1 && turns.number() == 0 && !turns.is_second_try()) arrive_named(1, kConsumers);

    pipeline.wait_for_rows();
    load_panels<kTileRows>(queries, pipeline.rows(0));
    Base::wait_for_keys(pipeline, shared, 0, masks);
    start_scores(0);
    wait_for_products<0>();
    pipeline.release_rows();
    weigh(0);
    weights = round_to<T>(scores);
    if (boxes > 1) Base::wait_for_keys(pipeline, shared, 1, masks);
    for (int n = 1; n < boxes; ++n) {
      sync_named(1 + group, kConsumers);
      start_scores(n);
      start_values(n - 1);
      arrive_named(2 - group, kConsumers);
      wait_for_products<1>();
      weigh(n);
      // Without this loop between them, ptxas moves the next wait before the exponentials.
      if (n + 1 < boxes) Base::wait_for_keys(pipeline, shared, n + 1, masks);
      wait_for_products<0>();
      pin(out);
      pipeline.release(n - 1, kValue);
      weights = round_to<T>(scores);
    }
    start_values(boxes - 1);
    wait_for_products<0>();
    pin(out);
    pipeline.release(boxes - 1, kValue);

    for (float& top : softmax.state.top) top *= scale;
    store_attention<T>(out, softmax.state, arrays.out, arrays.lse, inputs.heads, tile.head,
                       tile.row_tokens(schedule));
    if (kSettles && !turns.is_second_try()) failed_rows = softmax.failures(out);
  }
};

}  // namespace

cudaError_t launch_forward(const Schedule& schedule, const Inputs& inputs,
                           const ForwardArrays& arrays, cudaStream_t stream) {
  return launch_over_keys<ForwardPass>(schedule, inputs, arrays, {inputs.query}, stream);
}

}  // namespace jax_na::attention::box
