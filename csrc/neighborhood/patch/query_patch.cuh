// A warp's patch of queries in the backward pass: recomputes its weights and accumulates dQ.
#pragma once

#include <cmath>

#include "neighborhood/patch/staging.cuh"

namespace jax_na::neighborhood::patch {

template <typename V>
class QueryPatch {
 protected:
  using T = typename V::Element;
  static constexpr int kDim = V::kDim;
  enum Vector { kQuery, kDOut, kOut, kVectors };

 public:
  using L = Layout<kDim, kVectors>;

  __device__ __forceinline__ QueryPatch(const Schedule& schedule, const Inputs& inputs,
                                        const QueryGradientArrays& arrays, const JobState& job,
                                        const void* memory, int head)
      : schedule_(schedule),
        inputs_(inputs),
        arrays_(arrays),
        job_(job),
        head_(head),
        kv_head_(head / (inputs.heads / inputs.kv_heads)),
        scale_(__ldg(inputs.scale) * kLog2E),
        rows_(schedule.plan, job),
        row_buffer_(schedule.plan, memory),
        visit_(schedule, inputs, job, Stage{}, head) {}

 protected:
  __device__ __forceinline__ void fetch_columns(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = inputs_;
    fetch_slab<T, kDim>(schedule_, job_, stage, buffer,
                        view_head<const T>(in.key, in.kv_heads, in.dim, kv_head_),
                        view_head<const T>(in.value, in.kv_heads, in.value_dim, kv_head_));
  }

  __device__ __forceinline__ void fetch_rows(int item) const {
    const Inputs& in = inputs_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(job_, item, half);
      const bool inside = rows_.inside(half);
      const auto fetch = [&](Vector vector, const void* array, int dim) {
        row_buffer_.fetch(vector, half, view_head<const T>(array, in.heads, dim, head_), token,
                          inside);
      };
      fetch(kQuery, in.query, in.dim);
      fetch(kDOut, arrays_.d_out, in.value_dim);
      fetch(kOut, arrays_.out, in.value_dim);
      // Two lanes of the row's four copy lse and d_lse.
      const int word = lane_index() % 4;
      const float* array = word && arrays_.d_lse ? arrays_.d_lse : arrays_.lse;
      if (word < 2) {
        copy_async<4>(row_buffer_.statistics(half) + 4 * word,
                      array + (int64_t{token} * in.heads + head_),
                      inside && (word == 0 || arrays_.d_lse));
      }
    }
  }

  __device__ __forceinline__ void load_rows() {
    Operand<T, kDim> out;
    row_buffer_.load(kQuery, queries_);
    row_buffer_.load(kDOut, d_out_);
    row_buffer_.load(kOut, out);
    dot_rows(delta_, d_out_, out);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 given = load_shared_pair(row_buffer_.statistics(half));
      // A row with no visible key has only -inf logits; any finite shift keeps its weights zero.
      const bool empty = given.x == -INFINITY;
      lse_[half] = empty ? 0 : given.x * kLog2E;
      delta_[half] = empty ? 0 : delta_[half] - given.y;
    }
  }

  // Adds one step's share to dQ and returns the gradient of its logits.
  __device__ __forceinline__ Scores backpropagate(uint32_t buffer, int step) {
    const uint32_t columns = visit_.columns(schedule_, buffer, step);
    const Scores bias = visit_.bias.read(schedule_, inputs_, step);
    Scores scores = {}, gradient;
#pragma unroll
    for (int i = 0; i < 8; ++i) gradient.at[i / 4][i % 4] = -delta_[i % 4 / 2];
    add_dot_products(scores, queries_, columns);
    add_dot_products(gradient, d_out_, columns + L::kVector);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float logit = fmaf(scores.at[i / 4][i % 4], scale_, bias.at[i / 4][i % 4]);
      gradient.at[i / 4][i % 4] *= fast_exp2(logit - lse_[i % 4 / 2]);
    }
    add_weighted(d_query_, round_to<T>(gradient), columns);
    return gradient;
  }

  __device__ __forceinline__ void store(int item) const {
    const auto d_query = view_head<T>(arrays_.d_query, inputs_.heads, inputs_.dim, head_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(job_, item, half);
      store_half(d_query_, half, scale_ * kLn2, d_query.at(token),
                 rows_.inside(half) ? d_query.dim : 0);
      if (rows_.inside(half) && lane_index() % 4 == 0) {
        const float lse = to_tf32(lse_[half]), delta = to_tf32(delta_[half]);
        arrays_.statistics[int64_t{head_} * inputs_.query_tokens + token] = {
            {lse, lse_[half] - lse}, {delta, delta_[half] - delta}};
      }
    }
  }

  const Schedule& schedule_;
  const Inputs& inputs_;
  const QueryGradientArrays& arrays_;
  const JobState& job_;
  const int head_, kv_head_;
  const float scale_;
  const LaneRows rows_;
  const RowBuffer<T, kDim, kVectors> row_buffer_;
  Visit<kDim, typename V::Bias> visit_;
  Operand<T, kDim> queries_, d_out_;
  float lse_[2], delta_[2];
  Accumulator<kDim> d_query_;
};

}  // namespace jax_na::neighborhood::patch
