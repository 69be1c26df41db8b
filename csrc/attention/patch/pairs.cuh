// Applies the key mask, dropout and any slots to a step's 16 x 16 pairs.
#pragma once

#include "attention/dropout.h"
#include "attention/patch/slots.cuh"
#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

// The terms that depend on both the query and the key.
class PairTerms {
 public:
  SlotIndex slots;

  __device__ __forceinline__ static void prefetch_queries(const Inputs& inputs,
                                                          const RowTokens& rows, int head) {
    const ScoreInputs& in = inputs.score;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = rows.token[half] * inputs.heads + head;
      if (rows.inside[half] && kHasSlots) touch(in.slot_origins + row);
      if (rows.inside[half] && kDrops) touch(in.query_seeds + row);
      if (!rows.inside[half] || !kHasSlots) continue;
      const char* own = static_cast<const char*>(in.slots) + uint64_t{row} * in.own_slot_bytes;
      for (uint32_t at = lane_index() % 4 * 64; at < min(in.own_slot_bytes, 512u); at += 256)
        touch(own + at);
    }
  }

  __device__ __forceinline__ void open_queries(const Inputs& inputs, const RowTokens& rows,
                                               int head) {
    const ScoreInputs& in = inputs.score;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = rows.token[half] * inputs.heads + head;
      origin[half] = rows.inside[half] && kHasSlots ? __ldg(in.slot_origins + row) : 0;
      seed[half] = rows.inside[half] && kDrops ? __ldg(in.query_seeds + row) : 0;
    }
  }

  __device__ __forceinline__ void open_keys(const ScoreInputs& in, const RowTokens& rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      seed[half] = rows.inside[half] && kDrops ? __ldg(in.key_codes + rows.token[half]) : 0;
  }

  // Where rows are queries. `codes`: in the first 16 lanes, the address of each column's code.
  __device__ __forceinline__ void add_for_queries(const Schedule& schedule, const ScoreInputs& in,
                                                  int step, uint32_t codes,
                                                  StepTerms& terms) const {
    if (kHasKeyCodes)
      add_codes<kHidesKeys>(in, load_shared_word(codes - (lane_index() & 16)), terms);
    if (!kHasSlots) return;
    slots.find(schedule, step, terms, [&](int, int i) { return origin[i / 2]; });
    load_slots(in, terms);
  }

  // `by_lane` has each column's code in the first 16 lanes.
  template <bool kHides>
  __device__ __forceinline__ void add_codes(const ScoreInputs& in, uint32_t by_lane,
                                            StepTerms& terms) const {
    uint32_t own[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i / 2][i % 2] = of_own_column(by_lane, i / 2, i % 2);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kHides && own[i / 4][i % 2] == 0) terms.bias.at[i / 4][i % 4] = -INFINITY;
    }
    drop(in, own, terms);
  }

  // Where rows are keys, with the origins and seeds of this lane's columns.
  __device__ __forceinline__ void add_for_keys(const Schedule& schedule, const ScoreInputs& in,
                                               int step, const uint32_t (&origins)[2][2],
                                               const uint32_t (&seeds)[2][2],
                                               StepTerms& terms) const {
    drop(in, seeds, terms);
    if (!kHasSlots) return;
    slots.find(schedule, step, terms, [&](int n, int i) { return origins[n][i % 2]; });
    load_slots(in, terms);
  }

  uint32_t origin[2], seed[2];  // of this lane's rows

 private:
  __device__ __forceinline__ void drop(const ScoreInputs& in, const uint32_t (&columns)[2][2],
                                       StepTerms& terms) const {
    if (!kDrops) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      terms.dropped[i / 4][i % 4] =
          !keeps(seed[i % 4 / 2], columns[i / 4][i % 2], in.dropout.least_kept);
    }
  }
};

// For weights that go into one sum, which can be scaled once at its end.
__device__ __forceinline__ void zero_dropped(const StepTerms& terms, Scores& x) {
  if (!kDrops) return;
  x.for_each([&](float& entry, int n, int i) { entry = terms.dropped[n][i] ? 0 : entry; });
}

// Zeroes the dropped entries and scales the others.
__device__ __forceinline__ void apply_dropout(const ScoreInputs& in, const StepTerms& terms,
                                              Scores& x) {
  if (kDrops) x.scale({in.dropout.kept_factor, in.dropout.kept_factor});
  zero_dropped(terms, x);
}

// For a key mask without kPairs, where a column's last 16 bytes hold 0 or -inf and then zeros. A
// product with ones spreads them down the fragment.
__device__ __forceinline__ void add_key_mask(Scores& bias, uint32_t tails) {
  uint32_t terms[2];
  load_matrices(terms, tails);
#pragma unroll
  for (int n = 0; n < 2; ++n) mma_tf32(bias.at[n], 1.f, terms[n]);
}

}  // namespace jax_na::attention::patch
