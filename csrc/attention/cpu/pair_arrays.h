// Moves the entries of a dense call's bias and masks between their arrays and a chunk's lanes.
#pragma once

#include "attention/cpu/staging.h"

namespace jax_na::attention::cpu {
namespace {

// One head of one batch item, as a patch sees it. The call has one axis.
template <typename Entry>
class PairMatrix {
 public:
  PairMatrix(const PairArray<Entry>& array, const Call& call, const Patch& patch, int head) {
    const AxisPlan& line = call.plan.axis[kAxes - 1];
    const bool by_keys = call.pass == Pass::kKeyGradient;
    const int64_t item = patch.row_token(0) / line.rows, row = patch.row_token(0) % line.rows;
    row_step_ = by_keys ? array.key_step : array.query_step;
    column_step_ = by_keys ? array.query_step : array.key_step;
    rows_ = std::min<int64_t>(kLanes, line.rows - row);
    first_column_ = item * line.columns;
    first_ = array.data + item / array.run * array.item_step + head * array.head_step;
    first_ += row * row_step_;
  }

  // Lanes without a row repeat the last one.
  void load_floats(const Chunk& chunk, Lanes* to) const {
    for (int n = 0; n < chunk.count;) {
      const Entry* column = column_at(chunk, n);
      if (has_whole_lines()) {
        std::memcpy(to[n++].at, column, sizeof(Lanes));
      } else if (column_step_ == 1 && n + 3 < chunk.count &&
                 chunk.token[n + 3] == chunk.token[n] + 3) {
        load_four_columns(column, to + n);
        n += 4;
      } else {
        for (int lane = 0; lane < kLanes; ++lane) to[n].at[lane] = column[row_at(lane)];
        ++n;
      }
    }
  }

  // Returns a bit for each lane whose entry is not zero.
  uint32_t load_bits(const Chunk& chunk, int n) const {
    const Entry* column = column_at(chunk, n);
    uint32_t bits = 0;
    for (int lane = 0; lane < rows_; ++lane) bits |= uint32_t{!!column[lane * row_step_]} << lane;
    return bits;
  }

  void add(const Chunk& chunk, const Lanes* terms) const {
    for (int n = 0; n < chunk.count; ++n) {
      Entry* column = column_at(chunk, n);
      if (has_whole_lines()) {
        for (int part = 0; part < kParts; ++part, column += kWidth)
          write<kWidth>(column, read<kWidth>(column) + load(terms[n], part));
      } else {
        for (int lane = 0; lane < rows_; ++lane) column[lane * row_step_] += terms[n].at[lane];
      }
    }
  }

 private:
  bool has_whole_lines() const { return row_step_ == 1 && rows_ == kLanes; }
  int64_t row_at(int lane) const { return std::min(lane, rows_ - 1) * row_step_; }

  Entry* column_at(const Chunk& chunk, int n) const {
    return first_ + (chunk.token[n] - first_column_) * column_step_;
  }

  void load_four_columns(const Entry* first, Lanes* to) const {
    for (int lane = 0; lane < kLanes; lane += 4) {
      Four x[4];
      for (int j = 0; j < 4; ++j) x[j] = read<4>(first + row_at(lane + j));
      transpose<4>(x);
      for (int j = 0; j < 4; ++j) write<4>(to[j].at + lane, x[j]);
    }
  }

  Entry* first_;  // of the patch's first row
  int64_t row_step_, column_step_, first_column_;
  int rows_;
};

}  // namespace
}  // namespace jax_na::attention::cpu
