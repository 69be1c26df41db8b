// Which columns of each box a consumer's two rows see.
#pragma once

#include "attention/box/geometry.cuh"

namespace jax_na::attention::box {

// [axis][c][lane % 4]: which of a lane's columns lie before coordinate c of the box.
template <int kColumns>
using MaskWords = uint32_t[kAxes][kColumns + 1][4];

// All consumers call this together. The warps take coordinates in turn, and lane i answers for
// bit i. Spare columns lie before no coordinate of the outermost axis.
template <int kEntries>
__device__ __forceinline__ void write_words(const Schedule& schedule,
                                            uint32_t (&words)[kAxes][kEntries][4]) {
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    int at[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) at[t] = coordinate(schedule.box, own_column(t), a);
#pragma unroll 1
    for (int c = uniform(warp_index()) - 4; c <= schedule.plan.axis[a].box; c += kConsumers / 32) {
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const uint32_t word = __ballot_sync(kAllLanes, at[t] < c && own_column(t) < kEntries - 1);
        if (lane_index() == 0) words[a][c][t] = word;
      }
    }
  }
  sync_named(3, kConsumers);
}

// A bit for each of a lane's columns.
struct alignas(8) ColumnMask {
  uint32_t in_every_window, visible;
};

// A window is a product of ranges, so a row's mask is the AND of one word for each axis.
template <int kColumns>
class Masks {
  static constexpr int kBits = kColumns / 4;
  static constexpr uint32_t kAll = ~0u >> (32 - kBits);

 public:
  // Starts at the first box. Spare rows borrow the last row's window.
  __device__ __forceinline__ Masks(const Schedule& schedule, const Tile& tile,
                                   const MaskWords<kColumns>& words)
      : schedule_(schedule),
        tile_(tile),
        words_(keep(shared_address(words[0][0] + lane_index() % 4))) {
#pragma unroll
    for (int i = 0; i < 2 * kAxes; ++i) {
      const int half = i / kAxes, a = i % kAxes;
      const int row = min(own_row(half), schedule.tile_rows - 1);
      const int2 window = tile.window(schedule, a, coordinate(schedule.tile, row, a));
      window_[half][a] = make_int2(window.x - tile.origin[a], window.y - tile.origin[a]);
    }
    is_mixed_ = schedule.ranges.column_segments &&
                __any_sync(kAllLanes, own_range(0).is_mixed | own_range(1).is_mixed);
    find_outer();
    find_inner();
  }

  __device__ __forceinline__ void hide_row(int half) {
    window_[half][0] = {0, 0};
    outer_[half] = keep_[half] = 0;
  }

  // For the present box.
  __device__ __forceinline__ void amend(ColumnMask columns) {
    keep_[0] = (keep_[0] | columns.in_every_window) & columns.visible;
    keep_[1] = (keep_[1] | columns.in_every_window) & columns.visible;
  }

  // Moves to the next box, and from the last back to the first.
  __device__ __forceinline__ void advance() {
    if (++at_[2] == tile_.boxes[2]) {
      at_[2] = 0;
      if (++at_[1] == tile_.boxes[1]) {
        at_[1] = 0;
        if (++at_[0] == tile_.boxes[0]) at_[0] = 0;
      }
      find_outer();
    }
    find_inner();
  }

  // For the whole warp, in the present box.
  __device__ __forceinline__ bool hides_any() const {
    return __any_sync(kAllLanes, (keep_[0] & keep_[1]) != kAll);
  }

  __device__ __forceinline__ void apply(Accumulator<kColumns>& scores, float hidden) const {
    if (hides_any()) hide(scores, hidden);
  }

  // Sets the entries outside the rows' windows to `hidden`.
  __device__ __forceinline__ void hide(Accumulator<kColumns>& scores, float hidden) const {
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
  __device__ __forceinline__ void find_outer() {
#pragma unroll
    for (int half = 0; half < 2; ++half) outer_[half] = inside(half, 0) & inside(half, 1);
  }

  __device__ __forceinline__ void find_inner() {
#pragma unroll
    for (int half = 0; half < 2; ++half) keep_[half] = outer_[half] & inside(half, 2);
    if (__builtin_expect(is_mixed_, false)) hide_other_segments();
  }

  __device__ __forceinline__ const RowRange& own_range(int half) const {
    return tile_.own_range(schedule_, half);
  }

  // Only for segments that are not runs, so this spares registers rather than time.
  __device__ __forceinline__ void hide_other_segments() {
    const uint32_t first = tile_.batch * schedule_.plan.axis[2].columns + tile_.origin[2] +
                           at_[2] * schedule_.box_columns + lane_index() % 4 * 2;
    const int segments[2] = {own_range(0).segment, own_range(1).segment};
#pragma unroll 1
    for (uint32_t left = keep_[0] | keep_[1]; left; left &= left - 1) {
      const uint32_t i = __ffs(left) - 1;
      const int segment = __ldg(schedule_.ranges.column_segments + (first + i / 2 * 8 + i % 2));
#pragma unroll
      for (int half = 0; half < 2; ++half)
        keep_[half] &= ~(uint32_t{segment != segments[half]} << i);
    }
    __syncwarp();
  }

  __device__ __forceinline__ uint32_t inside(int half, int a) const {
    const int extent = schedule_.plan.axis[a].box;
    const auto before = [&](int column) {
      const int inside_box = __vimin_s32_relu(column - at_[a] * extent, extent);
      return load_shared_word(words_ + 16 * (a * (kColumns + 1) + inside_box));
    };
    return before(window_[half][a].y) & ~before(window_[half][a].x);
  }

  const Schedule& schedule_;
  const Tile& tile_;
  const uint32_t words_;   // the address of this lane's first
  int2 window_[2][kAxes];  // from the first box's corner
  int at_[kAxes] = {0, 0, 0};
  uint32_t outer_[2], keep_[2];
  bool is_mixed_;  // for some row of the warp
};

}  // namespace jax_na::attention::box
