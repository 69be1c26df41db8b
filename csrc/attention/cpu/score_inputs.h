// The terms of a call's logits, as the CPU kernels receive them. score.h does the arithmetic.
#pragma once

#include <cstdint>

#include "attention/dropout.h"
#include "attention/ranges.h"

namespace jax_na::attention {

enum class SlotType { kBool, kFloat32 };

// The terms that are known while tracing. `Score.constants` in Python writes these words.
struct ScoreConstants {
  uint32_t least_kept;  // dropout keeps a pair whose hash is at least this
  float kept_factor;
  float soft_cap;  // 0 for none
};

// Each array but `scale` may be null.
struct ScoreInputs : ScoreConstants {
  int scales;                   // for each copy: one, or one for each head
  const float* scale;           // [copies, scales]
  const float* sinks;           // [copies, heads]: one more logit for each query, with no value
  const uint32_t* key_codes;    // [key tokens]: zero hides the key, and other values seed dropout
  const uint32_t* query_seeds;  // [query tokens, heads], with dropout
  // A pair's entry of `slots` is its query's origin, plus along each axis the plan's slot_step
  // times the key's index in its dilation group minus the query's.
  const uint32_t* slot_origins;  // [query tokens, heads]
  void* slots;
  uint32_t slot_count;
  SlotType slot_type;
};

// Columns at or past the end of every range are never read. Both arrays may be null.
struct Ranges {
  const RowRange* of_rows;         // [row tokens]
  const int32_t* column_segments;  // [column tokens]
};

}  // namespace jax_na::attention
