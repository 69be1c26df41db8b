// How chunks reach shared memory.
#pragma once

#include "common/rows.cuh"
#include "delta/sequences.cuh"
#include "delta/tiles.cuh"

namespace jax_na::delta {

// kThreads threads, which start copies together.
template <int kThreads>
struct Copiers {
  int thread;

  // Channels from `first_unit` on, with zeros for tokens and channels that do not exist.
  template <int kChannels>
  __device__ __forceinline__ void fetch(TokenRows<kChannels>& to, const Vectors& from,
                                        const Chunk& chunk, int head, int first_unit = 0) const {
    constexpr int kUnits = kChannels / 8;
    const int unit = thread % kUnits;
#pragma unroll
    for (int n = 0; n < kChunk; n += kThreads / kUnits) {
      const int row = n + thread / kUnits;
      copy_async(shared_address(&to.at[row][unit]),
                 from.data + unit_index(from, chunk.first + row, head, first_unit + unit),
                 row < chunk.tokens && first_unit + unit < from.head_units);
    }
  }

  template <typename Record>
  __device__ __forceinline__ void fetch(Record& to, const void* from) const {
#pragma unroll
    for (int n = 0; n < sizeof(Record) / 16; n += kThreads) {
      copy_async(shared_address(&to) + 16 * (n + thread),
                 static_cast<const uint4*>(from) + n + thread, true,
                 n + thread < sizeof(Record) / 16);
    }
  }
};

// Converts a gate to base 2. At -128 the decay is 0 already, and a lower value would swamp the
// gates that are added to it.
__device__ __forceinline__ float in_base_2(float gate) {
  constexpr float kLeast = -128;
  return gate * kLog2E < kLeast ? kLeast : gate * kLog2E;
}

// The inverse of a token's length, or 1 unless the problem normalizes.
template <typename T, int kDim>
__device__ __forceinline__ float norm_of(const Problem& problem, const TokenRows<kDim>& rows,
                                         int token) {
  if (!problem.normalizes) return 1;
  float sum = kNormEpsilon;
#pragma unroll 4
  for (int n = 0; n < kDim / 8; ++n) {
    const uint4 unit = rows.at[token][n];
    for (const uint32_t word : {unit.x, unit.y, unit.z, unit.w}) {
      const float2 pair = widen_pair<T>(word);
      sum += pair.x * pair.x + pair.y * pair.y;
    }
  }
  return rsqrtf(sum);
}

// Unlike __syncthreads(), this may be reached by different warps in different branches.
__device__ __forceinline__ void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

constexpr int kMostStages = 4;

__device__ constexpr int stages_that_fit(int stage_bytes, int room) {
  return room < stage_bytes                 ? 1
         : room < kMostStages * stage_bytes ? room / stage_bytes
                                            : kMostStages;
}

// Calls fetch(n, stage) for each of `count` records, as early as there is room. Every warp of the
// block goes through the ring, though its `fetch` may be empty.
template <typename Products, typename Stage, typename Fetch>
class Ring {
 public:
  __device__ __forceinline__ Ring(Stage* memory, int stages, int count, Fetch fetch)
      : memory_(memory), stages_(stages), count_(count), fetch_(fetch) {
#pragma unroll 1
    while (fetched_ < stages - 1) fetch_next();
  }

  // Gives up the record before, and waits for the next.
  __device__ __forceinline__ const Stage& next() {
    if (stages_ == 4) {
      wait_for_groups_of_copies<2>();
    } else if (stages_ == 3) {
      wait_for_groups_of_copies<1>();
    } else {
      if (stages_ == 1) sync_block(), fetch_next();
      wait_for_groups_of_copies<0>();
    }
    Products::publish();
    sync_block();
    if (stages_ > 1) fetch_next();
    return memory_[to_];  // which is the slot that will be filled next
  }

 private:
  __device__ __forceinline__ void fetch_next() {
    if (fetched_ < count_) fetch_(fetched_, memory_[to_]);
    close_group_of_copies();
    ++fetched_;
    to_ = to_ + 1 == stages_ ? 0 : to_ + 1;
  }

  Stage* memory_;
  const int stages_, count_;
  Fetch fetch_;
  int fetched_ = 0, to_ = 0;
};

}  // namespace jax_na::delta
