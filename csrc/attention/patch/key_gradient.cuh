// The second backward pass: each warp takes a patch of 16 keys through the queries that see them,
// so dK and dV need no atomics.
#include "attention/patch/warp.cuh"

namespace jax_na::attention::patch {

template <typename V>
class KeyPass {
  using T = typename V::Element;
  enum Vector { kKey, kValue, kVectors };

 public:
  using W = Warp<V, kVectors>;

  __device__ __forceinline__ KeyPass(W& warp, const KeyGradientArrays& arrays)
      : w_(warp), arrays_(arrays), members_(warp.inputs.heads / warp.inputs.kv_heads) {
    w_.go_to(0, query_head(Stage{}));
  }

  __device__ __forceinline__ Stage next(const Stage& stage) const {
    return w_.job.next(stage, members_);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = w_.inputs;
    if (stage.opens_item()) {
      const RowTokens rows = w_.job.rows(stage.item);
      w_.rows.fetch(kKey, in.key, w_.head, rows);
      w_.rows.fetch(kValue, in.value, w_.head, rows);
      const int half = lane_index() % 2;
      if (in.score.key_codes && (half ? rows.inside[1] : rows.inside[0]))
        touch(in.score.key_codes + (half ? rows.token[1] : rows.token[0]));
    }
    if (kTensorCopies) return;
    w_.follow_seams(stage.slab);
    const uint32_t head = query_head(stage);
    w_.slabs.template fetch<3>(0, w_.runs(), w_.job.extent(stage), buffer, in.query, arrays_.d_out,
                               head, arrays_.statistics + head * in.query_tokens);
  }

  __device__ __forceinline__ void settle(const Stage&, uint32_t) const { w_.share_copies(); }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.job.slabs > 1 || members_ > 1) w_.go_to(stage.slab, query_head(stage));
    if (!stage.opens_item()) return;
    if constexpr (kPairs) w_.pairs.open_keys(w_.inputs.score, w_.job.rows(stage.item));
    w_.rows.load(kKey, keys_);
    w_.rows.load(kValue, values_);
    d_key_ = {};
    d_value_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    w_.template for_each_step<kVector <= 64 && !kHasSlots ? 2 : 1>(
        buffer, [this](int step, const StepColumns& columns, const Scores& bias) {
          if constexpr (kPairs) {
            backpropagate_with_extras(step, columns, bias);
          } else {
            backpropagate(columns, bias);
          }
        });
    if (!next(stage).opens_item()) return;
    const RowTokens rows = w_.job.rows(stage.item);
    if (w_.inputs.score.key_codes) erase_hidden(rows);
    const float scale = w_.score.scale();
    store_rows<T>(d_key_, {scale, scale}, arrays_.d_key, w_.head, rows);
    const float kept = kDrops ? w_.inputs.score.dropout.kept_factor : 1;
    store_rows<T>(d_value_, {kept, kept}, arrays_.d_value, w_.head, rows);
  }

 private:
  __device__ __forceinline__ int query_head(const Stage& stage) const {
    return w_.head * members_ + stage.member;
  }

  __device__ __forceinline__ void backpropagate(const StepColumns& columns, Scores shift) {
    Scores weights = {}, gradient = {};
    // Statistics belong to columns here. A product with a row of -1 and 0 spreads them down the
    // fragment for one load, where reading them lane by lane would take four.
    uint32_t statistics[2];
    load_matrices(statistics, columns.tails);
    const float take_lse = lane_index() % 4 < 2 ? -1.f : 0.f, take_delta = -1.f - take_lse;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      mma_tf32(shift.at[n], take_lse, statistics[n]);
      mma_tf32(gradient.at[n], take_delta, statistics[n]);
    }
    add_dot_products(weights, keys_, columns.for_products);
    add_dot_products(gradient, values_, columns.for_products + columns.to_second);
    const auto derivative = w_.score.to_logits(weights, shift);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& weight = weights.at[i / 4][i % 4];
      weight = fast_exp2(weight);
      gradient.at[i / 4][i % 4] *= weight;
    }
    derivative.apply(gradient);
    accumulate(columns, weights, gradient);
  }

  __device__ __forceinline__ void backpropagate_with_extras(int step, const StepColumns& columns,
                                                            const Scores& bias) {
    const ScoreInputs& in = w_.inputs.score;
    float lse[2][2], delta[2][2];
    uint32_t origins[2][2], seeds[2][2];
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int n = column / 2, i = column % 2;
      float words[4];
      load_shared(words, of_own_column(columns.tails, n, i));
      lse[n][i] = words[0];
      delta[n][i] = words[2];
      origins[n][i] = __float_as_uint(words[1]);
      seeds[n][i] = __float_as_uint(words[3]);
    }
    StepTerms terms = {bias};
    w_.pairs.add_for_keys(w_.schedule, in, step, origins, seeds, terms);
    Scores weights = {}, gradient = {};
    add_dot_products(weights, keys_, columns.for_products);
    add_dot_products(gradient, values_, columns.for_products + columns.to_second);
    apply_dropout(in, terms, gradient);
    add_slots(terms);
    const auto derivative = w_.score.to_logits(weights, terms.bias);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float &weight = weights.at[i / 4][i % 4], &change = gradient.at[i / 4][i % 4];
      weight = fast_exp2(weight - lse[i / 4][i % 2]);
      change = weight * (change - delta[i / 4][i % 2]);
    }
    derivative.apply(gradient);
    zero_dropped(terms, weights);
    accumulate(columns, weights, gradient);
  }

  __device__ __forceinline__ void accumulate(const StepColumns& columns, const Scores& weights,
                                             const Scores& gradient) {
    add_weighted(d_value_, round_to<T>(weights), columns.for_sums + columns.to_second);
    add_weighted(d_key_, round_to<T>(gradient), columns.for_sums);
  }

  // No row affects another, so hidden keys go through the steps like any other.
  __device__ __forceinline__ void erase_hidden(const RowTokens& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!is_hidden(w_.inputs.score, rows, half)) continue;
      d_key_.clear(half);
      d_value_.clear(half);
    }
  }

  W& w_;
  const KeyGradientArrays& arrays_;
  const int members_;
  RowOperand<T, kDim> keys_, values_;
  Accumulator<kDim> d_key_, d_value_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_key_gradient(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ KeyGradientArrays arrays) {
  __shared__ JobState state;
  KeyPass<Variant>::W warp(schedule, inputs, state, memory, inputs.kv_heads);
  KeyPass<Variant> pass(warp, arrays);
  run_stages(warp, warp.job.length, memory, Stage{}, pass);
}

}  // namespace jax_na::attention::patch
