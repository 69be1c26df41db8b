// How the tokens of a batch divide into sequences, and those into chunks.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_na::delta {

constexpr int kChunk = 64;  // tokens

struct Packing {
  int batch, length;
  int sequences;       // of each batch item
  const int* offsets;  // [batch, sequences + 1]; null if each item is one sequence

  // Of each batch item. Sequence n starts at chunk offsets[n] / kChunk + n, so some stay unused.
  __host__ __device__ int chunks() const {
    return offsets ? length / kChunk + sequences : (length - 1) / kChunk + 1;
  }
};

// Zeroes the tokens that belong to no sequence, in an array of so many words for each.
cudaError_t launch_clearing(const Packing&, void* array, int64_t words, cudaStream_t);

}  // namespace jax_na::delta
