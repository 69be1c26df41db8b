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

enum class Arithmetic : int32_t { kHalf, kTf32, kFloat32 };

// One variant serves every call of each type and head size. Each of the others takes seconds to
// compile, and is there because bench/ shows that it pays.
constexpr bool is_compiled(Arithmetic type, int dim, bool stencils, Extras extras) {
  if (extras == Extras::kAll) return !stencils;
  if (type == Arithmetic::kTf32) return dim <= 64 && stencils && extras == Extras::kNone;
  if (type != Arithmetic::kHalf) return false;
  return extras == Extras::kNone ? dim <= 128 : dim <= 64 && stencils;
}

}  // namespace jax_na::attention::patch
