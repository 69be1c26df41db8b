// The arrays of one call of the biased kernels, and the launchers. docs/biased.md has the design.
//
// A row is one sequence of queries with its keys. The rows of an item share a bias. The forward,
// query and bias passes own queries and stream keys; the key pass does the opposite.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/row_summary.h"
#include "attention/score.h"
#include "common/divisor.h"
#include "common/vectors.h"

namespace jax_na::attention::biased {

constexpr int kWidestHead = 128;
constexpr int kTileTokens = 64;
constexpr int kPadding = 128;  // terms, seeds and statistics are padded to a multiple

// The queries of each row, or its keys.
struct Side {
  int tokens, padded, heads;
  bool shares_bias;  // the bias is the same for all these tokens, and holds one tile of them

  __host__ __device__ int tiles() const { return (tokens - 1) / kTileTokens + 1; }
  __host__ __device__ int bias_tiles() const { return shares_bias ? 1 : tiles(); }
};

// In one row, an own token i < own sees the other tokens from i - before to i + after that are
// below `others`. No field lies further than 2^29 from zero.
struct alignas(16) Bounds {
  int before, after, own, others;
};

// One bit for each pair: [rows, heads, own tokens, tiles of the others]. An axis of size 1 is
// shared. `words` is null if the call has no such array.
struct PairBits {
  const uint64_t* words;
  int rows, heads, tokens, tiles;
};

// Vectors are [items * rows * tokens, heads, dim].
struct Problem {
  Element element;
  bool is_exact;             // float32 is multiplied in full, not as TF32
  bool has_padding;          // some token may hold anything: a hidden key, or a dead query
  bool averages_empty_rows;  // as triangle attention does
  bool has_float32_bias;     // otherwise it has the vectors' type
  int items, rows, bias_heads, term_heads;
  Side queries, keys;
  Divisor group;  // of the query heads that share a key head
  float scale;    // positive
  ScoreConstants dropout;
  Vectors query, key, value;
  const void* bias;        // [items, bias_heads, ...], as each family's launch.h describes
  const float* key_terms;  // [all rows, term_heads, padded]: 0, or -inf for a key that none sees
  // The rest may be absent.
  const Bounds* bounds;  // [all rows]
  PairBits visible, kept;
  const uint32_t* query_seeds;  // [all rows, heads, padded]
  const uint32_t* key_seeds;    // [all rows, padded]

  __host__ __device__ bool drops() const { return kept.words || query_seeds; }
};

// The statistics, [all rows, heads, 2, padded], hold two numbers for each query. The first is minus
// its log-sum-exp in a unit of the family's choosing, or -inf if the query is dead. The second is
// d_lse - out . d_out.
struct Backward {
  Vectors d_out;
  float* statistics;
};

// This pass writes the statistics.
struct QueryArrays : Backward {
  Vectors out, remainder;    // as in ForwardArrays
  const float *lse, *d_lse;  // the latter may be null
  Vectors d_query;
  RowSummary* summaries;  // [tokens, heads] if the call has a part of the keys, or else null
};

struct KeyArrays : Backward {
  Vectors d_key, d_value;
};

// A tile of the bias's gradient is a sum over rows, and over whatever else shares that tile. The
// summands are cut into `parts` runs, and `sums` holds an array like the bias for each run.
struct BiasArrays : Backward {
  void* sums;
  bool is_float32;
  int parts;
  Divisor heads, query_tiles, key_tiles;  // that share a tile

  __host__ __device__ uint32_t summands(const Problem& problem) const {
    return problem.rows * heads.by * query_tiles.by * key_tiles.by;
  }
};

// In each row with no visible key, sets every query's vector in `to.out` to the mean of `from`, or
// to zero unless the problem averages such rows. Any remainder becomes 0, and any lse -inf.
cudaError_t fill_empty_rows(const Problem&, const Vectors& from, const ForwardArrays& to,
                            cudaStream_t);

}  // namespace jax_na::attention::biased
