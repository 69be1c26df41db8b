// A patch of 16 rows, and the columns that some of them see.
#pragma once

#include "attention/cpu/chunks.h"

namespace jax_na::attention::cpu {
namespace {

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
    if (call_.blocks.listed.data) find_row_blocks();
    if (call_.pass != Pass::kKeyGradient || !call_.score.key_codes) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (has_row(lane) && !call_.score.key_codes[row_token(lane)]) shown_ ^= 1u << lane;
    }
  }

  bool has_row(int lane) const { return inside_ >> lane & 1; }
  int64_t row_token(int lane) const { return first_row_ + row_offset_[lane]; }
  int32_t row_slot(int lane) const { return row_slot_[lane]; }

  // Returns a column in the far corner of the patch's footprint, which no earlier patch has needed,
  // or -1.
  int64_t new_column_token(int lane) const {
    int64_t token = item_;
    for (int a = 0; a < kAxes; ++a) {
      const std::vector<Columns>& columns = along_[a].columns;
      if (coordinate_[a][lane] >= columns.size()) return -1;
      token = token * call_.plan.axis[a].columns + columns.rbegin()[coordinate_[a][lane]].position;
    }
    return token;
  }

  // Leaves out the keys that the key mask hides, and the blocks that no row lists for this head.
  void list_chunks(int head, Chunks& chunks) const {
    const auto& [z, y, x] = along_;
    const AxisPlan* axis = call_.plan.axis;
    const uint32_t* codes = call_.pass == Pass::kKeyGradient ? nullptr : call_.score.key_codes;
    const bool has_blocks = call_.blocks.listed.data, has_pages = call_.pages.table;
    chunks.clear();
    Chunk* chunk = chunks.open();
    int count = 0;
    for (const Columns& plane : z.columns) {
      for (const Columns& line : y.columns) {
        const int64_t first_token =
            ((item_ * axis[0].columns + plane.position) * axis[1].columns + line.position) *
            axis[2].columns;
        const int64_t first_diagonal =
            (int64_t{plane.diagonal} * diagonal_count(axis[1]) + line.diagonal) *
            diagonal_count(axis[2]);
        const int32_t first_slot = plane.slot + line.slot;
        const uint32_t sees_line = shown_ & plane.seen_by & line.seen_by;
        for (const Columns& run : x.columns) {
          uint32_t seen_by = sees_line & run.seen_by;
          if (has_blocks) seen_by &= listing(head, plane.block + line.block + run.block);
          if (!seen_by) continue;
          int64_t token = first_token + run.position;
          for (const int64_t end = token + run.count; token < end; ++token) {
            if (codes && !codes[token]) continue;
            // Chunks of pages are aligned, so that no row's bits depend on the other rows.
            if (count == kChunk || (has_pages && count && (token ^ chunk->token[0]) >= kChunk)) {
              chunk->count = std::exchange(count, 0);
              chunk = chunks.open();
            }
            chunk->token[count] = token;
            chunk->slot[count] = first_slot + run.slot;
            chunk->diagonal[count] = first_diagonal + run.diagonal;
            chunk->seen_by[count++] = seen_by;
          }
        }
      }
    }
    chunk->count = count;
    if (has_pages) chunks.look_up(call_.pages);
    chunks.add(call_.additional, item_, inside_);
  }

 private:
  // A run of columns along one axis. With an rpb or slots, and on the outer axes, it has just one.
  struct Columns {
    int position, count, diagonal, slot;
    int64_t block;  // this axis's term of its number
    uint32_t seen_by;
  };

  struct Along {
    uint32_t lanes[kLanes] = {};  // with each coordinate
    int64_t number = -1;
    int first_row;    // as a position
    uint32_t inside;  // lanes
    std::vector<Columns> columns;
  };

  // Where the windows of some lanes start or end.
  struct Bound {
    int member;
    uint32_t lanes;
  };

  // The lanes whose rows lie in one block.
  struct RowBlock {
    const uint8_t* listed;  // for the first head and the first block of columns
    uint32_t lanes;
  };

  int slot_step(int a) const {
    return (call_.pass == Pass::kKeyGradient ? -1 : 1) * call_.plan.axis[a].slot_step;
  }

  // Calls act(first member, end, lanes) for each stretch that the same lanes see.
  template <typename Action>
  static void for_each_stretch(Bound* bounds, int count, Action act) {
    std::sort(bounds, bounds + count, [](Bound a, Bound b) { return a.member < b.member; });
    uint32_t seen_by = 0;
    for (int n = 0; n + 1 < count; ++n) {
      seen_by ^= bounds[n].lanes;
      if (seen_by && bounds[n].member < bounds[n + 1].member)
        act(bounds[n].member, bounds[n + 1].member, seen_by);
    }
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
    Bound bounds[2 * kLanes];
    for (int row = 0; row < rows; ++row) {
      const Window window = windows_[axis.first_window + along.first_row + row * axis.dilation];
      along.inside |= along.lanes[row];
      bounds[row] = {window.start, along.lanes[row]};
      bounds[rows + row] = {window.end, along.lanes[row]};
    }

    // The key pass reads the rpb backwards.
    const int origin =
        call_.pass == Pass::kKeyGradient ? axis.rpb_size - 1 - axis.rpb_origin : axis.rpb_origin;
    const bool has_runs = a == kAxes - 1 && axis.dilation == 1 && !call_.rpb && !call_.score.slots;
    for_each_stretch(bounds, 2 * rows, [&](int start, int end, uint32_t seen_by) {
      if (has_runs && start >= 0 && end <= axis.columns) return add_runs(start, end, seen_by);
      for (int member = start; member < end; ++member) {
        const int unwrapped = member * axis.dilation + group, entry = member - first + origin;
        const int position =
            unwrapped + axis.columns * ((unwrapped < 0) - (unwrapped >= axis.columns));
        along.columns.push_back({position, 1, std::clamp(entry, 0, diagonal_count(axis) - 1),
                                 (entry - axis.rpb_size / 2) * slot_step(a),
                                 call_.block_term(a, position, false), seen_by});
      }
    });
  }

  // Like place(), for a patch that lies along the only axis and has ranges for windows.
  void place_in_ranges(int64_t item, int number) {
    const AxisPlan& axis = call_.plan.axis[kAxes - 1];
    Along& along = along_[kAxes - 1];
    along.first_row = number * kLanes;
    const int rows = std::min(kLanes, axis.rows - along.first_row);
    const RowRange* ranges = call_.ranges.of_rows + item * axis.rows + along.first_row;
    along.inside = (1u << rows) - 1;
    along.columns.clear();
    Bound bounds[2 * kLanes];
    uint32_t mixed = 0;
    for (int row = 0; row < rows; ++row) {
      bounds[row] = {std::min(ranges[row].start, ranges[row].end), 1u << row};
      bounds[rows + row] = {ranges[row].end, 1u << row};
      mixed |= uint32_t{call_.ranges.column_segments && ranges[row].is_mixed} << row;
    }
    for_each_stretch(bounds, 2 * rows, [&](int start, int end, uint32_t in_range) {
      if (!(in_range & mixed)) return add_runs(start, end, in_range);
      for (int column = start; column < end; ++column) {
        uint32_t seen_by = in_range;
        for (uint32_t lanes = in_range & mixed; lanes; lanes &= lanes - 1) {
          const int row = __builtin_ctz(lanes);
          if (call_.ranges.column_segments[item * axis.columns + column] != ranges[row].segment)
            seen_by ^= 1u << row;
        }
        if (seen_by) add_runs(column, column + 1, seen_by);
      }
    });
  }

  // Adds runs of columns along the last axis. No run crosses into another block.
  void add_runs(int start, int end, uint32_t seen_by) {
    constexpr int a = kAxes - 1;
    for (int count; start < end; start += count) {
      count = end - start;
      if (const int size = call_.plan.axis[a].block; call_.blocks.listed.data)
        count = std::min(count, size - (call_.blocks.first_column[a] + start) % size);
      along_[a].columns.push_back({start, count, 0, 0, call_.block_term(a, start, false), seen_by});
    }
  }

  void find_row_blocks() {
    const PairArray<const uint8_t>& listed = call_.blocks.listed;
    const int64_t step = call_.pass == Pass::kKeyGradient ? listed.key_step : listed.query_step;
    row_blocks_.clear();
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!has_row(lane)) continue;
      const uint8_t* own = listed.data + item_ / listed.run * listed.item_step;
      for (int a = 0; a < kAxes; ++a)
        own += step * call_.block_term(a, along_[a].first_row + coordinate_[a][lane], true);
      if (row_blocks_.empty() || row_blocks_.back().listed != own) row_blocks_.push_back({own, 0});
      row_blocks_.back().lanes |= 1u << lane;
    }
  }

  // The lanes that list this block of columns.
  uint32_t listing(int head, int64_t block) const {
    const PairArray<const uint8_t>& listed = call_.blocks.listed;
    const int64_t step = call_.pass == Pass::kKeyGradient ? listed.query_step : listed.key_step;
    uint32_t lanes = 0;
    for (const RowBlock& rows : row_blocks_)
      lanes |= rows.listed[head * listed.head_step + block * step] ? rows.lanes : 0;
    return lanes;
  }

  const Call& call_;
  const Window* windows_ = nullptr;  // of the present batch item
  Along along_[kAxes];
  std::vector<RowBlock> row_blocks_;
  uint32_t coordinate_[kAxes][kLanes];
  int64_t row_offset_[kLanes] = {};
  int64_t item_, first_row_;
  int32_t row_slot_[kLanes] = {};
  uint32_t inside_, shown_;  // lanes; the second without hidden keys
};

}  // namespace
}  // namespace jax_na::attention::cpu
