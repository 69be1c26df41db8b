// Keeps what the keys have in common out of dQ, as attention/row_sums.cuh does on a GPU.
#pragma once

#include "attention/cpu/score.h"

namespace jax_na::attention::cpu {
namespace {

// For each row of a patch: the sum of its logits' gradients, and its heaviest key.
class RowSums {
 public:
  void add(const Chunk& chunk, const Lanes* weights, const Lanes* gradient, const Score& score) {
    Lanes column;
    for (int part = 0; part < kParts; ++part) {
      Floats sum = {}, heaviest = load(weight_, part), found = all(-1);
      for (int n = 0; n < chunk.count; ++n) {
        const Floats weight = load(weights[n], part);
        sum += load(gradient[n], part);
        found = weight > heaviest ? all(n) : found;
        heaviest = weight > heaviest ? weight : heaviest;
      }
      store(sum_, part, load(sum_, part) + sum);
      store(saturation_, part,
            load(saturation_, part) + score.saturation(weights, chunk.count, part));
      store(weight_, part, heaviest);
      store(column, part, found);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (column.at[lane] < 0) continue;
      key_[lane] = chunk.token[static_cast<int>(column.at[lane])];
      is_additional_[lane] = chunk.is_additional;
    }
  }

  bool has_row(int lane) const { return weight_.at[lane] > 0 && weight_.at[lane] < INFINITY; }

  // The heaviest keys that are additional, or the others. RowVectors fetches them like a patch.
  struct Keys {
    const RowSums& sums;
    bool are_additional;

    bool has_row(int lane) const {
      return sums.has_row(lane) && sums.is_additional_[lane] == are_additional;
    }
    int64_t row_token(int lane) const { return sums.key_[lane]; }
  };

  RowSummary summary(int lane) const {
    if (!has_row(lane)) return {};
    return {sum_.at[lane], saturation_.at[lane], weight_.at[lane],
            static_cast<uint32_t>(key_[lane])};
  }

 private:
  Lanes sum_ = {}, saturation_ = {}, weight_ = {};
  int64_t key_[kLanes];
  bool is_additional_[kLanes];
};

}  // namespace
}  // namespace jax_na::attention::cpu
