// A block's tile, and the boxes that cover its windows.
#pragma once

#include "attention/rows.cuh"
#include "common/divisor.cuh"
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

// The coordinate along `axis` of token `index` of a tile or box. A spare one, past the last token,
// lies past the end of the outermost axis.
__device__ __forceinline__ int coordinate(const Divisor (&extents)[kAxes], uint32_t index,
                                          int axis) {
  asm volatile("" : "+r"(index));  // or the result would take a register from one tile to the next
#pragma unroll
  for (int inner = kAxes - 1; inner > axis; --inner) divide(index, extents[inner]);
  return axis == 0 ? index : divide(index, extents[axis]);
}

// This consumer thread's row in the given half.
__device__ __forceinline__ int own_row(int half) {
  return (warp_index() - 4) * 16 + lane_index() / 4 + 8 * half;
}

// Tiles are numbered by batch item, head, dilation group and place. Boxes start where the tile's
// first window starts, so none is spent on alignment, unless the windows wrap around: then no copy
// may straddle the seam. With ranges they end where the last range ends, since what lies past that
// may be NaN. Rows and columns are counted within the tile's dilation group.
struct Tile {
  int group[kAxes];
  int first[kAxes];   // row
  int origin[kAxes];  // the first column
  int boxes[kAxes];
  uint32_t head, batch;

  __device__ __forceinline__ Tile(const Schedule& schedule, uint32_t number) {
    locate(schedule, number);
    if (schedule.ranges.of_rows) {
      cover_ranges(schedule);
    } else {
      cover_windows(schedule);
    }
  }

