// The boxes of columns that a tile visits. Only the producers follow a walk.
#pragma once

#include "attention/flash/tile.cuh"

namespace jax_na::attention::flash {

// What the producer tells the consumers about a stage.
struct alignas(8) Box {
  // Group g has four bits from 4 g on. Bit 2 - a says that some of its windows end inside the box
  // along axis a, and kMasked that a mask may hide pairs. Any of its four bits from 16 + 4 g on
  // says that it sees nothing.
  enum : uint32_t { kMasked = 8, kCuts = 15, kMisses = 15 << 16, kEveryGroup = 0x1111 };
  enum : uint32_t { kIsLast = 1 << 4, kIsAdditional = 1 << 5, kHasHuge = 1 << 6 };

  uint32_t coverage, flags;
  int corner[kAxes];
  int head;  // of the columns

  __device__ __forceinline__ bool is_additional() const {
    return kAdditional && flags & kIsAdditional;
  }

  __device__ __forceinline__ bool has_work() const {
    const uint32_t pairs = coverage >> 16 | coverage >> 18;
    return ~(pairs | pairs >> 1) & kEveryGroup;
  }

  __device__ __forceinline__ int query_head(const Tile& tile) const {
    return kRowsAreKeys ? head : tile.head;
  }

  // Where the copy that starts at this column lies in the grid.
  __device__ __forceinline__ static int wrapped(const AxisPlan& axis, int column) {
    if (kWraps && column + axis.piece <= 0) return column + axis.period;
    return kWraps && column >= axis.period ? column - axis.period : column;
  }

  // It is negative if the column is spare or outside the grid.
  __device__ __forceinline__ int token(const Call& call, const Tile& tile, int item,
                                       int column) const {
    uint32_t token = tile.batch + item;
    if (is_additional()) {
      const int count = call.inputs.additional.count, key = corner[kAxes - 1] + column;
      return key < count && tile.has(item) ? int(token * count + key) : -1;
    }
    bool inside = (!kSpares || column < call.schedule.box_columns) && tile.has(item);
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) {
      const AxisPlan& axis = call.schedule.axis[a];
      const int in_box = coordinate(call.schedule, &AxisPlan::box, column, a);
      const int piece = kWraps && in_box >= axis.piece ? axis.piece : 0;
      const uint32_t at = tile.position(axis, a, wrapped(axis, corner[a] + piece) + in_box - piece);
      token = token * axis.columns + at;
      inside &= at < axis.columns;
    }
    return inside ? static_cast<int>(token) : -1;
  }
};

// The entry of an array [batch, heads, rows, columns], whose shared axes have a step of zero.
template <typename Entry>
__device__ __forceinline__ const Entry* entry_of(const Planes& array, uint32_t batch, uint32_t head,
                                                 uint32_t row, uint32_t column) {
  const auto times = [&](uint64_t index, int axis) { return index * array.step[axis]; };
  return static_cast<const Entry*>(array.data) +
         (times(batch, 0) + times(head, 1) + times(row, 2) + times(column, 3));
}

// The windows of a tile's groups. Each lane answers for its bit of Box::coverage, so it holds one
// group's hull along one axis.
class Hulls {
 public:
  __device__ __forceinline__ static int place() { return lane_index() % 4; }
  __device__ __forceinline__ static bool has_axis() { return place() < kAxes - kFirstAxis; }
  __device__ __forceinline__ static int axis() { return max(kAxes - 1 - place(), kFirstAxis); }

  __device__ __forceinline__ Hulls(const Call& call, const Tile& tile) {
    const Schedule& schedule = call.schedule;
    const int item = group() / kAcross, first_row = group() % kAcross * 64;
    // Windows never move backwards, so those of the first and the last row decide.
    const auto of_row = [&](int row, int a) {
      return coordinate(schedule, &AxisPlan::tile, min(first_row + row, schedule.tile_rows - 1), a);
    };
    int low = of_row(0, axis()), high = of_row(63, axis());
#pragma unroll
    for (int a = kFirstAxis; a < kAxes - 1; ++a) {
      if (a < axis() && of_row(0, a) != of_row(63, a))
        low = 0, high = schedule.axis[axis()].tile.by - 1;
    }
    exists_ = tile.has(item) && first_row < schedule.tile_rows &&
              along(tile.first, axis()) + low < schedule.axis[axis()].group_rows;
    if (kHasOccupancy) {
      const uint32_t* step = schedule.occupancy.step;
      const bool has_rows = tile.has(item) && tile.first[2] + first_row < schedule.axis[2].rows;
      of_rows_ =
          has_rows ? (tile.batch + item) * step[0] + (tile.first[2] + first_row) / 64 * step[2] : 0;
    }
    if (kRanges) {
      cover_ranges(call, tile);
      return;
    }
    const int2 first = tile.window(call, axis(), item, low);
    const int2 last = tile.window(call, axis(), item, high);
    outer = {first.x, last.y}, inner_ = {last.x, first.y};
  }

