// The forward pass: each warp attends from a patch of 16 queries to the keys of its footprint.
#include "attention/patch/additional.cuh"
#include "common/fixed_shift.cuh"

namespace jax_na::attention::patch {

// Which softmax a pass has. The second try is an exact one that stores only what has failed.
enum class Try { kExact, kUnshifted, kSecond };

// The items of a job in which this warp's patch has left the range of the unshifted softmax.
class Failures {
  static_assert(kMaxJobLength <= 32 * 32);

 public:
  __device__ __forceinline__ void add(int item) {
    if (lane_index() == item % 32) bits_ |= 1 << item / 32;
  }

  __device__ __forceinline__ bool has(int item) const {
    return __shfl_sync(kAllLanes, bits_, item % 32) >> item / 32 & 1;
  }

  // These two ask the whole block.
  __device__ __forceinline__ bool any() const { return __syncthreads_or(bits_); }
  __device__ __forceinline__ bool any_in(int item) const { return __syncthreads_or(has(item)); }

 private:
  uint32_t bits_ = 0;
};

template <typename V, Try kTry>
class ForwardPass {
  using T = typename V::Element;
  // Steps that share one rescaling of the output: as many as the registers hold.
  static constexpr int kChunk = !kTuned || kTry == Try::kSecond          ? 1
                                : kHasSlots                              ? 2
                                : kHasKeyCodes || kAdditional || kCapped ? 3
                                                                         : 4;

 public:
  using W = Warp<V, 1>;

  __device__ __forceinline__ ForwardPass(W& warp, const ForwardArrays& arrays, Failures& failures)
      : w_(warp),
        arrays_(arrays),
        failures_(failures),
        kv_head_(warp.head / (warp.inputs.heads / warp.inputs.kv_heads)),
        additional_(warp, kv_head_) {
    w_.go_to(0, w_.head);
  }

  __device__ __forceinline__ Stage next(const Stage& stage) const { return w_.job.next(stage); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    if (stage.opens_item()) {
      w_.fetch_queries(0, w_.job.rows(stage.item));
      additional_.fetch(stage.item);
    }
    w_.follow_seams(stage.slab);
    w_.fetch_keys(w_.inputs, stage, buffer, kv_head_, w_.runs());
  }

  __device__ __forceinline__ void settle(const Stage& stage, uint32_t buffer) {
    hidden_ = w_.settle_keys(stage, buffer);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.job.slabs > 1) w_.go_to(stage.slab, w_.head);
    if (!stage.opens_item()) return;
    w_.open_queries(stage.item);
    w_.rows.load(0, queries_);
    const OnlineSoftmax start =
        w_.score.start_softmax(w_.inputs.score, blockIdx.y * w_.inputs.heads + w_.head);
    if constexpr (kTry == Try::kUnshifted) {
      softmax_ = UnshiftedSoftmax::from(start);
    } else {
      softmax_ = start;
    }
    out_ = {};
    additional_.for_each(stage.item,
                         [this](int, const StepColumns& columns, const StepTerms& terms) {
                           Scores scores[1] = {};
                           add_dot_products(scores[0], queries_, columns.for_products);
                           w_.score.to_logits(scores[0], terms.bias);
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
    const RowTokens rows = w_.job.rows(stage.item);
    const float kept = w_.inputs.score.dropout.kept_factor;
    if (kDrops) out_.scale({kept, kept});
    if constexpr (kTry == Try::kUnshifted) {
      const auto fails = [&](int half) {
        return rows.inside[half] && !is_in_range<kDim>(softmax_.total(half), out_, half);
      };
      if (__any_sync(kAllLanes, fails(0) | fails(1))) failures_.add(stage.item);
    }
    if (kTry == Try::kSecond && !failures_.has(stage.item)) return;
    store_attention<T>(out_, softmax_, arrays_, w_.inputs.heads, w_.head, rows);
  }

 private:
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
    Scores scores[kSteps] = {};
    StepTerms terms[kSteps];
#pragma unroll
    for (int j = 0; j < kSteps; ++j) columns[j] = cursor.next();
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      terms[j] = w_.template terms<kMasks>(first_step + j, columns[j], w_.bias(first_step + j));
      add_dot_products(scores[j], queries_, columns[j].for_products);
    }
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      add_slots(terms[j]);
      w_.score.to_logits(scores[j], terms[j].bias);
    }
    add_values(scores, columns, terms);
  }

  template <int kSteps>
  __device__ __forceinline__ void add_values(Scores (&scores)[kSteps], const StepColumns* columns,
                                             const StepTerms* terms) {
    softmax_.weigh(scores, out_);
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      zero_dropped(terms[j], scores[j]);
      add_weighted(out_, round_to<T>(scores[j]), columns[j].for_sums + columns[j].to_second);
    }
  }

  template <int kMostSteps, bool kMasks>
  __device__ __forceinline__ void attend_to_rest(typename W::Cursor& cursor, int first_step) {
    if (w_.visit.steps - first_step == kMostSteps) {
      attend<kMostSteps, kMasks>(cursor, first_step);
    } else if constexpr (kMostSteps > 1) {
      attend_to_rest<kMostSteps - 1, kMasks>(cursor, first_step);
    }
  }

  W& w_;
  Hidden hidden_;
  const ForwardArrays& arrays_;
  Failures& failures_;
  const int kv_head_;
  const AdditionalSteps<W> additional_;
  RowOperand<T, kDim> queries_;
  std::conditional_t<kTry == Try::kUnshifted, UnshiftedSoftmax, OnlineSoftmax> softmax_;
  Accumulator<kDim> out_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_forward(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ ForwardArrays arrays) {
  __shared__ JobState state;
  // Masks leave many rows without a key, and a sum of zero would send each of those round again.
  constexpr bool kUnshifted = kCanFixShift<Element> && !(kHidesKeys || kHasSlots || kSegments);
  Warp<Variant, 1> warp(schedule, inputs, state, memory, inputs.heads);
  Failures failures;
  ForwardPass<Variant, kUnshifted ? Try::kUnshifted : Try::kExact> pass(warp, arrays, failures);
  run_stages(warp, warp.job.length, memory, Stage{}, pass);
  if (!kUnshifted || !failures.any()) return;
  ForwardPass<Variant, Try::kSecond> again(warp, arrays, failures);
  for (int first = 0, end = 0; first < warp.job.length; first = ++end) {
    while (end < warp.job.length && failures.any_in(end)) ++end;
    run_stages(warp, end, memory, Stage{first}, again);
  }
}

}  // namespace jax_na::attention::patch
