// A mask or a bias with an entry for each query and slot.
#pragma once

#include "attention/patch/bias.cuh"

namespace jax_na::attention::patch {

constexpr bool kHasSlots = !std::is_same_v<Slot, void>;

// What a step adds to its logits, in base 2, and with kPairs which weights it drops.
struct StepTerms {
  Scores bias;
  uint32_t slot[2][4];  // of the visible pairs
  uint32_t loaded[8];   // their bits, on the way
  bool dropped[2][4];

  __device__ __forceinline__ bool is_visible(int i) const {
    return bias.at[i / 4][i % 4] != -INFINITY;
  }
};

template <typename T>
__device__ __forceinline__ float read_slot(const void* slots, uint32_t slot) {
  if constexpr (sizeof(T) == 4) {
    return __ldg(static_cast<const float*>(slots) + slot);
  } else {
    return widen_pair<T>(__ldg(static_cast<const uint16_t*>(slots) + slot)).x;
  }
}

template <typename T>
__device__ __forceinline__ void write_slots(void* slots, const StepTerms& terms, const Scores& x) {
  using Stored = std::conditional_t<sizeof(T) == 4, float, T>;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t slot = terms.slot[i / 4][i % 4];
    if (terms.is_visible(i)) static_cast<Stored*>(slots)[slot] = Stored(x.at[i / 4][i % 4]);
  }
}

// Each pair's entry in the array of slots, as the sum of a term of its row and one of its column.
class SlotIndex {
 public:
  __device__ __forceinline__ void visit(const Plan& plan, const Patch& patch,
                                        const Footprint& footprint) {
    column_ = plan.slots_at + 16 * footprint.first_step + lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      corner_[half] = 0;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const int offset = patch.axis[a].lead + footprint.begin[a] - row_coordinate(plan, half, a);
        corner_[half] += offset * plan.axis[a].slot_step;
      }
    }
  }

  // origin(n, i) is that of the pair's query.
  template <typename Origin>
  __device__ __forceinline__ void find(const Schedule& schedule, int step, StepTerms& terms,
                                       Origin origin) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int2 columns = read_pair(schedule, column_ + 16 * step + 8 * n);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        terms.slot[n][i] = origin(n, i) + corner_[i / 2] + (i % 2 ? columns.y : columns.x);
      }
    }
  }

 private:
  int column_, corner_[2];
};

__device__ __forceinline__ void load_slots(const ScoreInputs& in, StepTerms& terms) {
  using Bits =
      std::conditional_t<std::is_same_v<Slot, bool>, uint8_t,
                         std::conditional_t<std::is_same_v<Slot, float>, uint32_t, uint16_t>>;
  const auto* slots = static_cast<const Bits*>(in.slots);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    terms.loaded[i] = terms.is_visible(i) ? __ldg(slots + terms.slot[i / 4][i % 4]) : 0;
}

// Completes the bias. Called as late as possible, because it waits for the slots to arrive.
__device__ __forceinline__ void add_slots(StepTerms& terms) {
  if (!kHasSlots) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t bits = terms.loaded[i];
    const float term = std::is_same_v<Slot, bool>    ? (bits ? 0.f : -INFINITY)
                       : std::is_same_v<Slot, float> ? __uint_as_float(bits)
                                                     : widen_pair<Slot>(bits).x;
    float& bias = terms.bias.at[i / 4][i % 4];
    bias = add_in_base_2(bias, term);
  }
}

}  // namespace jax_na::attention::patch
