// Shared memory: a ring of own tiles, which change with the job, and a ring of stages.
//
// A stage starts with a note for each warpgroup and statistics for each row. Then come two tiles of
// vectors for each row, and then tiles of the bias, or in the bias pass those of keys and values.
#pragma once

#include "attention/biased/sm90/jobs.cuh"
#include "common/hopper.cuh"

namespace jax_na::attention::biased::sm90 {

constexpr int kMostGroups = 4;  // of consumers
constexpr int kFillers = 3;     // the producers' warps that fill stages; the last one has own tiles
constexpr int kAlignment = 1024;  // of the swizzle

template <int kDim>
constexpr int kTileBytes = kTileTokens * 2 * kDim;

// A tile of a float32 bias is copied with so many keys, which spares its reads the bank conflicts.
template <bool kOwnsKeys>
constexpr int kWideBiasPitch = kOwnsKeys ? 68 : 72;

// All that a warpgroup needs to know about a stage. Most stages need only the first 16 bytes.
struct alignas(16) Note {
  uint64_t columns;   // the other tokens that count; none if the warpgroup has nothing to do
  uint32_t is_last;   // of the job
  uint32_t is_plain;  // all own tokens see all those columns, with no dropout
  uint32_t row;
  int head, own_tile, other_tile;
  Bounds bounds;
};

struct Header {
  Note notes[kMostGroups];
  float statistics[kMostGroups - 1][2][kTileTokens];  // no pass that reads them has more groups
};

constexpr int kHeaderBytes = 2 * kAlignment;
static_assert(sizeof(Header) <= kHeaderBytes);

template <typename Record>
__device__ __forceinline__ Record& in_shared(uint32_t at) {
  return *static_cast<Record*>(__cvta_shared_to_generic(at));
}

// Where a warp is in a ring. Every warp that uses the ring goes through all its slots.
class Cursor {
 public:
  __device__ __forceinline__ explicit Cursor(uint32_t barriers) : barriers_(barriers) {}

  __device__ __forceinline__ int slot() const { return slot_; }
  __device__ __forceinline__ Barrier full() const { return {barriers_ + 16 * slot_}; }
  __device__ __forceinline__ Barrier vacant() const { return {barriers_ + 16 * slot_ + 8}; }

  __device__ __forceinline__ void wait_until_full() const { full().wait(parity_); }
  __device__ __forceinline__ void wait_for_room() const { vacant().wait(parity_ ^ 1); }

  // For a consumer's warp, once its loads and products that read the slot have finished.
  __device__ __forceinline__ void release() const {
    __syncwarp();
    if (lane_index() == 0) vacant().arrive();
  }

  __device__ __forceinline__ void advance(int slots) {
    if (++slot_ == slots) slot_ = 0, parity_ ^= 1;
  }

 private:
  uint32_t barriers_, slot_ = 0, parity_ = 0;
};

struct Barriers {
  uint64_t own[2][2], stages[kMostStages][2];  // full and vacant
  uint64_t landed[kFillers];                   // for a stage that a filler must still clean
};

struct Rings {
  const Schedule& schedule;
  uint32_t own_memory, stage_memory;
  Cursor own, stages;

  // The whole block constructs this together.
  __device__ __forceinline__ Rings(const Schedule& schedule, const void* unaligned,
                                   Barriers& barriers)
      : schedule(schedule),
        own_memory((shared_address(unaligned) + kAlignment - 1) / kAlignment * kAlignment),
        stage_memory(uniform(own_memory + schedule.own_stages * schedule.own_bytes)),
        own(shared_address(barriers.own)),
        stages(uniform(shared_address(barriers.stages))) {
    if (threadIdx.x == 0) {
      const auto initialize = [](uint64_t& at, int arrivals) {
        Barrier{shared_address(&at)}.initialize(arrivals);
      };
      const int warps = 4 * schedule.groups();
      for (auto& two : barriers.own) initialize(two[0], 1), initialize(two[1], warps);
      for (auto& two : barriers.stages) initialize(two[0], 1), initialize(two[1], warps);
      for (uint64_t& one : barriers.landed) initialize(one, 1);
    }
    publish_stores();
    __syncthreads();
  }

  template <int kDim, int kArrays>
  __device__ __forceinline__ uint32_t own_tile(int group, int array) const {
    return own_memory + own.slot() * schedule.own_bytes +
           (group * kArrays + array) * kTileBytes<kDim>;
  }

  __device__ __forceinline__ uint32_t stage() const {
    return stage_memory + stages.slot() * schedule.stage_bytes;
  }

  // Within a stage, whose tiles of vectors come in pairs.
  template <int kDim>
  __device__ __forceinline__ static uint32_t tile_offset(int pair, int array) {
    return kHeaderBytes + (2 * pair + array) * kTileBytes<kDim>;
  }

  template <int kDim>
  __device__ __forceinline__ uint32_t bias_offset(int across) const {
    return tile_offset<kDim>(schedule.rows, 0) + across * schedule.bias_bytes;
  }
};

}  // namespace jax_na::attention::biased::sm90
