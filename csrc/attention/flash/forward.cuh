// The forward pass: each warp takes its queries through the boxes of keys and values.
#include "attention/flash/pairs.cuh"

namespace jax_na::attention::flash {

// A row's shift follows its maximum only until it has settled near zero, which is usually in the
// first box that the row sees. After that it moves only for weights that come out too large.
class Forward {
  static constexpr int kChannels = kValueDim / kSlices;
  static constexpr float kLeastSettled = -24, kMostSettled = 64;  // in base 2
  // Only a bias is likely to use up the range of the other types.
  static constexpr bool kIsHalf = std::is_same_v<Element, Float16>, kLimits = kIsHalf || kBiased;
  static constexpr float kLargestWeight = kIsHalf ? 0x1p15f : 0x1p24f;
  static constexpr float kLargestRaise = 120;      // in base 2; more would flush its factor to zero
  static constexpr float kLowestProduct = -1e30f;  // which stays finite times a usual scale

  // What the warp must do for a box besides its exponentials. Its instructions between two products
  // set the pace, so these are found while the tensor cores work, and cost one branch.
  enum : uint32_t { kScale = 1, kMask = 2, kUpdateMax = 4, kRescaleOutput = 8 };

 public:
  // Without a bias, the softmax takes the products as they are, unless their scale is unusual.
  __device__ __forceinline__ Forward(const Call& call, const Tile& tile, Attempt attempt,
                                     Pipeline& pipeline)
      : call_(call),
        attempt_(attempt),
        pipeline_(pipeline),
        pairs_(call, tile, attempt, pipeline.warp) {
    const bool scales = !kBiased && (attempt == Attempt::kExact || !pairs_.score.has_usual_unit());
    pending_ = uniform(scales * kScale | kUpdateMax);
    unit_ = kBiased || scales ? 1 : pairs_.score.unit();
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int head = tile.head_of(call.schedule, pairs_.strip(i / 2).row(i % 2));
      float sink = read_sink(call.inputs, pairs_.strip(0).copy(), head);
      if (kIsStep && tile.step.part > 0) sink = -INFINITY;
      if (!kBiased && !scales) {
        softmax_[i / 2].top[i % 2] = kLowestProduct;
        sink = fmaxf(__fdividef(sink, unit_), sink + kLowestProduct);
      }
      softmax_[i / 2].start_with(sink, i % 2);
    }
  }

  __device__ __forceinline__ void attend() {
    const Rows<kQuery> queries(pipeline_.wait_for_rows(), pipeline_.warp);
    const auto start_scores = [&](const Stage& stage) { start_dots(queries, stage); };
    if constexpr (kOverlaps) {
      overlap(pipeline_, start_scores);
    } else {
      for_each_part(pipeline_, pairs_, start_scores, [&](const Stage& stage) {
        note_mask();
        pipeline_.wait<0>();
        pin(out_);
        add_other_half(pipeline_);
        weigh(stage);
        round_weights(stage);
        start_values(stage);
      });
      pin(out_);
    }
    if (!kOverlaps || !kRowsInRegisters) pipeline_.release_rows();
  }

  // Stores the tile's results. Returns whether this lane has a row that needs another attempt.
  __device__ __forceinline__ bool store(const Tile& tile) {
    const Step& step = call_.schedule.step;
    const bool is_part = kIsStep && tile.step.parts > 1;
    const int head = kIsStep ? 0 : tile.head, heads = kIsStep ? 1 : call_.inputs.heads;
    const float factor = pairs_.kept_factor() * pairs_.scale_of_cache(kValue);
    ForwardArrays to = is_part ? step.of_parts : call_.arrays;
    to.out = from_unit(to.out, first_unit<kChannels>(), head);
    to.remainder = from_unit(to.remainder, first_unit<kChannels>(), head);
    if (slice_index() > 0) to.lse = nullptr;
    bool fails = false;
    for_each_strip([&](int s) {
      const Softmax& softmax = softmax_[s];
      const float total[2] = {softmax.total(0), softmax.total(1)};
      RowTokens rows = pairs_.strip(s).tokens();
      if (is_part) {
        rows.token[0] = tile.step.vector_of_part(step, tile.step.part, pairs_.strip(s).row(0));
        rows.token[1] = rows.token[0] + 8;
      }
      fails |= screen(rows, attempt_, [&](int half) {
        const bool is_rounded = !is_exact() && softmax.top[half] != kLowestProduct &&
                                is_huge<Element>(softmax.top[half] * unit_);
        return is_finite<kChannels>(out_[s], half) && total[half] < 0x1p120f && !is_rounded;
      });
      store_attention<Element>(out_[s], total, factor, softmax, unit_, to, heads, head, rows);
      if (kFindsHeavyKeys) store_heavy_keys(heavy_[s], head, rows);
    });
    return fails;
  }

