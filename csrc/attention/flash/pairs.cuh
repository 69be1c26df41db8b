// What a consumer warp does to its pairs in every pass: it applies the windows and the terms.
//
// The kernel's text has included the pipeline for its card, and has listed its Terms.
#pragma once

namespace jax_na::attention::flash {

using Scores = Accumulator<kWidth>;
using Weights = Operand<Element, kWidth>;
constexpr bool kModifies = Terms::kModifies, kBiased = Terms::kAddsBias || kModifies;

// The derivative of the step from products to logits: the soft cap, and then a score function.
struct Chain {
  Derivative<Element, kWidth> cap;
  Modified function;

  // Takes gradients back to the logits that the biases were added to.
  __device__ __forceinline__ void through_function(Scores& x) const {
    if (kModifies)
      x.for_each([&](float& entry, int n, int i) { entry *= function.slopes.at[n][i]; });
  }
};

class Pairs {
 public:
  __device__ __forceinline__ Pairs(const Call& call, const Tile& tile, Attempt attempt, int warp)
      : call_(call),
        tile_(tile),
        warp_(warp),
        is_careful(attempt != Attempt::kFirst),
        score(call.inputs.score, strip(0).copy(),
              kRowsAreKeys ? tile.head * call.schedule.members.by : tile.head,
              scale_of_cache(kKey)) {
    for_each_strip([&](int s) {
      const Strip own = strip(s);
      terms_[s].open(own);
#pragma unroll
      for (int i = 2 * kFirstAxis; i < 2 * kAxes; ++i) {
        const int row = min(own.row(i % 2), call.schedule.tile_rows - 1), a = i / 2;
        windows_[s][i % 2][a] =
            tile.window(call, a, own.item(), coordinate(call.schedule, &AxisPlan::tile, row, a));
      }
    });
  }

  __device__ __forceinline__ Strip strip(int s) const {
    return {call_, tile_, uint32_t(warp_ * kStrips + s)};
  }

  // The address of this warp's columns of an array.
  __device__ __forceinline__ uint32_t columns(const Stage& stage, int array) const {
    return stage.columns(array, strip(0).item());
  }

