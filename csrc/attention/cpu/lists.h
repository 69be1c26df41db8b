// Attention over lists of keys, in float32. A query's entries lie across the vector lanes.
//
// A backward job takes one key head of one batch item, so it can add to dK and dV as it goes.
#pragma once

#include "attention/cpu/score.h"
#include "attention/cpu/staging.h"

namespace jax_na::attention::cpu {
namespace {

class ListPasses {
 public:
  explicit ListPasses(const Call& call)
      : call_(call),
        lists_(call.lists),
        members_(call.query.heads / call.key.heads),
        scores_((lists_.length - 1) / (kChunk * kLanes) + 1),
        weights_((lists_.length - 1) / kLanes + 1),
        gradient_(weights_.size()),
        entries_(lists_.length) {}

  void run(int64_t job) {
    const Plan& plan = call_.plan;
    const int64_t part = job % plan.jobs, head = job / plan.jobs % call_.row_heads();
    const int64_t of_copy = int64_t{plan.batch} * lists_.queries;
    copy_ = job / plan.jobs / call_.row_heads();
    const int64_t begin = copy_ * of_copy + of_copy * part / plan.jobs;
    const int64_t end = copy_ * of_copy + of_copy * (part + 1) / plan.jobs;
    for (int64_t token = begin; token < end; ++token) {
      if (call_.pass == Pass::kForward) forward(token, head);
      for (int member = 0; call_.pass != Pass::kForward && member < members_; ++member)
        backward(token, head * members_ + member);
    }
  }

 private:
  struct Entry {
    int64_t key;
    uint32_t slot;
    float kept;  // what dropout multiplies its weight by
  };

  static float dot(const float* x, const float* y, int dim) {
    Floats sums = {};
    int i = 0;
    for (; i + kWidth <= dim; i += kWidth) sums += read<kWidth>(x + i) * read<kWidth>(y + i);
    Four fours[kWidth / 4];
    std::memcpy(fours, &sums, sizeof sums);
    for (int n = 1; n < kWidth / 4; ++n) fours[0] += fours[n];
    float sum = (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
    for (; i < dim; ++i) sum += x[i] * y[i];
    return sum;
  }

  static void add(float* to, float factor, const float* x, int dim) {
    int i = 0;
    for (; i + kWidth <= dim; i += kWidth)
      write<kWidth>(to + i, read<kWidth>(to + i) + factor * read<kWidth>(x + i));
    for (; i < dim; ++i) to[i] += factor * x[i];
  }

  static float& at(std::vector<Lanes>& x, int n) { return x[n / kLanes].at[n % kLanes]; }

  // Calls act(score, first, count) for the runs of Lanes that hold the visible entries.
  template <typename Action>
  void for_each_chunk(Action act) {
    for (int first = 0, end = (count_ + kLanes - 1) / kLanes; first < end; first += kChunk)
      act(scores_[first / kChunk], first, std::min(kChunk, end - first));
  }

  // Lists the visible entries, and finds their weights. Returns the maximum and the weights' sum.
  std::array<float, 2> weigh(int64_t token, int head) {
    const ScoreInputs& in = call_.score;
    const int64_t item = token / lists_.queries, row = token * call_.query.heads + head;
    const int32_t* list =
        lists_.neighbors + (lists_.is_shared ? token % lists_.queries : token) * lists_.length;
    const float* query = vector_at<float>(call_.query, token, head);
    count_ = 0;
    for (int n = 0; n < lists_.length; ++n) {
      const uint32_t slot = in.slots ? in.slot_origins[row] + n : 0;
      const float bias = slot < in.slot_count ? static_cast<const float*>(in.slots)[slot] : 0;
      if (list[n] < 0 || list[n] >= lists_.keys || bias == -INFINITY) continue;
      const int64_t key = item * lists_.keys + list[n];
      const bool drops =
          in.query_seeds && !keeps(in.query_seeds[row], in.key_codes[key], in.least_kept);
      at(weights_, count_) =
          dot(query, vector_at<float>(call_.key, key, head / members_), call_.key.dim);
      at(gradient_, count_) = bias;
      entries_[count_++] = {key, slot, drops ? 0 : in.kept_factor};
    }
    for (int n = count_; n % kLanes; ++n) at(weights_, n) = 0, at(gradient_, n) = -INFINITY;
    for_each_chunk([&](Score& score, int first, int count) {
      score.open(in, copy_, head);
      score.to_logits(&weights_[first], count, [&](int n, int part, Floats term) {
        return with_bias(term, load(gradient_[first + n], part));
      });
    });
    const auto [sink, of_sink] = Score::start_softmax(in, copy_ * call_.query.heads + head);
    float top = sink;
    for (int n = 0; n < count_; ++n) top = std::max(top, at(weights_, n));
    for (int n = 0; n * kLanes < count_; ++n) {
      for (int part = 0; part < kParts; ++part)
        store(weights_[n], part, exponential(load(weights_[n], part) - top));
    }
    float total = of_sink ? std::exp(sink - top) : 0;
    for (int n = 0; n < count_; ++n) total += at(weights_, n);
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int n = 0; n < count_; ++n) at(weights_, n) *= inverse;
    return {top, total};
  }