  __device__ __forceinline__ void locate(const Schedule& schedule, uint32_t rest) {
    head = divide(rest, schedule.heads_together);
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      uint32_t index = divide(rest, schedule.groups[a].tiles);
      if (a == kAxes - 1 && schedule.plan.is_reversed)
        index = schedule.groups[a].tiles.by - 1 - index;
      first[a] = index * schedule.plan.axis[a].tile;
    }
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a)
      group[a] = schedule.groups[a].first + divide(rest, schedule.groups[a].count);
    head += divide(rest, schedule.sets_of_heads) * schedule.heads_together.by;
    batch = rest;
  }

  // For a whole warp. A tile that sees nothing gets one box, before the first column.
  __device__ __forceinline__ void cover_ranges(const Schedule& schedule) {
    const AxisPlan& axis = schedule.plan.axis[kAxes - 1];
    int start = axis.columns, end = 0;
#pragma unroll
    for (int row = 0; row < kTileRows; row += 32) {
      const int2 own = window(schedule, kAxes - 1, min(row + lane_index(), axis.tile - 1));
      start = min(start, own.x), end = max(end, own.y);
    }
    start = __reduce_min_sync(kAllLanes, start), end = __reduce_max_sync(kAllLanes, end);
    boxes[0] = boxes[1] = 1, origin[0] = origin[1] = 0;
    boxes[2] = quotient(max(end - start, 1) + axis.box - 1, schedule.box[2]);
    origin[2] = end - boxes[2] * axis.box;
  }

  __device__ __forceinline__ void cover_windows(const Schedule& schedule) {
    int end[kAxes];
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      origin[a] = window(schedule, a, 0).x;
      end[a] = window(schedule, a, schedule.plan.axis[a].tile - 1).y;
    }
    // In a loop of its own, so that no branch makes one axis's loads wait for another's.
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = schedule.plan.axis[a];
      const int size = axis.period, whole = -axis.piece;
      if (origin[a] < 0) {
        origin[a] &= whole;
      } else if (end[a] > size) {
        origin[a] = size + ((origin[a] - size) & whole);
      }
      boxes[a] = quotient(end[a] - origin[a] + axis.box - 1, schedule.box[a]);
    }
  }

  __device__ __forceinline__ int copy(const Plan& plan) const { return batch / plan.batch_of_copy; }

  __device__ __forceinline__ int position(const Plan& plan, int a, int member) const {
    return member * plan.axis[a].dilation + group[a];
  }

  // Of the tile's row with this coordinate. Rows past the grid borrow their group's last window.
  __device__ __forceinline__ int2 window(const Schedule& schedule, int a, int coordinate) const {
    const AxisPlan& axis = schedule.plan.axis[a];
    const int row = min(first[a] + coordinate, schedule.groups[a].rows - 1);
    const int2* found = schedule.windows + (axis.first_window + position(schedule.plan, a, row));
    if (a == kAxes - 1 && schedule.ranges.of_rows)
      found = reinterpret_cast<const int2*>(range(schedule, coordinate));
    return *found;
  }

  __device__ __forceinline__ const RowRange* range(const Schedule& schedule, int coordinate) const {
    const int rows = schedule.plan.axis[kAxes - 1].rows;
    return schedule.ranges.of_rows + (batch * rows + min(first[kAxes - 1] + coordinate, rows - 1));
  }

  __device__ __forceinline__ const RowRange& own_range(const Schedule& schedule, int half) const {
    return *range(schedule, min(own_row(half), schedule.tile_rows - 1));
  }

  // Calls act(half) for this consumer's rows with an empty range. They may be padding, whose NaN a
  // weight of zero does not cancel.
  template <typename Action>
  __device__ __forceinline__ void for_each_empty_row(const Schedule& schedule, Action act) const {
    if (!schedule.ranges.of_rows) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_range(schedule, half).end == 0) act(half);
    }
  }

  __device__ __forceinline__ int box_count() const { return boxes[0] * boxes[1] * boxes[2]; }

  // Innermost axis first, as the copy engine takes it.
  __device__ __forceinline__ int3 box_corner(const Plan& plan, uint32_t box) const {
    const uint32_t line = box / boxes[2], plane = line / boxes[1];
    const auto along = [&](int a, int index) { return origin[a] + index * plan.axis[a].box; };
    return make_int3(along(2, box - line * boxes[2]), along(1, line - plane * boxes[1]),
                     along(0, plane));
  }

  // Where the copy that starts at this column lies in the grid.
  __device__ __forceinline__ static int wrapped(const AxisPlan& axis, int column) {
    if (column + axis.piece <= 0) return column + axis.period;
    return column >= axis.period ? column - axis.period : column;
  }

  // Where the piece that this lane copies lies in the grid.
  __device__ __forceinline__ static int3 own_piece(const Plan& plan, int3 corner) {
    const auto along = [&](const AxisPlan& axis, int column) {
      return wrapped(axis, column + lane_index() * (axis.box - axis.piece));
    };
    return make_int3(along(plan.axis[2], corner.x), along(plan.axis[1], corner.y),
                     along(plan.axis[0], corner.z));
  }

  // The token of a column of the box with this corner; negative if it is spare or outside the grid.
  __device__ __forceinline__ int column_token(const Schedule& schedule, int3 corner,
                                              int column) const {
    const Plan& plan = schedule.plan;
    const int corners[kAxes] = {corner.z, corner.y, corner.x};
    uint32_t token = batch;
    bool inside = column < schedule.box_columns;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const int in_box = coordinate(schedule.box, column, a);
      const int copy = in_box < plan.axis[a].piece ? 0 : plan.axis[a].piece;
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

  __device__ __forceinline__ RowTokens row_tokens(const Schedule& schedule) const {
    const Plan& plan = schedule.plan;
    RowTokens rows = {{batch, batch},
                      {own_row(0) < schedule.tile_rows, own_row(1) < schedule.tile_rows}};
#pragma unroll
    for (int i = 0; i < 2 * kAxes; ++i) {
      const int half = i / kAxes, a = i % kAxes;
      const int at = position(plan, a, first[a] + coordinate(schedule.tile, own_row(half), a));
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
    if (schedule.ranges.of_rows) return;
    const int first_row = 64 * consumer_group(),
              last_row = min(first_row + 64, schedule.tile_rows) - 1;
    int inner = 1;
#pragma unroll
    for (int a = kAxes - 1; a >= 0; inner *= tile.boxes[a--]) {
      if (inner * tile.boxes[a] != tile.box_count() || tile.boxes[a] == 1) continue;
      const auto along = [&](int row, int axis) { return coordinate(schedule.tile, row, axis); };
      bool is_one_range = true;
#pragma unroll
      for (int outer = 0; outer < a; ++outer)
        is_one_range &= along(first_row, outer) == along(last_row, outer);
      if (!is_one_range) continue;
      const Divisor& box = schedule.box[a];
      const int begin = tile.window(schedule, a, along(first_row, a)).x - tile.origin[a];
      const int end = tile.window(schedule, a, along(last_row, a)).y - tile.origin[a];
      first = uniform(inner * quotient(begin, box));
      count = uniform(inner * quotient(end + box.by - 1, box) - first);
    }
  }

  __device__ __forceinline__ bool has(int box) const {
    return static_cast<uint32_t>(box - first) < static_cast<uint32_t>(count);
  }
};

}  // namespace jax_na::attention::box
