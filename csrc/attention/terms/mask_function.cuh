// A user's mask function. Only the blocks that it may cut in two run it.
#pragma once

#include "attention/terms/operations.cuh"
#include "attention/terms/values.cuh"

namespace jax_na::attention::flash {

// Function::evaluate(read) tells whether a pair is visible, and reads the arrays V.
template <typename Function, typename... V>
class MaskFunction : public ReadsValues<MaskFunction<Function, V...>, V...> {
  using Base = ReadsValues<MaskFunction, V...>;

 public:
  static constexpr bool kIsSlowToHide = true;

  using typename Base::Staged;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    if (box.coverage & Box::kMasked * Box::kEveryGroup)
      Base::stage(staged, call, tile, box, filler);
  }

  __device__ __forceinline__ void hide(const Staged& staged, const Block& block,
                                       PairSet& visible) const {
    if (!(block.cuts & Box::kMasked) || block.box.is_additional()) return;
    Base::wait_for_rows();
    const uint32_t halves =
        kHasOccupancy && kHalves > 1 ? block.box.halves >> block.index / 4 * 4 : 15;
    uint32_t hidden[2] = {};
    // Products are under way, which leave few registers.
#pragma unroll 1
    for (int first = 0; first < kColumns; first += 32) {
      const uint32_t all = halves >> first / 64 & 1 ? 0 : 0x03030303;
      uint32_t own[2] = {all, all};
      if (halves >> 2 + first / 64 & 1) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (!Function::evaluate(Base::reader(staged, block, first, i / 4, i % 4)))
            own[i % 4 / 2] |= 1u << PairSet::place(i / 4) + i % 2;
        }
      }
      hidden[0] |= own[0] << first / 16, hidden[1] |= own[1] << first / 16;
    }
    visible.bits[0] &= ~hidden[0], visible.bits[1] &= ~hidden[1];
  }
};

}  // namespace jax_na::attention::flash
