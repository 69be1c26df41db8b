// The three passes. A patch's 16 rows lie across the vector lanes and columns are broadcast, so
// the softmax never sums across lanes and every head size is as good as any other.
#pragma once

#include "attention/cpu/lists.h"
#include "attention/cpu/pairs.h"
#include "attention/cpu/row_sums.h"
#include "attention/cpu/rpb.h"
#include "attention/cpu/score.h"
#include "attention/cpu/staging.h"

namespace jax_na::attention::cpu {
namespace {

// One thread's buffers, and its work on one patch after another.
class Passes {
 public:
  explicit Passes(const Call& call)
      : call_(call),
        members_(call.query.heads / call.key.heads),
        pairs_(call),
        prefetcher_(call),
        patches_{Patch(call), Patch(call)},
        rows_(call.query.dim),
        row_values_(call.value.dim),
        sums_(call.query.dim),
        value_sums_(call.value.dim),
        columns_(call.query.dim, prefetcher_),
        column_values_(call.value.dim, prefetcher_) {
    const int tables = call.plan.heads * (call.pass == Pass::kKeyGradient ? members_ : 1);
    for (int i = 0; call.rpb && i < tables; ++i) rpbs_.emplace_back(call);
    for (int i = 0; call.d_rpb && i < tables; ++i) rpb_sums_.emplace_back(call);
  }

  // A job is a run of patches for some neighbouring heads, which share cache lines.
  void run(int64_t job) {
    const Plan& plan = call_.plan;
    const int64_t part = job % plan.jobs, first = job / plan.jobs * plan.heads;
    const int64_t copy = first / call_.row_heads();
    const int first_head = first % call_.row_heads();
    const int64_t first_rpb = first * (call_.query.heads / call_.row_heads());
    copy_ = copy;
    for (size_t i = 0; i < rpbs_.size(); ++i) rpbs_[i].spread(first_rpb + i);
    for (SpreadRpb& sums : rpb_sums_) sums.clear();

    const PatchOrder order(call_);
    const int64_t begin = order.start_of(copy, part), end = order.start_of(copy, part + 1);
    if (begin < end) patches_[begin % 2].move_to(order.patch(begin));
    for (int64_t n = begin; n < end; ++n) {
      patch_ = &patches_[n % 2];
      if (!call_.blocks.listed.data) patch_->list_chunks(first_head, chunks_);  // for all heads
      Patch& next = patches_[(n + 1) % 2];
      if (n + 1 < end) next.move_to(order.patch(n + 1)), prefetcher_.aim_at(next);
      for (int i = 0; i < plan.heads; ++i) {
        if (n + 1 < end) prefetcher_.queue(first_head + i);
        // A weight of zero does not cancel a hidden NaN. So a patch whose sums are not finite runs
        // again, and then keeps such values from the rows that do not see them.
        for (const bool is_retry : {false, true}) {
          is_retry_ = is_retry;
          run_pass(first_head + i, i);
          if (sums_.is_finite() && value_sums_.is_finite()) break;
        }
      }
    }
    for (size_t i = 0; i < rpb_sums_.size(); ++i) {
      const int64_t place = (first_rpb + i) * plan.jobs + part;
      rpb_sums_[i].collect(call_.partial_d_rpb + place * call_.rpb_size());
    }
  }

 private:
  // The QueryStatistics of a patch's rows.
  struct RowStatistics {
    Lanes lse, lse_remainder, delta;
  };

  // `index` counts the heads of the job.
  void run_pass(int head, int index) {
    score_.open(call_.score, copy_, call_.pass == Pass::kKeyGradient ? head * members_ : head);
    if (call_.unfused == Unfused::kProducts) return products(head);
    if (call_.unfused) return weighted_sum(head);
    if (call_.pass == Pass::kForward) return forward(head, index);
    if (call_.pass == Pass::kQueryGradient) return query_gradient(head, index);
    key_gradient(head, index * members_);
  }

