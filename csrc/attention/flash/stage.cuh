// A block's shared memory: its tile's rows, and a ring of stages that each hold one box.
//
// The products' header must come first, since it says how vectors are laid out.
#pragma once

#include "attention/flash/box_sums.cuh"
#include "attention/flash/statistics.cuh"

namespace jax_na::attention::flash {

// The arrays of `Sources`. The tangent pass has its tangents after the keys and the values.
enum { kQuery = 0, kDOut = 1, kKey = 0, kValue = 1, kTangent = 2 };
enum { kOfRows = 0, kOfColumns = 2, kOfAdditional = 6 };

constexpr int kAllRowBytes = tile_offset<kTileRows>(kRowArrays);
constexpr int kAllBoxBytes = tile_offset<kColumns>(kColumnArrays);
// In the bias pass, every stage brings rows of its own.
constexpr int kStageBytes = kAllBoxBytes + kSumsBias * kAllRowBytes;

// In a backward pass on the widest heads, each slice computes one of the two dot products for both.
constexpr bool kSharesDots =
    kHopper && kSlices > 1 && kRowArrays == 2 && kDim > 256 && kValueDim == kDim;
// On a latent cache, which no backward pass must agree with, each sums half of the channels.
constexpr bool kSharesDepth = kHopper && kSlices > 1 && kColumnArrays == 1;
using Exchange = float4[2][kWidth / 8][32 * kWarpsOfSlice];

// What a stage holds besides its vectors.
struct Extras : std::conditional_t<kRowsAreKeys, StagedColumns,
                                   std::conditional_t<kSumsBias, StagedRows, Term>> {
  Box box;
  Terms::Staged terms;
};

// [axis][c][lane % 4]: the PairSet bits of a lane's columns that lie before coordinate c of a box.
using MaskTable = uint32_t[kAxes - kFirstAxis][kColumns + 1][4];

// sm90/query_sums.cuh has the memory and the class for a key pass that forms dQ.
constexpr int kQuerySumBytes = 6 * kTileRows * kColumns + 256 * kDim + 1024;

template <int kChannels>
class QueryProducts;

template <>
class QueryProducts<0> {
 public:
  __device__ __forceinline__ QueryProducts(uint32_t, int, bool) {}

  static constexpr bool is_quarantined = false;
};

struct Layout {
  int row_slots, stages;

  // A ring of only two stages releases and refills their keys and values apart. The extras then
  // outlive the keys, so their ring is twice as long.
  constexpr bool splits() const {
    return kHopper && stages == 2 && !(Terms::kHasTiles || kRowsAreKeys || kSumsBias || kIsStep);
  }
  constexpr int query_sums_at() const { return row_slots * kAllRowBytes; }
  constexpr int stages_at() const { return query_sums_at() + kFormsDq * kQuerySumBytes; }
  constexpr int extras_at() const { return (stages_at() + stages * kStageBytes + 127) & -128; }
  constexpr int kept_at() const {
    return (extras_at() + (stages << splits()) * sizeof(Extras) + 15) / 16 * 16;
  }
  constexpr int table_at() const { return (kept_at() + sizeof(Terms::Kept) + 15) / 16 * 16; }
  constexpr int exchange_at() const { return table_at() + sizeof(MaskTable); }
  constexpr int barriers_at() const {
    return exchange_at() + (kSharesDots || kSharesDepth) * sizeof(Exchange);
  }
  constexpr int ones_at() const { return barriers_at() + kBarrierBytes; }
  constexpr int bytes() const { return ones_at() + kOnesBytes; }

  // As many stages as fit. A third stage comes before a second slot for rows.
  static constexpr Layout largest() {
    Layout layout = {kSumsBias ? 0 : 1 + kIsPersistent, kMostStages};
    while (layout.bytes() > kSharedBudget && layout.stages > 1) {
      const bool drops_rows = layout.row_slots == 2 && layout.stages <= 3;
      layout = drops_rows ? Layout{1, kMostStages} : Layout{layout.row_slots, layout.stages - 1};
    }
    return layout;
  }
};

constexpr Layout kLayout = Layout::largest();
constexpr int kStages = kLayout.stages, kRowSlots = kLayout.row_slots;
constexpr bool kSplits = kLayout.splits();
static_assert(kLayout.bytes() <= kSharedBudget && kStages > (kOverlaps || kRunsOn));
// Slices share what the terms keep for a tile, and nothing holds one back for the other.
static_assert(kSlices == 1 || !kIsPersistent);

extern "C" __device__ const int jax_na_shared_bytes = kLayout.bytes();

template <typename Record, int kAt>
__device__ __forceinline__ Record* shared_at() {
  extern __shared__ __align__(1024) char memory[];
  return reinterpret_cast<Record*>(memory + kAt);
}

__device__ __forceinline__ uint32_t rows_in(int slot) {
  return shared_address(shared_at<char, 0>()) + slot * kAllRowBytes;
}

// With kOnesBytes, a factor that sums the rows of another.
__device__ __forceinline__ uint32_t ones() { return rows_in(0) + kLayout.ones_at(); }

template <typename Each>
__device__ __forceinline__ typename Each::Kept& kept() {
  return static_cast<KeptBy<Each>&>(*shared_at<Terms::Kept, kLayout.kept_at()>()).kept;
}

__device__ __forceinline__ MaskTable& mask_table() {
  return *shared_at<MaskTable, kLayout.table_at()>();
}

// A place in the ring, and what a consumer has read there.
struct Stage {
  uint32_t slot, parity;
  uint32_t note;  // its group's bits of the box's coverage, moved to the first group's, and flags
  int first = 0;  // of the kWidth columns that it works on

