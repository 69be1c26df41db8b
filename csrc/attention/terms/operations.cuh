// JAX's scalar primitives, with XLA's result wherever C++ leaves one undefined. The text of a mask
// or score function calls nothing else. Floats of 16 bits are held in float32.
//
// No two operations may fuse into one, because every pass must round a huge logit alike.
#pragma once

#include "common/ptx.cuh"

namespace jax_na::attention::op {

template <typename T>
constexpr bool kIsFloat = std::is_same_v<T, float> || std::is_same_v<T, double>;
template <typename T>
constexpr int kBits = 8 * sizeof(T);
template <typename T>
constexpr bool kIsSigned = static_cast<T>(-1) < T{1};

// Sums and products wrap around in this type.
template <typename T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <typename T>
__device__ __forceinline__ Wrapping<T> bits_of(T x) {
  return Wrapping<T>(x) & ~Wrapping<T>{} >> kBits<Wrapping<T>> - kBits<T>;
}

template <typename T>
__device__ __forceinline__ T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(bits);
  } else if constexpr (std::is_same_v<T, double>) {
    return __longlong_as_double(bits);
  } else {
    return static_cast<T>(bits);
  }
}

// A float becomes the nearest integer towards zero that the type holds, and NaN becomes zero.
template <typename To, typename From>
__device__ __forceinline__ To convert_element_type(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !std::is_same_v<To, bool>) {
    constexpr To kMost = ~uint64_t{} >> 64 - kBits<To> + kIsSigned<To>, kLeast = ~kMost;
    return x >= From(kMost) ? kMost : x <= From(kLeast) ? kLeast : x == x ? To(x) : 0;
  } else {
    return static_cast<To>(x);
  }
}

// Between types of 32 or of 64 bits.
template <typename To, typename From>
__device__ __forceinline__ To bitcast_convert_type(From x) {
  To same;
  memcpy(&same, &x, sizeof(To));
  return same;
}

template <typename Narrow>
__device__ __forceinline__ float rounded(float x) {
  return float(Narrow(x));
}

#define JAX_NA_UNARY(name, result)         \
  template <typename T>                    \
  __device__ __forceinline__ T name(T x) { \
    return result;                         \
  }
#define JAX_NA_BINARY(name, result)             \
  template <typename T>                         \
  __device__ __forceinline__ T name(T x, T y) { \
    return result;                              \
  }
