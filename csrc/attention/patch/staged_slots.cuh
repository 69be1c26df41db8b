// A warp's copy of its queries' slots in shared memory. A step uses two bytes here and there, and
// with this copy global memory still moves in whole units.
#pragma once

#include "attention/patch/staging.cuh"

namespace jax_na::attention::patch {

// Each quad of lanes moves the slots of its own two rows. A copy lies behind its row's vector, at
// the same offset from a multiple of 16 bytes as the original.
template <typename T>
class StagedSlots {
  using Entry = std::conditional_t<sizeof(T) == 4, float, uint16_t>;

 public:
  template <typename W>
  __device__ __forceinline__ StagedSlots(const W& warp, int item) {
    const RowTokens rows = warp.job.rows(item);
    const uint32_t bytes = warp.inputs.score.own_slot_bytes;
    slots_ = static_cast<char*>(warp.inputs.score.slots);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint64_t first = uint64_t{rows.token[half] * warp.inputs.heads + warp.head} * bytes;
      unit_[half] = first & ~15ull;
      shared_[half] = warp.rows.statistics(half);
      begin_[half] = rows.inside[half] ? first % 16 : 0;
      end_[half] = rows.inside[half] ? first % 16 + bytes : 0;
    }
  }

  // `slot` counts through the whole array, and belongs to the row `half`.
  __device__ __forceinline__ float read(uint32_t slot, int half) const {
    if constexpr (sizeof(T) == 4) {
      return entry(slot, half);
    } else {
      return widen_pair<T>(entry(slot, half)).x;
    }
  }

  __device__ __forceinline__ void write(uint32_t slot, int half, float x) const {
    if constexpr (sizeof(T) == 4) {
      entry(slot, half) = x;
    } else {
      entry(slot, half) = static_cast<Entry>(round_pair<T>(x, x));
    }
  }

  // Starts the copies.
  __device__ __forceinline__ void fetch() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (uint32_t at = lane_index() % 4 * 16; at < end_[half]; at += 64)
        copy_bytes_async(shared_[half] + at, slots_ + unit_[half] + at, min(end_[half] - at, 16u));
    }
  }

  // A row shares its first and last unit with other rows, so those go entry by entry.
  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* const to = slots_ + unit_[half];
      const auto copy = [&](auto piece, uint32_t begin, uint32_t end) {
        using Piece = decltype(piece);
        for (uint32_t at = begin + lane_index() % 4 * sizeof(Piece); at < end;
             at += 4 * sizeof(Piece))
          *reinterpret_cast<Piece*>(to + at) = in_shared<Piece>(shared_[half] + at);
      };
      const uint32_t first_whole = min((begin_[half] + 15) & ~15u, end_[half]);
      const uint32_t after_whole = max(end_[half] & ~15u, first_whole);
      copy(uint4{}, first_whole, after_whole);
      copy(Entry{}, begin_[half], first_whole);
      copy(Entry{}, after_whole, end_[half]);
    }
  }

 private:
  __device__ __forceinline__ Entry& entry(uint32_t slot, int half) const {
    return in_shared<Entry>(slot * sizeof(Entry) + (shared_[half] - uint32_t(unit_[half])));
  }

  char* slots_;
  uint64_t unit_[2];                        // bytes before the first unit of each row
  uint32_t shared_[2], begin_[2], end_[2];  // the last two count from that unit
};

}  // namespace jax_na::attention::patch
