// Where a block keeps its slabs, its rows and its additional keys in shared memory.
#pragma once

#include "attention/patch/plan.h"

namespace jax_na::attention::patch {

enum class Columns { kKeys, kKeysAndTangents, kQueries };

// In order: the buffers for slabs, 16 rows for each warp, the list of a slab's tokens, and two
// buffers for additional keys. Tangents follow their slab or chunk in the same buffer.
//
// A token's vectors lie side by side, followed by 16 bytes for its statistics or code. Those also
// make the pitch an odd number of 16-byte units, so that ldmatrix reads tokens that differ modulo 8
// without a bank conflict. The copy engine cannot interleave arrays, so with kTensorCopies each
// array of a slab lies apart, with such a gap after each vector, and there is no list.
template <int kVectorBytes, int kRowVectors, Columns kKind = Columns::kKeys,
          bool kTensorCopies = false>
struct Layout {
  static constexpr Columns kColumns = kKind;
  static constexpr bool kArraysApart = kTensorCopies;
  static constexpr int kSources = kColumns == Columns::kKeysAndTangents ? 2 : 1;
  static constexpr int kVector = kVectorBytes;
  static constexpr int kColumnPitch = 2 * kVector + 16;
  static constexpr int kSlabPitch = kArraysApart ? kVector + 16 : kColumnPitch;
  static constexpr int kRowPitch = kRowVectors * kVector + 16;

  // From a column's first vector to its second.
  __host__ __device__ static int second_at(const Plan& plan) {
    return kArraysApart ? whole_lines(plan.slab_tokens * kSlabPitch) : kVector;
  }

  __host__ __device__ static int slab_bytes(const Plan& plan) {
    if (!kArraysApart) return plan.slab_tokens * kColumnPitch;
    const int statistics = kColumns == Columns::kQueries ? sizeof(QueryStatistics) : 0;
    return 2 * second_at(plan) + whole_lines(plan.slab_tokens * statistics);
  }

  __host__ __device__ static int chunk_bytes(const Plan& plan) {
    return plan.additional_chunk * kColumnPitch;
  }

  __host__ __device__ static int rows_at(const Plan& plan) {
    return plan.buffers * kSources * slab_bytes(plan);
  }

  __host__ __device__ static int list_at(const Plan& plan, int warps) {
    return rows_at(plan) + warps * 16 * kRowPitch;
  }

  __host__ __device__ static int additional_at(const Plan& plan, int warps) {
    if (kArraysApart) return list_at(plan, warps);
    const int runs = (plan.slab_tokens + kSlabTokensPerWarp - 1) / kSlabTokensPerWarp;
    return list_at(plan, warps) + runs * kSlabTokensPerWarp * sizeof(int2);
  }

  __host__ __device__ static int bytes(const Plan& plan, int warps) {
    return additional_at(plan, warps) + 2 * kSources * chunk_bytes(plan);
  }

 private:
  __host__ __device__ static int whole_lines(int bytes) { return (bytes + 127) & -128; }
};

}  // namespace jax_na::attention::patch