  // `at` is the box's first column along this lane's axis.
  __device__ __forceinline__ uint32_t cover(const Call& call, const Tile& tile, int at, int head,
                                            bool is_additional = false) const {
    const int end = at + call.schedule.axis[axis()].box.by;
    const bool has_spare = kSpares && axis() == kFirstAxis && call.schedule.box_columns < kColumns;
    bool misses = has_axis() & (end <= outer.x | at >= outer.y);
    bool cuts = has_axis() & (at<inner_.x | end> inner_.y | has_spare) | place() == 3 & kMasks;
    if constexpr (kHasOccupancy) {
      const uint32_t box = __shfl_sync(kAllLanes, at, 0) / kColumns;
      const int kind =
          __ldg(entry_of<uint8_t>(call.schedule.occupancy, 0, head, 0, box) + of_rows_);
      if (place() == 3) misses = kind == kEmptyBlock, cuts = kMasks && kind != kFullBlock;
    }
    if (is_additional) misses = false, cuts = place() == 3;
    return __ballot_sync(kAllLanes, lane_index() < 16 ? cuts : misses | !exists_);
  }

  int2 outer;  // the columns that some row sees

 private:
  __device__ __forceinline__ static int group() { return min(lane_index() / 4 % 4, kGroups - 1); }

  __device__ __forceinline__ void cover_ranges(const Call& call, const Tile& tile) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const RowRange a = *tile.range(call, g / kAcross, g % kAcross * 64 + lane_index());
      const RowRange b = *tile.range(call, g / kAcross, g % kAcross * 64 + lane_index() + 32);
      const int2 some = {__reduce_min_sync(kAllLanes, min(a.start, b.start)),
                         __reduce_max_sync(kAllLanes, max(a.end, b.end))};
      const int2 all = {
          __reduce_max_sync(kAllLanes, max(a.start, b.start)),
          __reduce_min_sync(kAllLanes, a.is_mixed || b.is_mixed ? 0 : min(a.end, b.end))};
      if (g == 0 || g == group()) outer = some, inner_ = all;
    }
  }

  int2 inner_;  // those that every row sees
  bool exists_;
  uint32_t of_rows_;  // their offset in the occupancy
};

// Covers a tile's windows with boxes, and then the additional keys. In the key pass, it does so for
// each query head of the tile's head. Every fourth lane counts those, and the others an axis each.
class WindowWalk {
 public:
  __device__ __forceinline__ WindowWalk(const Call& call, const Tile& tile)
      : call_(call), tile_(tile), hulls_(call, tile) {
    const AxisPlan& axis = call.schedule.axis[Hulls::axis()];
    origin_ = hulls_.outer.x, end_ = hulls_.outer.y;
#pragma unroll
    for (int lanes = 4; lanes < 4 * kGroups; lanes *= 2) {
      origin_ = min(origin_, __shfl_xor_sync(kAllLanes, origin_, lanes));
      end_ = max(end_, __shfl_xor_sync(kAllLanes, end_, lanes));
    }
    if (kGroups <= 2) {
      origin_ = __shfl_sync(kAllLanes, origin_, Hulls::place());
      end_ = __shfl_sync(kAllLanes, end_, Hulls::place());
    }
    place_first_box(axis);
    if (!Hulls::has_axis())
      origin_ = 0, end_ = kRowsAreKeys && Hulls::place() == 3 ? call.schedule.members.by : 1;
    at_ = origin_;
    skip_empty_boxes();
  }

  __device__ __forceinline__ bool is_last() const {
    if (kAdditional)
      return additional_ + kColumns >= call_.inputs.additional.count && additional_ >= 0;
    return at_their_ends() == 15;
  }

  __device__ __forceinline__ void advance() {
    step();
    skip_empty_boxes();
  }

