// The arrays of one neighborhood attention call, as its kernels receive them.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "neighborhood/pairs.h"

namespace jax_na::neighborhood {

enum class Element { kFloat16, kBfloat16, kFloat32 };

// A dense [tokens, heads, dim] array, where `tokens` runs over the batch and the grid. Sizes count
// units of 16 bytes, so 32-bit indices reach 64 GiB.
struct Vectors {
  uint4* data;
  uint32_t token_units;
  uint32_t head_units;
};

struct Inputs {
  Element element;
  int query_tokens;
  int heads, kv_heads;
  int copies;  // equal parts of the batch, each with a table and a scale of its own
  Vectors query, key, value;
  const float* table;  // [copies, heads, table size], or null
  const float* scale;  // [copies]
  PairInputs pairs;
};

struct ForwardArrays {
  Vectors out;
  float* lse;  // [tokens, heads], or null
};

// What the key pass needs of each query: its log-sum-exp in base 2, and
// delta = out . d_out - d_lse. Each is split into two TF32 terms, so tensor cores can subtract it.
// If pairs depend on queries, the second words hold the slot origin and the seed instead.
struct alignas(16) QueryStatistics {
  float lse[2];
  float delta[2];
};

struct QueryGradientArrays {
  Vectors out;
  const float* lse;
  Vectors d_out;
  const float* d_lse;  // or null for zeros
  Vectors d_query;
  QueryStatistics* statistics;  // [heads, tokens]
  void* d_slots;                // or null
};

struct TableGradientArrays {
  float* d_table;
  unsigned long long* counters;  // workspace [kExactSumBins, copies, heads, table size]
  float* partial_d_query;        // workspace [tokens, heads, kernel dim] if a halo has many slabs
};

struct KeyGradientArrays {
  Vectors d_out;
  const QueryStatistics* statistics;
  Vectors d_key;
  Vectors d_value;
};

}  // namespace jax_na::neighborhood
