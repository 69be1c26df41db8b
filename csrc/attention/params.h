// The arrays of one attention call, as its kernels receive them.
#pragma once

#include <cstdint>

#include "attention/ranges.h"
#include "attention/row_summary.h"
#include "attention/score.h"
#include "common/vectors.h"

namespace jax_na::attention {

// Keys that all queries of a batch item see besides their windows. The vectors of a hidden one must
// be finite. The key pass ignores them.
struct AdditionalKeys {
  int count;  // for each batch item
  Vectors key, value;
  const uint32_t* codes;  // like ScoreInputs::key_codes
};

struct Inputs {
  Element element;
  int query_tokens;
  int heads, kv_heads;
  int copies;  // equal parts of the batch, each with an rpb and a scale of its own
  Vectors query, key, value;
  const float* rpb;  // [copies, heads, rpb size], or null
  ScoreInputs score;
  AdditionalKeys additional;
  Ranges ranges;
};

// What the key pass needs of each query: its log-sum-exp in base 2, and
// delta = out . d_out - d_lse. Each is split into two TF32 terms, so tensor cores can subtract it.
// If pairs depend on queries, the second words hold the slot origin and the seed instead.
struct alignas(16) QueryStatistics {
  float lse[2];
  float delta[2];
};

struct QueryGradientArrays {
  Vectors out, remainder;  // as in ForwardArrays
  const float* lse;
  Vectors d_out;
  const float* d_lse;  // or null for zeros
  Vectors d_query;
  QueryStatistics* statistics;  // [heads, tokens]
  // [tokens, heads] if the call has a part of the keys, or else null. A pass that finds mean keys
  // writes them behind these, as floats [tokens, heads, kernel dim].
  RowSummary* summaries;
  void* d_slots;  // or null
  // Each patch's terms of the additional values' and keys' gradients, or null:
  // [batch, tiles, warps, heads, 2, count, kernel dim] in the query's type.
  uint4* d_additional;
};

struct RpbGradientArrays {
  float* d_rpb;
  unsigned long long* counters;  // workspace [kExactSumBins, copies, heads, rpb size]
  // If a halo has many slabs, a workspace: the unfinished dQ as [tokens, heads, kernel dim], and
  // then a RowSummary for each of [heads, tokens].
  float* partial_d_query;
};

struct KeyGradientArrays {
  Vectors d_out;
  const QueryStatistics* statistics;
  Vectors d_key;
  Vectors d_value;
};

// The tangents of Inputs. Only `rpb` may be null.
struct Tangents {
  Vectors query, key, value;
  const float* rpb;
  AdditionalKeys additional;  // without codes
};

struct TangentArrays {
  Tangents given;
  Vectors out, remainder;
  const float* lse;
  Vectors t_out;
  float* t_lse;
};

}  // namespace jax_na::attention
