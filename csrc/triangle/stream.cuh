// Brings tiles of a row's tokens into shared memory, ahead of their use.
#pragma once

#include <cmath>

#include "common/rows.cuh"
#include "triangle/params.h"

namespace jax_na::triangle {

// kTokens tokens of two arrays side by side, then kTerms floats for each. The pitch is an odd
// number of 16-byte units, which spares ldmatrix its bank conflicts.
template <int kVector, int kTokens, int kTerms>
struct Tile {
  static constexpr int kPitch = 2 * kVector + 16;
  static constexpr int kBytes = kTokens * (kPitch + 4 * kTerms);
  uint32_t at;

  // The block copies tokens from `first` on of a row. Those past its end become zeros. With a mask,
  // so do those whose first term is -inf: hidden keys and dead queries, which may hold anything.
  template <int kThreads>
  __device__ __forceinline__ void fetch(const Problem& problem, const Vectors& a, const Vectors& b,
                                        const float* terms, uint32_t row, int head,
                                        int first) const {
    constexpr int kUnits = kVector / 16, kTogether = kThreads / kUnits;
    static_assert(kTokens % kTogether == 0);
    const int unit = threadIdx.x % kUnits, own = threadIdx.x / kUnits;
    const uint32_t token = row * problem.tokens + first + own, to = at + own * kPitch + 16 * unit;
    float own_terms[kTokens / kTogether] = {};
#pragma unroll
    for (int i = 0; i < kTokens; i += kTogether) {
      if (problem.has_mask) own_terms[i / kTogether] = __ldg(terms + first + own + i);
    }
#pragma unroll
    for (int i = 0; i < kTokens; i += kTogether) {
      const bool inside = first + own + i < problem.tokens && own_terms[i / kTogether] != -INFINITY;
      copy_async(to + i * kPitch, a.data + unit_index(a, token + i, head, unit),
                 inside && unit < a.head_units);
      copy_async(to + i * kPitch + kVector, b.data + unit_index(b, token + i, head, unit),
                 inside && unit < b.head_units);
    }
    const int array = threadIdx.x / (kTokens / 4), place = threadIdx.x % (kTokens / 4) * 4;
    copy_async(at + kTokens * kPitch + 16 * threadIdx.x,
               reinterpret_cast<const uint4*>(terms + array * problem.padded + first + place), true,
               array < kTerms);
  }

  // This lane's addresses of 16 tokens of one array: for add_dot_products, and for add_weighted or
  // Operand::load.
  __device__ __forceinline__ uint32_t for_products(int step, int array) const {
    const int lane = lane_index();
    return at + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16 + offset(step, array);
  }

  __device__ __forceinline__ uint32_t for_sums(int step, int array) const {
    return at + lane_index() % 16 * kPitch + lane_index() / 16 * 16 + offset(step, array);
  }

  __device__ __forceinline__ uint32_t term(int array, int token) const {
    return at + kTokens * kPitch + 4 * (array * kTokens + token);
  }

  // One array of terms, each all the way down its column.
  template <int kPatches>
  __device__ __forceinline__ void spread_terms(Scores (&to)[kPatches], int step, int array) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const uint2 pair = load_shared_pair(term(array, 16 * step + 8 * n + lane_index() % 4 * 2));
#pragma unroll
      for (int i = 0; i < 4 * kPatches; ++i)
        to[i / 4].at[n][i % 4] = __uint_as_float(i % 2 ? pair.y : pair.x);
    }
  }

 private:
  __device__ __forceinline__ static int offset(int step, int array) {
    return 16 * step * kPitch + array * kVector;
  }
};

// Takes `count` stages through a ring of one to three buffers. fetch(n, address) starts a stage's
// copies; the first ones start on construction.
template <int kBytes, typename Fetch>
class Stream {
 public:
  __device__ __forceinline__ Stream(const void* memory, int buffers, int count, Fetch fetch)
      : memory_(shared_address(memory)), buffers_(buffers), count_(count), fetch_(fetch) {
#pragma unroll 1
    for (int n = 0; n < buffers - 1; ++n) start(n, n);
  }

  template <typename Compute>
  __device__ __forceinline__ void run(Compute compute) const {
    // A warp stalls while it starts copies. With time to spare, half of them do so after their
    // work, so that each scheduler has a warp that computes.
    const bool is_late = buffers_ == 3 && warp_index() / 4 % 2;
    int present = 0, spare = buffers_ - 1;
#pragma unroll 1
    for (int n = 0; n < count_; ++n) {
      buffers_ == 3 ? wait_for_groups_of_copies<1>() : wait_for_groups_of_copies<0>();
      __syncthreads();
      if (!is_late) start(n + buffers_ - 1, spare);
      if (buffers_ == 1) {
        wait_for_groups_of_copies<0>();
        __syncthreads();
      }
      compute(n, memory_ + present * kBytes);
      if (is_late) start(n + 2, spare);
      spare = present;
      present = present + 1 == buffers_ ? 0 : present + 1;
    }
  }

 private:
  __device__ __forceinline__ void start(int n, int buffer) const {
    if (n < count_) fetch_(n, memory_ + buffer * kBytes);
    close_group_of_copies();
  }

  const uint32_t memory_;
  const int buffers_, count_;
  const Fetch fetch_;
};

}  // namespace jax_na::triangle
