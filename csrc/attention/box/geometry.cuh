// A block's tile, and the boxes that cover its windows.
#pragma once

#include "attention/box/plan.h"
#include "attention/rows.cuh"
#include "common/hopper.cuh"

namespace jax_na::attention::box {

constexpr int kConsumers = 256;  // threads: two warpgroups, after the producers' one
constexpr int kThreads = 128 + kConsumers;

// 0 or 1. Known to be uniform, which keeps the descriptors of its rows in uniform registers.
__device__ __forceinline__ int consumer_group() { return uniform(threadIdx.x / 128) - 1; }

// The column that lane t of a quad has in this lane's bit of its mask, so a ballot makes the word.
__device__ __forceinline__ int own_column(int t) {
  return lane_index() / 2 * 8 + 2 * t + lane_index() % 2;
}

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

__device__ __forceinline__ int copy_index(const Plan& plan) {
  return blockIdx.z / plan.batch_of_copy;
}

// Blocks are (tile, head, batch item). Boxes start where the tile's first window starts, so none
// is spent on alignment, unless the windows wrap around: then no copy may straddle the seam. Rows
// and columns are counted within the tile's dilation group.
struct Tile {
  int group[kAxes];
  int first[kAxes];   // row
  int origin[kAxes];  // the first column
  int boxes[kAxes];

  __device__ __forceinline__ explicit Tile(const Schedule& schedule) {
    uint32_t rest = blockIdx.x;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      first[a] = schedule.groups[a].tiles.take_from(rest) << schedule.plan.axis[a].log_tile;
    }
    int end[kAxes];
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      group[a] = schedule.groups[a].first + schedule.groups[a].count.take_from(rest);
      origin[a] = window(schedule, a, 0).x;
      end[a] = window(schedule, a, (1 << schedule.plan.axis[a].log_tile) - 1).y;
    }
    // In a loop of its own, so that no branch makes one axis's loads wait for another's.
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = schedule.plan.axis[a];
      const int size = axis.period, whole = -1 << axis.log_piece;
      if (origin[a] < 0) {
        origin[a] &= whole;
      } else if (end[a] > size) {
        origin[a] = size + ((origin[a] - size) & whole);
      }
      boxes[a] = ((end[a] - origin[a] - 1) >> axis.log_box) + 1;
    }
  }

  __device__ __forceinline__ int position(const Plan& plan, int a, int member) const {
    return member * plan.axis[a].dilation + group[a];
  }

  // Of the tile's row with this coordinate. Rows past the grid borrow their group's last window.
  __device__ __forceinline__ int2 window(const Schedule& schedule, int a, int coordinate) const {
    const AxisPlan& axis = schedule.plan.axis[a];
    const int row = min(first[a] + coordinate, schedule.groups[a].rows - 1);
    return schedule.windows[axis.first_window + position(schedule.plan, a, row)];
  }

  __device__ __forceinline__ int box_count() const { return boxes[0] * boxes[1] * boxes[2]; }

  // Innermost axis first, as the copy engine takes it.
  __device__ __forceinline__ int3 box_corner(const Plan& plan, uint32_t box) const {
    const uint32_t line = box / boxes[2], plane = line / boxes[1];
    const auto along = [&](int a, int index) {
      return origin[a] + (index << plan.axis[a].log_box);
    };
    return make_int3(along(2, box - line * boxes[2]), along(1, line - plane * boxes[1]),
                     along(0, plane));
  }

  // Where the copy that starts at this column lies in the grid.
  __device__ __forceinline__ static int wrapped(const AxisPlan& axis, int column) {
    if (column + (1 << axis.log_piece) <= 0) return column + axis.period;
    return column >= axis.period ? column - axis.period : column;
  }

  // Where the piece that this lane copies lies in the grid.
  __device__ __forceinline__ static int3 own_piece(const Plan& plan, int3 corner) {
    const auto along = [&](const AxisPlan& axis, int column) {
      return wrapped(axis, column + (lane_index() << axis.log_piece & (1 << axis.log_box) - 1));
    };
    return make_int3(along(plan.axis[2], corner.x), along(plan.axis[1], corner.y),
                     along(plan.axis[0], corner.z));
  }

  // The token of a column of the box with this corner; negative outside the grid.
  __device__ __forceinline__ int column_token(const Plan& plan, int3 corner, int column) const {
    const int corners[kAxes] = {corner.z, corner.y, corner.x};
    uint32_t token = blockIdx.z;
    bool inside = true;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int in_box = coordinate<&AxisPlan::log_box>(plan, column, a);
      const int copy = in_box & -1 << plan.axis[a].log_piece;
      const uint32_t at =
          position(plan, a, wrapped(plan.axis[a], corners[a] + copy) + in_box - copy);
      token = token * plan.axis[a].columns + at;
      inside &= at < plan.axis[a].columns;
    }
    return inside ? static_cast<int>(token) : -1;
  }

  // The token of the group's first member, in a grid with these lengths.
  __device__ __forceinline__ int group_token(const Plan& plan, int32_t AxisPlan::* length) const {
    return (group[0] * plan.axis[1].*length + group[1]) * plan.axis[2].*length + group[2];
  }

  __device__ __forceinline__ RowTokens row_tokens(const Plan& plan) const {
    RowTokens rows = {{blockIdx.z, blockIdx.z}, {true, true}};
#pragma unroll
    for (int i = 0; i < 2 * kAxes; ++i) {
      const int half = i / kAxes, a = i % kAxes;
      const int at = position(plan, a, first[a] + row_coordinate(plan, half, a));
      rows.token[half] = rows.token[half] * plan.axis[a].rows + at;
      rows.inside[half] &= at < plan.axis[a].rows;
    }
    return rows;
  }
};

// The two warpgroups split the tile's outermost axis, so its first and last boxes may serve only
// one of them. The other's boxes are consecutive unless an axis further out has several.
struct OwnBoxes {
  int first, count;

  __device__ __forceinline__ OwnBoxes(const Schedule& schedule, const Tile& tile)
      : first(0), count(tile.box_count()) {
    const int group = consumer_group();
    int inner = 1;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; inner *= tile.boxes[a--]) {
      const AxisPlan& axis = schedule.plan.axis[a];
      const auto box_of = [&](int column) { return (column - tile.origin[a]) >> axis.log_box; };
      if (inner * tile.boxes[a] != tile.box_count() || tile.boxes[a] == 1) continue;
      const int begin = coordinate<&AxisPlan::log_tile>(schedule.plan, 64 * group, a);
      const int last = coordinate<&AxisPlan::log_tile>(schedule.plan, 64 * group + 63, a);
      first = uniform(inner * box_of(tile.window(schedule, a, begin).x));
      count = uniform(inner * (box_of(tile.window(schedule, a, last).y - 1) + 1) - first);
    }
  }

  __device__ __forceinline__ bool has(int box) const {
    return static_cast<uint32_t>(box - first) < static_cast<uint32_t>(count);
  }
};

}  // namespace jax_na::attention::box
