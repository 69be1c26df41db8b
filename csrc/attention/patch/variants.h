// Which variants of the patch kernels are compiled. The launchers instantiate these, and the
// planner in Python asks the native module for them. Needs no CUDA header.
#pragma once

#include <cstdint>

namespace jax_na::attention::patch {

// How much of ScoreInputs a kernel handles. In the key pass, a key mask alone needs kNone.
enum class Extras : int32_t {
  kNone,
  kKeyMask,
  kPairs,  // a key mask, dropout and the slots, each if it is given
  kAll,    // every term
};

enum class Arithmetic : int32_t { kBfloat16, kFloat16, kTf32, kFloat32 };

// One variant serves every call of each type and head size. Each of the others takes seconds to
// compile, and is there because bench/ shows that it pays. Those come with and without the code
// for `additional` keys, since even a branch past it costs 3%. The tangent pass has only the
// former, and with tensor copies the backward passes have only the latter.
// Whether the query pass corrects dQ as mean_keys.cuh does.
constexpr bool takes_mean_keys(int element_bytes, int dim) {
  return element_bytes == 2 && dim <= 64;
}

// What the rpb pass keeps of a row between slabs: dQ, perhaps the mean key, and a RowSummary.
constexpr int parked_words(int element_bytes, int dim) {
  return dim + (takes_mean_keys(element_bytes, dim) ? dim / 2 : 0) + 4;
}

constexpr bool is_compiled(Arithmetic type, int dim, bool stencils, Extras extras, bool additional,
                           bool tensor_copies) {
  if (tensor_copies)
    return type == Arithmetic::kBfloat16 && dim <= 128 && stencils && extras == Extras::kNone;
  if (extras == Extras::kAll) return !stencils;
  const bool plain = extras == Extras::kNone;
  if (additional && (!stencils || extras == Extras::kPairs || type == Arithmetic::kTf32))
    return false;
  switch (type) {
    case Arithmetic::kBfloat16:
      return plain ? dim <= 128 : stencils && dim <= 64;
    case Arithmetic::kFloat16:
      return plain && stencils && dim <= 128;
    case Arithmetic::kTf32:
      return plain && stencils && dim <= 64;
    default:
      return false;
  }
}

}  // namespace jax_na::attention::patch