  void forward(int head, int rpb) {
    rows_.fetch(call_.query, head, *patch_);
    value_sums_.clear();
    const auto start = Score::start_softmax(call_.score, copy_ * call_.query.heads + head);
    Lanes top, total, factor;
    std::fill_n(top.at, kLanes, start[0]);
    std::fill_n(total.at, kLanes, start[1]);
    for_each_chunk(head, [&](const Chunk& chunk) {
      fetch_keys(chunk, head);
      find_logits(chunk, head, rpb);
      for (int part = 0; part < kParts; ++part) {
        Floats high = load(top, part);
        for (int n = 0; n < chunk.count; ++n) {
          const Floats logit = load(weights_[n], part);
          high = logit > high ? logit : high;
        }
        const Floats shrink = exponential(load(top, part) - high);
        Floats sum = {};
        for (int n = 0; n < chunk.count; ++n) {
          const Floats weight = exponential(load(weights_[n], part) - high);
          store(weights_[n], part, weight);
          sum += weight;
        }
        store(top, part, high);
        store(total, part, load(total, part) * shrink + sum);
        store(factor, part, shrink);
      }
      value_sums_.scale(factor);
      pairs_.apply_dropout(chunk, weights_);
      add_weighted(value_sums_, column_values_, weights_, visible_);
    });
    for (int lane = 0; lane < kLanes; ++lane) {
      factor.at[lane] = total.at[lane] == 0 ? 0 : 1 / total.at[lane];
      if (!call_.lse || !patch_->has_row(lane)) continue;
      const float rest = std::log(total.at[lane]), lse = top.at[lane] + rest;
      call_.lse[row_index(lane, head)] = lse;
      if (call_.lse_remainder)
        call_.lse_remainder[row_index(lane, head)] =
            lse == -INFINITY ? 0 : top.at[lane] - lse + rest;
    }
    value_sums_.scale(factor);
    value_sums_.put(call_.out, head, *patch_);
    if (!call_.remainder.data) return;
    row_values_.fetch(call_.out, head, *patch_);
    std::fill_n(factor.at, kLanes, -1);
    value_sums_.add(row_values_, factor);
    value_sums_.put(call_.remainder, head, *patch_);
  }

  void query_gradient(int head, int rpb) {
    rows_.fetch(call_.query, head, *patch_);
    row_values_.fetch(call_.d_out, head, *patch_);
    const RowStatistics own = find_statistics(head);
    RowSums row_sums;
    sums_.clear();
    for_each_chunk(head, [&](const Chunk& chunk) {
      fetch_keys(chunk, head);
      find_logits(chunk, head, rpb);
      column_values_.dot(gradient_, row_values_.data());
      pairs_.apply_dropout(chunk, gradient_);
      for (int n = 0; n < chunk.count; ++n) {
        for (int part = 0; part < kParts; ++part)
          backpropagate(n, part, load(own.lse, part), load(own.lse_remainder, part),
                        load(own.delta, part));
      }
      row_sums.add(chunk, weights_, gradient_, score_);
      if (call_.d_slots && !chunk.is_additional)
        pairs_.store_slots(*patch_, chunk, head, gradient_);
      for (int n = 0; call_.d_rpb && !is_retry_ && !chunk.is_additional && n < chunk.count; ++n) {
        Lanes& sum = rpb_sums_[rpb][chunk.diagonal[n]];
        for (int part = 0; part < kParts; ++part)
          store(sum, part, load(sum, part) + load(gradient_[n], part));
      }
      score_.apply_derivative(gradient_, chunk.count);
      add_weighted(sums_, columns_, gradient_, visible_);
    });
    balance(head, row_sums, own);
    sums_.put(call_.d_query, head, *patch_, score_.scale());
  }

