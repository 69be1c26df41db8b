// Copies vectors into shared memory token by token, where TMA is missing or cannot follow them.
//
// The products' header must come first, since it says how vectors are laid out.
#pragma once

#include "attention/flash/stage.cuh"
#include "common/float8.cuh"

namespace jax_na::attention::flash {

constexpr int kGrowthOfCache = sizeof(Element) / sizeof(StoredElement);

// One warp's share of kArrays tiles of kTokens, which kCopiers warps fill together. If the vectors
// are stored in a narrower type, each 128 bytes go to the start of the room that they will need.
template <int kTokens, int kArrays, int kCopiers, int kGrowth = 1>
struct Gather {
  uint32_t to;
  int warp;

  // Starts the copies of one head. token_of(first, i) is that of token `first + i`, or negative if
  // that becomes zeros. `first` is the same in the whole warp, and with kIsCheap `i` is below 16.
  template <bool kIsCheap, typename TokenOf>
  __device__ __forceinline__ void start(const Vectors* arrays, int head, TokenOf token_of) const {
    constexpr int kRun = kShare < 32 ? kShare : 32;
    constexpr int kLanes = kLanesOfVector<kDim * sizeof(Element) / kGrowth>;
    const int own = lane_index() / kLanes, lane = lane_index() % kLanes;
#pragma unroll 1
    for (int run = warp * kShare, left = kShare; left > 0; run += kRun, left -= kRun) {
      const int by_lane = kIsCheap ? 0 : token_of(run, lane_index() % kRun);
#pragma unroll
      for (int i = 0; i < kRun; i += 32 / kLanes) {
        const int token = kIsCheap ? token_of(run + i / 16 * 16, i % 16 + own)
                                   : __shfl_sync(kAllLanes, by_lane, i + own);
        for_each_unit<kLanes>(lane, own, [&](int array, int first, bool exists) {
          const Vectors& from = arrays[array];
          copy_async(address(array, run + i / 8 * 8, i % 8 + own, place_of(first + lane)),
                     from.data + unit_index(from, token, head, lane) + first,
                     token >= 0 && first + lane < from.head_units, exists);
        });
      }
    }
  }

  // Widens float8 once this lane's copies have arrived. Neighbouring lanes take a token each, and
  // so a bank.
  __device__ __forceinline__ void widen() const {
    if constexpr (kGrowth > 1) {
      const int own = lane_index() % 8, lane = lane_index() / 8;
      __syncwarp();
#pragma unroll 1
      for (int run = warp * kShare, left = kShare; left > 0; run += 8, left -= 8) {
        uint4 narrow[kArrays][(kDim + 63) / 64];
        for_each_unit<4>(lane, own, [&](int array, int first, bool exists) {
          if (!exists) return;
          narrow[array][first / 4] =
              in_shared<uint4>(address(array, run, own, place_of(first + lane)));
        });
        __syncwarp();
        for_each_unit<4>(lane, own, [&](int array, int first, bool exists) {
          if (!exists) return;
          uint4 wide[kGrowth];
          widen_float8<Element>(wide, narrow[array][first / 4]);
#pragma unroll
          for (int n = 0; n < kGrowth; ++n)
            in_shared<uint4>(address(array, run, own, kGrowth * (first + lane) + n)) = wide[n];
        });
      }
    }
  }

 private:
  static constexpr int kShare = kTokens / kCopiers;
  static_assert(kShare % 8 == 0 || !kHopper);

  __device__ __forceinline__ static int place_of(int unit) {
    return kGrowth > 1 ? unit / 8 * 8 * kGrowth + unit % 8 : unit;
  }

  // Returns the address of a unit of token `first + i`. The layout repeats after eight tokens, and
  // `first` lies at such a start.
  __device__ __forceinline__ uint32_t address(int array, int first, int i, int unit) const {
    return to + first * kPitch + tile_offset<kTokens>(array) + unit_address<kTokens>(0, i, unit);
  }

  // Calls act(array, the lanes' first unit, whether this lane has one) for one of kLanes lanes that
  // take the warp's token `own`.
  template <int kLanes, typename Action>
  __device__ __forceinline__ static void for_each_unit(int lane, int own, Action act) {
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      const int units = dim_of(array) * sizeof(Element) / (16 * kGrowth);
#pragma unroll
      for (int first = 0; first < units; first += kLanes) {
        const bool has_unit = first + kLanes <= units || first + lane < units;
        act(array, first, has_unit && (kShare >= 32 / kLanes || own < kShare));
      }
    }
  }
};

// The rows of a tile and the columns of a box, for warp `warp` of kCopiers.
template <int kCopiers>
struct Gathers {
  using OfColumns = Gather<kColumns, kColumnArrays, kCopiers, kGrowthOfCache>;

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
  }

  __device__ __forceinline__ void widen_columns(const Stage& stage) const {
    OfColumns{stage.vectors(), warp}.widen();
  }
};

}  // namespace jax_na::attention::flash
