// The arrays that a mask or score function reads. XLA has computed them beforehand, and each has a
// few entries for every query, for every key, or just for every head.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

enum class Owner { kHead, kQuery, kKey };

// How the gradient of an array is summed. attention/terms/value_sums.cuh explains these.
enum class Summing { kNone, kInRegister, kInBins, kByProducts, kByAtomics };

// A token has kLength entries. Those of a staged array go through shared memory, and only then does
// the kernel need to know their number.
template <ValueArray TermArguments::* kArray, typename EntryType, Owner kOwner, bool kIsStaged,
          int kEntries, Summing kHow>
struct Value {
  using Entry = EntryType;
  static constexpr int kLength = kEntries;
  static constexpr Summing kSumming = kHow;
  static constexpr bool kOfTokens = kOwner != Owner::kHead, kStaged = kIsStaged;
  static constexpr bool kOfColumns = kOwner == (kRowsAreKeys ? Owner::kQuery : Owner::kKey);

  __device__ __forceinline__ static const ValueArray& array(const Call& call) {
    return call.terms.*kArray;
  }

  // Returns the offset of a token's first entry. `token` counts over the whole batch, and is
  // negative for a spare one.
  __device__ __forceinline__ static uint32_t offset(const Call& call, int batch, int head,
                                                    int token) {
    const ValueArray& own = array(call);
    const uint32_t first = batch * own.batch_step + head * own.head_step;
    const uint32_t length = kStaged ? kLength : own.length;
    return kOfTokens && token >= 0 ? first + (token - batch * own.tokens) * length : first;
  }
};

template <typename Entry>
__device__ __forceinline__ Entry read_only(const Entry* entry) {
  if constexpr (std::is_same_v<Entry, Float16> || std::is_same_v<Entry, Bfloat16>) {
    Entry found;
    found.bits = __ldg(&entry->bits);
    return found;
  } else {
    return __ldg(entry);
  }
}

// One array's share of shared memory, for the tokens of the rows or else of the columns.
template <typename V, bool kOfColumns, bool kIsOwn = V::kOfTokens && V::kOfColumns == kOfColumns>
struct OfTokens {
  template <typename... Unused>
  __device__ __forceinline__ void start_copies(const Unused&...) {}
};

template <typename V, bool kOfColumns>
struct OfTokens<V, kOfColumns, true> {
  // An array that is not staged leaves its tokens' offsets here.
  using Entry = std::conditional_t<V::kStaged, typename V::Entry, uint32_t>;
  static constexpr int kLength = V::kStaged ? V::kLength : 1;
  using Unit = std::conditional_t<kLength == 1, float, uint4>;
  static constexpr int kUnits = kLength * sizeof(Entry) / sizeof(Unit);
  // An odd number of units spreads the tokens over the banks.
  static constexpr int kPitch = (kUnits | 1) * sizeof(Unit) / sizeof(Entry);

  alignas(16) Entry at[kOfColumns ? kColumns : kTileRows][kPitch];

  __device__ __forceinline__ auto read(const typename V::Entry* whole, int place, int index) const {
    if constexpr (V::kStaged) {
      return at[place][index];
    } else {
      return read_only(whole + (at[place][0] + index));
    }
  }

  // Starts the copies for kCount tokens from `first` on. A spare one gets zeros.
  template <int kCount, typename Filler, typename TokenOf>
  __device__ __forceinline__ void start_copies(Count<kCount>, int first, const Call& call,
                                               int batch, int head, const Filler& filler,
                                               TokenOf token_of) {
    // Four lanes share a token, since finding it costs more than a copy.
    constexpr int kLanes = kUnits < 4 ? 1 : 4;
    for_each_own<kCount * kLanes>(filler, [&](uint32_t i) {
      const int place = first + i / kLanes, token = token_of(place), own = i % kLanes;
      const uint32_t offset = V::offset(call, batch, head, token);
      if constexpr (V::kStaged) {
        const Entry* from = static_cast<const Entry*>(V::array(call).data) + offset;
#pragma unroll
        for (int unit = 0; unit < kUnits; unit += kLanes) {
          if (unit + kLanes > kUnits && unit + own >= kUnits) break;
          copy_async(shared_address(at[place]) + (unit + own) * sizeof(Unit),
                     reinterpret_cast<const Unit*>(from) + own + unit, token >= 0);
        }
      } else {
        at[place][0] = offset;
      }
    });
  }
};

// The part that the terms of all functions share. `Self` is the term.
template <typename Self, typename... V>
class ReadsValues : public Term {
  static_assert(kItems == 1);

  struct OneWarp {
    static constexpr int kThreads = 32;
    __device__ __forceinline__ int thread() const { return lane_index(); }
  };

 public:
  struct Staged : OfTokens<V, true>... {};
  struct OfRows : OfTokens<V, false>... {};
  using Kept = OfRows;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    [[maybe_unused]] const auto token_of = [&](int column) {
      return box.is_additional() ? -1 : box.token(call, tile, 0, column);
    };
    (staged.OfTokens<V, true>::start_copies(Count<kColumns>{}, 0, call, tile.batch,
                                            box.query_head(tile), filler, token_of),
     ...);
  }

  // Each warp fetches the values of its own rows.
  __device__ __forceinline__ void open(const Strip& strip) {
    const Tile& tile = strip.tile;
    [[maybe_unused]] const auto token_of = [&](int row) {
      return tile.row_token(strip.call.schedule, 0, row);
    };
    wait_for_rows(), __syncwarp();
    (kept<Self>().OfTokens<V, false>::start_copies(Count<16>{}, strip.first_row(), strip.call,
                                                   tile.batch, tile.head, OneWarp{}, token_of),
     ...);
    if (!kHopper && kHasRows) wait_for_copies(), __syncwarp();
  }

 protected:
  // On Hopper a consumer has no other copies, so it need not wait until it reads these.
  __device__ __forceinline__ static void wait_for_rows() {
    if (kHopper && kHasRows) wait_for_copies(), __syncwarp();
  }

  // Returns a function of (array, index), for entry [n][i] of the columns from `first` on.
  __device__ __forceinline__ static auto reader(const Staged& staged, const Block& block, int first,
                                                int n, int i) {
    const int row = block.row(i / 2), column = first + 8 * n + lane_index() % 4 * 2 + i % 2;
    return [=, &staged, &call = block.call, batch = block.tile.batch,
            head = kIsStep ? block.tile.head_of(block.call.schedule, row)
                           : block.box.query_head(block.tile)](auto value, int index) {
      using Own = decltype(value);
      const auto* global = static_cast<const typename Own::Entry*>(Own::array(call).data);
      if constexpr (!Own::kOfTokens) {
        return read_only(global + (Own::offset(call, batch, head, 0) + index));
      } else if constexpr (Own::kOfColumns) {
        return staged.OfTokens<Own, true>::read(global, column, index);
      } else {
        return kept<Self>().OfTokens<Own, false>::read(global, row, index);
      }
    };
  }

 private:
  static constexpr bool kHasRows = ((V::kOfTokens && !V::kOfColumns) || ...);
};

}  // namespace jax_na::attention::flash
