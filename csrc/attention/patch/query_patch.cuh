// A warp's patch of queries in the backward pass: recomputes its weights and accumulates dQ.
#pragma once

#include "attention/patch/additional.cuh"
#include "attention/patch/mean_keys.cuh"

namespace jax_na::attention::patch {

template <bool kCareful>
class QueryPatch {
  using T = Element;
  enum Vector { kQuery, kDOut, kOut, kVectors };

 public:
  using W = Warp<kVectors>;

  __device__ __forceinline__ QueryPatch(W& warp, const QueryGradientArrays& arrays)
      : w_(warp),
        arrays_(arrays),
        kv_head_(warp.head / (warp.inputs.heads / warp.inputs.kv_heads)),
        additional_(warp, kv_head_) {}

  __device__ __forceinline__ void fetch_columns(const Stage& stage, uint32_t buffer,
                                                int runs) const {
    w_.fetch_keys(w_.inputs, stage, buffer, kv_head_, runs);
  }

  __device__ __forceinline__ void fetch_run(const Stage& stage, uint32_t buffer, int run) const {
    const Inputs& in = w_.inputs;
    w_.slabs.fetch(run, run + 1, w_.extent(stage), buffer, in.key, in.value, kv_head_);
  }

  // `again`: this block has stored the rows' statistics before, so the output is not needed.
  __device__ __forceinline__ void fetch_rows(int item, bool again = false) const {
    const RowTokens rows = w_.job.rows(item);
    w_.fetch_queries(kQuery, item);
    w_.rows.fetch(kDOut, arrays_.d_out, w_.head, w_.rows_to_read(item));
    const OwnRow own(rows);
    if (again) {
      copy_async(w_.rows.statistics(own.half), reinterpret_cast<const uint4*>(statistics(own)),
                 own.inside, own.word == 0);
      return;
    }
    additional_.fetch(item);
    w_.rows.fetch(kOut, arrays_.out, w_.head, w_.rows_to_read(item));
    if (has_remainder() && own.inside) {
      const Vectors& remainder = arrays_.remainder;
      touch(remainder.data +
            unit_index(remainder, own.token, w_.head, own.word * (remainder.head_units - 1)));
    }
    const float* array = own.word ? arrays_.d_lse : w_.inputs.lse;
    copy_async(w_.rows.statistics(own.half) + 4 * own.word,
               array + (own.token * w_.inputs.heads + w_.head), own.inside && array);
  }

