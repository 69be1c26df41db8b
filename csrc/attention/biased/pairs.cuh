// Which pairs of a tile are visible, and which of them dropout keeps. Both families give a warp 16
// own tokens against 64 others, so one word has a bit for each of a lane's pairs.
#pragma once

#include "attention/biased/token_terms.cuh"
#include "attention/dropout.h"
#include "attention/row_sums.cuh"
#include "attention/score.cuh"
#include "common/divisor.cuh"

namespace jax_na::attention::biased {

// What a query's weights and their gradients start from.
struct Statistics {
  float shift;  // of the logits, in base 2; -inf for a dead query
  float minus_delta;

  __device__ __forceinline__ static Statistics before_delta(const QueryArrays& arrays, bool exists,
                                                            uint32_t index) {
    const float lse = exists ? __ldg(arrays.lse + index) : -INFINITY;
    const float d_lse = exists && arrays.d_lse ? __ldg(arrays.d_lse + index) : 0;
    if (lse < kLowestLiveLse) return {-INFINITY, 0};
    return {-lse * kLog2E, d_lse};
  }

  // `delta` is out . d_out, which may be anything for a dead query.
  __device__ __forceinline__ void subtract(float delta) {
    if (shift != -INFINITY) minus_delta -= delta;
  }
};

// Corrects this lane's rows of dQ, and their deltas. `sums` has the keys of one row as its columns.
template <typename T, int kDim>
__device__ __forceinline__ void balance_rows(Accumulator<kDim>& d_query, Statistics (&of_row)[2],
                                             const RowSums<T>& sums, const Problem& problem,
                                             const QueryArrays& arrays, uint32_t row, int head,
                                             const RowTokens& own) {
  const auto locate = [&](uint32_t key) {
    return place_in(problem.key, row * problem.keys.tokens + key, quotient(head, problem.group));
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    RowSummary summary = sums.summary(half, false);
    // A dead query may hold anything, and has gone through the keys like any other.
    const bool is_dead = of_row[half].shift == -INFINITY;
    if (is_dead) d_query.clear(half), summary.weight = 0;
    const uint32_t index = own.token[half] * problem.queries.heads + head;
    const float target = arrays.d_lse && !is_dead ? __ldg(arrays.d_lse + index) : 0;
    RowSummary* report = arrays.summaries && own.inside[half] ? arrays.summaries + index : nullptr;
    of_row[half].minus_delta -=
        balance_row<T>(d_query, half, summary, target, report, problem.key.head_units, locate);
  }
}

// The tiles of the others that some of `count` own tokens may see.
struct TileRange {
  int first, end;

  __device__ __forceinline__ static TileRange seen(const Bounds& bounds, int own, int count,
                                                   const Side& others) {
    const int last = min(own + count, bounds.own) - 1;
    const int start = max(own - bounds.before, 0);
    const int end = min(last + bounds.after + 1, min(bounds.others, others.tokens));
    if (last < own || end <= start) return {0, 0};
    return {start / kTileTokens, (end - 1) / kTileTokens + 1};
  }

  __device__ __forceinline__ bool has(int tile) const { return first <= tile && tile < end; }
};

// One summand of a tile of the bias's gradient.
struct Summand {
  uint32_t row;
  int head, query_tile, key_tile;

  // Given the first summand, whose shared coordinates are 0.
  __device__ __forceinline__ Summand later(const BiasArrays& arrays, uint32_t by) const {
    const int key = divide(by, arrays.key_tiles), query = divide(by, arrays.query_tiles);
    const int own_head = divide(by, arrays.heads);
    return {row + by, head + own_head, query_tile + query, key_tile + key};
  }
};

// Entry [n][i] of a lane's accumulator has bit place(n, i).
struct PairSet {
  uint32_t bits;

  __device__ __forceinline__ static constexpr int place(int n, int i) {
    return 8 * (n % 4) + 2 * (n / 4) + 4 * (i / 2) + i % 2;
  }

  // From a bit for each column, in each of the lane's two rows.
  __device__ __forceinline__ static PairSet of(uint64_t upper, uint64_t lower) {
    return {of_upper_row(upper) | of_upper_row(lower) << 4};
  }
  __device__ __forceinline__ static PairSet of(uint64_t both) { return {of_upper_row(both) * 17}; }

  __device__ __forceinline__ static uint32_t of_upper_row(uint64_t columns) {
    const auto own = [](uint32_t half) { return half >> lane_index() % 4 * 2 & 0x03030303; };
    return own(columns) + 4 * own(columns >> 32);
  }

  __device__ __forceinline__ bool has(int n, int i) const { return bits & 1u << place(n, i); }

  __device__ __forceinline__ PairSet of_halves(bool upper, bool lower) const {
    return {bits & ((upper ? 0x0f0f0f0fu : 0) | (lower ? 0xf0f0f0f0u : 0))};
  }

  // Ones in each 16-bit half of a word whose entry, [n][2 * half] or the next, is in the set.
  __device__ __forceinline__ uint32_t mask(int n, int half) const {
    const int bit = place(n, 2 * half) % 8;
    uint32_t signs;  // of one byte of each operand, spread over two bytes
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(signs)
        : "r"(bits << (7 - bit)), "r"(bits << (6 - bit)), "r"(0xcc88 + 0x1111 * (n % 4)));
    return signs;
  }

