// A block's tile, the boxes that cover its windows, and each row's mask in each box.
#pragma once

#include "common/hopper.cuh"
#include "neighborhood/box/plan.h"
#include "neighborhood/rows.cuh"

namespace jax_na::neighborhood::box {

constexpr int kConsumers = 256;  // threads: two warpgroups, after the producers' one
constexpr int kThreads = 128 + kConsumers;

// The coordinate along `axis` of token `index` of a tile or box, whose extents are powers of two.
template <int32_t AxisPlan::* kLog>
__device__ __forceinline__ int coordinate(const Plan& plan, int index, int axis) {
#pragma unroll
  for (int inner = axis + 1; inner < kAxes; ++inner) index >>= plan.axis[inner].*kLog;
  return index & ((1 << plan.axis[axis].*kLog) - 1);
}

// Of this consumer thread's row in the given half.
__device__ __forceinline__ int row_coordinate(const Plan& plan, int half, int axis) {
  const int index = (warp_index() - 4) * 16 + lane_index() / 4 + 8 * half;
  return coordinate<&AxisPlan::log_tile>(plan, index, axis);
}

// Along one axis, in all dilation groups.
__host__ __device__ inline int tile_count(const AxisPlan& axis) {
  return (((axis.rows - 1) / axis.dilation >> axis.log_tile) + 1) * axis.dilation;
}

// Blocks are (tile, head, batch item). Boxes start where the tile's first window starts, so none
// is spent on alignment.
struct Tile {
  int first[kAxes];   // position of the first row
  int origin[kAxes];  // the first column, counted within the tile's dilation group
  int boxes[kAxes];

  __device__ __forceinline__ explicit Tile(const Schedule& schedule) {
#pragma unroll
    for (int a = kAxes - 1, rest = blockIdx.x; a >= 0; --a) {
      const AxisPlan& axis = schedule.plan.axis[a];
      const int tile = rest % tile_count(axis), group = tile % axis.dilation;
      rest /= tile_count(axis);
      first[a] = (tile / axis.dilation << axis.log_tile) * axis.dilation + group;
      origin[a] = window(schedule, a, 0).x;
      const int end = window(schedule, a, (1 << axis.log_tile) - 1).y;
      boxes[a] = ((end - origin[a] - 1) >> axis.log_box) + 1;
    }
  }

  // Of the tile's row with this coordinate. Rows past the grid borrow their group's last window.
  __device__ __forceinline__ int2 window(const Schedule& schedule, int a, int coordinate) const {
    const AxisPlan& axis = schedule.plan.axis[a];
    const int last = axis.rows - 1 - (axis.rows - 1 - first[a] % axis.dilation) % axis.dilation;
    return schedule.windows[axis.first_window + min(first[a] + coordinate * axis.dilation, last)];
  }

  __device__ __forceinline__ int box_count() const { return boxes[0] * boxes[1] * boxes[2]; }

  __device__ __forceinline__ int3 box_corner(const Plan& plan, int box) const {
    const int line = box / boxes[2], plane = line / boxes[1];
    const auto position = [&](int a, int index) {
      const AxisPlan& axis = plan.axis[a];
      return (origin[a] + (index << axis.log_box)) * axis.dilation + first[a] % axis.dilation;
    };
    return make_int3(position(2, box - line * boxes[2]), position(1, line - plane * boxes[1]),
                     position(0, plane));
  }

  __device__ __forceinline__ RowTokens row_tokens(const Plan& plan) const {
    RowTokens rows = {{blockIdx.z, blockIdx.z}, {true, true}};
#pragma unroll
    for (int i = 0; i < 2 * kAxes; ++i) {
      const int half = i / kAxes, a = i % kAxes,
                at = first[a] + row_coordinate(plan, half, a) * plan.axis[a].dilation;
      rows.token[half] = rows.token[half] * plan.axis[a].rows + at;
      rows.inside[half] &= at < plan.axis[a].rows;
    }
    return rows;
  }
};

// [axis][c][lane % 4]: which of a lane's columns lie before coordinate c of the box.
template <int kColumns>
using MaskWords = uint32_t[kAxes][kColumns + 1][4];

// A window is a product of ranges, so a row's mask is the AND of one word for each axis.
template <int kColumns>
class Masks {
  static constexpr int kBits = kColumns / 4;

 public:
  // All consumers construct this together.
  __device__ __forceinline__ Masks(const Schedule& schedule, const Tile& tile,
                                   MaskWords<kColumns>& words)
      : plan_(schedule.plan), tile_(tile), words_(words) {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = plan_.axis[a];
      for (int c = (threadIdx.x - 128) / 4; c <= 1 << axis.log_box; c += kConsumers / 4) {
        uint32_t bits = 0;
        for (int i = 0; i < kBits; ++i) {
          const int column = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
          bits |= uint32_t{coordinate<&AxisPlan::log_box>(plan_, column, a) < c} << i;
        }
        words[a][c][lane_index() % 4] = bits;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int2 window = tile.window(schedule, a, row_coordinate(plan_, half, a));
        window_[half][a] = make_int2(window.x - tile.origin[a], window.y - tile.origin[a]);
      }
    }
    sync_named(3, kConsumers);
  }

  // Moves to the next box, and from the last back to the first.
  __device__ __forceinline__ void advance() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (at_[2] == 0) outer_[half] = inside(half, 0) & inside(half, 1);
      keep_[half] = outer_[half] & inside(half, 2);
    }
    if (++at_[2] < tile_.boxes[2]) return;
    at_[2] = 0;
    if (++at_[1] < tile_.boxes[1]) return;
    at_[1] = 0;
    if (++at_[0] == tile_.boxes[0]) at_[0] = 0;
  }

  // Sets the entries outside the rows' windows to `hidden`.
  __device__ __forceinline__ void apply(Accumulator<kColumns>& scores, float hidden) const {
    if (__all_sync(kAllLanes, (keep_[0] & keep_[1]) == ~0u >> (32 - kBits))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        float& score = scores.at[i / 2][2 * half + i % 2];
        score = keep_[half] & 1u << i ? score : hidden;
      }
    }
  }

 private:
  __device__ __forceinline__ uint32_t inside(int half, int a) const {
    const int log = plan_.axis[a].log_box;
    const auto before = [&](int column) {
      return words_[a][__vimin_s32_relu(column - (at_[a] << log), 1 << log)][lane_index() % 4];
    };
    return before(window_[half][a].y) & ~before(window_[half][a].x);
  }

  const Plan& plan_;
  const Tile& tile_;
  const MaskWords<kColumns>& words_;
  int2 window_[2][kAxes];  // from the first box's corner
  int at_[kAxes] = {0, 0, 0};
  uint32_t outer_[2], keep_[2];
};

}  // namespace jax_na::neighborhood::box
