// Brings tiles of a row's tokens into shared memory, ahead of their use.
#pragma once

#include "common/rows.cuh"

namespace jax_na::attention::biased::sm80 {

// Where a tile's terms come from.
struct TileTerms {
  const float* own;  // the first token's
  // A load from global memory would hold up the tile's copies. So the terms that decide what to
  // copy arrive with an earlier tile.
  uint32_t carrier;    // that tile in shared memory, or 0 if there is none
  const float* later;  // the terms for this tile to carry, or null
};

// kTokens tokens of two arrays side by side, then kTerms floats for each, and the carried terms.
// The pitch is an odd number of 16-byte units, which spares ldmatrix its bank conflicts.
template <int kVector, int kTokens, int kTerms>
struct Tile {
  static constexpr int kPitch = 2 * kVector + 16;
  static constexpr int kBytes = kTokens * (kPitch + 4 * (kTerms + 1));
  uint32_t at;

  // The block copies tokens from `first` on of a row. Those past its end become zeros. With
  // `hides`, so do those whose first term is -inf: hidden keys and dead queries, which may hold
  // anything.
  template <int kThreads>
  __device__ __forceinline__ void fetch(const Side& side, const Vectors& a, const Vectors& b,
                                        const TileTerms& terms, bool hides, uint32_t row, int head,
                                        int first) const {
    constexpr int kLanes = kLanesOfVector<kVector>, kTogether = kThreads / kLanes;
    static_assert(kTokens % kTogether == 0 && (kTerms + 1) * kTokens / 4 <= kThreads);
    const int unit = threadIdx.x % kLanes, own = threadIdx.x / kLanes;
    const bool writes = has_unit<kVector, kLanes>(0, unit);
    const uint32_t token = row * side.tokens + first + own, to = at + own * kPitch + 16 * unit;
    float own_terms[kTokens / kTogether] = {};
    if (hides && terms.carrier) {
#pragma unroll
      for (int i = 0; i < kTokens; i += kTogether) {
        own_terms[i / kTogether] =
            __uint_as_float(load_shared_word(Tile{terms.carrier}.term(kTerms, own + i)));
      }
    } else if (hides) {
#pragma unroll
      for (int i = 0; i < kTokens; i += kTogether)
        own_terms[i / kTogether] = __ldg(terms.own + own + i);
    }
#pragma unroll
    for (int i = 0; i < kTokens; i += kTogether) {
      const bool inside = first + own + i < side.tokens && own_terms[i / kTogether] != -INFINITY;
      copy_async(to + i * kPitch, a.data + unit_index(a, token + i, head, unit),
                 inside && unit < a.head_units, writes);
      copy_async(to + i * kPitch + kVector, b.data + unit_index(b, token + i, head, unit),
                 inside && unit < b.head_units, writes);
    }
    const int array = threadIdx.x / (kTokens / 4), place = threadIdx.x % (kTokens / 4) * 4;
    const float* from = array < kTerms ? terms.own + array * side.padded : terms.later;
    copy_async(at + kTokens * kPitch + 16 * threadIdx.x,
               reinterpret_cast<const uint4*>(from + place), true,
               array < kTerms || (array == kTerms && hides && terms.later));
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

// Takes `count` stages through a ring of one to three buffers. The first stages start on
// construction. fetch(n, address, earlier, lead) starts a stage's copies. `earlier` is the address
// of a stage that has arrived, or 0. Unless `lead` is 0, stage n is the `earlier` of stage n +
// lead.
template <int kBytes, typename Fetch>
class Stream {
 public:
  __device__ __forceinline__ Stream(const void* memory, int buffers, int count, Fetch fetch)
      : memory_(shared_address(memory)), buffers_(buffers), count_(count), fetch_(fetch) {
#pragma unroll 1
    for (int n = 0; n < buffers - 1; ++n) start(n, n, 0);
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
      const uint32_t arrived = buffers_ > 1 ? memory_ + present * kBytes : 0;
      if (!is_late) start(n + buffers_ - 1, spare, arrived);
      if (buffers_ == 1) {
        wait_for_groups_of_copies<0>();
        __syncthreads();
      }
      compute(n, memory_ + present * kBytes);
      if (is_late) start(n + 2, spare, arrived);
      spare = present;
      present = present + 1 == buffers_ ? 0 : present + 1;
    }
  }

 private:
  __device__ __forceinline__ void start(int n, int buffer, uint32_t earlier) const {
    const int lead = n + buffers_ - 1 < count_ ? buffers_ - 1 : 0;
    if (n < count_) fetch_(n, memory_ + buffer * kBytes, earlier, lead);
    close_group_of_copies();
  }

  const uint32_t memory_;
  const int buffers_, count_;
  const Fetch fetch_;
};

}  // namespace jax_na::attention::biased::sm80