 private:
  __device__ __forceinline__ void store_heavy_keys(const HeavyKeys& heavy, int head,
                                                   const RowTokens& rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowSummary row = heavy.of_row(half);
      if (!rows.inside[half] || lane_index() % 4) continue;
      call_.arrays.heavy_keys[rows.token[half] * call_.inputs.heads + head] =
          row.weight > 0 ? row.key + 1 : 0;
    }
  }

  template <typename Queries>
  __device__ __forceinline__ void start_dots(const Queries& queries, const Stage& stage) {
    if constexpr (kSharesDepth) {
      queries.start_half_dots(scores_, pairs_.columns(stage, kKey));
    } else {
      queries.start_dots(scores_, pairs_.columns(stage, kKey), stage.first);
    }
  }

  template <typename Own>
  __device__ __forceinline__ void add_other_half(Own& pipeline) {
    if constexpr (kSharesDepth) {
      pin(scores_);
      const Scores other = pipeline.exchange(scores_[0]);
      scores_[0].for_each([&](float& x, int n, int i) { x += other.at[n][i]; });
    }
  }

  // Each warpgroup works out one box's weights while the values of the box before are being summed.
  template <typename OnHopper, typename Start>
  __device__ __forceinline__ void overlap(OnHopper& pipeline, Start start_scores) {
    static_assert(!kOverlaps || ((kSplits || kStages > 2) && !kSharesDepth));
    Stage stage = pipeline.wait_for_stage();
    start_scores(stage);
    pairs_.find_visible(stage), note_mask(), pairs_.find_kept(stage);
    pipeline.template wait<0>();
    if (kRowsInRegisters) pipeline.release_rows();
    weigh(stage);
    round_weights(stage);
    if (!stage.is_last()) cursor_of(pipeline.next(), kKey).wait_until_full();
    while (!stage.is_last()) {
      const Stage earlier = stage;
      stage = pipeline.take();
      pipeline.wait_for_turn();
      start_scores(stage);
      stage.read_note(pipeline.warp / 4);
      if (!Terms::kIsSlowToHide) pairs_.find_visible(stage), note_mask();
      start_values(earlier);
      pipeline.pass_turn();
      if (Terms::kIsSlowToHide) pairs_.find_visible(stage), note_mask();
      pairs_.find_kept(stage);
      pipeline.template wait<kGroupsOfSums<kChannels>>();
      weigh(stage);
      // Without a loop between them, ptxas moves the next wait before the exponentials. A careful
      // producer needs the earlier values' room before it can finish the next keys.
      const bool looks_ahead = !stage.is_last() && !pairs_.is_careful;
      (looks_ahead ? cursor_of(pipeline.next(), kKey) : cursor_of(stage, kValue)).wait_until_full();
      pipeline.template wait<0>();
      pin(out_);
      cursor_of(earlier, kValue).release();
      round_weights(stage);
      if (pairs_.is_careful && !stage.is_last()) cursor_of(pipeline.next(), kKey).wait_until_full();
    }
    start_values(stage);
    pipeline.template wait<0>();
    pin(out_);
    cursor_of(stage, kValue).release();
  }

  // Whether a row that follows its maximum subtracts that before any rounding.
  __device__ __forceinline__ bool is_exact() const { return kBiased || pending_ & kScale; }

  __device__ __forceinline__ void note_mask() {
    pending_ = pending_ & ~kMask | (pairs_.hides() ? kMask : 0);
  }

  __device__ __forceinline__ void weigh(const Stage& stage) {
    pipeline_.release_early(stage);
    pin(scores_);
    const float factor = unit_ * kLog2E;
    Strips<float[2]> shift;
    const auto bound = [&] {
      for_each_strip([&](int s) {
        pairs_.score.bound(scores_[s]);
        if (kBiased) pairs_.score.to_natural_logits(scores_[s], pairs_.bias(s, stage));
        Modified unused;
        pairs_.modify(s, stage, scores_[s], unused);
        shift[s][0] = -softmax_[s].top[0] * factor, shift[s][1] = -softmax_[s].top[1] * factor;
      });
    };
    const auto exponentiate = [&] {
      Strips<float[2]> added;
      for_each_strip([&](int s) {
        Softmax own = {{}, {-0.f, -0.f}};
        (kLimits || kFindsHeavyKeys ? own : softmax_[s]).weigh(scores_[s], factor, shift[s]);
        added[s][0] = own.sum[0], added[s][1] = own.sum[1];
        if (!kFindsHeavyKeys) return;
        heavy_[s].find(scores_[s], stage.extras().box.corner[kAxes - 1] + stage.first, added[s]);
        if (!kLimits) softmax_[s].sum[0] += added[s][0], softmax_[s].sum[1] += added[s][1];
      });
      if (kLimits) limit_weights(factor, added);
    };
    if (kCapped && !kBiased && !pending_) {
      pin(scores_);  // keeps this path apart, so that its tanh and exp2 can interleave
      bound(), exponentiate();
      return pin(scores_);
    }
    bound();
    if (pending_) {
      for_each_strip([&](int s) {
        if (!kBiased && pending_ & kScale) pairs_.score.to_natural_logits(scores_[s], NoBias{});
        if (pending_ & kMask) pairs_.visible(s, stage).fill_others(scores_[s], -INFINITY);
      });
      if (pending_ & kUpdateMax) update_maxima(factor, shift);
    }
    exponentiate();
  }

  // Takes this lane's sums of the box's weights. Where one is too large, it raises the row's shift.
  __device__ __forceinline__ void limit_weights(float factor, const Strips<float[2]>& added) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      softmax_[i / 2].sum[i % 2] += added[i / 2][i % 2];
      largest = fmaxf(largest, added[i / 2][i % 2]);
    }
    if (__builtin_expect(!__any_sync(kAllLanes, largest > kLargestWeight), true)) return;
    for_each_strip([&](int s) {
      float shrink[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float &top = softmax_[s].top[half], earlier = top;
        const float most = max_of_quad(added[s][half]);
        if (most > kLargestWeight) top += __fdividef(fminf(__log2f(most), kLargestRaise), factor);
        shrink[half] = fast_exp2((earlier - top) * factor);
        softmax_[s].sum[half] *= shrink[half];
        shrink_[s][half] = (pending_ & kRescaleOutput ? shrink_[s][half] : 1) * shrink[half];
      }
      scores_[s].scale(shrink);
      if (kFindsHeavyKeys) heavy_[s].scale(shrink);
    });
    pending_ |= kUpdateMax | kRescaleOutput;
  }

  // A row that has settled gets the same bits whether or not its neighbours have.
  __device__ __forceinline__ void update_maxima(float factor, Strips<float[2]>& shift) {
    bool again = false;
    for_each_strip([&](int s) {
      Softmax& softmax = softmax_[s];
      const auto follows = [&](int half) {
        const float top = softmax.top[half] * factor;
        return attempt_ == Attempt::kExact || top < kLeastSettled || top > kMostSettled;
      };
      const bool moves[2] = {follows(0), follows(1)};
      softmax.update_maximum(scores_[s], factor, shrink_[s], [&](int half) { return moves[half]; });
      if (kFindsHeavyKeys) heavy_[s].scale(shrink_[s]);
      if (is_exact())
        subtract(scores_[s], {moves[0] ? softmax.top[0] : 0, moves[1] ? softmax.top[1] : 0});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shift[s][half] = is_exact() && moves[half] ? 0 : -softmax.top[half] * factor;
        again |= follows(half);
      }
    });
    if (!__any_sync(kAllLanes, again)) pending_ &= ~kUpdateMax;
    pending_ |= kRescaleOutput;
  }

  __device__ __forceinline__ void round_weights(const Stage& stage) {
    for_each_strip([&](int s) { weights_[s] = pairs_.round_and_drop(s, scores_[s], stage); });
  }

  __device__ __forceinline__ void start_values(const Stage& stage) {
    if (pending_ & kRescaleOutput) for_each_strip([&](int s) { out_[s].scale(shrink_[s]); });
    pending_ &= ~kRescaleOutput;
    pipeline_.wait_for_values(stage);
    start_sums(out_, weights_, pairs_.columns(stage, kValue), stage.first, first_unit<kChannels>());
  }

  const Call& call_;
  const Attempt attempt_;
  Pipeline& pipeline_;
  Pairs pairs_;
  uint32_t pending_;
  float unit_;  // a logit is this times a score
  Strips<Softmax> softmax_;
  Strips<HeavyKeys> heavy_;
  Strips<float[2]> shrink_;
  Strips<Scores> scores_;
  Strips<Weights> weights_;
  Strips<Sums<kChannels>> out_ = {};
};

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_flash_forward(
    const __grid_constant__ Call call) {
  run_pass<true>(call, [&](const Tile& tile, Attempt attempt, Pipeline& pipeline) {
    Forward pass(call, tile, attempt, pipeline);
    pass.attend();
    return pass.store(tile);
  });
}

}  // namespace jax_na::attention::flash
