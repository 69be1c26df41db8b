// Reads the plan: where a patch lies in its tile, and which columns of a slab it visits.
#pragma once

#include "common/divisor.cuh"
#include "common/ptx.cuh"

namespace jax_na::attention::patch {

// Three coordinates share a word, 9 bits and a guard bit each, so one subtraction compares all.
constexpr int kCoordinateBits = 10;
constexpr uint32_t kOnes = 1u << 2 * kCoordinateBits | 1u << kCoordinateBits | 1u;
constexpr uint32_t kGuards = kOnes << (kCoordinateBits - 1);
// Fills the last step of a footprint. It lies past the end of every window.
constexpr uint32_t kPaddingColumn = kMaxSlabExtent;

__device__ __forceinline__ bool keeps_guards(uint32_t difference) {
  return (~difference & kGuards) == 0;
}

__device__ __forceinline__ int coordinate_shift(int axis) {
  return (kAxes - 1 - axis) * kCoordinateBits;
}

__device__ __forceinline__ int unpack_coordinate(uint32_t packed, int axis) {
  return packed >> coordinate_shift(axis) & kMaxSlabExtent;
}

__device__ __forceinline__ int read_word(const Schedule& schedule, int at) {
  return __ldg(schedule.words + at);
}

__device__ __forceinline__ const int2* pairs_at(const Schedule& schedule, int at) {
  return reinterpret_cast<const int2*>(schedule.words + at);
}

__device__ __forceinline__ int2 read_pair(const Schedule& schedule, int at) {
  return __ldg(pairs_at(schedule, at));
}

__device__ __forceinline__ TileClass read_class(const Schedule& schedule, int axis, int index) {
  const int32_t* first = schedule.words + schedule.plan.axis[axis].classes_at;
  return reinterpret_cast<const TileClass*>(first)[index];
}

// The launch's second axis runs over the copies.
__device__ __forceinline__ int rpb_head(const Plan& plan, int head) {
  return blockIdx.y * plan.heads + head;
}

// The coordinate, within its patch, of this lane's row in the given half.
__device__ __forceinline__ int row_coordinate(const Plan& plan, int half, int axis) {
  int row = lane_index() / 4 + 8 * half;
#pragma unroll
  for (int inner = axis + 1; inner < kAxes; ++inner) row >>= plan.axis[inner].log_patch;
  return row & ((1 << plan.axis[axis].log_patch) - 1);
}

struct alignas(8) PatchAxis {
  int begin, end;  // the columns of the halo that some row sees
  int kinds_at;
  int windows_at;
  int lead;  // the halo's first column minus the patch's first row, in positions of the keys
  int16_t first_row;  // in the tile
  uint16_t phase;     // as in the TileClass, for the patch
};

struct Patch {
  PatchAxis axis[kAxes];
};

__device__ __forceinline__ PatchAxis read_patch(const Schedule& schedule, int axis,
                                                const TileClass& tile, int index) {
  const int2 span = read_pair(schedule, tile.spans_at + 2 * index);
  const int first_row = index << schedule.plan.axis[axis].log_patch;
  uint32_t position = first_row + kFine * tile.phase;
  const uint32_t phase = kFine ? divide(position, schedule.plan.axis[axis].row_ratio) : 0;
  return {span.x,
          span.y,
          tile.kinds_at + index,
          tile.windows_at + 2 * first_row,
          tile.lead - int(position),
          int16_t(first_row),
          uint16_t(phase)};
}

// How many positions of the keys this lane's row lies after its patch's first.
__device__ __forceinline__ int row_position(const Plan& plan, const Patch& patch, int half,
                                            int axis) {
  const int row = row_coordinate(plan, half, axis);
  return kFine ? quotient(patch.axis[axis].phase + row, plan.axis[axis].row_ratio) : row;
}

// Reads a footprint's (class, slab, patch) along an axis.
__device__ __forceinline__ PatchAxis read_example(const Schedule& schedule, int axis, int at,
                                                  int& slab) {
  slab = read_word(schedule, at + 1);
  const TileClass tile = read_class(schedule, axis, read_word(schedule, at));
  return read_patch(schedule, axis, tile, read_word(schedule, at + 2));
}

struct SlabIndex {
  int at[kAxes];
};

// The part of one slab that one patch visits, 16 columns a step.
struct Footprint {
  int begin[kAxes];  // in the halo
  int extent[kAxes];
  int cell;        // of its corner, in the slab
  int first_step;  // in the plan's lists of columns
  int steps;
};

__device__ __forceinline__ Footprint locate_footprint(const Schedule& schedule, const Patch& patch,
                                                      const SlabIndex& slab) {
  Footprint footprint = {};
  int shape = 0;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    const AxisPlan& axis = schedule.plan.axis[a];
    const int origin = slab.at[a] * axis.slab + axis.is_swept * patch.axis[a].begin;
    footprint.begin[a] = max(patch.axis[a].begin, origin);
    footprint.extent[a] = max(min(patch.axis[a].end, origin + axis.slab) - footprint.begin[a], 0);
    footprint.cell = footprint.cell * axis.slab + footprint.begin[a] - origin;
    shape += read_word(schedule, axis.shapes_at + footprint.extent[a]);
  }
  const int2 columns = read_pair(schedule, schedule.plan.shapes_at + 2 * shape);
  footprint.first_step = columns.x;
  footprint.steps = columns.y;
  return footprint;
}

// Tokens from the halo's first column to the one with these packed coordinates in a footprint.
__device__ __forceinline__ int column_offset(const Plan& plan, const TileClass (&tile)[kAxes],
                                             const Footprint& footprint, uint32_t packed) {
  int offset = 0;
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    const int at = footprint.begin[a] + unpack_coordinate(packed, a);
    offset += at * plan.axis[a].column_step;
    if (at < tile[a].before) offset += plan.axis[a].period;
    if (at >= tile[a].until) offset -= plan.axis[a].period;
  }
  return offset;
}

}  // namespace jax_na::attention::patch