  __device__ __forceinline__ void load_rows(int item, bool again = false) {
    w_.open_queries(item_ = item);
    w_.rows.load(kQuery, queries_);
    w_.rows.load(kDOut, d_out_);
    if (again) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float terms[4];
        load_shared(terms, w_.rows.statistics(half));
        shifts_.of[half] = terms[0], delta_[half] = terms[2];
      }
      return;
    }
    RowOperand<T, kDim> out;
    w_.rows.load(kOut, out);
    dot_rows(delta_, d_out_, out);
    if (has_remainder()) add_dots(delta_, d_out_, arrays_.remainder, w_.head, w_.job.rows(item));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 given = load_shared_pair(w_.rows.statistics(half));
      const float lse = __uint_as_float(given.x), d_lse = __uint_as_float(given.y);
      w_.job.note(item, shifts_.set(half, lse));
      delta_[half] = lse == -INFINITY ? 0 : delta_[half] - d_lse;
    }
  }

  // The whole block calls this after load_rows(), while the rows are still in their buffer.
  __device__ __forceinline__ void backpropagate_additional(int item) {
    additional_.for_each(item, [&](int first, const StepColumns& columns, StepTerms& terms) {
      StepGradients step = add_to_d_query<false>(kAdditionalKeys + first, columns, terms);
      if constexpr (sizeof(T) == 2) {
        if (!arrays_.d_additional) return;
        if constexpr (kPairs) apply_dropout(w_.inputs.score, terms, step.weights);
        store_additional_gradients(item, step);
      }
    });
  }

  // Adds one step's share to dQ. Returns the gradient of its logits, except in the rows for which
  // an earlier attempt has returned it.
  __device__ __forceinline__ Scores backpropagate(int slab, int step, const StepColumns& columns,
                                                  const Scores& bias) {
    StepTerms terms = w_.terms(step, columns, bias);
    Scores gradient =
        add_to_d_query<true>((slab << column_bits()) + 16 * step, columns, terms).of_logits;
    if constexpr (kHasSlots && !std::is_same_v<Slot, bool>) {
      using Stored = std::conditional_t<std::is_same_v<Slot, float>, float, T>;
      if (arrays_.d_slots) write_slots<Stored>(arrays_.d_slots, terms, gradient);
    }
    // A mask or an item's end may hide a NaN from every query.
    if (kHasSlots || kBakesSlots || w_.is_at_edge()) clear_hidden<true>(gradient, terms.bias);
    if (kCareful)
      gradient.for_each([&](float& x, int, int i) { x = isnan(shifts_.of[i / 2]) ? x : 0; });
    return gradient;
  }

  // Stores dQ and the statistics after the item's last slab, which is still in `buffer`.
  __device__ __forceinline__ void finish(const Stage& stage, uint32_t buffer) {
    RowTokens rows = w_.job.rows(stage.item);
    w_.job.note(stage.item,
                screen(rows, kCareful ? Attempt::kCareful : Attempt::kFirst,
                       [&](int half) { return looks_finite<kCareful>(d_query, half); }));
    if constexpr (kMeanKeys) {
      balance_rows(d_query, delta_, shifts_.of, sums, mean_key, w_.inputs, arrays_, blockIdx.y,
                   w_.head, rows);
    } else {
      balance_rows(d_query, delta_, shifts_.of, sums, kCapped, w_.inputs, arrays_, blockIdx.y,
                   w_.head, rows, [&](uint32_t column) { return locate(stage, buffer, column); });
    }
    const float scale = w_.score.scale();
    store_rows<T>(d_query, {scale, scale}, arrays_.d_query, w_.head, rows);
    store_statistics(rows);
  }

  __device__ __forceinline__ void store_statistics(const RowTokens& rows) const {
    const OwnRow own(rows);
    QueryStatistics found =
        to_statistics(own.half ? shifts_.of[1] : shifts_.of[0], own.half ? delta_[1] : delta_[0]);
    if (kPairs) {
      const auto& pairs = w_.pairs;
      found.rest_of_shift = __uint_as_float(own.half ? pairs.origin[1] : pairs.origin[0]);
      found.rest_of_delta = __uint_as_float(own.half ? pairs.seed[1] : pairs.seed[0]);
    }
    if (own.inside && own.word == 0) *statistics(own) = found;
  }

  __device__ __forceinline__ void clear() { d_query = {}, mean_key = {}, sums = {}; }

  Accumulator<kDim> d_query, mean_key;  // the latter only with kMeanKeys
  RowSums<T> sums;

 private:
  // In `sums`, a column's number has its slab above these bits, or else marks an additional key.
  __device__ __forceinline__ int column_bits() const {
    return 32 - __clz(16 * w_.schedule.plan.most_steps);
  }
  static constexpr uint32_t kAdditionalKeys = 1u << 31;

  // A load from global memory would wait behind the next stage's copies.
  __device__ __forceinline__ KeyPlace locate(const Stage& stage, uint32_t buffer,
                                             uint32_t column) const {
    if (kAdditional && column >= kAdditionalKeys)
      return {additional_.key(stage.item, column - kAdditionalKeys)};
    const int slab = column >> column_bits(), in_slab = column - (slab << column_bits());
    if (slab != stage.slab || arrays_.summaries)
      return place_in(w_.inputs.key, w_.job.column_token(stage.item, slab, in_slab), kv_head_);
    const typename W::Cursor cursor(w_.schedule.plan, w_.visit, buffer);
    return {&in_shared<uint4>(cursor.address_of(in_slab))};
  }

  // The additional keys' gradients are made before delta is corrected.
  __device__ __forceinline__ bool has_remainder() const {
    return sizeof(T) == 2 && (!kMeanKeys || kAdditional) && arrays_.remainder.data;
  }

  struct StepGradients {
    Scores weights, of_logits;
    Operand<T, 16> of_products;
  };

  template <bool kInWindow>
  __device__ __forceinline__ StepGradients add_to_d_query(uint32_t first_column,
                                                          const StepColumns& columns,
                                                          StepTerms& terms) {
    Scores scores = {}, gradient;
    // Dropout has to come before delta; without it, the product can start from delta.
#pragma unroll
    for (int i = 0; i < 8; ++i) gradient.at[i / 4][i % 4] = kPairs ? 0 : -delta_[i % 4 / 2];
    add_dot_products(scores, queries_, columns.for_products);
    add_dot_products(gradient, d_out_, columns.for_products + columns.to_second);
    if constexpr (kPairs) {
      apply_dropout(w_.inputs.score, terms, gradient);
      if constexpr (kInWindow) add_slots(terms);
    }
    const auto derivative = shifts_.to_weights(w_, item_, scores, terms.bias);
    clear_hidden<kCareful>(gradient, terms.bias);
    to_logit_gradients(gradient, scores,
                       [&](int, int i) { return kPairs ? -delta_[i / 2] : -0.f; });
    if constexpr (!kMeanKeys) sums.heavy.find_heaviest(scores, first_column);
    sums.add_saturated(scores, gradient, derivative);
    Scores of_products = gradient;
    derivative.apply(of_products);
    const Operand<T, 16> rounded = round_to<T>(of_products);
    if constexpr (kMeanKeys) {
      Scores of_keys = scores;
      derivative.apply(of_keys);
      add_weighted(d_query, rounded, mean_key, round_to<T>(of_keys), columns.for_sums);
    } else {
      add_weighted(d_query, rounded, columns.for_sums);
    }
    sums.add(rounded);
    return {scores, gradient, rounded};
  }

  // Transposed, the step's first 8 columns sum over the patch's queries: the upper half of a
  // fragment gets the values' gradients, and the lower half the keys'.
  __device__ __forceinline__ void store_additional_gradients(int item,
                                                             const StepGradients& step) const {
    const Operand<T, 16> weights = round_to<T>(step.weights);
    Operand<T, 16> for_values = {}, for_keys = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for_values.at[0][2 * half] = transpose_matrix(weights.at[0][half]);
      for_keys.at[0][2 * half + 1] = transpose_matrix(step.of_products.at[0][half]);
    }
    const Place place = w_.job.place(item);
    const uint32_t thread = additional_.thread();
    const int count = w_.inputs.additional.count, key = thread % 32 / 4;
    const uint32_t tile = place.batch * w_.schedule.plan.tiles + place.tile;
    const uint64_t patch = uint64_t{tile} * (blockDim.x / 32) + thread / 32;
    uint4* own = arrays_.d_additional + thread % 4 +
                 ((patch * w_.inputs.heads + w_.head) * 2 * count + key) * (kDim / 8);
