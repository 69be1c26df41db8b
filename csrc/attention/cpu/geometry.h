// A patch of 16 rows, and the columns that some of them see, a chunk at a time.
#pragma once

#include <utility>

#include "attention/cpu/lanes.h"

namespace jax_na::attention::cpu {
namespace {

constexpr int kChunk = 64;  // columns; their vectors and scores stay in the L1 cache

struct Chunk {
  int count;
  int64_t token[kChunk];
  int64_t diagonal[kChunk];  // in a SpreadRpb
  int32_t slot[kChunk];      // from the origin, for the patch's first row
  uint32_t seen_by[kChunk];  // a bit for each lane
};

inline int lane_coordinate(const Plan& plan, int lane, int axis) {
  for (int inner = axis + 1; inner < kAxes; ++inner) lane >>= plan.axis[inner].log_patch;
  return lane & ((1 << plan.axis[axis].log_patch) - 1);
}

// Along one axis, the offsets from a patch's first row at which a column can be seen.
inline int diagonal_count(const AxisPlan& axis) {
  return axis.rpb_size + (1 << axis.log_patch) - 1;
}

inline int64_t patch_count(const AxisPlan& axis) {
  return int64_t{((axis.rows - 1) / axis.dilation >> axis.log_patch) + 1} * axis.dilation;
}

// The order in which jobs take the patches. All that add to an entry of a bias's gradient follow
// each other, and stay in one job.
class PatchOrder {
 public:
  explicit PatchOrder(const Call& call) : plan_(call.plan) {
    for (const AxisPlan& axis : plan_.axis) of_item_ *= patch_count(axis);
    if (!call.d_bias.data) return;
    run_ = call.d_bias.run;
    together_ = run_ * (call.d_bias.key_step ? 1 : of_item_);
  }

  // Returns the place of a job's first patch.
  int64_t start_of(int64_t copy, int64_t job) const {
    const int64_t of_copy = plan_.batch * of_item_;
    return copy * of_copy + of_copy / together_ * job / plan_.jobs * together_;
  }

  int64_t patch(int64_t place) const {
    if (run_ == 1) return place;
    const int64_t in_run = place % (run_ * of_item_);
    return place - in_run + in_run % run_ * of_item_ + in_run / run_;
  }

 private:
  const Plan& plan_;
  int64_t of_item_ = 1, run_ = 1, together_ = 1;
};

class Patch {
 public:
  explicit Patch(const Call& call) : call_(call) {
    for (int a = 0; a < kAxes; ++a) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int coordinate = coordinate_[a][lane] = lane_coordinate(call.plan, lane, a);
        along_[a].lanes[coordinate] |= 1u << lane;
        row_offset_[lane] =
            row_offset_[lane] * call.plan.axis[a].rows + coordinate * call.plan.axis[a].dilation;
        row_slot_[lane] -= coordinate * slot_step(a);
      }
    }
  }

