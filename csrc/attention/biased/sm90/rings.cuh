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

template <int kDim>
constexpr int kTileBytes = kTileTokens * 2 * kDim;

// All that a warpgroup needs to know about a stage. Most stages need only the first 16 bytes.
struct alignas(16) Note {
  enum : uint32_t {
    kHasWork = 1,
    kIsLast = 2,        // of the job
    kHidesColumns = 4,  // some of the other tokens do not count
    kHidesPairs = 8,    // bounds cut the tile, or the call has a mask of pairs
    kDropsPairs = 16,
  };

  uint32_t flags, row;
  uint64_t columns;  // the other tokens that count
  int head, own_tile, other_tile;
  Bounds bounds;
};

struct Header {
  Note notes[kMostGroups];
  float statistics[kMostGroups - 1][2][kTileTokens];  // no pass that reads them has more groups
};

static_assert(sizeof(Header) <= kHeaderBytes);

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
      for (auto& two : barriers.own) Cursor::initialize(two, 4 * schedule.groups);
      for (auto& two : barriers.stages) Cursor::initialize(two, 4 * schedule.groups);
      for (uint64_t& one : barriers.landed) Barrier{shared_address(&one)}.initialize(1);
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
