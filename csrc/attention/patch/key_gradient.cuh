// The second backward pass: each warp takes a patch of 16 keys through the queries that see them,
// so dK and dV need no atomics.
#include "attention/patch/warp.cuh"

namespace jax_na::attention::patch {

template <bool kCareful>
class KeyPass {
  using T = Element;
  enum Vector { kKey, kValue, kVectors };

 public:
  using W = Warp<kVectors>;

  __device__ __forceinline__ KeyPass(W& warp, Attempt, const KeyGradientArrays& arrays)
      : w_(warp), arrays_(arrays), members_(warp.inputs.heads / warp.inputs.kv_heads) {
    if (!kVisitsMove) w_.go_to({}, query_head(Stage{}));
  }

  __device__ __forceinline__ void run(uint32_t wanted) { run_items<kCareful>(w_, wanted, *this); }

  __device__ __forceinline__ Stage next(const Stage& stage) const {
    return w_.job.next(stage, members_);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = w_.inputs;
    if (stage.opens_item()) {
      const RowTokens rows = w_.rows_to_read(stage.item);
      w_.rows.fetch(kKey, in.key, w_.head, rows);
      w_.rows.fetch(kValue, in.value, w_.head, rows);
      const int half = lane_index() % 2;
      if (in.score.key_codes && (half ? rows.inside[1] : rows.inside[0]))
        touch(in.score.key_codes + (half ? rows.token[1] : rows.token[0]));
    }
    if (kTensorCopies || w_.is_outside(stage.item)) return;
    w_.follow_seams(stage.slab);
    const uint32_t head = query_head(stage);
    w_.slabs.template fetch<3>(0, w_.runs(), w_.extent(stage), buffer, in.query, arrays_.d_out,
                               head, arrays_.statistics + head * in.query_tokens);
  }

  __device__ __forceinline__ void settle(const Stage&, uint32_t) const { w_.share_copies(); }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.moves() || members_ > 1) w_.go_to(stage, query_head(stage));
    if (!stage.opens_item()) return;
    if constexpr (kPairs) w_.pairs.open_keys(w_.inputs.score, w_.job.rows(stage.item));
    w_.rows.load(kKey, keys_);
    w_.rows.load(kValue, values_);
    d_key_ = {};
    d_value_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    w_.template for_each_step<kVector <= 64 && !kHasSlots && !kCareful ? 2 : 1>(
        buffer, [&](int step, const StepColumns& columns, const Scores& bias) {
          backpropagate(stage, step, columns, bias);
        });
    if (!next(stage).opens_item()) return;
    RowTokens rows = w_.job.rows(stage.item);
    if (w_.inputs.score.key_codes) erase_hidden(rows);
    // A query whose logits are huge has made dK NaN too.
    w_.job.note(stage.item, screen(rows, kCareful ? Attempt::kCareful : Attempt::kFirst,
                                   [&](int half) { return looks_finite<kCareful>(d_key_, half); }));
    const float scale = w_.score.scale();
    store_rows<T>(d_key_, {scale, scale}, arrays_.d_key, w_.head, rows);
    const float kept = kDrops ? w_.inputs.score.dropout.kept_factor : 1;
    store_rows<T>(d_value_, {kept, kept}, arrays_.d_value, w_.head, rows);
  }

 private:
  __device__ __forceinline__ int query_head(const Stage& stage) const {
    return w_.head * members_ + stage.member;
  }

  __device__ __forceinline__ void backpropagate(const Stage& stage, int step,
                                                const StepColumns& columns, const Scores& bias) {
    const ScoreInputs& in = w_.inputs.score;
    StepTerms terms = {bias};
    Scores shifted = bias, weights = {}, gradient = {};
    QueryStatistics of_column[2][2] = {};
    if constexpr (kPairs) {
      read_statistics(of_column, step, columns, terms);
    } else {
      subtract_statistics(shifted, gradient, columns);
    }
    add_dot_products(weights, keys_, columns.for_products);
    add_dot_products(gradient, values_, columns.for_products + columns.to_second);
    apply_dropout(in, terms, gradient);
    add_slots(terms);
    const auto derivative = to_weights<kCareful>(
        w_.score, weights, terms.bias, kPairs ? terms.bias : shifted,
        [&](int n, int i) { return of_column[n][i % 2].shift; },
        [&](int n, int i) {
          if (!terms.is_visible(4 * n + i)) return ExactLse{};
          const int column = 16 * step + 8 * n + lane_index() % 4 * 2 + i % 2;
          const RowTokens query = {{w_.job.column_token(stage.item, stage.slab, column)}, {true}};
          return exact_lse(w_.inputs, query_head(stage), query, 0);
        });
    to_logit_gradients(gradient, weights, [&](int n, int i) { return -of_column[n][i % 2].delta; });
    derivative.apply(gradient);
    clear_hidden<kCareful>(gradient, terms.bias);
    zero_dropped(terms, weights);
    add_weighted(d_value_, round_to<T>(weights), columns.for_sums + columns.to_second);
    add_weighted(d_key_, round_to<T>(gradient), columns.for_sums);
  }

  // Statistics belong to columns here. A product with a row of -1 and 0 spreads them down the
  // fragment for one load, where reading them lane by lane would take four.
  __device__ __forceinline__ static void subtract_statistics(Scores& bias, Scores& gradient,
                                                             const StepColumns& columns) {
    uint32_t statistics[2];
    load_matrices(statistics, columns.tails);
    const bool has_shift = lane_index() % 4 < 2;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      // Times zero, a NaN in one half would reach the other's product.
      mma_tf32(bias.at[n], has_shift ? -1.f : 0.f, kCareful && !has_shift ? 0 : statistics[n]);
      mma_tf32(gradient.at[n], has_shift ? 0.f : -1.f, kCareful && has_shift ? 0 : statistics[n]);
    }
  }

  __device__ __forceinline__ void read_statistics(QueryStatistics (&of_column)[2][2], int step,
                                                  const StepColumns& columns,
                                                  StepTerms& terms) const {
    uint32_t origins[2][2], seeds[2][2];
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int n = column / 2, i = column % 2;
      float words[4];
      load_shared(words, of_own_column(columns.tails, n, i));
      of_column[n][i] = {words[0], 0, words[2], 0};
      origins[n][i] = __float_as_uint(words[1]), seeds[n][i] = __float_as_uint(words[3]);
    }
    w_.pairs.add_for_keys(w_.schedule, w_.inputs.score, step, origins, seeds, terms);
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
  run_attempts<KeyPass>(schedule, inputs, arrays);
}

}  // namespace jax_na::attention::patch
