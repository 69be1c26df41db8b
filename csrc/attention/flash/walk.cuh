// The boxes of columns that a tile visits. Only the producers follow a walk.
#pragma once

#include "attention/flash/tile.cuh"

namespace jax_na::attention::flash {

// On a line, the occupancy knows each half of a wide box.
constexpr int kHalves = kFirstAxis == kAxes - 1 && kColumns == 128 ? 2 : 1;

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
  // With an occupancy: bit 4 g + h says that group g sees some of half h, and 4 g + 2 + h that it
  // must apply the masks there.
  uint32_t halves;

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

  // Returns a column's token, or -1 if the column is spare or outside the grid.
  __device__ __forceinline__ int token(const Call& call, const Tile& tile, int item,
                                       int column) const {
    uint32_t token = tile.batch + item;
    if (kIsStep) {
      const int key = corner[kAxes - 1] + column;
      return tile.step.has(key) ? int(token * call.schedule.step.keys + key) : -1;
    }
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
      const uint32_t* step = schedule.occupancy.words.step;
      uint32_t number = 0;
#pragma unroll
      for (int a = kFirstAxis; a < kAxes; ++a)
        number =
            number * schedule.axis[a].tiles.by + quotient(tile.first[a], schedule.axis[a].tile);
      number = min(number * kAcross + group() % kAcross, schedule.occupancy.groups - 1);
      of_rows_ = tile.batch_of(item) * step[0] + number * step[2];
    }
    if (kRanges) {
      cover_ranges(call, tile);
      return;
    }
    const int2 first = tile.window(call, axis(), item, low);
    const int2 last = tile.window(call, axis(), item, high);
    outer_ = {first.x, last.y}, inner_ = {last.x, first.y};
  }

  // The columns that some row of the tile sees, along this lane's axis.
  __device__ __forceinline__ int2 of_tile() const {
    int2 hull = outer_;
#pragma unroll
    for (int lanes = 4; lanes < 4 * kGroups; lanes *= 2) {
      hull.x = min(hull.x, __shfl_xor_sync(kAllLanes, hull.x, lanes));
      hull.y = max(hull.y, __shfl_xor_sync(kAllLanes, hull.y, lanes));
    }
    if (kGroups > 2) return hull;
    return {__shfl_sync(kAllLanes, hull.x, place()), __shfl_sync(kAllLanes, hull.y, place())};
  }

  // Returns a bit for each of 32 boxes or halves in which the masks leave some group a pair.
  __device__ __forceinline__ uint32_t boxes_of_tile(const Call& call, int head, int word) const {
    uint32_t bits = 0;
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      bits |= __ldg(words(call, head, word) + __shfl_sync(kAllLanes, of_rows_, 4 * g)).x;
    return bits;
  }

  // Sets a box's coverage. `at` is its first column along this lane's axis, and `number` its place
  // in the occupancy.
  __device__ __forceinline__ void cover(Box& box, const Call& call, int at, int head = 0,
                                        uint32_t number = 0) const {
    const int end = at + call.schedule.axis[axis()].box.by;
    const bool has_spare = kSpares && axis() == kFirstAxis && call.schedule.box_columns < kColumns;
    bool misses = has_axis() & (end <= outer_.x | at >= outer_.y);
    bool cuts = has_axis() & (at<inner_.x | end> inner_.y | has_spare) | place() == 3 & kMasks;
    if constexpr (kHasOccupancy) {
      constexpr uint32_t kBoth = (1 << kHalves) - 1;
      const uint2 bits = __ldg(words(call, head, number * kHalves / 32) + of_rows_);
      const uint32_t some = bits.x >> number * kHalves % 32 & kBoth;
      const uint32_t masked = bits.y >> number * kHalves % 32 & kBoth;
      if (place() == 3) misses = !some, cuts = kMasks && some && (masked || some != kBoth);
      if (kHalves > 1) box.halves = __ballot_sync(kAllLanes, (some | masked << 2) >> place() & 1);
    }
    if (box.is_additional()) misses = false, cuts = place() == 3;
    box.coverage = __ballot_sync(kAllLanes, lane_index() < 16 ? cuts : misses | !exists_);
  }

 private:
  __device__ __forceinline__ static const uint2* words(const Call& call, int head, int word) {
    return entry_of<uint2>(call.schedule.occupancy.words, 0, head, 0, word);
  }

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
      if (g == 0 || g == group()) outer_ = some, inner_ = all;
    }
  }

  int2 outer_, inner_;  // the columns that some row sees, and those that every row sees
  bool exists_;
  uint32_t of_rows_;  // their offset in the occupancy
};

