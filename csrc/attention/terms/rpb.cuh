// The relative position bias: each pair's entry, and the sums behind its gradient.
//
// A line is 8 consecutive rows or columns. A line of rows against a line of columns is a square of
// 64 pairs on 15 diagonals, and squares with the same shift between their lines share those 15
// entries.
#pragma once

#include "attention/exact_sum.cuh"
#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

constexpr int kMainDiagonal = 7;
// On a grid of one axis, each shift shares its last seven entries with the next.
constexpr bool kIsLine = kFirstAxis == kAxes - 1;
constexpr int kShiftPitch = kIsLine ? 8 : 16;
constexpr int kStagedEntries = kIsLine ? kTileRows + kColumns : 16 * kMaxShifts;

// Where a box's entries lie in the rpb.
struct RpbCorner {
  int of_head;
  int in_head;  // for the tile's first row and the box's first column

  // Only masked pairs can lie outside the rpb.
  __device__ __forceinline__ int entry(const RpbPlan& plan, int shift, int diagonal) const {
    const int own = in_head + plan.entry[shift] + (diagonal - kMainDiagonal) * plan.step[2];
    return of_head + __vimin_s32_relu(own, plan.size - 1);
  }

  // Returns the rpb's entry for a place among the staged entries.
  __device__ __forceinline__ int entry(const RpbPlan& plan, uint32_t place) const {
    return kIsLine ? entry(plan, 0, place) : entry(plan, place / 16, place % 16);
  }
};

// With two kSources, the rpb's tangent comes too.
template <int kSources>
class Rpb : public Term {
 public:
  static constexpr bool kAddsBias = true;

  struct Staged {
    float entries[kSources][kStagedEntries];
    RpbCorner corner;
  };

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    const RpbPlan& plan = call.terms.rpb;
    const int copy = quotient(tile.batch, call.schedule.batch_of_copy);
    RpbCorner corner = {(copy * call.inputs.heads + box.query_head(tile)) * plan.size, plan.origin};
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a)
      corner.in_head += (box.corner[a] - tile.first[a]) * plan.step[a];
    if (kIsLine && plan.lead) corner.in_head += __ldg(plan.lead);
    if (filler.thread() == 0) staged.corner = corner;
    const int count = kIsLine ? kStagedEntries : 16 * plan.shifts;
#pragma unroll 4
    for (int place = filler.thread(); place < count; place += Filler::kThreads) {
#pragma unroll
      for (int source = 0; source < kSources; ++source) {
        copy_async(shared_address(&staged.entries[source][place]),
                   plan.arrays[source] + corner.entry(plan, place), !box.is_additional());
      }
    }
  }

  __device__ __forceinline__ void open(const Strip& strip) {
    const int diagonal = lane_index() % 4 * 2 - lane_index() / 4 + kMainDiagonal;
    own_ = kShiftPitch * strip.call.terms.rpb.strip_shift[strip.index] + diagonal;
  }

  // A strip's two lines against a run of four lines have five shifts.
  __device__ __forceinline__ auto bias(const Staged& staged, const Block& block, int first,
                                       int source) const {
    const float* runs[(kWidth + 31) / 32];
#pragma unroll
    for (int run = 0; 32 * run < kWidth; ++run) {
      runs[run] = staged.entries[source % kSources] + start_of_run(block, first + 32 * run);
    }
    return [=](int n, int i) { return source < kSources ? runs[n / 4][place_in_run(n, i)] : -0.f; };
  }

 protected:
  __device__ __forceinline__ int start_of_run(const Block& block, int column) const {
    if (kIsLine) return column + own_;
    return 16 * (block.call.terms.rpb.run_shift[column / 32] + column % 32 / 8) + own_;
  }

  __device__ __forceinline__ static int place_in_run(int n, int i) {
    return kShiftPitch * (n % 4 + 1 - i / 2) + i % 2;
  }

 private:
  int own_;  // this lane's place among the entries, for its upper line and the first of the box
};

// The rpb of a key pass that gives its gradient.
class RpbOfKeys : public Rpb<1> {
 public:
  __device__ __forceinline__ void open(const Strip& strip) {
    Rpb<1>::open(strip);
    const RowTokens rows = strip.tokens();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      counts_[half] = rows.inside[half] && !is_hidden(strip.call.inputs.score, rows, half);
    all_count_ = __all_sync(kAllLanes, counts_[0] && counts_[1]);
  }

 protected:
  bool counts_[2], all_count_;  // keys outside the grid or under the mask add nothing
};