  __device__ __forceinline__ Extras& extras() const {
    return shared_at<Extras, kLayout.extras_at()>()[slot + kSplits * kStages * parity];
  }

  __device__ __forceinline__ uint32_t vectors() const {
    return shared_address(shared_at<char, kLayout.stages_at()>()) + slot * kStageBytes;
  }

  // If there is only one array, the values are the keys' first channels.
  __device__ __forceinline__ uint32_t columns(int array, int item) const {
    return vectors() + tile_offset<kColumns>(kColumnArrays > 1 ? array : 0, item);
  }

  __device__ __forceinline__ uint32_t rows() const { return vectors() + kAllBoxBytes; }

  __device__ __forceinline__ void read_note(int group, uint32_t flags = 0) {
    const uint2 words = reinterpret_cast<const uint2&>(extras().box);
    note = uniform(words.x >> 4 * group & (Box::kCuts | Box::kMisses) | words.y | flags);
  }

  __device__ __forceinline__ bool has_huge() const { return note & Box::kHasHuge; }
  __device__ __forceinline__ bool is_last() const { return note & Box::kIsLast; }

  // Whatever collects the logits' gradients must hear from every group.
  __device__ __forceinline__ bool has_work() const {
    return Terms::kCollects || kFormsDq || !(note & Box::kMisses);
  }
};

// Whether a box's vectors and terms are copied. The overlapped forward never skips a stage.
__device__ __forceinline__ bool is_needed(const Box& box) {
  return kOverlaps || Terms::kCollects || box.has_work();
}

template <typename Own, typename Filler>
__device__ __forceinline__ void stage_extras(Own& extras, const Call& call, const Tile& tile,
                                             const Box& box, const Filler& filler) {
  if (filler.thread() == 0) extras.box = box;
  if (!is_needed(box)) return;
  Terms().for_each(extras.terms,
                   [&](auto term, auto& own) { term.stage(own, call, tile, box, filler); });
  if constexpr (kRowsAreKeys || kSumsBias) extras.start_copies(call, tile, box, filler);
}

// Completes a needed stage once this thread's copies have arrived. Returns whether it has seen a
// huge LSE.
template <typename Own, typename Filler>
__device__ __forceinline__ bool complete_extras(Own& extras, const Call& call,
                                                const Filler& filler) {
  if constexpr (kRowsAreKeys) return extras.complete(call, filler);
  return false;
}

// Quarantines a stage that has arrived, in an attempt after the first. attention/retry.cuh explains
// it.
template <typename Own, typename Filler>
__device__ __forceinline__ void quarantine_columns(const Stage& stage, Own& extras,
                                                   const Filler& filler) {
  for_each_own<kItems * kColumns>(filler, [&](int i) {
    const int item = item_of<kColumns>(i), column = within_item<kColumns>(i);
#pragma unroll 1
    for (int array = 0; array < kColumnArrays; ++array) {
      const auto unit = [&](int of, int n) {
        return unit_address<kColumns>(stage.columns(of, item), column, n);
      };
      uint32_t marker = unit(array ^ 1, kColumnArrays > 1 ? 0 : kValueDim * sizeof(Element) / 16);
      if constexpr (kRowsAreKeys) marker = shared_address(extras.delta + i);
      if (kRowsAreKeys || kColumnArrays == 1 || array % 2 == kSummedArray)
        quarantine<Element>(dim_of(array), [&](int n) { return unit(array, n); }, marker);
    }
  });
  __syncwarp();
}

__device__ __forceinline__ void collect(const Call& call, const Stage& stage, int warp, int warps) {
  Terms().for_each(stage.extras().terms,
                   [&](auto term, auto& own) { term.collect(own, call, warp, warps); });
}

// Every consumer warp calls this. Spare columns lie before no coordinate of the outermost axis.
__device__ __forceinline__ void write_mask_table(const Schedule& schedule, int warp) {
#pragma unroll
  for (int a = kFirstAxis; a < kAxes; ++a) {
    int at[kColumns / 32];
#pragma unroll
    for (int w = 0; w < kColumns / 32; ++w)
      at[w] = coordinate(schedule, &AxisPlan::box, 32 * w + lane_index(), a);
#pragma unroll 1
    for (int c = warp; c <= schedule.axis[a].box.by; c += kWarpsOfSlice) {
      const uint32_t own =
          PairSet::own_bits([&](int w) { return __ballot_sync(kAllLanes, at[w] < c); });
      if (lane_index() < 4) mask_table()[a - kFirstAxis][c][lane_index()] = own;
    }
  }
}

}  // namespace jax_na::attention::flash