  // Patches are numbered over the batch and the grid, with the dilation group varying fastest.
  void move_to(int64_t number) {
    int64_t item = number;
    for (const AxisPlan& axis : call_.plan.axis) item /= patch_count(axis);
    const Window* before =
        std::exchange(windows_, call_.windows + item * call_.plan.windows_of_item);
    for (int a = kAxes - 1; a >= 0; --a) {
      const int64_t count = patch_count(call_.plan.axis[a]);
      if (a == kAxes - 1 && call_.ranges.of_rows) {
        place_in_ranges(item, number % count);
      } else if (number % count != along_[a].number || windows_ != before) {
        place(a, number % count);
      }
      number /= count;
    }
    item_ = first_row_ = item;
    inside_ = ~0u;
    for (int a = 0; a < kAxes; ++a) {
      first_row_ = first_row_ * call_.plan.axis[a].rows + along_[a].first_row;
      inside_ &= along_[a].inside;
    }
    shown_ = inside_;
    if (call_.pass != Pass::kKeyGradient || !call_.score.key_codes) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (has_row(lane) && !call_.score.key_codes[row_token(lane)]) shown_ ^= 1u << lane;
    }
  }

  bool has_row(int lane) const { return inside_ >> lane & 1; }
  int64_t row_token(int lane) const { return first_row_ + row_offset_[lane]; }
  int32_t row_slot(int lane) const { return row_slot_[lane]; }

  // A column in the far corner of the box, which no earlier patch has needed. -1 if there is none.
  int64_t new_column_token(int lane) const {
    int64_t token = item_;
    for (int a = 0; a < kAxes; ++a) {
      const std::vector<Column>& columns = along_[a].columns;
      if (coordinate_[a][lane] >= columns.size()) return -1;
      token = token * call_.plan.axis[a].columns + columns.rbegin()[coordinate_[a][lane]].position;
    }
    return token;
  }

  // Leaves out the keys that the mask hides.
  template <typename Action>
  void for_each_chunk(Action act) const {
    const auto& [z, y, x] = along_;
    const AxisPlan* axis = call_.plan.axis;
    const uint32_t* codes = call_.pass == Pass::kKeyGradient ? nullptr : call_.score.key_codes;
    Chunk chunk;
    int count = 0;
    for (const Column& plane : z.columns) {
      for (const Column& line : y.columns) {
        const int64_t first_token =
            ((item_ * axis[0].columns + plane.position) * axis[1].columns + line.position) *
            axis[2].columns;
        const int64_t first_diagonal =
            (int64_t{plane.diagonal} * diagonal_count(axis[1]) + line.diagonal) *
            diagonal_count(axis[2]);
        for (const Column& column : x.columns) {
          chunk.token[count] = first_token + column.position;
          if (codes && !codes[chunk.token[count]]) continue;
          chunk.slot[count] = plane.slot + line.slot + column.slot;
          chunk.diagonal[count] = first_diagonal + column.diagonal;
          chunk.seen_by[count] = shown_ & plane.seen_by & line.seen_by & column.seen_by;
          if (++count < kChunk) continue;
          chunk.count = count;
          act(chunk);
          count = 0;
        }
      }
    }
    chunk.count = count;
    if (count) act(chunk);
  }

 private:
  struct Column {
    int position, diagonal, slot;
    uint32_t seen_by;
  };

  struct Along {
    uint32_t lanes[kLanes] = {};  // with each coordinate
    int64_t number = -1;
    int first_row;    // as a position
    uint32_t inside;  // lanes
    std::vector<Column> columns;
  };

  int slot_step(int a) const {
    return (call_.pass == Pass::kKeyGradient ? -1 : 1) * call_.plan.axis[a].slot_step;
  }

  void place(int a, int64_t number) {
    const AxisPlan& axis = call_.plan.axis[a];
    Along& along = along_[a];
    const int group = number % axis.dilation, first = number / axis.dilation << axis.log_patch;
    along.number = number;
    along.first_row = first * axis.dilation + group;
    along.inside = 0;
    along.columns.clear();
    if (along.first_row >= axis.rows) return;

    const int rows =
        std::min(1 << axis.log_patch, (axis.rows - 1 - along.first_row) / axis.dilation + 1);
    const Window* windows = windows_ + axis.first_window + along.first_row;
    const int start = windows[0].start, end = windows[(rows - 1) * axis.dilation].end;
    along.columns.resize(end - start + 1);
    for (int row = 0; row < rows; ++row) {
      const Window window = windows[row * axis.dilation];
      along.inside |= along.lanes[row];
      along.columns[window.start - start].seen_by ^= along.lanes[row];
      along.columns[window.end - start].seen_by ^= along.lanes[row];
    }
    along.columns.pop_back();

    // The key pass reads the rpb backwards.
    const int origin =
        call_.pass == Pass::kKeyGradient ? axis.rpb_size - 1 - axis.rpb_origin : axis.rpb_origin;
    uint32_t seen_by = 0;
    for (int member = start; member < end; ++member) {
      Column& column = along.columns[member - start];
      seen_by ^= column.seen_by;
      const int position = member * axis.dilation + group, entry = member - first + origin;
      column = {position + axis.columns * ((position < 0) - (position >= axis.columns)),
                std::clamp(entry, 0, diagonal_count(axis) - 1),
                (entry - axis.rpb_size / 2) * slot_step(a), seen_by};
    }
  }

  // The patch lies along the only axis. Leaves out the columns that no row sees.
  void place_in_ranges(int64_t item, int number) {
    const AxisPlan& axis = call_.plan.axis[kAxes - 1];
    Along& along = along_[kAxes - 1];
    along.first_row = number * kLanes;
    const int rows = std::min(kLanes, axis.rows - along.first_row);
    const RowRange* ranges = call_.ranges.of_rows + item * axis.rows + along.first_row;
    along.inside = (1u << rows) - 1;
    int start = axis.columns, end = 0;
    uint32_t mixed = 0;
    for (int row = 0; row < rows; ++row) {
      start = std::min(start, ranges[row].start), end = std::max(end, ranges[row].end);
      mixed |= uint32_t{call_.ranges.column_segments && ranges[row].is_mixed} << row;
    }
    along.columns.assign(std::max(end - start, 0) + 1, {});
    for (int row = 0; row < rows; ++row) {
      if (ranges[row].start >= ranges[row].end) continue;
      along.columns[ranges[row].start - start].seen_by ^= 1u << row;
      along.columns[ranges[row].end - start].seen_by ^= 1u << row;
    }
    uint32_t in_range = 0, kept = 0;
    for (int column = start; column < end; ++column) {
      uint32_t seen_by = in_range ^= along.columns[column - start].seen_by;
      for (uint32_t lanes = in_range & mixed; lanes; lanes &= lanes - 1) {
        const int row = __builtin_ctz(lanes);
        if (call_.ranges.column_segments[item * axis.columns + column] != ranges[row].segment)
          seen_by ^= 1u << row;
      }
      if (seen_by) along.columns[kept++] = {column, 0, 0, seen_by};
    }
    along.columns.resize(kept);
  }

  const Call& call_;
  const Window* windows_ = nullptr;  // of the present batch item
  Along along_[kAxes];
  uint32_t coordinate_[kAxes][kLanes];
  int64_t row_offset_[kLanes] = {};
  int64_t item_, first_row_;
  int32_t row_slot_[kLanes] = {};
  uint32_t inside_, shown_;  // lanes; the second without hidden keys
};

}  // namespace
}  // namespace jax_na::attention::cpu
