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

  // Marks the rows that have overflowed, for a second try. Tells whether this lane has any.
  template <int kDim>
  __device__ __forceinline__ bool find_failures(const Accumulator<kDim>& out) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = state.total(half);
      never_settles[half] = max_of_quad(total != 0 && !is_in_range(total, out, half));
    }
    return never_settles[0] || never_settles[1];
  }
};

template <typename ScoreType, int kDim, bool kRpb>
struct ForwardPass : KeyBoxes<kDim, 1, kRpb> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 1, kRpb>;
  using Base::kKey, Base::kValue, typename Base::Memory, typename Base::Shared;

  static constexpr bool kSettles = kCanFixShift<T>;

  // After the first try, the whole block decides whether the boxes come again.
  __device__ __forceinline__ static bool tries_again(bool has_failed) {
    return kSettles && vote_named(4, kThreads, has_failed);
  }

  __device__ __forceinline__ static void produce(const Schedule& schedule, const Inputs& inputs,
                                                 const ForwardArrays& arrays, const Maps& maps,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
#pragma unroll 1
    for (int earlier = 0, uses = 0;; earlier = Base::box_count(inputs, tile)) {
      Base::fill_ring(schedule, inputs, arrays, maps, tile, pipeline, shared, earlier, uses);
      if (earlier || !tries_again(false)) return;
    }
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const ForwardArrays& arrays, const Tile& tile,
                                                 const Memory& pipeline, Shared& shared) {
    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    const ScoreType score(inputs.score, copy_index(schedule.plan));
    const auto first_state = [&] {
      return score.start_softmax(inputs.score,
                                 copy_index(schedule.plan) * inputs.heads + blockIdx.y);
    };
    // Unscaled maxima must start within range, or else far below every logit.
    const float start = first_state().top[0];
    const bool scale_first =
        kRpb || !score.only_scales() || (start != -FLT_MAX && fabsf(start) > 1e9f);
    const float scale = scale_first ? 1 : score.factor();
    BoxSoftmax<kSettles> softmax;
    const int group = consumer_group(), boxes = Base::box_count(inputs, tile);
    Accumulator<kKeysInBox> scores;
    Accumulator<kPanelWidth<kDim>> out;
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
      if (!kRpb) pipeline.release(n, kKey);
      pin(scores);
      if (scale_first)
        to_logits<kRpb>(score, scores, shared.bias, Memory::stage_of(n), rpb, own_bias, NoBias{});
      if (kRpb) pipeline.release(n, kKey);
      masks.apply(scores, -INFINITY);
      masks.advance();
      softmax.weigh(scores, scale);
    };

    pipeline.wait_for_rows();
    load_panels<kTileRows>(queries, pipeline.rows(0));
#pragma unroll 1
    for (int n = 0, end = boxes;; end += boxes) {
      softmax.state = first_state();
      for (float& top : softmax.state.top)
        top = scale_first ? top : fmaxf(__fdividef(top, scale), -1e30f);
      out = {};
      if (group == 1) arrive_named(1, kConsumers);  // the first turn is group 0's
      Base::wait_for_keys(pipeline, shared, n, masks);
      start_scores(n);
      wait_for_products<0>();
      weigh(n);
      weights = round_to<T>(scores);
      if (n + 1 < end) Base::wait_for_keys(pipeline, shared, n + 1, masks);
      for (++n; n < end; ++n) {
        sync_named(1 + group, kConsumers);
        start_scores(n);
        start_values(n - 1);
        arrive_named(2 - group, kConsumers);
        wait_for_products<1>();
        weigh(n);
        // Without this loop between them, ptxas moves the next wait before the exponentials.
        if (n + 1 < end) Base::wait_for_keys(pipeline, shared, n + 1, masks);
        wait_for_products<0>();
        pin(out);
        pipeline.release(n - 1, kValue);
        weights = round_to<T>(scores);
      }
      if (group == 0) sync_named(1, kConsumers);
      start_values(n - 1);
      wait_for_products<0>();
      pin(out);

      for (float& top : softmax.state.top) top *= scale;
      store_attention<T>(out, softmax.state, arrays.out, arrays.lse, inputs.heads, blockIdx.y,
                         tile.row_tokens(schedule.plan));
      if (!kSettles || end > boxes || !tries_again(softmax.find_failures(out))) return;
      pipeline.release(n - 1, kValue);
      masks.rewind();
    }
  }
};

}  // namespace

cudaError_t launch_forward(const Schedule& schedule, const Inputs& inputs,
                           const ForwardArrays& arrays, cudaStream_t stream) {
  return launch_over_keys<ForwardPass>(schedule, inputs, arrays, {inputs.query}, stream);
}

}  // namespace jax_na::attention::box
