// The arrays of one gated delta rule call, and the launchers. docs/delta.md has the design.
#pragma once

#include "common/vectors.h"
#include "delta/packing.h"

namespace jax_na::delta {

constexpr int kWidestKey = 128;
constexpr float kNormEpsilon = 1e-6f;
constexpr int kValueSlab = 32;  // workspaces pad the value's size to a multiple

// Vectors are [batch * length, heads, dim], and states [batch, states, heads, key_dim, value_dim].
struct Problem : Packing {
  Element element;
  bool normalizes;  // query and key
  int states;       // of each batch item
  int key_heads, heads, key_dim, value_dim;
  int shared_bytes;  // that a block may take
  int processors;
  float scale;
  Vectors query, key, value;
  bool gates_channels;    // g then has a last axis of key_dim
  const float *g, *beta;  // [batch * length, heads]
  const float* initial;
  void* channel_terms;  // a workspace [batch * chunks, heads] for such gates, or null

  __host__ __device__ int kernel_key_dim() const { return key_dim <= 64 ? 64 : kWidestKey; }
  __host__ __device__ int value_slabs() const { return (value_dim - 1) / kValueSlab + 1; }
};

// 16 x 16 elements, as the four 8 x 8 matrices of an mma operand.
struct alignas(16) StoredTile {
  uint32_t words[4][32];
};

constexpr int kTriangleTiles = 10;  // of 4 x 4, on and below the diagonal

// For each token of a chunk. Queries and keys are never rewritten: their norms are factors.
struct alignas(16) TokenFactors {
  float log_decay[kChunk];  // in base 2, from the chunk's start through the token
  float beta[kChunk];
  float query_norm[kChunk], key_norm[kChunk];  // the inverse of the length, or 1
  float query_from_start[kChunk];              // decay times norm times scale
  float key_from_start[kChunk], key_to_end[kChunk];
};

// What a chunk contributes for one value head, whatever state it meets.
struct ChunkTerms {
  TokenFactors factors;
  // Of 1 + L, with each tile transposed, and then what rounding took from it. Equal keys would
  // make that error add up over the chunk.
  StoredTile inverse[2][kTriangleTiles];
  StoredTile mixing[kTriangleTiles];  // scale * D * (Q K^T)
};

// The size of `ChannelTerms` in channels.cuh.
__host__ __device__ constexpr int channel_terms_bytes(int kernel_key_dim) {
  return (3 * kChunk * 2 + 4) * kernel_key_dim + kTriangleTiles * sizeof(StoredTile);
}

// Each is [batch * chunks, heads, tiles along the value, tiles along the key or the chunk].
struct History {
  StoredTile *states, *updates;      // the state that enters each chunk, and U
  StoredTile *d_states, *d_targets;  // of the state that leaves it, and of (1 + L) U
};

struct Gradients {
  Vectors d_out;
  const float* d_final;  // or null
  Vectors d_query, d_key, d_value;
  float *d_g, *d_beta, *d_initial;
};

struct Outputs {
  Vectors out;
  float* final;
};

// The scans write the history, d_value and d_initial, and the chunks' pass the other gradients.
struct Backward {
  History history;
  Gradients gradients;
};

// A sequence takes its entering state S to A S + B. The gradient D of its leaving state gives the
// entering one the gradient A^T D + C. All are [batch * sequences, heads, key_dim, ...].
struct Maps {
  float *a, *b;
  Vectors d_out;  // its data is null unless C is wanted
  float* c;
};

// For decoding, where sequences are equally long and the states are a pool. A slot that lies
// outside the pool stands for padding, or for an initial state of zeros.
struct Paging {
  const int* slots;          // [batch, length]: for the state after each token
  const int* initial_slots;  // [batch, sequences]
  // Workspaces, or null if each sequence starts from a slot of its own. An initial state that
  // another sequence overwrites is copied first.
  float* copies;   // [batch, sequences, heads, key_dim, value_dim]
  int* is_copied;  // [batch, sequences]
};

// `terms` is [batch * chunks, heads].
cudaError_t launch_terms(const Problem&, ChunkTerms* terms, cudaStream_t);
// What that calls if the problem has channel terms.
cudaError_t launch_channel_terms(const Problem&, ChunkTerms* terms, cudaStream_t);

// The passes that read the terms.
struct Family {
  template <typename Arrays>
  using Launch = cudaError_t (*)(const Problem&, const ChunkTerms*, const Arrays&, cudaStream_t);

  Launch<Outputs> forward;
  Launch<Maps> maps;
  Launch<Backward> backward_scans, chunk_gradients;
};

namespace sm80 {
Family family();
cudaError_t launch_chunk_gradients(const Problem&, const ChunkTerms*, const Backward&,
                                   cudaStream_t);
}  // namespace sm80

namespace sm90 {
Family family();
cudaError_t launch_chunk_gradients(const Problem&, const ChunkTerms*, const Backward&,
                                   cudaStream_t);
}  // namespace sm90

// Fills the workspaces of `paging`.
cudaError_t launch_state_copies(const Problem&, const Paging& paging, cudaStream_t);

// Token by token. `paging` holds nulls unless it is decoding.
cudaError_t launch_recurrence(const Problem&, const Paging& paging, const Outputs&, cudaStream_t);

}  // namespace jax_na::delta