#pragma unroll 1
    for (int piece = 0; piece < (kDim + 31) / 32; ++piece, own += 4) {
      Accumulator<32> sums = {};
      add_weighted(sums, for_values, w_.rows.address(kDOut) + 64 * piece);
      add_weighted(sums, for_keys, w_.rows.address(kQuery) + 64 * piece);
      const int units = key >= count ? 0 : kDim % 32 ? kDim / 8 - 4 * piece : 4;
      store_half<T>(sums, 0, 1, own, units);
      store_half<T>(sums, 1, w_.score.scale(), own + count * (kDim / 8), units);
    }
  }

  // For scalars, a quad's four lanes split up its two rows and two words of each. The lane is
  // opaque, or else the compiler keeps all of this from item to item, and spills it.
  struct OwnRow {
    __device__ __forceinline__ explicit OwnRow(const RowTokens& rows,
                                               uint32_t lane = opaque(lane_index()))
        : half(lane / 2 % 2),
          word(lane % 2),
          token(half ? rows.token[1] : rows.token[0]),
          inside(half ? rows.inside[1] : rows.inside[0]) {}

    int half, word;
    uint32_t token;
    bool inside;
  };

  __device__ __forceinline__ QueryStatistics* statistics(const OwnRow& row) const {
    return arrays_.statistics +
           (row.token + static_cast<uint32_t>(w_.head) * w_.inputs.query_tokens);
  }

  W& w_;
  const QueryGradientArrays& arrays_;
  const int kv_head_;
  const AdditionalSteps<W> additional_;
  RowOperand<T, kDim> queries_, d_out_;
  QueryShifts<kCareful> shifts_;
  float delta_[2];
  int item_;
};

}  // namespace jax_na::attention::patch