  // Corrects dQ and delta, or reports the sums, and stores the statistics for the key pass.
  void balance(int head, const RowSums& row_sums, const RowStatistics& own) {
    Lanes factor = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!patch_->has_row(lane)) continue;
      const int64_t row = row_index(lane, head);
      const RowSummary summary = row_sums.summary(lane);
      QueryStatistics& query = call_.statistics[row];
      query = {own.lse.at[lane], own.lse_remainder.at[lane], own.delta.at[lane]};
      const float of_sink =
          Score::sink_weight(call_.score, copy_ * call_.query.heads + head, query);
      float excess = 0;
      if (call_.summaries) {
        call_.summaries[row] = summary;
      } else if (row_sums.has_row(lane) && of_sink <= kHeavySink) {
        excess = summary.sum - of_sink * query.delta - (call_.d_lse ? call_.d_lse[row] : 0);
      }
      factor.at[lane] = excess * (summary.saturation - 1);
      query.delta += excess;
    }
    for (const Vectors* keys : {&call_.key, &call_.additional.key}) {
      if (!keys->data) continue;
      rows_.fetch(*keys, head / members_, RowSums::Keys{row_sums, keys != &call_.key});
      sums_.add(rows_, factor);
    }
  }

  void key_gradient(int kv_head, int first_rpb) {
    rows_.fetch(call_.key, kv_head, *patch_);
    row_values_.fetch(call_.value, kv_head, *patch_);
    sums_.clear();
    value_sums_.clear();
    for (int member = 0; member < members_; ++member) {
      const int head = kv_head * members_ + member;
      for_each_chunk(head, [&](const Chunk& chunk) {
        columns_.fetch(call_.query, head, chunk, is_retry_);
        column_values_.fetch(call_.d_out, head, chunk, is_retry_);
        QueryStatistics terms[kChunk];
        for (int n = 0; n < chunk.count; ++n)
          terms[n] = call_.statistics[chunk.token[n] * call_.query.heads + head];
        find_logits(chunk, head, first_rpb + member);
        column_values_.dot(gradient_, row_values_.data());
        pairs_.apply_dropout(chunk, gradient_);
        for (int n = 0; n < chunk.count; ++n) {
          for (int part = 0; part < kParts; ++part)
            backpropagate(n, part, all(terms[n].lse), all(terms[n].lse_remainder),
                          all(terms[n].delta));
        }
        if (call_.d_bias.data && !is_retry_)
          PairMatrix(call_.d_bias, call_, *patch_, head).add(chunk, gradient_);
        pairs_.apply_dropout(chunk, weights_);
        add_weighted(value_sums_, column_values_, weights_, visible_);
        score_.apply_derivative(gradient_, chunk.count);
        add_weighted(sums_, columns_, gradient_, visible_);
      });
    }
    sums_.put(call_.d_key, kv_head, *patch_, score_.scale());
    value_sums_.put(call_.d_value, kv_head, *patch_);
  }

  void products(int head) {
    rows_.fetch(call_.query, head, *patch_);
    Lanes scale;
    std::fill_n(scale.at, kLanes, score_.scale());
    rows_.scale(scale);
    for_each_chunk(head, [&](const Chunk& chunk) {
      columns_.fetch(call_.key, head / members_, chunk, is_retry_);
      columns_.dot(weights_, rows_.data());
      pairs_.store_slots(*patch_, chunk, head, weights_);
    });
  }

  void weighted_sum(int row_head) {
    const bool by_keys = call_.unfused == Unfused::kSumForKeys;
    sums_.clear();
    for (int member = 0; member < (by_keys ? members_ : 1); ++member) {
      const int head = by_keys ? row_head * members_ + member : row_head;
      for_each_chunk(head, [&](const Chunk& chunk) {
        columns_.fetch(by_keys ? call_.query : call_.key, by_keys ? head : head / members_, chunk,
                       is_retry_);
        pairs_.load_slots(*patch_, chunk, head, weights_);
        add_weighted(sums_, columns_, weights_, chunk.seen_by);
      });
    }
    sums_.put(by_keys ? call_.key : call_.query, row_head, *patch_, score_.scale());
  }

  template <typename Action>
  void for_each_chunk(int head, Action act) {
    if (call_.blocks.listed.data) patch_->list_chunks(head, chunks_);
    for (const Chunk& whole : chunks_) {
      Chunk masked;
      if (call_.mask.data) masked = pairs_.masked(*patch_, whole, head);
      if (const Chunk& chunk = call_.mask.data ? masked : whole; chunk.count) act(chunk);
    }
  }

