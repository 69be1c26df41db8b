// Copies vectors into shared memory token by token, where TMA is missing or cannot follow them.
//
// The products' header must come first, since it says how vectors are laid out.
#pragma once

#include "attention/flash/stage.cuh"
#include "common/float8.cuh"

namespace jax_na::attention::flash {

// One warp's share of kArrays tiles of kTokens, which kCopiers warps fill together.
template <int kTokens, int kArrays, int kCopiers, typename Stored = Element>
struct Gather {
  uint32_t to;
  int warp;

  // Starts the copies of one head. token_of(first, i) is that of token `first + i`, or negative if
  // that becomes zeros. `first` is the same in the whole warp, and with kIsCheap `i` is below 16.
  template <bool kIsCheap, typename TokenOf>
  __device__ __forceinline__ void start(const Vectors* arrays, int head, TokenOf token_of) const {
#pragma unroll 1
    for (int run = warp * kShare, left = kShare; left > 0; run += kRun, left -= kRun) {
      const int by_lane = kIsCheap ? 0 : token_of(run, lane_index() % kRun);
#pragma unroll
      for (int i = 0; i < kRun; i += 32 / kLanes) {
        const int own = lane_index() / kLanes, lane = lane_index() % kLanes;
        const int token = kIsCheap ? token_of(run + i / 16 * 16, i % 16 + own)
                                   : __shfl_sync(kAllLanes, by_lane, i + own);
        for_each_unit(run, i, [&](int array, int first, bool exists, auto address) {
          const Vectors& from = arrays[array];
          copy_async(address(0), from.data + unit_index(from, token, head, lane) + first,
                     token >= 0 && first + lane < from.head_units, exists);
        });
      }
    }
  }

  // Once this lane's copies have arrived. Each lies where the first of its widened units belongs.
  __device__ __forceinline__ void widen() const {
    if constexpr (kGrowth > 1) {
#pragma unroll 1
      for (int run = warp * kShare, left = kShare; left > 0; run += 8, left -= 8) {
        uint4 narrow[kArrays][(kDim / 16 + kLanes - 1) / kLanes];
        for_each_unit(run, 0, [&](int array, int first, bool exists, auto address) {
          if (exists) narrow[array][first / kLanes] = in_shared<uint4>(address(0));
        });
        for_each_unit(run, 0, [&](int array, int first, bool exists, auto address) {
          if (!exists) return;
          uint4 wide[kGrowth];
          widen_float8<Element>(wide, narrow[array][first / kLanes]);
#pragma unroll
          for (int n = 0; n < kGrowth; ++n) in_shared<uint4>(address(n)) = wide[n];
        });
      }
    }
  }

 private:
  static constexpr int kGrowth = sizeof(Element) / sizeof(Stored);
  static constexpr int kShare = kTokens / kCopiers, kRun = kShare < 32 ? kShare : 32;
  // Units that will grow lie apart, and those of more lanes would meet in a bank.
  static constexpr int kLanes = kGrowth > 1 ? 4 : kLanesOfVector<kDim * sizeof(Stored)>;

  // Calls act(array, first unit of the lanes, exists, address) for this lane's units of the tokens
  // from `run + i` on. The layout repeats after eight tokens.
  template <typename Action>
  __device__ __forceinline__ void for_each_unit(int run, int i, Action act) const {
    const int lane = lane_index() % kLanes, own = lane_index() / kLanes;
    static_assert(kRun % 8 == 0 || !kHopper);
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      const int units = dim_of(array) * sizeof(Stored) / 16;
      const uint32_t eight = to + run * kPitch + (tile_offset<kTokens>(array) + i / 8 * 8 * kPitch);
#pragma unroll
      for (int first = 0; first < units; first += kLanes) {
        const bool exists = (first + kLanes <= units || first + lane < units) &&
                            (kRun >= 32 / kLanes || own < kRun);
        act(array, first, exists, [&](int n) {
          return eight + unit_address<kTokens>(0, i % 8 + own, kGrowth * (first + lane) + n);
        });
      }
    }
  }
};

// The rows of a tile and the columns of a box, for warp `warp` of kCopiers.
template <int kCopiers>
struct Gathers {
  using OfColumns = Gather<kColumns, kColumnArrays, kCopiers, StoredElement>;

  static constexpr bool kIsLine = kFirstAxis == kAxes - 1 && !kWraps;

  int warp;

  __device__ __forceinline__ void start_rows(uint32_t to, const Call& call,
                                             const Tile& tile) const {
    Gather<kTileRows, kRowArrays, kCopiers>{to, warp}.template start<kIsLine && !kIsStep>(
        call.sources.vectors + kOfRows, kIsStep ? 0 : tile.head,
        [&](int first, int i) { return tile.row_token(call.schedule, 0, first + i); });
  }

  __device__ __forceinline__ void start_columns(const Stage& stage, const Call& call,
                                                const Tile& tile, const Box& box) const {
    const Vectors* arrays =
        call.sources.vectors + (box.is_additional() ? kOfAdditional : kOfColumns);
    const int corner = box.corner[kAxes - 1];
    OfColumns{stage.vectors(), warp}.template start<kIsLine>(
        arrays, box.head, [&](int first, int i) {
          return kIsStep ? tile.step.stored_token(call.schedule.step, corner + first, i)
                         : box.token(call, tile, 0, first + i);
        });
    if (kIsStep) tile.step.look_ahead(call.schedule.step, corner + 4 * kColumns);
  }

  __device__ __forceinline__ void widen_columns(const Stage& stage) const {
    OfColumns{stage.vectors(), warp}.widen();
  }
};

}  // namespace jax_na::attention::flash
