// Arrays of vectors, as every CUDA kernel receives them.
#pragma once

#include <vector_types.h>

#include <cstdint>

namespace jax_na {

enum class Element { kFloat16, kBfloat16, kFloat32 };

// A [tokens, heads, dim] array, where `tokens` runs over all leading axes. Other arrays' heads may
// lie between its tokens. Sizes count units of 16 bytes, so 32-bit indices reach 64 GiB.
struct Vectors {
  uint4* data;
  uint32_t token_units;
  uint32_t head_units;
};

// The results of attention's forward pass.
struct ForwardArrays {
  Vectors out;
  float* lse;         // [tokens, heads], or null
  Vectors remainder;  // what rounding to 16 bits takes from `out`; its data may be null
};

}  // namespace jax_na
