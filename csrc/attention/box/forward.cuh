// The forward pass: two warpgroups of 64 queries take turns on the tensor cores, and each works
// out one box's weights while the previous box's values are being summed.

#include "attention/box/key_boxes.cuh"
#include "common/fixed_shift.cuh"

namespace jax_na::attention::box {

// As OnlineSoftmax, but it saves a multiplication for each score by keeping maxima unscaled, and
// leaves the rescaling of the output until that is out of the tensor cores.
//
// With kSettles, a row's shift follows its maximum only until that is no longer far below zero,
// which is usually in the first box that it sees.
template <bool kSettles>
struct BoxSoftmax {
  static constexpr float kLeastSettled = -24;

  OnlineSoftmax state;
  uint32_t never_settles = kSettles ? 0 : 3;  // a bit for each half
  float shrink[2];

  // Moves the shifts that still follow. `scale` is positive. Tells whether any row of the warp has
  // to do so again.
  __device__ __forceinline__ bool follow(const Accumulator<kKeysInBox>& scores, float scale) {
    const auto follows = [&](int half) {
      return never_settles >> half & 1 || state.top[half] * scale < kLeastSettled;
    };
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
    return !kSettles || __any_sync(kAllLanes, follows(0) || follows(1));
  }

  __device__ __forceinline__ void weigh(Accumulator<kKeysInBox>& scores, float scale) {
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

  // The warp's rows that have overflowed: for each half, a bit for each lane that finds it so.
  __device__ __forceinline__ uint2 failures(const Accumulator<kPanelWidth<kDim>>& out) const {
    const auto fails = [&](int half) {
      const float total = state.total(half);
      return __ballot_sync(kAllLanes, total != 0 & !is_in_range<kDim>(total, out, half));
    };
    return {fails(0), fails(1)};
  }

  __device__ __forceinline__ void never_settle(uint2 failures) {
    const uint32_t quad = 15u << (lane_index() & ~3);
    never_settles = bool(failures.x & quad) | bool(failures.y & quad) << 1;
  }
};

template <typename ScoreType, int kDim, bool kRpb>
struct ForwardPass : KeyBoxes<kDim, 1, kRpb> {
  using T = typename ScoreType::Element;
  using Base = KeyBoxes<kDim, 1, kRpb>;
  using Base::kKey, Base::kValue, typename Base::Memory;

  static constexpr bool kSettles = kCanFixShift<T>;

  struct Shared : Base::Shared {
    uint2 failed_rows[kMostTurns][kConsumers / 32];  // as BoxSoftmax::failures()
  };

  // For the whole block, after its first try of each tile.
  __device__ __forceinline__ static uint32_t failed_turns(const Shared& shared, int taken) {
    if (!kSettles) return 0;
    __syncwarp();
    sync_named(4, kThreads);
    uint32_t any = 0;
    if (lane_index() < taken) {
      for (const uint2 rows : shared.failed_rows[lane_index()]) any |= rows.x | rows.y;
    }
    return __ballot_sync(kAllLanes, any);
  }

