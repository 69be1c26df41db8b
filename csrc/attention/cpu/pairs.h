// Applies dropout, and each mask or bias with an entry for each pair, to a chunk.
#pragma once

#include "attention/cpu/pair_arrays.h"

namespace jax_na::attention::cpu {
namespace {

class PairTerms {
 public:
  explicit PairTerms(const Call& call) : call_(call), by_keys_(call.pass == Pass::kKeyGradient) {}

  // Returns the chunk with the mask applied, and without the columns that no row sees then.
  Chunk masked(const Patch& patch, Chunk chunk, int head) const {
    const PairMatrix mask(call_.mask, call_, patch, head);
    int count = 0;
    for (int n = 0; n < chunk.count; ++n) {
      chunk.seen_by[count] = chunk.seen_by[n] & mask.load_bits(chunk, n);
      chunk.token[count] = chunk.token[n];
      count += chunk.seen_by[count] != 0;
    }
    chunk.count = count;
    return chunk;
  }

  // Adds the slots or the bias to the logits, and notes which pairs are kept.
  void add(const Patch& patch, const Chunk& chunk, int head, Lanes* logits) {
    const ScoreInputs& in = call_.score;
    if (in.query_seeds) choose_kept(patch, chunk, head);
    if (chunk.is_additional) return;
    if (call_.keep.data) {
      const PairMatrix keep(call_.keep, call_, patch, head);
      for (int n = 0; n < chunk.count; ++n) kept_[n] = keep.load_bits(chunk, n);
    }
    if (call_.bias.data) {
      PairMatrix(call_.bias, call_, patch, head).load_floats(chunk, biases_);
    } else if (in.slots) {
      load_slots(patch, chunk, head, biases_);
    } else {
      return;
    }
    for (int n = 0; n < chunk.count; ++n) {
      for (int part = 0; part < kParts; ++part) {
        const Floats logit = load(logits[n], part), bias = load(biases_[n], part);
        store(logits[n], part, unless_hidden(logit, with_bias(logit, bias), -INFINITY));
      }
    }
  }

  // A mask becomes 0 or -inf. Pairs outside the windows get 0.
  void load_slots(const Patch& patch, const Chunk& chunk, int head, Lanes* to) const {
    const ScoreInputs& in = call_.score;
    std::fill_n(to, chunk.count, Lanes{});
    if (in.slot_type == SlotType::kBool) {
      for_each_slot(patch, chunk, head, [&](int n, int lane, uint32_t slot) {
        to[n].at[lane] = static_cast<const uint8_t*>(in.slots)[slot] ? 0 : -INFINITY;
      });
    } else {
      for_each_slot(patch, chunk, head, [&](int n, int lane, uint32_t slot) {
        to[n].at[lane] = static_cast<const float*>(in.slots)[slot];
      });
    }
  }

  // Zeroes the dropped entries and scales the others.
  void apply_dropout(const Chunk& chunk, Lanes* x) const {
    if (!call_.score.query_seeds && !call_.keep.data) return;
    for (int n = 0; n < chunk.count; ++n) {
      for (int part = 0; part < kParts; ++part)
        store(x[n], part, where(kept_[n], part, load(x[n], part) * call_.score.kept_factor, 0));
    }
  }

  void store_slots(const Patch& patch, const Chunk& chunk, int head, const Lanes* gradient) const {
    for_each_slot(patch, chunk, head, [&](int n, int lane, uint32_t slot) {
      call_.d_slots[slot] = gradient[n].at[lane];
    });
  }

 private:
  uint32_t of_query(const uint32_t* array, int64_t token, int head) const {
    return array[token * call_.query.heads + head];
  }

  void choose_kept(const Patch& patch, const Chunk& chunk, int head) {
    const ScoreInputs& in = call_.score;
    const uint32_t* codes = chunk.is_additional ? call_.additional.codes : in.key_codes;
    const auto seed = [&](bool of_key, int64_t token) {
      return of_key ? codes[token] : of_query(in.query_seeds, token, head);
    };
    uint32_t rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      rows[lane] = patch.has_row(lane) ? seed(by_keys_, patch.row_token(lane)) : 0;
    for (int n = 0; n < chunk.count; ++n) {
      const uint32_t column = seed(!by_keys_, chunk.token[n]);
      uint32_t kept = 0;
      for (int lane = 0; lane < kLanes; ++lane)
        kept |= uint32_t{keeps(rows[lane], column, in.least_kept)} << lane;
      kept_[n] = kept;
    }
  }

  // Calls act(column, lane, slot) for each pair inside a window.
  template <typename Action>
  void for_each_slot(const Patch& patch, const Chunk& chunk, int head, Action act) const {
    const ScoreInputs& in = call_.score;
    uint32_t rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = patch.row_slot(lane);
      if (!by_keys_ && patch.has_row(lane))
        rows[lane] += of_query(in.slot_origins, patch.row_token(lane), head);
    }
    for (int n = 0; n < chunk.count; ++n) {
      const uint32_t column =
          chunk.slot[n] + (by_keys_ ? of_query(in.slot_origins, chunk.token[n], head) : 0);
      for (uint32_t lanes = chunk.seen_by[n]; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        if (const uint32_t slot = rows[lane] + column; slot < in.slot_count) act(n, lane, slot);
      }
    }
  }

  const Call& call_;
  const bool by_keys_;
  uint32_t kept_[kChunk];  // a bit for each lane
  Lanes biases_[kChunk];
};

}  // namespace
}  // namespace jax_na::attention::cpu