// Covers a tile's windows with boxes, and then the additional keys. In the key pass, it does so for
// each query head of the tile's head. Every fourth lane counts those, and the others an axis each.
//
// With kBackwards, both walks go along a line from its end. A bias that falls with the distance
// then shows a causal row its largest logits first, so the row's shift settles at once. And in the
// key pass, all tiles of a causal band then start at the same box.
class WindowWalk {
 public:
  __device__ __forceinline__ WindowWalk(const Call& call, const Tile& tile)
      : call_(call), tile_(tile), hulls_(call, tile) {
    const AxisPlan& axis = call.schedule.axis[Hulls::axis()];
    const int2 hull = hulls_.of_tile();
    origin_ = hull.x, end_ = hull.y;
    place_first_box(axis);
    if (!Hulls::has_axis())
      origin_ = 0, end_ = kRowsAreKeys && Hulls::place() == 3 ? call.schedule.members.by : 1;
    if (kSized && __any_sync(kAllLanes, origin_ >= end_)) end_ = origin_;  // outside its item
    at_ = origin_;
  }

  __device__ __forceinline__ bool is_last() const {
    if (kAdditional)
      return additional_ + kColumns >= call_.inputs.additional.count && additional_ >= 0;
    return at_their_ends() == 15;
  }

  __device__ __forceinline__ void advance() {
    const uint32_t ends = at_their_ends();
    // Tiles that add to dQ one after another stay in step only if the heads change first.
    const uint32_t inner = kFormsDq ? 8 * (Hulls::place() < 3) | (1 << Hulls::place() % 3) - 1
                                    : (1 << Hulls::place()) - 1;
    if (kAdditional && ends == 15) {
      additional_ = additional_ < 0 ? 0 : additional_ + kColumns;
    } else {
      const int next = ends >> Hulls::place() & 1 ? origin_ : at_ + stride();
      at_ = (ends & inner) == inner ? next : at_;
    }
  }

  // Calls act(tile, box).
  template <typename Action>
  __device__ __forceinline__ void visit(Action act) const {
    const bool is_additional = kAdditional && additional_ >= 0;
    const int at = kBackwards ? origin_ + (max(end_ - 1 - at_, 0) & -kColumns) : at_;
    Box box = {0, is_last() * Box::kIsLast | is_additional * Box::kIsAdditional};
    hulls_.cover(box, call_, at);
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) box.corner[a] = __shfl_sync(kAllLanes, at, 2 - a);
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

  __device__ __forceinline__ int query_head() const {
    if (!kRowsAreKeys) return tile_.head;
    return tile_.head * call_.schedule.members.by + __shfl_sync(kAllLanes, at_, 3);
  }

  const Call& call_;
  const Tile& tile_;
  const Hulls hulls_;
  int origin_, end_, at_;
  int additional_ = -1;  // the first key of the box, once the windows are covered
};

// Visits only the boxes that the masks leave some group of a tile, and then the additional keys. In
// the key pass, it does so for each query head. Each lane holds one word of the bits at a time.
class OccupancyWalk {
 public:
  __device__ __forceinline__ OccupancyWalk(const Call& call, const Tile& tile)
      : call_(call), tile_(tile), hulls_(call, tile) {
    const Occupancy& occupancy = call.schedule.occupancy;
    int2 boxes = {0, occupancy.count};
    if (kFirstAxis == kAxes - 1) {
      const int2 hull = hulls_.of_tile();
      boxes = {__shfl_sync(kAllLanes, hull.x, 0) / kColumns,
               (__shfl_sync(kAllLanes, hull.y, 0) + kColumns - 1) / kColumns};
    }
    first_ = boxes.x * kHalves, end_ = boxes.y * kHalves, head_ = next_head_ = 0;
    load(), refill();
    if (has_more()) advance();  // or else the empty box 0 comes, because a box must end the tile
  }

  __device__ __forceinline__ bool is_last() const {
    if (kAdditional)
      return additional_ + kColumns >= call_.inputs.additional.count && additional_ >= 0;
    return !has_more();
  }

  __device__ __forceinline__ void advance() {
    const uint32_t lanes = __ballot_sync(kAllLanes, bits_ != 0);
    if (kAdditional && !lanes) {
      additional_ = additional_ < 0 ? 0 : additional_ + kColumns;
      return;
    }
    const int lane = __ffs(lanes) - 1, bit = __ffs(__shfl_sync(kAllLanes, bits_, lane)) - 1;
    box_ = uint32_t(32 * word_of(lane) + (kBackwards ? 31 - bit : bit)) / kHalves,
    head_ = next_head_;
    if (lane_index() == lane) bits_ &= bits_ - 1;
    refill();
  }

