// A bias with an entry for each pair. It arrives in its own type, in panels of 64 keys.
#pragma once

#include "attention/terms/term.cuh"

namespace jax_na::attention::flash {

// With two kSources, the bias's tangent comes too. With kMasksKeys, each key brings -inf if it is
// hidden and NaN if not. The minimum with that replaces a hidden key's entries, whatever they hold,
// and in 16 bits takes one instruction for two.
template <typename Entry, int kSources, bool kMasksKeys>
class PairBias : public Term {
  static constexpr bool kIsWide = sizeof(Entry) == 4;
  static constexpr int kQueries = kRowsAreKeys ? kColumns : kTileRows;
  static constexpr int kPanels = ((kRowsAreKeys ? kTileRows : kColumns) + 63) / 64;
  // Lines of 16 bits are swizzled and wider ones are padded, which both avoid bank conflicts.
  static constexpr int kPitch = kBiasPitch, kPanelBytes = kQueries * kPitch;
  static constexpr int kKeyWords = kColumns * sizeof(Entry) / 4;

 public:
  static constexpr bool kAddsBias = true, kHasTiles = true;

  struct alignas(kHopper && !kIsWide ? 1024 : 128) Panels {
    char panels[kSources][kPanels][kPanelBytes];
  };

  struct WithKeys : Panels {
    float of_keys[kItems * kKeyWords];
  };

  using Staged = std::conditional_t<kMasksKeys, WithKeys, Panels>;

  template <typename Filler>
  __device__ __forceinline__ static void stage(Staged& staged, const Call& call, const Tile& tile,
                                               const Box& box, const Filler& filler) {
    const auto& bias = call.terms.bias;
    const int row = tile.first[2], column = box.corner[2];
    const int query = bias.shares_queries ? 0 : kRowsAreKeys ? column : row;
    const int key = bias.shares_keys ? 0 : kRowsAreKeys ? row : column;
    const int head = min(box.query_head(tile), bias.heads - 1);
    const int item = quotient(tile.batch, call.schedule.run);
#pragma unroll
    for (int i = 0; i < kSources * kPanels; ++i) {
      filler.template copy_panel<Entry, kQueries, kPitch>(
          shared_address(staged.panels[i / kPanels][i % kPanels]), bias, i / kPanels, item, head,
          query, key + i % kPanels * 64);
    }
    if constexpr (kMasksKeys) {
      for_each_own<kItems * kKeyWords>(filler, [&](int i) {
        const uint32_t batch = tile.batch_of(item_of<kKeyWords>(i));
        const auto* words =
            reinterpret_cast<const float*>(entry_of<Entry>(bias.of_keys, batch, 0, 0, column));
        copy_async(shared_address(staged.of_keys + i), words + within_item<kKeyWords>(i), true);
      });
    }
  }

  // Finds where this lane starts to read.
  __device__ __forceinline__ void open(const Strip& strip) {
    const int lane = lane_index(), row = strip.first_row();
    const int panel = kRowsAreKeys ? row / 64 * kPanelBytes : 0;
    if (kIsWide) {
      const int own = strip.row(0), other = lane % 4 * 2;
      own_ = panel + (kRowsAreKeys ? other * kPitch + own % 64 * 4 : own * kPitch + other * 4);
    } else {
      const int line = kRowsAreKeys ? lane / 16 * 8 + lane % 8 : row + lane % 16;
      const int unit = kRowsAreKeys ? row % 64 / 8 + lane / 8 % 2 : lane / 16;
      own_ = panel + line * kPitch + 16 * (unit ^ lane % 8);
    }
    own_ = keep(own_);
  }

  __device__ __forceinline__ auto bias(const Staged& staged, const Block& block, int first,
                                       int source) const {
    const bool exists = source < kSources;
    const char* panels = staged.panels[exists ? source : 0][0];
    const bool masks = kMasksKeys && source == 0;
    const float* of_keys = static_cast<const WithKeys&>(staged).of_keys + block.item() * kKeyWords;
    if constexpr (kIsWide) {
      return [=, own = panels + own_](int n, int i) {
        const int column = first + 8 * n;
        if (!exists) return -0.f;
        if (kRowsAreKeys)
          return reinterpret_cast<const float*>(own + (column + i % 2) * kPitch)[i / 2 * 8];
        const float2 two = *reinterpret_cast<const float2*>(own + column / 64 * kPanelBytes +
                                                            i / 2 * 8 * kPitch + column % 64 * 4);
        const float entry = i % 2 ? two.y : two.x;
        return masks ? fminf(entry, of_entries(of_keys + first)(n, i)) : entry;
      };
    } else {
      Operand<Entry, kWidth> entries = {};
#pragma unroll
      for (int k = 0; exists && k < entries.kDepths; ++k) {
        const uint32_t own = shared_address(panels) + own_, column = first + 16 * k;
        if (kRowsAreKeys) {
          load_matrices_transposed(entries.at[k], own + column * kPitch);
        } else {
          load_matrices(entries.at[k], (own ^ column % 64 * 2) + column / 64 * kPanelBytes);
        }
        if (!masks) continue;
        uint32_t two[2];  // of 8 keys each, for every row
        load_matrices(two, shared_address(of_keys) + 2 * (column + (lane_index() & 8)));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          entries.at[k][i] = min_of_pairs<Entry>(entries.at[k][i], two[i / 2]);
      }
      return [=](int n, int i) {
        const float2 two = widen_pair<Entry>(entries.at[n / 2][n % 2 * 2 + i / 2]);
        return i % 2 ? two.y : two.x;
      };
    }
  }

 private:
  uint32_t own_;
};

}  // namespace jax_na::attention::flash
