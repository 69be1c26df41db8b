// What a backward or tangent pass knows of each query, in the form that its inner loop takes.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

// A weight is 2^((logit - huge) log2(e) - shift). Only a query with a huge LSE has the first term.
struct Normalizer {
  float shift, huge;

  // Takes a query's shift_in_base_2(), and its index in the LSE.
  __device__ __forceinline__ static Normalizer of(const Inputs& inputs, float shift,
                                                  uint32_t index) {
    if (__builtin_expect(!isnan(shift), true)) return {shift, 0};
    const float lse = __ldg(inputs.lse + index);
    if (isnan(lse)) return {lse, 0};
    return {inputs.lse_remainder ? __ldg(inputs.lse_remainder + index) * kLog2E : 0, lse};
  }

  // Returns the `shift` that of() took.
  __device__ __forceinline__ float shift_in_base_2() const { return huge == 0 ? shift : NAN; }

  __device__ __forceinline__ bool sees_nothing() const { return shift == kMaskedRowShift; }
};

// Calls act(i, its statistics, token) for this thread's share of a stage's queries, kOfItem for
// each item. token_of(item, index) is negative for one that does not exist.
template <int kOfItem, typename Filler, typename TokenOf, typename Action>
__device__ __forceinline__ void for_each_query(const Call& call, uint32_t head,
                                               const Filler& filler, TokenOf token_of, Action act) {
  const QueryStatistics* of_head = call.sources.statistics + head * call.inputs.query_tokens;
  for_each_own<kItems * kOfItem>(filler, [&](int i) {
    const int token = token_of(item_of<kOfItem>(i), within_item<kOfItem>(i));
    act(i, of_head + max(token, 0), token);
  });
}

// In the bias pass, every stage brings the rows of another tile.
struct StagedRows {
  Tile tile;
  QueryStatistics statistics[kItems * kTileRows];

  template <typename Filler>
  __device__ __forceinline__ void start_copies(const Call& call, const Tile& rows, const Box&,
                                               const Filler& filler) {
    if (filler.thread() == 0) tile = rows;
    for_each_query<kTileRows>(
        call, rows.head, filler,
        [&](int item, int row) { return rows.row_token(call.schedule, item, row); },
        [&](int i, const QueryStatistics* from, int token) {
          if (token < 0) return void(statistics[i] = {kMaskedRowShift});
          copy_async(shared_address(statistics + i), reinterpret_cast<const uint4*>(from), true);
        });
  }
};

// In the key pass, the producer works out the normalizers of a box's queries.
struct StagedColumns {
  static constexpr int kCount = kItems * kColumns;

  alignas(8) float shift[kCount], delta[kCount], huge[kCount];

  template <typename Filler>
  __device__ __forceinline__ void start_copies(const Call& call, const Tile& tile, const Box& box,
                                               const Filler& filler) {
    for_each_query<kColumns>(
        call, box.head, filler,
        [&](int item, int column) { return box.token(call, tile, item, column); },
        [&](int i, const QueryStatistics* from, int token) {
          copy_async(shared_address(shift + i), &from->shift, token >= 0);
          copy_async(shared_address(delta + i), &from->delta, token >= 0);
          // Until complete(), this holds the query's index in the LSE.
          huge[i] = __int_as_float(token < 0 ? -1 : token * call.inputs.heads + box.head);
        });
  }

  // Call this once the thread's copies have arrived. Returns whether it has found a huge LSE.
  template <typename Filler>
  __device__ __forceinline__ bool complete(const Call& call, const Filler& filler) {
    bool found = false;
    for_each_own<kCount>(filler, [&](int i) {
      const int index = __float_as_int(huge[i]);
      const auto own = Normalizer::of(call.inputs, index < 0 ? kMaskedRowShift : shift[i], index);
      shift[i] = own.shift, huge[i] = own.huge;
      found |= own.huge != 0;
    });
    return found;
  }
};

}  // namespace jax_na::attention::flash