  // The same set, for a fragment that starts at column 16 * step.
  __device__ __forceinline__ PairSet from_step(int step) const {
    return {bits >> place(2 * step, 0)};
  }
};

// The bits of `inside` where the mask has ones, and elsewhere those of `outside`.
__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t inside, uint32_t outside) {
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(inside) : "r"(mask), "r"(outside));
  return inside;
}

// The defaults hide nothing.
struct Pairs {
  bool hides = false;  // the same in the whole warp
  PairSet visible = {~0u}, kept = {};

  __device__ __forceinline__ Pairs from_step(int step) const {
    return {hides, visible.from_step(step), kept.from_step(step)};
  }

  // Replaces entries rather than adding to them, because a hidden one may be NaN.
  template <int kColumns>
  __device__ __forceinline__ void hide(Accumulator<kColumns>& x, float fill) const {
    if (!hides) return;
    x.for_each([&](float& entry, int n, int i) { entry = visible.has(n, i) ? entry : fill; });
  }

  template <int kColumns>
  __device__ __forceinline__ void drop(Accumulator<kColumns>& x, float factor = 1) const {
    if (!kDrops) return;
    x.for_each([&](float& entry, int n, int i) { entry = kept.has(n, i) ? entry * factor : 0; });
  }

  // The same two for entries of 16 bits.
  template <typename T>
  __device__ __forceinline__ void hide(Operand<T, kTileTokens>& x, float fill) const {
    if (hides) replace_outside(visible, x, round_pair<T>(fill, fill));
  }

  template <typename T>
  __device__ __forceinline__ void drop(Operand<T, kTileTokens>& weights) const {
    if (kDrops) replace_outside(kept, weights, 0);
  }

 private:
  template <typename T>
  __device__ __forceinline__ static void replace_outside(PairSet set, Operand<T, kTileTokens>& x,
                                                         uint32_t fill) {
#pragma unroll
    for (int i = 0; i < kTileTokens / 4; ++i) {
      x.at[i / 4][i % 4] = blend(set.mask(i / 2, i % 2), x.at[i / 4][i % 4], fill);
    }
  }
};

// A lane's own tokens, `own` and `own + 8`, against one tile of the others. `head` is a query head.
template <bool kOwnsKeys>
struct Patch {
  uint32_t row;
  int head, own, tile;

  // Visible pairs lie among `columns`. The bounds are read only if kBounded.
  __device__ __forceinline__ Pairs pairs(const Problem& problem, const Bounds* bounds,
                                         uint64_t columns = ~uint64_t{0}) const {
    const PairSet seen = visible(problem, columns, bounds);
    return {bool(__any_sync(kAllLanes, ~seen.bits)), seen, kDrops ? kept(problem) : seen};
  }

 private:
  __device__ __forceinline__ PairSet visible(const Problem& problem, uint64_t columns,
                                             const Bounds* bounds) const {
    uint64_t by_half[2] = {columns, columns};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kBounded) by_half[half] &= within(*bounds, own + 8 * half);
      if (kMasked) by_half[half] &= read(problem.visible, own + 8 * half);
    }
    return PairSet::of(by_half[0], by_half[1]);
  }

  // Only if kDrops.
  __device__ __forceinline__ PairSet kept(const Problem& problem) const {
    if (kHasKeptBits) return PairSet::of(read(problem.kept, own), read(problem.kept, own + 8));
    const Side& queries = problem.queries;
    const uint32_t* of_queries =
        problem.query_seeds + (int64_t{row} * queries.heads + head) * queries.padded;
    const uint32_t* of_keys = problem.key_seeds + int64_t{row} * problem.keys.padded;
    const uint32_t* of_own = (kOwnsKeys ? of_keys : of_queries) + own;
    const auto* others = reinterpret_cast<const uint2*>((kOwnsKeys ? of_queries : of_keys) +
                                                        tile * kTileTokens + lane_index() % 4 * 2);
    const uint32_t seeds[2] = {__ldg(of_own), __ldg(of_own + 8)};
    PairSet found = {};
#pragma unroll
    for (int n = 0; n < kTileTokens / 8; ++n) {
      const uint2 two = __ldg(others + 4 * n);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (keeps(seeds[i / 2], i % 2 ? two.y : two.x, problem.dropout.least_kept))
          found.bits |= 1u << PairSet::place(n, i);
      }
    }
    return found;
  }

  __device__ __forceinline__ uint64_t within(const Bounds& bounds, int token) const {
    const int start = token - bounds.before, end = min(token + bounds.after + 1, bounds.others);
    return token < bounds.own ? first_columns(end) & ~first_columns(start) : 0;
  }

  // The tile's columns that lie before `end`.
  __device__ __forceinline__ uint64_t first_columns(int end) const {
    const int count = max(end - tile * kTileTokens, 0);
    return count < kTileTokens ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
  }

  __device__ __forceinline__ uint64_t read(const PairBits& from, int token) const {
    const int64_t plane = int64_t{min(row, from.rows - 1)} * from.heads + min(head, from.heads - 1);
    const int64_t line = plane * from.tokens + min(token, from.tokens - 1);
    return __ldg(from.words + line * from.tiles + min(tile, from.tiles - 1));
  }
};

}  // namespace jax_na::attention::biased
