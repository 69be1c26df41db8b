// The forward pass: each warp attends from a patch of 16 queries to the keys of its footprint.
#include "attention/patch/additional.cuh"

namespace jax_na::attention::patch {

// In bfloat16 the softmax needs no running maximum. But masks leave many rows without a key, and a
// sum of zero would send each of those to another attempt.
constexpr bool kUnshifted =
    std::is_same_v<Element, Bfloat16> && !(kHidesKeys || kHasSlots || kBakesSlots);

template <bool kCareful>
class ForwardPass {
  using T = Element;
  // Steps that share one rescaling of the output: as many as the registers hold. A spill is read
  // back behind the next slab's copies, and costs far more than a step less.
  static constexpr int kMostSteps =
      4 - (kHasKeyCodes || kAdditional || kCapped) - (!kUnshifted && sizeof(T) == 2);
  static constexpr int kChunk = !kTuned || (kCareful && kUnshifted) ? 1
                                : kHasSlots                         ? 2
                                                                    : kMostSteps;

 public:
  using W = Warp<1>;

  __device__ __forceinline__ ForwardPass(W& warp, Attempt attempt, const ForwardArrays& arrays)
      : w_(warp),
        arrays_(arrays),
        attempt_(attempt),
        kv_head_(warp.head / (warp.inputs.heads / warp.inputs.kv_heads)),
        additional_(warp, kv_head_) {
    if (!kVisitsMove) w_.go_to({}, w_.head);
  }

  __device__ __forceinline__ void run(uint32_t wanted) { run_items<kCareful>(w_, wanted, *this); }

  __device__ __forceinline__ Stage next(const Stage& stage) const { return w_.job.next(stage); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    if (stage.opens_item()) {
      w_.fetch_queries(0, stage.item);
      additional_.fetch(stage.item);
    }
    w_.follow_seams(stage.slab);
    w_.fetch_keys(w_.inputs, stage, buffer, kv_head_, w_.runs());
  }

  __device__ __forceinline__ void settle(const Stage& stage, uint32_t buffer) {
    hidden_ = w_.settle_keys(stage, buffer);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.moves()) w_.go_to(stage, w_.head);
    if (!stage.opens_item()) return;
    w_.open_queries(stage.item);
    w_.rows.load(0, queries_);
    const float sink = read_sink(w_.inputs, blockIdx.y, w_.head);
    softmax_ = {};
    softmax_.start_with(is_exact() ? sink : add_in_base_2(0, sink));
    if (!has_shift()) {
      const float share = softmax_.sum[0] * fast_exp2(softmax_.top[0]);
      softmax_ = {{0, 0}, {share, share}};
      rounded_sum_[0] = rounded_sum_[2] = 4 * share, rounded_sum_[1] = rounded_sum_[3] = 0;
    }
    out_ = {};
    additional_.for_each(stage.item,
                         [this](int, const StepColumns& columns, const StepTerms& terms) {
                           Scores scores = {};
                           add_dot_products(scores, queries_, columns.for_products);
                           to_logits(scores, terms);
                           add_values(scores, &columns, &terms);
                         });
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    if (kHidesKeys && !kPairs && hidden_ == Hidden::kSome) {
      attend_to_slab<true>(buffer);
    } else if (hidden_ != Hidden::kAll) {
      attend_to_slab<false>(buffer);
    }
    if (!next(stage).opens_item()) return;
    RowTokens rows = w_.job.rows(stage.item);
    const float total[2] = {has_shift() ? softmax_.total(0) : rounded_sum_[0],
                            has_shift() ? softmax_.total(1) : rounded_sum_[2]};
    const float unit = is_exact() ? 1 : kLn2;
    w_.job.note(stage.item, screen(rows, attempt_, [&](int half) -> bool {
                  if (kSized && total[half] == 0 && !w_.rows_to_read(stage.item).inside[half])
                    return is_finite<kDim>(out_, half);
                  // Below this range, too many weights would have been flushed to zero.
                  if (!has_shift())
                    return is_finite<kDim>(out_, half) & total[half] > 0x1p-60f &
                           total[half] < 0x1p120f;
                  return looks_finite<kCareful>(out_, half) &
                         (is_exact() | total[half] == 0 | !is_huge<T>(softmax_.top[half] * unit));
                }));
    // Without the LSE, the compiler drops the sums of the unrounded weights.
    store_attention<T>(out_, total, kDrops ? w_.inputs.score.dropout.kept_factor : 1, softmax_,
                       unit, kGivesOnlyOutput ? ForwardArrays{arrays_.out} : arrays_,
                       w_.inputs.heads, w_.head, rows);
  }