// Sums the rpb's gradient in any block and any type, but needs an atomic for every two pairs.
// kHasSlopes says that a function modifies the logits.
template <bool kHasSlopes>
class AtomicRpb : public RpbOfKeys {
 public:
  static constexpr bool kSums = true;

  __device__ __forceinline__ void accumulate(const Staged& staged, const Block& block, int first,
                                             const Modified& modified,
                                             Accumulator<kWidth>& gradient) {
    const RpbPlan& plan = block.call.terms.rpb;
    const auto own = [&](int n, int i) {
      const float slope = kHasSlopes ? modified.slopes.at[n][i] : 1;
      return counts_[i / 2] ? slope * gradient.at[n][i] : 0;
    };
    gradient.for_each([&](float, int n, int i) {
      if (i >= 2 && n % 4 > 0) return;
      // The lower line meets the next line of a run at the same shift.
      const bool has_twin = i < 2 && n % 4 < 3 && n + 1 < kWidth / 8;
      const int place = start_of_run(block, first + n / 4 * 32) + place_in_run(n, i);
      add_exactly(plan.sums, staged.corner.entry(plan, place),
                  own(n, i) + (has_twin ? own(n + 1, i + 2) : 0));
    });
  }
};

// Sums the logits' gradients along their diagonals first, and so needs few atomics.
class DifferentiatedRpb : public RpbOfKeys {
 public:
  static constexpr bool kCollects = true;

  // Row g of a square lies at g ^ shift, so that neither side has a bank conflict.
  struct Staged : Rpb<1>::Staged {
    RpbCorner deposited;
    alignas(128) uint4 squares[kNoSquare + 1][8];
  };

  template <typename T>
  __device__ __forceinline__ void deposit(Staged& staged, const Block& block, int first,
                                          Operand<T, kWidth> gradient) const {
    const RpbPlan& plan = block.call.terms.rpb;
    if (!all_count_) PairSet{{0u - counts_[0], 0u - counts_[1]}}.zero_others(gradient);
    if (block.index == 0 && lane_index() < 8) {
      staged.deposited = staged.corner;
      staged.squares[kNoSquare][lane_index()] = {};
    }
    const int half = lane_index() / 8 % 2;
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      const int step = first / 16 + k, line = 2 * step + lane_index() / 16;
      const int shift = plan.strip_shift[block.index] + plan.run_shift[step / 2] + line % 4 + 1;
      uint4* square = staged.squares[8 * (2 * block.index + half) + line];
      store_matrices(shared_address(square + ((lane_index() ^ shift - half) & 7)), gradient.at[k]);
    }
  }

  // A quad of lanes adds up the squares of one shift in 16 bits, and their diagonals in float32.
  template <typename T = Element>
  __device__ __forceinline__ static void collect(const Staged& staged, const Call& call, int warp,
                                                 int warps) {
    const RpbPlan& plan = call.terms.rpb;
    const int lane = lane_index();
#pragma unroll 1
    for (int first = 8 * warp; first < plan.shifts; first += 8 * warps) {
      const uint2 listed = *reinterpret_cast<const uint2*>(plan.squares[first + lane % 8]);
      const uint32_t place = shared_address(&staged.squares[0][(lane / 8 ^ lane) & 7]);
      uint32_t rows[8];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t square = __byte_perm(i < 8 ? listed.x : listed.y, 0, 0x4440 + i / 2 % 4);
        uint32_t four[4];
        load_matrices(four, (place + square * sizeof(uint4[8])) ^ i % 2 * sizeof(uint4[4]));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          uint32_t& row = rows[i % 2 * 4 + j];
          row = i < 2 ? four[j] : add_pairs<T>(row, four[j]);
        }
      }
      float own[9] = {};  // from diagonal 2 * (lane % 4) on
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const float2 pair = widen_pair<T>(rows[row]);
        own[kMainDiagonal - row] += pair.x;
        own[kMainDiagonal - row + 1] += pair.y;
      }
      float totals[4] = {own[0], own[1], own[8], 0};  // the first two of those, and 8 further on
#pragma unroll
      for (int i = 2; i < 8; ++i) {
        const float given = __shfl_sync(kAllLanes, own[i], lane - i / 2, 4);
        totals[i % 2] += lane % 4 >= i / 2 ? given : 0;
        totals[i % 2 + 2] += lane % 4 >= i / 2 ? 0 : given;
      }
      const RpbCorner corner = staged.deposited;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int diagonal = lane % 4 * 2 + i % 2 + i / 2 * 8;
        add_exactly(plan.sums, corner.entry(plan, first + lane / 4, diagonal), totals[i]);
      }
    }
  }
};

}  // namespace jax_na::attention::flash