  // Works out which pairs of the stage's box are visible.
  __device__ __forceinline__ void find_visible(const Stage& stage) {
    hides_ = false;
    for_each_strip([&](int s) { visible_[s] = {}; });
    // Some passes go through a box even if the masks leave this group nothing of it.
    constexpr uint32_t kEmpty = kHasOccupancy && (kOverlaps || Terms::kCollects) ? Box::kMisses : 0;
    if (stage.note & (Box::kCuts | kEmpty)) {
      uint32_t all = PairSet::kAll;
      for_each_strip([&](int s) {
        keep_to_windows(s, stage);
        for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
          term.hide(staged, block, visible_[s]);
        });
        if (stage.note & kEmpty) visible_[s] = {{0, 0}};
        all &= visible_[s].bits[0] & visible_[s].bits[1];
      });
      hides_ = __any_sync(kAllLanes, all != PairSet::kAll);
    }
    if (kBiased && !kModifies && __builtin_expect(is_careful, false)) hide_infinite_bias(stage);
  }

  // Works out which pairs of the stage's box dropout keeps.
  __device__ __forceinline__ void find_kept(const Stage& stage) {
    for_each_strip([&](int s) {
      kept_[s] = {};
      for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
        term.drop(staged, block, kept_[s]);
      });
    });
  }

  // These two are the same in the whole warp.
  __device__ __forceinline__ bool hides() const { return hides_; }

  __device__ __forceinline__ bool sees_any(const Stage& stage) const {
    constexpr uint32_t kOfPart = kWidth == 16 ? 0x0303 : 0x01010101u * ((1 << kWidth / 16) - 1);
    uint32_t any = 0;
    for_each_strip([&](int s) { any |= visible(s, stage).bits[0] | visible(s, stage).bits[1]; });
    return !hides_ || __any_sync(kAllLanes, any & kOfPart);
  }

  __device__ __forceinline__ PairSet visible(int s, const Stage& stage) const {
    return visible_[s].from(stage.first);
  }

  __device__ __forceinline__ void hide(Strips<Scores>& x, const Stage& stage, float fill) const {
    if (!hides_) return;
    // Without the pin, weights that are later read as integers cost three instructions each.
    for_each_strip([&](int s) { visible(s, stage).fill_others(x[s], fill), jax_na::pin(x[s]); });
  }

  // Zeroes the dropped entries. The others still lack kept_factor().
  __device__ __forceinline__ void drop(int s, Scores& x, const Stage& stage) const {
    if (Terms::kDrops) kept_[s].from(stage.first).fill_others(x, 0);
  }

  __device__ __forceinline__ Weights round_and_drop(int s, const Scores& x,
                                                    const Stage& stage) const {
    Weights rounded = round_to<Element>(x);
    if (Terms::kDrops) kept_[s].from(stage.first).zero_others(rounded);
    return rounded;
  }

  __device__ __forceinline__ float kept_factor() const {
    return Terms::kDrops ? call_.inputs.score.dropout.kept_factor : 1;
  }

  // What the stored keys or values are to be multiplied by.
  __device__ __forceinline__ float scale_of_cache(int array) const {
    const Planes& scales = call_.schedule.step.scales[array];
    if (!kIsStep || !scales.data) return 1;
    return __ldg(entry_of<float>(scales, 0, quotient(tile_.head, call_.schedule.members), 0, 0));
  }

  __device__ __forceinline__ auto bias(int s, const Stage& stage, int source = 0) const {
    return terms_[s].bias(stage.extras().terms, block(s, stage), stage.first, source);
  }

  // Calls act(term, what it has staged, block) for each term.
  template <typename Action>
  __device__ __forceinline__ void for_each_term(int s, const Stage& stage, Action act) {
    terms_[s].for_each(stage.extras().terms,
                       [&](auto& term, auto& staged) { act(term, staged, block(s, stage)); });
  }

  __device__ __forceinline__ void modify(int s, const Stage& stage, Scores& logits,
                                         Modified& modified) {
    for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
      term.modify(staged, block, stage.first, logits, modified);
    });
  }

  // A hidden NaN cannot reach the terms' sums, so later attempts leave those alone.
  __device__ __forceinline__ bool adds_to_sums() const { return !is_careful && slice_index() == 0; }

  // Gives the terms the gradients of the final logits.
  __device__ __forceinline__ void accumulate(const Stage& stage, const Strips<Chain>& chain,
                                             Strips<Scores>& gradient) {
    if (!Terms::kSums || !adds_to_sums()) return;
    hide(gradient, stage, 0);
    for_each_strip([&](int s) {
      for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
        term.accumulate(staged, block, stage.first, chain[s].function, gradient[s]);
      });
    });
  }

  __device__ __forceinline__ void close() {
    if (Terms::kSums && adds_to_sums()) for_each_strip([&](int s) { terms_[s].close(strip(s)); });
  }

  // Turns products into the weights of the forward pass, hidden ones included. normalizer(n, i) is
  // that of the entry's query, and `has_huge` says whether any of the warp's has a huge part.
  template <bool kAdds = kBiased, typename Bias, typename OfEntry>
  __device__ __forceinline__ Chain to_weights(int s, const Stage& stage, Scores& x, Bias bias,
                                              OfEntry normalizer, bool has_huge) {
    Chain chain;
    chain.cap = score.bound(x);
    if (kAdds) score.to_natural_logits(x, bias);
    modify(s, stage, x, chain.function);
    if (kModifies && hides_) visible(s, stage).fill_others(chain.function.slopes, 0);
    float factor = kAdds ? kLog2E : score.factor();
    if (__builtin_expect(has_huge, false)) {
      if (!kAdds) score.to_natural_logits(x, NoBias{});
      x.for_each([&](float& y, int n, int i) { y = __fsub_rn(y, normalizer(n, i).huge); });
      jax_na::pin(x);
      factor = kLog2E;
    }
    x.for_each(
        [&](float& y, int n, int i) { y = fast_exp2(fmaf(y, factor, -normalizer(n, i).shift)); });
    return chain;
  }

  // Reads the normalizers of rows that are queries, and tells whether one has a huge part.
  __device__ __forceinline__ bool read_normalizers(Strips<Normalizer[2]>& to) const {
    const Inputs& inputs = call_.inputs;
    bool has_huge = false;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const RowTokens rows = strip(i / 2).tokens();
      to[i / 2][i % 2].shift = shift_in_base_2<Element>(
          read_for(inputs, inputs.lse, tile_.head, rows, i % 2, -INFINITY));
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      Normalizer& own = to[i / 2][i % 2];
      own = Normalizer::of(inputs, own.shift,
                           strip(i / 2).tokens().token[i % 2] * inputs.heads + tile_.head);
      has_huge |= own.huge != 0;
    }
    return __any_sync(kAllLanes, has_huge);
  }

 private:
  __device__ __forceinline__ Block block(int s, const Stage& stage) const {
    return {strip(s), stage.extras().box, stage.note & Box::kCuts};
  }

  // A window is a product of ranges, so a row's bits are the AND of one word for each axis.
  __device__ __forceinline__ void keep_to_windows(int s, const Stage& stage) {
    if (kFirstAxis == 0 && !(stage.note & Box::kCuts & ~Box::kMasked)) return;
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) {
      // Most boxes of a 3D window are cut along several axes, whose loads then overlap.
      if (kFirstAxis > 0 && !(stage.note >> kAxes - 1 - a & 1)) continue;
      const int corner = stage.extras().box.corner[a];
      const auto before = [&](int column) {
        const int in_box = __vimin_s32_relu(column - corner, call_.schedule.axis[a].box.by);
        return mask_table()[a - kFirstAxis][in_box][lane_index() % 4];
      };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int2 window = windows_[s][half][a];
        visible_[s].bits[half] &= before(window.y) & ~before(window.x);
      }
    }
  }

  // A bias of -inf hides a pair, but adding it does not cancel a NaN.
  __device__ __forceinline__ void hide_infinite_bias(Stage stage) {
    hides_ = true;
#pragma unroll 1
    for (stage.first = 0; stage.first < kColumns; stage.first += kWidth) {
      for_each_strip([&](int s) {
        for_each_term(s, stage, [&](auto& term, auto& staged, const Block& block) {
          const auto own = term.bias(staged, block, stage.first, 0);
#pragma unroll
          for (int i = 0; i < kWidth / 2; ++i)
            visible_[s].remove(stage.first / 8 + i / 4, i % 4, own(i / 4, i % 4) == -INFINITY);
        });
      });
    }
  }

  const Call& call_;
  const Tile& tile_;
  const int warp_;
  Strips<Terms> terms_;
  Strips<int2[2][kAxes]> windows_;
  Strips<PairSet> visible_, kept_;
  bool hides_;

 public:
  const bool is_careful;
  const Score<Element, kCapped> score;
};