 private:
  // The exact attempt has natural logits, and the others have theirs in base 2.
  __device__ __forceinline__ bool is_exact() const {
    return kCareful && attempt_ == Attempt::kExact;
  }

  __device__ __forceinline__ bool has_shift() const { return !kUnshifted || is_exact(); }

  __device__ __forceinline__ void to_logits(Scores& x, const StepTerms& terms) const {
    clear_hidden<kCareful>(x, terms.bias);
    w_.score.bound(x);
    if (is_exact()) return to_natural_logits(w_.score, x, terms.bias);
    w_.score.to_logits_in_base_2(x, terms.bias);
  }

  template <bool kMasks>
  __device__ __forceinline__ void attend_to_slab(uint32_t buffer) {
    typename W::Cursor cursor(w_.schedule.plan, w_.visit, buffer);
    int step = 0;
    for (; step + kChunk <= w_.visit.steps; step += kChunk) attend<kChunk, kMasks>(cursor, step);
    if constexpr (kChunk > 1) attend_to_rest<kChunk - 1, kMasks>(cursor, step);
  }

  template <int kSteps, bool kMasks>
  __device__ __forceinline__ void attend(typename W::Cursor& cursor, int first_step) {
    StepColumns columns[kSteps];
    Accumulator<16 * kSteps> scores = {};
    StepTerms terms[kSteps];
#pragma unroll
    for (int j = 0; j < kSteps; ++j) columns[j] = cursor.next();
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      terms[j] = w_.template terms<kMasks>(first_step + j, columns[j], w_.bias(first_step + j));
      add_dot_products(part_of<16>(scores, 16 * j), queries_, columns[j].for_products);
    }
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      add_slots(terms[j]);
      to_logits(part_of<16>(scores, 16 * j), terms[j]);
    }
    add_values(scores, columns, terms);
  }

  template <int kColumns>
  __device__ __forceinline__ void add_values(Accumulator<kColumns>& scores,
                                             const StepColumns* columns, const StepTerms* terms) {
    constexpr uint32_t kOnes = 0x3f803f80;
    const float factor = is_exact() ? kLog2E : 1;
    if (has_shift()) {
      float shrink[2];
      softmax_.update_maximum(scores, factor, shrink, [](int) { return true; });
      out_.scale(shrink);
      subtract(scores, softmax_.top);
    }
    is_exact() ? softmax_.weigh(scores, factor, {0, 0}) : softmax_.weigh(scores);
#pragma unroll
    for (int j = 0; j < kColumns / 16; ++j) {
      Scores& weights = part_of<16>(scores, 16 * j);
      if (kUnshifted) mma<Bfloat16>(rounded_sum_, round_to<Bfloat16>(weights).at[0], kOnes, kOnes);
      zero_dropped(terms[j], weights);
      add_weighted(out_, round_to<T>(weights), columns[j].for_sums + columns[j].to_second);
    }
  }

  template <int kSteps, bool kMasks>
  __device__ __forceinline__ void attend_to_rest(typename W::Cursor& cursor, int first_step) {
    if (w_.visit.steps - first_step == kSteps) {
      attend<kSteps, kMasks>(cursor, first_step);
    } else if constexpr (kSteps > 1) {
      attend_to_rest<kSteps - 1, kMasks>(cursor, first_step);
    }
  }

  W& w_;
  Hidden hidden_;
  const ForwardArrays& arrays_;
  const Attempt attempt_;
  const int kv_head_;
  const AdditionalSteps<W> additional_;
  RowOperand<T, kDim> queries_;
  Softmax softmax_;
  // Without a shift, the output is divided by the sum of the rounded weights. Their errors then
  // cancel where one key has all the weight, as they do beside a shift that makes its weight 1.
  float rounded_sum_[4];
  Accumulator<kDim> out_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_forward(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ ForwardArrays arrays) {
  run_attempts<ForwardPass, true>(schedule, inputs, arrays);
}

}  // namespace jax_na::attention::patch