  __device__ __forceinline__ static void consume(const Schedule& schedule, const Inputs& inputs,
                                                 const ForwardArrays& arrays, const Turns& turns,
                                                 const Tile& tile, const Memory& pipeline,
                                                 Shared& shared) {
    const int copy = tile.copy(schedule.plan);
    const ScoreType score(inputs.score, copy);
    BoxSoftmax<kSettles> softmax;
    softmax.state = score.start_softmax(inputs.score, copy * inputs.heads + tile.head);
    const int group = consumer_group(), boxes = Base::stage_count(schedule, tile);
    // Group 0 has the tensor cores first, and the groups then alternate through all their tiles.
    if (group == 1 && turns.number() == 0 && !turns.is_second_try()) arrive_named(1, kConsumers);

    Masks<kKeysInBox> masks(schedule, tile, shared.words);
    const typename Base::KeyMasks key_masks(shared);
    const RpbPlan& rpb = schedule.plan.rpb;
    const int own_bias = BoxBias::own_offset(rpb);
    // Unscaled maxima must start within range, or else far below every logit.
    const float start = softmax.state.top[0];
    const bool scale_first =
        kRpb || !score.has_usual_factor() || (start != -FLT_MAX && fabsf(start) > 1e9f);
    const float scale = scale_first ? 1 : score.factor();
    for (float& top : softmax.state.top)
      top = scale_first ? top : fmaxf(__fdividef(top, scale), -1e30f);
    uint2& failed_rows = shared.failed_rows[turns.number()][warp_index() - 4];
    if (kSettles && turns.is_second_try()) softmax.never_settle(failed_rows);

    Accumulator<kKeysInBox> scores;
    Accumulator<kPanelWidth<kDim>> out = {};
    Operand<T, kKeysInBox> weights;
    Operand<T, kDim> queries;
    // What the warp must do for a box besides its exponentials. A warp's instructions between two
    // products set the pace, so these are found while the tensor cores work, and cost one branch.
    enum : uint32_t { kScale = 1, kMask = 2, kFollow = 4, kShrink = 8 };
    uint32_t chores = uniform((scale_first ? kScale : 0) | kFollow);

    const auto start_scores = [&](int n) {
      start_dot_products(scores, queries, pipeline.box(n, kKey));
    };
    const auto find_mask = [&](int n) {
      masks.amend(key_masks.of(pipeline, n));
      chores = chores & ~kMask | (masks.hides_any() ? kMask : 0);
    };
    const auto do_chores = [&](int n) {
      if constexpr (kRpb) {
        const BoxBias& bias = shared.bias[pipeline.long_stage_of(n)];
        score.scale_and_add(scores, bias.of_pairs<kKeysInBox>(rpb, own_bias));
      } else if (chores & kScale) {
        score.scale_and_add(scores, NoBias{});
      }
      if (chores & kMask) masks.hide(scores, -INFINITY);
      if (!kSettles || chores & kFollow) {
        const bool again = softmax.follow(scores, scale);
        chores = chores & ~kFollow | (again ? kFollow : 0) | (n ? kShrink : 0);
      }
    };
    const auto weigh = [&](int n) {
      pipeline.release(n, kKey);
      pin(scores);
      if (ScoreType::kIsCapped && !kRpb && !chores) {
        pin(scores);  // keeps this path apart, so that its tanh and exp2 can interleave
        score.bound(scores);
        softmax.weigh(scores, scale);
        return pin(scores);
      }
      score.bound(scores);
      if (kRpb || !kSettles || chores) do_chores(n);
      softmax.weigh(scores, scale);
    };
    const auto start_values = [&](int n) {
      if (!kSettles || chores & kShrink) out.scale(softmax.shrink);
      chores &= ~kShrink;
      start_weighted_sum(out, weights, pipeline.wait_for_box(n, kValue));
    };

    pipeline.wait_for_rows();
    load_panels<kTileRows>(queries, pipeline.rows(0));
    pipeline.wait_for_box(0, kKey);
    start_scores(0);
    find_mask(0);
    wait_for_products<0>();
    pipeline.release_rows();
    weigh(0);
    weights = round_to<T>(scores);
    if (boxes > 1) pipeline.wait_for_box(1, kKey);
    for (int n = 1; n < boxes; ++n) {
      sync_named(1 + group, kConsumers);
      start_scores(n);
      masks.advance();
      find_mask(n);
      start_values(n - 1);
      arrive_named(2 - group, kConsumers);
      wait_for_products<1>();
      weigh(n);
      // Without a loop between them, ptxas moves the next wait before the exponentials. After the
      // last keys, a wait for the last values is quicker than a branch.
      pipeline.wait_for_box(n + 1 < boxes ? n + 1 : n, n + 1 < boxes ? kKey : kValue);
      wait_for_products<0>();
      pin(out);
      pipeline.release(n - 1, kValue);
      weights = round_to<T>(scores);
    }
    start_values(boxes - 1);
    const RowTokens rows = tile.row_tokens(schedule);
    wait_for_products<0>();
    pin(out);
    pipeline.release(boxes - 1, kValue);

    for (float& top : softmax.state.top) top *= scale;
    store_attention<T>(out, softmax.state, arrays, inputs.heads, tile.head, rows);
    if (kSettles && !turns.is_second_try()) failed_rows = softmax.failures(out);
  }
};

using Pass = ForwardPass<Score<Element, kCapped>, kDim, kRpb>;

extern "C" __device__ const int jax_na_shared_bytes = kSharedBytes<Pass>;

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_box_forward(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ ForwardArrays arrays, const __grid_constant__ Maps maps) {
  run_pass<Pass>(schedule, inputs, arrays, maps);
}

}  // namespace jax_na::attention::box