#define JAX_NA_ARITHMETIC(name, symbol)                                                    \
  JAX_NA_BINARY(name, Wrapping<T>(x) symbol Wrapping<T>(y))                                \
  __device__ __forceinline__ float name(float x, float y) { return __f##name##_rn(x, y); } \
  __device__ __forceinline__ double name(double x, double y) { return __d##name##_rn(x, y); }
#define JAX_NA_COMPARISON(name, symbol)            \
  template <typename T>                            \
  __device__ __forceinline__ bool name(T x, T y) { \
    return x symbol y;                             \
  }
#define JAX_NA_LIBRARY(name) JAX_NA_UNARY(name, ::name(x))

// clang-format off
JAX_NA_ARITHMETIC(add, +) JAX_NA_ARITHMETIC(sub, -) JAX_NA_ARITHMETIC(mul, *)
JAX_NA_COMPARISON(eq, ==) JAX_NA_COMPARISON(lt, <) JAX_NA_COMPARISON(le, <=)
JAX_NA_COMPARISON(ne, !=) JAX_NA_COMPARISON(gt, >) JAX_NA_COMPARISON(ge, >=)
JAX_NA_LIBRARY(floor) JAX_NA_LIBRARY(ceil) JAX_NA_LIBRARY(round) JAX_NA_LIBRARY(rint)
JAX_NA_LIBRARY(sqrt) JAX_NA_LIBRARY(rsqrt) JAX_NA_LIBRARY(cbrt) JAX_NA_LIBRARY(erf)
JAX_NA_LIBRARY(exp) JAX_NA_LIBRARY(exp2) JAX_NA_LIBRARY(expm1) JAX_NA_LIBRARY(erfc)
JAX_NA_LIBRARY(log) JAX_NA_LIBRARY(log2) JAX_NA_LIBRARY(log1p)
JAX_NA_LIBRARY(sin) JAX_NA_LIBRARY(asin) JAX_NA_LIBRARY(sinh) JAX_NA_LIBRARY(asinh)
JAX_NA_LIBRARY(cos) JAX_NA_LIBRARY(acos) JAX_NA_LIBRARY(cosh) JAX_NA_LIBRARY(acosh)
JAX_NA_LIBRARY(tan) JAX_NA_LIBRARY(atan) JAX_NA_LIBRARY(tanh) JAX_NA_LIBRARY(atanh)

JAX_NA_UNARY(stop_gradient, x)
JAX_NA_UNARY(neg, kIsFloat<T> ? T(-x) : sub(T{}, x))
JAX_NA_UNARY(abs, kIsFloat<T> ? T(::fabs(std::conditional_t<kIsFloat<T>, T, float>(x)))
                              : x < T{1} && kIsSigned<T> ? neg(x) : x)
JAX_NA_UNARY(sign, x > T{} ? T{1} : x != T{} && x == x ? static_cast<T>(-1) : x)
JAX_NA_UNARY(square, mul(x, x))
JAX_NA_UNARY(one_minus_square, ::fma(-x, x, T{1}))
JAX_NA_UNARY(logistic, T{1} / add(T{1}, exp(-x)))
JAX_NA_UNARY(not_, (std::is_same_v<T, bool> ? T(!x) : T(~Wrapping<T>(x))))
JAX_NA_UNARY(population_count, __popcll(bits_of(x)))
JAX_NA_UNARY(clz, __clzll(bits_of(x)) - 64 + kBits<T>)
JAX_NA_BINARY(add_any, add(x, y))
JAX_NA_BINARY(max, x > y || x != x ? x : y)
JAX_NA_BINARY(min, x < y || x != x ? x : y)
JAX_NA_BINARY(pow, ::pow(x, y))
JAX_NA_BINARY(atan2, ::atan2(x, y))
JAX_NA_BINARY(and_, x & y)
JAX_NA_BINARY(or_, x | y)
JAX_NA_BINARY(xor_, x ^ y)
JAX_NA_BINARY(shift_left, bits_of(y) < kBits<T> ? bits_of(x) << y : 0)
JAX_NA_BINARY(shift_right_logical, bits_of(y) < kBits<T> ? bits_of(x) >> y : 0)
// clang-format on

#undef JAX_NA_UNARY
#undef JAX_NA_BINARY
#undef JAX_NA_ARITHMETIC
#undef JAX_NA_COMPARISON
#undef JAX_NA_LIBRARY

    // An unsigned type's highest bit counts as a sign here.
    template <typename T>
    __device__ __forceinline__ T shift_right_arithmetic(T x, T y) {
  using Signed = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  constexpr int kSpare = kBits<Signed> - kBits<T>;
  return Signed(Wrapping<T>(x) << kSpare) >> kSpare + min<Wrapping<T>>(bits_of(y), kBits<T> - 1);
}

template <typename T>
__device__ __forceinline__ T div(T x, T y) {
  if (kIsFloat<T>) return x / y;
  if (y == 0) return static_cast<T>(-1);
  return kIsSigned<T> && y == static_cast<T>(-1) ? neg(x) : x / y;
}

template <typename T>
__device__ __forceinline__ T rem(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return ::fmod(x, y);
  } else {
    return y == 0 ? x : kIsSigned<T> && y == static_cast<T>(-1) ? 0 : x % y;
  }
}

template <typename T>
__device__ __forceinline__ T clamp(T least, T x, T most) {
  return min(max(least, x), most);
}

template <typename T>
__device__ __forceinline__ bool is_finite(T x) {
  return abs(x) < T(INFINITY);
}

template <int kPower, typename T>
__device__ __forceinline__ T integer_pow(T x) {
  if constexpr (kPower < 0) {
    return div(T{1}, integer_pow<-kPower>(x));
  } else if constexpr (kPower < 2) {
    return kPower ? x : T{1};
  } else {
    const T even = square(integer_pow<kPower / 2>(x));
    return kPower % 2 ? mul(even, x) : even;
  }
}

template <typename T>
__device__ __forceinline__ T fma(T x, T y, T z) {
  return ::fma(x, y, z);
}

template <typename T, typename... Higher>
__device__ __forceinline__ T polynomial(T x, T lowest, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return lowest;
  } else {
    return fma(polynomial(x, higher...), x, lowest);
  }
}

// The hardware's approximations, for what depends on a score from vectors of 16 bits.
namespace fast {

__device__ __forceinline__ float exp2(float x) { return fast_exp2(x); }
__device__ __forceinline__ float exp(float x) { return fast_exp2(mul(x, kLog2E)); }
__device__ __forceinline__ float log(float x) { return mul(fast_log2(x), kLn2); }
__device__ __forceinline__ float tanh(float x) { return fast_tanh(x); }
__device__ __forceinline__ float div(float x, float y) { return mul(x, fast_inverse(y)); }
__device__ __forceinline__ float logistic(float x) { return fast_inverse(add(1.f, exp(-x))); }

}  // namespace fast
}  // namespace jax_na::attention::op
