// The arrays of one triangle attention call, and the launchers. docs/triangle.md has the design.
#pragma once

#include <cuda_runtime_api.h>

#include "common/vectors.h"

namespace jax_na::attention::triangle {

constexpr int kWidestHead = 64;
constexpr int kPadding = 128;  // the bias and the terms of a row are padded to a multiple

// Vectors are [batch * rows * tokens, heads, dim].
struct Problem {
  Element element;
  bool is_exact;  // float32 is multiplied in full, not as TF32
  bool has_mask;
  int batch, rows, tokens, padded, heads;
  int shared_bytes;  // that a block may take
  float scale;       // positive
  Vectors query, key, value;
  // In base 2, as tiles of Scores: [batch, heads, padded / 16, padded / 16, 2, lane]. The first
  // tile axis counts queries, or in the key pass keys.
  const float4* bias;
  const float* key_terms;  // [batch * rows, padded]: 0, or -inf for a hidden key and for padding
};

// The statistics, [batch * rows, heads, 2, padded], are where the backward's two products start:
// for each query -lse / scale, which is -inf if it is to have no gradient, and -(out . d_out).
struct Backward {
  Vectors d_out;
  float* statistics;
};

cudaError_t launch_forward(const Problem&, const Vectors& out, float* lse, cudaStream_t);
// Also writes the statistics.
cudaError_t launch_query_gradient(const Problem&, const Backward&, const Vectors& out,
                                  const float* lse, const Vectors& d_query, cudaStream_t);
cudaError_t launch_key_gradient(const Problem&, const Backward&, const Vectors& d_key,
                                const Vectors& d_value, cudaStream_t);
// `sums` holds an array like the bias for each of `parts` runs of rows.
cudaError_t launch_bias_gradient(const Problem&, const Backward&, float4* sums, int parts,
                                 cudaStream_t);
// In each row with no visible key, sets every token of `to` to the mean of `from`, and `lse`,
// unless it is null, to -inf.
cudaError_t launch_means(const Problem&, const Vectors& from, const Vectors& to, float* lse,
                         cudaStream_t);

}  // namespace jax_na::attention::triangle
