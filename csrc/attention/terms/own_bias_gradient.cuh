// The gradient of a pair bias that no two pairs share. The key pass has it, so it needs no pass of
// its own.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

template <typename Entry>
struct OwnBiasGradient : Term {
  __device__ __forceinline__ void open(const Strip& strip) {
    const RowTokens keys = strip.tokens();
    for (int half = 0; half < 2; ++half)
      is_hidden_[half] = is_hidden(strip.call.inputs.score, keys, half);
    has_hidden_ = __any_sync(kAllLanes, is_hidden_[0] || is_hidden_[1]);
  }

  __device__ __forceinline__ void store(const Block& block, int first,
                                        Accumulator<kWidth> gradient) const {
    if (has_hidden_)
      gradient.for_each([&](float& x, int, int i) { x = is_hidden_[i / 2] ? 0 : x; });
    const BiasGradient& to = block.call.terms.d_bias;
    const int key = block.tile.first[2] + block.first_row(), query = block.box.corner[2] + first;
    const uint32_t plane = block.tile.batch * block.call.inputs.heads + block.box.head;
    Entry* corner =
        static_cast<Entry*>(to.data) + ((int64_t{plane} * to.queries + query) * to.keys + key);
    const int queries = to.queries - query, keys = to.keys - key;
    if constexpr (sizeof(Entry) == 4) {
      gradient.for_each([&](float x, int n, int i) {
        const int row = lane_index() / 4 + i / 2 * 8, column = 8 * n + lane_index() % 4 * 2 + i % 2;
        if (row < keys && column < queries) corner[column * to.keys + row] = x;
      });
    } else {
      const Operand<Entry, kWidth> rounded = round_to<Entry>(gradient);
#pragma unroll
      for (int k = 0; k < kWidth / 16; ++k) {
        store_tile(transpose(part_of<16>(rounded, 16 * k)),
                   reinterpret_cast<uint4*>(corner + 16 * k * to.keys), to.keys / 8,
                   queries - 16 * k, keys / 8);
      }
    }
  }

 private:
  bool is_hidden_[2], has_hidden_;
};

}  // namespace jax_na::attention::flash
