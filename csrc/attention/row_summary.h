// What a query pass reports about a query if the call has only a part of its keys.
// jax_na/_attention/row_sums.py merges the parts and corrects dQ; row_sums.cuh explains why.
#pragma once

#include <cstdint>

namespace jax_na::attention {

// A query whose sink has more weight is left as it is. Little cancels in its dQ, and the sink's
// rounding would outweigh the keys' gradients.
constexpr float kHeavySink = 0.99f;

struct RowSummary {
  float sum;         // of the logits' gradients
  float saturation;  // the sum of weight * (1 - the soft cap's slope)
  float weight;      // of the heaviest key; 0 if the query sees none
  uint32_t key;      // its token
};

}  // namespace jax_na::attention
