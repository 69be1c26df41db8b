// The tangent pass: the tangents of the output and the log-sum-exp, both of which are known.
#include "attention/patch/additional.cuh"
#include "attention/tangent_sums.cuh"

namespace jax_na::attention::patch {

template <bool kCareful>
class TangentPass {
  using T = Element;
  enum Vector { kQuery, kTangent, kVectors };

 public:
  using W = Warp<kVectors>;

  __device__ __forceinline__ TangentPass(W& warp, Attempt, const TangentArrays& arrays)
      : w_(warp),
        arrays_(arrays),
        kv_head_(warp.head / (warp.inputs.heads / warp.inputs.kv_heads)),
        additional_(warp, kv_head_, &arrays.given.additional) {
    if (!kVisitsMove) go_to({});
  }

  __device__ __forceinline__ void run(uint32_t wanted) { run_items<kCareful>(w_, wanted, *this); }

  __device__ __forceinline__ Stage next(const Stage& stage) const { return w_.job.next(stage); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    if (stage.opens_item()) {
      fetch_rows(stage.item);
      additional_.fetch(stage.item);
    }
    w_.follow_seams(stage.slab);
    w_.fetch_keys(w_.inputs, stage, buffer, kv_head_, w_.runs());
    w_.fetch_keys(arrays_.given, stage, buffer + tangents_at(), kv_head_, w_.runs());
  }

  __device__ __forceinline__ void settle(const Stage& stage, uint32_t buffer) {
    if (kHidesKeys) w_.settle_keys(stage, buffer + tangents_at());
    hidden_ = w_.settle_keys(stage, buffer);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.moves()) go_to(stage);
    if (!stage.opens_item()) return;
    w_.open_queries(item_ = stage.item);
    w_.rows.load(kQuery, queries_);
    w_.rows.load(kTangent, t_queries_);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      w_.job.note(item_,
                  shifts_.set(half, __uint_as_float(load_shared_word(w_.rows.statistics(half)))));
    sum_ = {};
    sums_ = {};
    if (!additional_keys_wait()) add_additional(stage.item);
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    if (hidden_ != Hidden::kAll) {
      Scores ahead = t_bias(0);
      w_.template for_each_step<kTuned && !kPairs && !kCareful ? 2 : 1>(
          buffer, [&](int step, const StepColumns& columns, const Scores& bias) {
            const Scores now = ahead;
            ahead = t_bias(min(step + 1, w_.visit.steps - 1));
            StepTerms terms = w_.terms(step, columns, bias);
            add_step<true>(columns, tangents_at(), terms, now);
          });
    }
    if (!next(stage).opens_item()) return;
    if (additional_keys_wait()) add_additional(stage.item);
    RowTokens rows = w_.job.rows(stage.item);
    w_.job.note(stage.item, screen(rows, kCareful ? Attempt::kCareful : Attempt::kFirst,
                                   [&](int half) { return looks_finite<kCareful>(sum_, half); }));
    sums_.store(sum_, shifts_.of, w_.inputs, arrays_, blockIdx.y, w_.head, rows);
  }

 private:
  // A few additional keys would give the sums a poor center, so they come after the window. Keys of
  // several chunks cannot, because the next item's take one of their buffers.
  __device__ __forceinline__ bool additional_keys_wait() const {
    return w_.schedule.plan.additional_chunks == 1;
  }

  __device__ __forceinline__ void add_additional(int item) {
    additional_.for_each(item, [this](int, const StepColumns& columns, StepTerms& terms) {
      add_step<false>(columns, additional_.tangents_at(), terms, {});
    });
  }

  // Bytes from a key of a slab to its tangent.
  __device__ __forceinline__ uint32_t tangents_at() const { return w_.schedule.plan.slab_bytes; }

  template <typename Bias = Variant::Bias>
  __device__ __forceinline__ void go_to(const Stage& stage) {
    w_.go_to(stage, w_.head);
    if constexpr (kStencils) {
      const int head = gridDim.y * w_.inputs.heads + w_.head;  // after all of the rpb's own
      t_bias_ = Bias(stencil_terms(w_.schedule, head, w_.job.stencil(stage)));
    } else {
      t_bias_ = Bias(w_.visit.bias);
    }
  }

  // Like a bias, it is in base 2 and -inf outside the window.
  __device__ __forceinline__ Scores t_bias(int step) const {
    const float* rpb = arrays_.given.rpb;
    return rpb ? t_bias_.read(w_.schedule, rpb, step) : Scores{};
  }

  __device__ __forceinline__ void fetch_rows(int item) const {
    w_.fetch_queries(kQuery, item);
    w_.rows.fetch(kTangent, arrays_.given.query, w_.head, w_.rows_to_read(item));
    const RowTokens rows = w_.job.rows(item);
    const int half = lane_index() % 2;
    const uint32_t token = half ? rows.token[1] : rows.token[0];
    const bool inside = half ? rows.inside[1] : rows.inside[0];
    if (lane_index() % 4 < 2) {
      copy_async(w_.rows.statistics(half), w_.inputs.lse + (token * w_.inputs.heads + w_.head),
                 inside);
    } else if (inside) {
      const uint32_t unit = unit_index(arrays_.out, token, w_.head, 0);
      touch(arrays_.out.data + unit);
      if (arrays_.remainder.data) touch(arrays_.remainder.data + unit);
    }
  }

  template <bool kInWindow>
  __device__ __forceinline__ void add_step(const StepColumns& columns, uint32_t tangents_at,
                                           StepTerms& terms, const Scores& t_bias) {
    Scores weights = {}, changes = {};
    add_dot_products(weights, queries_, columns.for_products);
    add_dot_products(changes, t_queries_, columns.for_products);
    add_dot_products(changes, queries_, columns.for_products + tangents_at);
    if constexpr (kInWindow) add_slots(terms);
    const auto derivative = shifts_.to_weights(w_, item_, weights, terms.bias);
    w_.score.to_tangents(changes, derivative, [&](int n, int i) { return kLn2 * t_bias.at[n][i]; });
    sums_.weigh(changes, weights);
    sums_.add(round_to<T>(changes));
    if constexpr (kPairs) {
      apply_dropout(w_.inputs.score, terms, weights);
      apply_dropout(w_.inputs.score, terms, changes);
    }
    const uint32_t values = columns.for_sums + columns.to_second;
    add_weighted(sum_, round_to<T>(weights), values + tangents_at);
    add_weighted(sum_, round_to<T>(changes), values);
  }

  W& w_;
  Hidden hidden_;
  const TangentArrays& arrays_;
  const int kv_head_;
  const AdditionalSteps<W> additional_;
  Variant::Bias t_bias_;
  RowOperand<T, kDim> queries_, t_queries_;
  QueryShifts<kCareful> shifts_;
  int item_;
  TangentSums<T> sums_;
  Accumulator<kDim> sum_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_tangent(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ TangentArrays arrays) {
  run_attempts<TangentPass>(schedule, inputs, arrays);
}

}  // namespace jax_na::attention::patch
