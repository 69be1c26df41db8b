// The rows that a block works on, and the order in which it takes its tiles.
#pragma once

#include "attention/flash/step.cuh"
#include "attention/rows.cuh"

namespace jax_na::attention::flash {

// A tile has kTileRows rows of each of kItems batch items. A warp of consumers has kStrips strips
// of 16 rows, and 64 rows form a group, which on Hopper is a warpgroup's.
constexpr int kAcross = (kTileRows + 63) / 64, kGroups = kAcross * kItems;
constexpr int kWarpsOfSlice = kItems * kTileRows / (16 * kStrips), kWarps = kSlices * kWarpsOfSlice;

// Where a row's sums outgrow the registers, kSlices warps take the same rows. Each works out their
// weights, and keeps a slice of the sums.
__device__ __forceinline__ int slice_index() {
  return kSlices > 1 ? uniform((warp_index() - 4 * kHopper) / kWarpsOfSlice) : 0;
}

// The first of this slice's kChannels, in units of 16 bytes.
template <int kChannels>
__device__ __forceinline__ int first_unit() {
  return slice_index() * kChannels * sizeof(Element) / 16;
}

// Returns the same vectors without their units before `first`. The result holds only for `head`.
__device__ __forceinline__ Vectors from_unit(const Vectors& array, int first, int head) {
  if (kSlices == 1 || !array.data) return array;
  const uint32_t skipped = min(first, array.head_units);
  return {array.data + (head + 1) * skipped, array.token_units, array.head_units - skipped};
}

// Arrays alternate between vectors like the keys and vectors like the values.
__device__ __forceinline__ constexpr int dim_of(int array) { return array % 2 ? kValueDim : kDim; }

// For an index that counts kEach things of one item after those of another.
template <int kEach>
__device__ __forceinline__ int item_of(uint32_t index) {
  return kItems > 1 ? index / kEach : 0;
}

template <int kEach>
__device__ __forceinline__ int within_item(uint32_t index) {
  return kItems > 1 ? index % kEach : index;
}

template <typename X>
using Strips = X[kStrips];

template <typename Action>
__device__ __forceinline__ void for_each_strip(Action act) {
#pragma unroll
  for (int s = 0; s < kStrips; ++s) act(s);
}

// The coordinate along `axis` of token `index` of a tile or box. A spare one, past the last token,
// lies past the end of the outermost axis.
__device__ __forceinline__ int coordinate(const Schedule& schedule, Divisor AxisPlan::* extent,
                                          uint32_t index, int axis) {
  if (kFirstAxis == kAxes - 1) return index;
  asm volatile("" : "+r"(index));  // or the result would take a register from one tile to the next
#pragma unroll
  for (int inner = kAxes - 1; inner > kFirstAxis; --inner) {
    if (inner > axis) divide(index, schedule.axis[inner].*extent);
  }
  return axis == kFirstAxis ? index : divide(index, schedule.axis[axis].*extent);
}

// Selects without indexing, which would move the array out of the registers.
__device__ __forceinline__ int along(const int (&x)[kAxes], int axis) {
  return axis == 2 ? x[2] : axis == 1 ? x[1] : x[0];
}

// Rows and columns are counted within the tile's dilation group.
struct Tile {
  int batch, items;  // the first batch item, and how many from there on may join it
  int head;
  int first[kAxes], group[kAxes];
  int column, part;  // in the bias pass: the first column, and which run of summands it adds
  StepTile step;     // which answers for the rows and the columns of a step

  Tile() = default;

  __device__ __forceinline__ Tile(const Schedule& schedule, uint32_t number) : first{}, group{} {
    if (kIsStep) {
      step = StepTile(schedule.step, number);
      batch = schedule.step.first_queries ? 0 : step.sequence.number, head = step.head;
      return;
    }
    if (kSumsBias) column = divide(number, schedule.summands.boxes) * kColumns;
    head = divide(number, schedule.heads_together);
#pragma unroll
    for (int a = kAxes - 1; a >= kFirstAxis; --a) {
      const AxisPlan& axis = schedule.axis[a];
      uint32_t index = divide(number, axis.tiles);
      if (a == kAxes - 1 && schedule.is_reversed) index = axis.tiles.by - 1 - index;
      first[a] = index * axis.tile.by;
    }
#pragma unroll
    for (int a = kAxes - 1; a >= kFirstAxis; --a) {
      const AxisPlan& axis = schedule.axis[a];
      if (kDilated) group[a] = axis.first_group + divide(number, axis.groups);
    }
    part = divide(number, schedule.parts_of_run);
    head += divide(number, schedule.sets_of_heads) * schedule.heads_together.by;
    const int in_run = kSumsBias ? 0 : part * kItems;
    batch = number * schedule.run.by + in_run, items = schedule.run.by - in_run;
  }

  __device__ __forceinline__ bool has(int item) const { return kItems == 1 || item < items; }

