// The arrays of one neighborhood attention call, as its kernels receive them.
#pragma once

#include <cstdint>

namespace jax_na::neighborhood {

enum class Element { kFloat16, kBfloat16 };

// Arrays are dense [tokens, heads, dim]; `tokens` runs over the batch and the grid.
struct Inputs {
  Element element;
  int query_tokens;
  int heads, kv_heads;
  int dim, value_dim;  // multiples of 8
  const void* query;
  const void* key;
  const void* value;
  const float* table;  // [heads, table size], or null
  const float* scale;  // one value
};

struct ForwardArrays {
  void* out;
  float* lse;  // [tokens, heads], or null
};

// What the key pass needs of each query: its log-sum-exp in base 2, and
// delta = out . d_out - d_lse. Each is split into two TF32 terms, so tensor cores can subtract it.
struct alignas(16) QueryStatistics {
  float lse[2];
  float delta[2];
};

struct QueryGradientArrays {
  const void* out;
  const float* lse;
  const void* d_out;
  const float* d_lse;  // or null for zeros
  void* d_query;
  QueryStatistics* statistics;  // [heads, tokens]
};

struct TableGradientArrays {
  float* d_table;
  unsigned long long* counters;  // workspace [kExactSumBins, heads, table size]
  float* partial_d_query;        // workspace [tokens, heads, kernel dim] if a halo has many slabs
};

struct KeyGradientArrays {
  const void* d_out;
  const QueryStatistics* statistics;
  void* d_key;
  void* d_value;
};

}  // namespace jax_na::neighborhood