  template <typename Action>
  __device__ __forceinline__ void visit(Action act) const {
    const bool is_additional = kAdditional && additional_ >= 0;
    Box box = {0, is_last() * Box::kIsLast | is_additional * Box::kIsAdditional};
    uint32_t rest = box_;
#pragma unroll
    for (int a = kAxes - 1; a >= kFirstAxis; --a) {
      const uint32_t own = a == kFirstAxis ? rest : divide(rest, call_.schedule.occupancy.boxes[a]);
      box.corner[a] = own * call_.schedule.axis[a].box.by;
    }
    hulls_.cover(box, call_, along(box.corner, Hulls::axis()), query_head(head_), box_);
    if (is_additional) box.corner[0] = box.corner[1] = 0, box.corner[2] = additional_;
    box.head = kRowsAreKeys ? query_head(head_) : quotient(tile_.head, call_.schedule.members);
    act(tile_, box);
  }

 private:
  __device__ __forceinline__ bool has_more() const { return __any_sync(kAllLanes, bits_ != 0); }

  __device__ __forceinline__ int query_head(int member) const {
    return kRowsAreKeys ? tile_.head * call_.schedule.members.by + member : tile_.head;
  }

  __device__ __forceinline__ int word_of(int lane) const {
    return kBackwards ? (end_ - 1 >> 5) - words_ - lane : first_ / 32 + words_ + lane;
  }

  __device__ __forceinline__ void load() {
    const int word = word_of(lane_index());
    const auto from = [&](int box) {
      return __funnelshift_lc(0, ~0u, __vimin_s32_relu(box - 32 * word, 32));
    };
    const uint32_t wanted = from(first_) & ~from(end_);
    bits_ = hulls_.boxes_of_tile(call_, query_head(next_head_), wanted ? word : 0) & wanted;
    if (kHalves > 1) bits_ = (bits_ | bits_ >> 1) & 0x55555555;
    if (kBackwards) bits_ = __brev(bits_);
  }

  // Goes on to the next words that have a bit, if these have none left.
  __device__ __forceinline__ void refill() {
    while (!has_more()) {
      if (first_ / 32 + (words_ += 32) > end_ - 1 >> 5) {
        if (!kRowsAreKeys || ++next_head_ >= call_.schedule.members.by) return;
        words_ = 0;
      }
      load();
    }
  }

  const Call& call_;
  const Tile& tile_;
  const Hulls hulls_;
  int first_, end_;  // of the bits that the windows reach
  int box_ = 0, head_;
  int words_ = 0, next_head_;  // those that come before `bits_`, and whose they are
  uint32_t bits_;
  int additional_ = -1;  // the first key of the box, once the others are done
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
    Box box = {0, is_last() * Box::kIsLast, {0, 0, tile.column}};
    box.head = quotient(tile.head, call_.schedule.members);
    Hulls(call_, tile).cover(box, call_, tile.column, tile.head, tile.column / kColumns);
    act(tile, box);
  }

 private:
  const Call& call_;
  const Tile& first_;
  uint32_t number_;
};

// Goes through the columns of a step's tile. Its boxes lie alike whichever rows share the tile.
class StepWalk {
 public:
  __device__ __forceinline__ StepWalk(const Call& call, const Tile& tile)
      : call_(call), tile_(tile), at_(tile.step.columns.x & -kColumns) {
    const int first_row = lane_index() / 4 % 4 * 64;
    const int2 first = tile.step.window(call.schedule.step, first_row);
    const int2 last = tile.step.window(call.schedule.step, first_row + 63);
    inner_ = {last.x, min(first.y, last.y)}, exists_ = first_row < tile.step.rows;
  }

  __device__ __forceinline__ bool is_last() const { return at_ + kColumns >= tile_.step.columns.y; }
  __device__ __forceinline__ void advance() { at_ += kColumns; }

  template <typename Action>
  __device__ __forceinline__ void visit(Action act) const {
    const bool cuts = Hulls::place() == 0 ? at_ < inner_.x || at_ + kColumns > inner_.y
                                          : Hulls::place() == 3 && kMasks;
    const uint32_t coverage = __ballot_sync(kAllLanes, lane_index() < 16 ? cuts : !exists_);
    const int head = quotient(tile_.head, call_.schedule.members);
    tile_.step.look_ahead(call_.schedule.step, at_ + 4 * kColumns);
    act(tile_, Box{coverage, is_last() * Box::kIsLast, {0, 0, at_}, head});
  }

 private:
  const Call& call_;
  const Tile& tile_;
  int at_;
  int2 inner_;  // the columns that every row of this lane's group sees
  bool exists_;
};

using GridWalk = std::conditional_t<kHasOccupancy, OccupancyWalk, WindowWalk>;
using Walk =
    std::conditional_t<kIsStep, StepWalk, std::conditional_t<kSumsBias, SummandWalk, GridWalk>>;

}  // namespace jax_na::attention::flash