  // The head of a row. Only a step has several.
  __device__ __forceinline__ int head_of(const Schedule& schedule, int row) const {
    return kIsStep ? head + step.member(schedule.step, row) : head;
  }

  // Items past the last borrow its windows and terms.
  __device__ __forceinline__ uint32_t batch_of(int item) const {
    return has(item) ? batch + item : batch;
  }

  __device__ __forceinline__ uint32_t position(const AxisPlan& axis, int a, int member) const {
    return kDilated ? member * axis.dilation + along(group, a) : member;
  }

  // Rows past the last borrow its range, and likewise its window below.
  __device__ __forceinline__ const RowRange* range(const Call& call, int item, int row) const {
    const AxisPlan& axis = call.schedule.axis[kAxes - 1];
    row = min(first[kAxes - 1] + min(row, int(axis.tile.by) - 1), axis.rows - 1);
    return call.inputs.ranges.of_rows + (batch_of(item) * axis.rows + row);
  }

  // The first column and the end, along axis `a`, for the rows with this coordinate.
  __device__ __forceinline__ int2 window(const Call& call, int a, int item, int coordinate) const {
    const AxisPlan& axis = call.schedule.axis[a];
    if (kIsStep) return step.window(call.schedule.step, coordinate);
    if (kRanges) return __ldg(reinterpret_cast<const int2*>(range(call, item, coordinate)));
    if (!kWindows) return {0, axis.columns};
    const int row = min(along(first, a) + coordinate, axis.group_rows - 1);
    const uint32_t of_item = kSized ? batch_of(item) * call.schedule.windows_of_item : 0;
    return __ldg(call.schedule.windows + (of_item + axis.first_window + position(axis, a, row)));
  }

  // Returns a row's token, or -1 if the row is spare or outside the grid. A step counts each head
  // as a token.
  __device__ __forceinline__ int row_token(const Schedule& schedule, int item, int row) const {
    if (kIsStep) return step.vector(schedule.step, row);
    uint32_t token = batch + item;
    bool inside = (!kSpares || row < schedule.tile_rows) && has(item);
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) {
      const AxisPlan& axis = schedule.axis[a];
      const uint32_t at =
          position(axis, a, first[a] + coordinate(schedule, &AxisPlan::tile, row, a));
      token = token * axis.rows + at;
      inside &= at < axis.rows;
    }
    return inside ? static_cast<int>(token) : -1;
  }
};

// Sixteen rows of a tile. `index` counts over its items.
struct Strip {
  const Call& call;
  const Tile& tile;
  uint32_t index;

  __device__ __forceinline__ int item() const { return item_of<kTileRows / 16>(index); }
  __device__ __forceinline__ int first_row() const {
    return 16 * within_item<kTileRows / 16>(index);
  }
  __device__ __forceinline__ int row(int half) const {
    return first_row() + lane_index() / 4 + 8 * half;
  }

  __device__ __forceinline__ int copy() const {
    return quotient(tile.batch_of(item()), call.schedule.batch_of_copy);
  }

  __device__ __forceinline__ RowTokens tokens() const {
    const int upper = tile.row_token(call.schedule, item(), row(0));
    const int lower = tile.row_token(call.schedule, item(), row(1));
    return {{uint32_t(upper), uint32_t(lower)}, {upper >= 0, lower >= 0}};
  }
};

// The tile scheduler. It calls act(tile, attempt) for each of this block's tiles, and then again
// for those that have failed. act() tells whether this thread has seen its tile fail. collect(bits)
// returns their OR over the block, with a bit for each tile modulo 32.
template <bool kHasExactAttempt, typename Action, typename Collect>
__device__ __forceinline__ void for_each_tile(const Schedule& schedule, Action act, Collect collect,
                                              uint32_t block = blockIdx.x) {
  uint32_t wanted = ~0u;
#pragma unroll 1
  for (int attempt = 0; wanted && attempt <= 2; attempt += kHasExactAttempt ? 1 : 2) {
    // The first blocks take several tiles each, and the others one.
    uint32_t number = block + schedule.long_blocks * (schedule.tiles_of_block - 1), count = 1;
    if (kIsPersistent && block < schedule.long_blocks) {
      uint32_t wave = block;
      const uint32_t place = divide(wave, schedule.processors);
      count = schedule.tiles_of_block, number = wave * count * schedule.processors.by + place;
    }
    uint32_t failed = 0;
#pragma unroll 1
    for (uint32_t n = 0; n < count && number < schedule.tiles; ++n) {
      if (wanted >> n % 32 & 1) {
        const Tile tile(schedule, number);
        if (kIsStep && threadIdx.x == blockDim.x - 1) tile.step.leave_for_merge(schedule.step);
        if (kIsStep && !tile.step.parts) return;
        failed |= uint32_t{act(tile, Attempt(attempt))} << n % 32;
      }
      number += schedule.processors.by;
    }
    if (kSumsBias) return;
    if (attempt == 0) wanted = collect(failed);
  }
}

}  // namespace jax_na::attention::flash
