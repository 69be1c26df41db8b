// The types that a kernel's generated text may name. It includes this header first.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

// A kernel's constants make some of its code unreachable, on purpose.
#pragma nv_diag_suppress loop_not_reachable

namespace jax_na {

struct Float8 {  // e4m3fn, which is only stored
  uint8_t bits;
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  __device__ __forceinline__ explicit Float16(float x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  }

  __device__ __forceinline__ explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;

  __device__ __forceinline__ explicit Bfloat16(float x) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  }

  __device__ __forceinline__ explicit operator float() const {
    return __uint_as_float(uint32_t{bits} << 16);
  }
};

// float32 in matrix products. A product of Tf32 rounds its factors to 11 bits. One of Float32 adds
// the products of their remainders, which triples the work and leaves 21 bits.
struct Tf32 {
  float value;
};
struct Float32 {
  float value;
};

// A TMA descriptor, with the alignment of CUDA 13's CUtensorMap.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

}  // namespace jax_na