// The two dot products of a backward pass. The second gives the weights' gradients, if kHasSecond.
template <bool kHasSecond = true>
class Dots {
 public:
  __device__ __forceinline__ Dots(uint32_t rows, int warp)
      : first_(rows + tile_offset<kTileRows>(own_array()), warp), second_(rows, warp) {}

  __device__ __forceinline__ void start(Strips<Scores>& products, Strips<Scores>& gradient,
                                        const Pipeline& pipeline, const Pairs& pairs,
                                        const Stage& stage) const {
    if (kSharesDots) pipeline.wait_for_values(stage);
    first_.start_dots(products, pairs.columns(stage, own_array()), stage.first);
    if (kSharesDots || !kHasSecond) return;
    pipeline.wait_for_values(stage);
    second_.start_dots(gradient, pairs.columns(stage, 1), stage.first);
  }

  template <typename Own>
  __device__ __forceinline__ static void wait_for_first(Strips<Scores>& products,
                                                        Strips<Scores>& gradient, Own& pipeline) {
    pipeline.template wait<kHasSecond && !kSharesDots>();
    pin(products);
    if constexpr (kSharesDots) {
      const Scores own = products[0], other = pipeline.exchange(own);
      products[0].for_each([&](float& x, int n, int i) {
        x = own_array() ? other.at[n][i] : own.at[n][i];
        gradient[0].at[n][i] = own_array() ? own.at[n][i] : other.at[n][i];
      });
    }
  }

 private:
  __device__ __forceinline__ static int own_array() { return kSharesDots ? slice_index() : 0; }

  const Rows<0> first_;
  const Rows<1> second_;
};

// Calls start(stage), which starts the first products, and then finish(stage), for each kWidth
// columns of the stage in which this warp has work. On Hopper, the masks are found in between.
template <typename Start, typename Finish>
__device__ __forceinline__ void for_each_part(Stage stage, Pairs& pairs, Start start,
                                              Finish finish) {
  if (kHopper) start(stage);
  pairs.find_visible(stage);
  pairs.find_kept(stage);
  if (kHopper) return finish(stage);
  // The bias pass has registers of its own for each part.
#pragma unroll kSumsBias ? kColumns / kWidth : 1
  for (stage.first = 0; stage.first < kColumns; stage.first += kWidth) {
    if (Terms::kCollects || pairs.sees_any(stage)) start(stage), finish(stage);
  }
}

// Calls act(stage) for each stage of the tile in which this warp has work.
template <typename Action>
__device__ __forceinline__ void for_each_stage(Pipeline& pipeline, Action act) {
  Stage stage;
  do {
    stage = pipeline.wait_for_stage();
    if (stage.has_work()) act(stage);
    pipeline.finish(stage);
  } while (!stage.is_last());
}

template <typename Start, typename Finish>
__device__ __forceinline__ void for_each_part(Pipeline& pipeline, Pairs& pairs, Start start,
                                              Finish finish) {
  for_each_stage(pipeline, [&](const Stage& stage) { for_each_part(stage, pairs, start, finish); });
}

}  // namespace jax_na::attention::flash