  void fetch_keys(const Chunk& chunk, int head) {
    const Additional& more = call_.additional;
    columns_.fetch(chunk.is_additional ? more.key : call_.key, head / members_, chunk, is_retry_);
    column_values_.fetch(chunk.is_additional ? more.value : call_.value, head / members_, chunk,
                         is_retry_);
  }

  int64_t row_index(int lane, int head) const {
    return patch_->row_token(lane) * call_.query.heads + head;
  }

  void add_weighted(RowVectors& sums, ColumnVectors& columns, const Lanes* weights,
                    const uint32_t* seen_by) const {
    if (is_retry_) columns.move_non_finite(sums.data(), weights, seen_by);
    columns.add_weighted(sums.data(), weights);
  }

  // Writes the logits into weights_, with -inf for the hidden pairs. A retry also notes the visible
  // ones in visible_.
  void find_logits(const Chunk& chunk, int head, int index) {
    columns_.dot(weights_, rows_.data());
    Lanes* rpb = rpbs_.empty() || chunk.is_additional ? nullptr : &rpbs_[index][0];
    score_.to_logits(weights_, chunk.count, [&](int n, int part, Floats term) {
      const Floats bias = rpb ? load(rpb[chunk.diagonal[n]], part) : Floats{};
      return where(chunk.seen_by[n], part, with_bias(term, bias), -INFINITY);
    });
    pairs_.add(*patch_, chunk, head, weights_);
    for (int n = 0; is_retry_ && n < chunk.count; ++n) {
      visible_[n] = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        visible_[n] |= uint32_t{weights_[n].at[lane] != -INFINITY} << lane;
    }
  }

  // Turns logits into weights, and the weights' gradients into the logits'.
  void backpropagate(int n, int part, Floats lse, Floats lse_remainder, Floats delta) {
    const Floats logit = load(weights_[n], part), weight = exponential(logit - lse - lse_remainder);
    store(weights_[n], part, unless_hidden(logit, weight, 0));
    store(gradient_[n], part, unless_hidden(logit, weight * (load(gradient_[n], part) - delta), 0));
  }

  RowStatistics find_statistics(int head) {
    RowStatistics found = {};
    for (const Vectors* array : {&call_.remainder, &call_.out}) {
      if (!array->data) continue;
      value_sums_.fetch(*array, head, *patch_);
      value_sums_.add_dots(found.delta, row_values_);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!patch_->has_row(lane)) continue;
      const int64_t row = row_index(lane, head);
      const bool sees = call_.lse[row] != -INFINITY;
      found.lse.at[lane] = sees ? call_.lse[row] : 0;
      found.lse_remainder.at[lane] = call_.lse_remainder ? call_.lse_remainder[row] : 0;
      float& delta = found.delta.at[lane];
      delta = sees ? delta - (call_.d_lse ? call_.d_lse[row] : 0) : 0;
    }
    return found;
  }

  const Call& call_;
  const int members_;  // query heads for each key head
  PairTerms pairs_;
  Prefetcher prefetcher_;
  int64_t copy_ = 0;
  Score score_;
  Patch patches_[2];  // the present one and the next
  const Patch* patch_ = nullptr;
  Chunks chunks_;
  std::vector<SpreadRpb> rpbs_, rpb_sums_;  // for each query head of the job
  // The first of each pair has the query's head size, and the second the value's.
  RowVectors rows_, row_values_, sums_, value_sums_;
  ColumnVectors columns_, column_values_;
  Lanes weights_[kChunk], gradient_[kChunk];
  bool is_retry_ = false;
  uint32_t visible_[kChunk];  // a bit for each lane
};

template <typename Work>
void work(const Call& call, std::atomic<int64_t>& next) {
  Work passes(call);
  for (int64_t job = next++; job < call.job_count(); job = next++) passes.run(job);
}

}  // namespace

void JAX_NA_WORKER(const Call& call, std::atomic<int64_t>& next) {
  if (call.lists.neighbors) return work<ListPasses>(call, next);
  work<Passes>(call, next);
}

}  // namespace jax_na::attention::cpu