  void forward(int64_t token, int head) {
    const auto [top, total] = weigh(token, head);
    float* out = vector_at<float>(call_.out, token, head);
    std::fill_n(out, call_.out.dim, 0.f);
    for (int n = 0; n < count_; ++n) {
      const float* value = vector_at<float>(call_.value, entries_[n].key, head / members_);
      add(out, at(weights_, n) * entries_[n].kept, value, call_.out.dim);
    }
    const float rest = std::log(total), lse = top + rest;
    const int64_t row = token * call_.query.heads + head;
    if (call_.lse) call_.lse[row] = lse;
    if (call_.lse_remainder) call_.lse_remainder[row] = total == 0 ? 0 : top - lse + rest;
  }

  // The gradients start as zeros.
  void backward(int64_t token, int head) {
    weigh(token, head);
    const int kv_head = head / members_, dim = call_.key.dim, value_dim = call_.value.dim;
    const float* d_out = vector_at<float>(call_.d_out, token, head);
    float delta = call_.d_lse ? -call_.d_lse[token * call_.query.heads + head] : 0;
    for (int n = 0; n < count_; ++n) {
      const auto [key, slot, kept] = entries_[n];
      at(gradient_, n) = kept * dot(d_out, vector_at<float>(call_.value, key, kv_head), value_dim);
      delta += at(weights_, n) * at(gradient_, n);
      add(vector_at<float>(call_.d_value, key, kv_head), at(weights_, n) * kept, d_out, value_dim);
    }
    for (int n = 0; n < count_; ++n) {
      at(gradient_, n) = at(weights_, n) * (at(gradient_, n) - delta);
      if (call_.d_slots && entries_[n].slot < call_.score.slot_count)
        call_.d_slots[entries_[n].slot] = at(gradient_, n);
    }
    for_each_chunk([&](Score& score, int first, int count) {
      score.apply_derivative(&gradient_[first], count);
    });
    for (int n = 0; n < count_; ++n) {
      const float factor = at(gradient_, n) * scores_[0].scale();
      add(vector_at<float>(call_.d_query, token, head), factor,
          vector_at<float>(call_.key, entries_[n].key, kv_head), dim);
      add(vector_at<float>(call_.d_key, entries_[n].key, kv_head), factor,
          vector_at<float>(call_.query, token, head), dim);
    }
  }

  const Call& call_;
  const Lists& lists_;
  const int members_;  // query heads for each key head
  int64_t copy_ = 0;
  int count_ = 0;  // of the present query's visible entries
  std::vector<Score> scores_;
  std::vector<Lanes> weights_, gradient_;  // the second has the bias at first
  std::vector<Entry> entries_;
};

}  // namespace
}  // namespace jax_na::attention::cpu