  // Calls act(tile, box).
  template <typename Action>
  __device__ __forceinline__ void visit(Action act) const {
    const bool is_additional = kAdditional && additional_ >= 0;
    Box box = {kHasOccupancy ? coverage_ : coverage(),
               is_last() * Box::kIsLast | is_additional * Box::kIsAdditional};
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) box.corner[a] = __shfl_sync(kAllLanes, at_, 2 - a);
    if (is_additional) box.corner[0] = box.corner[1] = 0, box.corner[2] = additional_;
    box.head = kRowsAreKeys ? query_head() : quotient(tile_.head, call_.schedule.members);
    act(tile_, box);
  }

 private:
  // Boxes start where the first window starts, so none is spent on alignment. But no copy may
  // straddle the seam of a circular axis, and arrays with an entry for each pair come in whole
  // boxes. Other ranges end where the last one ends, since the rest of a cache may hold NaN.
  __device__ __forceinline__ void place_first_box(const AxisPlan& axis) {
    if (kAlignsBoxes) {
      origin_ = origin_ < end_ ? origin_ & -kColumns : 0;
    } else if (kRanges) {
      origin_ = end_ - (max(end_ - origin_, 1) + kColumns - 1 & -kColumns);
    } else if (kWraps && origin_ < 0) {
      origin_ &= -axis.piece;
    } else if (kWraps && end_ > axis.period) {
      origin_ = axis.period + (origin_ - axis.period & -axis.piece);
    }
  }

  __device__ __forceinline__ int stride() const {
    return Hulls::has_axis() ? call_.schedule.axis[Hulls::axis()].box.by : 1;
  }

  __device__ __forceinline__ uint32_t at_their_ends() const {
    return __ballot_sync(kAllLanes, at_ + stride() >= end_) & 15;
  }

  __device__ __forceinline__ void step() {
    const uint32_t ends = at_their_ends(), inner = (1 << Hulls::place()) - 1;
    if (kAdditional && ends == 15) {
      additional_ = additional_ < 0 ? 0 : additional_ + kColumns;
    } else {
      const int next = ends >> Hulls::place() & 1 ? origin_ : at_ + stride();
      at_ = (ends & inner) == inner ? next : at_;
    }
  }

  // The last box comes even if it is empty, because it ends the tile.
  __device__ __forceinline__ void skip_empty_boxes() {
    while (kHasOccupancy && !Box{coverage_ = coverage()}.has_work() && !is_last()) step();
  }

  __device__ __forceinline__ int query_head() const {
    if (!kRowsAreKeys) return tile_.head;
    return tile_.head * call_.schedule.members.by + __shfl_sync(kAllLanes, at_, 3);
  }

  __device__ __forceinline__ uint32_t coverage() const {
    return hulls_.cover(call_, tile_, at_, query_head(), kAdditional && additional_ >= 0);
  }

  const Call& call_;
  const Tile& tile_;
  const Hulls hulls_;
  int origin_, end_, at_;
  uint32_t coverage_;    // of the present box, if empty ones are skipped
  int additional_ = -1;  // the first key of the box, once the windows are covered
};

// In the bias pass, goes through the pairs of a tile and a box that share one block of the bias.
class SummandWalk {
 public:
  __device__ __forceinline__ SummandWalk(const Call& call, const Tile& first)
      : call_(call), first_(first), number_(first.part * call.schedule.summands.of_part) {}

  __device__ __forceinline__ bool is_last() const {
    const Summands& summands = call_.schedule.summands;
    return number_ + 1 == min((first_.part + 1) * summands.of_part, summands.count);
  }

  __device__ __forceinline__ void advance() { ++number_; }

  template <typename Action>
  __device__ __forceinline__ void visit(Action act) const {
    const Summands& summands = call_.schedule.summands;
    Tile tile = first_;
    uint32_t rest = number_;
    tile.column += divide(rest, summands.sharing_boxes) * kColumns;
    tile.first[2] += divide(rest, summands.sharing_tiles) * kTileRows;
    tile.head += divide(rest, summands.sharing_heads);
    tile.batch += rest * kItems, tile.items -= rest * kItems;
    act(tile, Box{Hulls(call_, tile).cover(call_, tile, tile.column, tile.head),
                  is_last() * Box::kIsLast,
                  {0, 0, tile.column},
                  int(quotient(tile.head, call_.schedule.members))});
  }

 private:
  const Call& call_;
  const Tile& first_;
  uint32_t number_;
};

using Walk = std::conditional_t<kSumsBias, SummandWalk, WindowWalk>;

}  // namespace jax_na::attention::flash
