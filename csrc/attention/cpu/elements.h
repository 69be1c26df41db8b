// Reads and writes runs of the arrays' elements as float32.
#pragma once

#include "attention/cpu/lanes.h"

namespace jax_na::attention::cpu {
namespace {

using Bfloat16 = uint16_t;
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3fn

// kCount elements, at any address that one of them may have.
template <typename T, int kCount>
struct Packed {
  typedef T Value __attribute__((vector_size(sizeof(T) * kCount)));
  typedef Value Stored __attribute__((aligned(sizeof(T)), may_alias));
};

template <int kCount>
using Wide = typename Packed<float, kCount>::Value;
using Four = Wide<4>;

template <int kCount>
Wide<kCount> read(const float* from) {
  return *reinterpret_cast<const typename Packed<float, kCount>::Stored*>(from);
}

template <int kCount>
Wide<kCount> read(const Bfloat16* from) {
  typename Packed<uint32_t, kCount>::Value bits;
  for (int i = 0; i < kCount; ++i) bits[i] = from[i];
  return (Wide<kCount>)(bits << 16);
}

// Widens a type with so many bits of exponent and of fraction. Its magnitudes from `kSpecial` on
// are not finite.
template <int kExponent, int kFraction, uint32_t kSpecial, int kCount, typename T>
Wide<kCount> widen(const T* from) {
  using Words = typename Packed<uint32_t, kCount>::Value;
  constexpr uint32_t kSign = 1 << (kExponent + kFraction), kBias = (1 << (kExponent - 1)) - 1;
  Words bits;
  for (int i = 0; i < kCount; ++i) bits[i] = static_cast<uint32_t>(from[i]);
  const Words size = bits & (kSign - 1), moved = size << (23 - kFraction);
  // XLA's threads flush subnormal numbers, so those are made from the least normal exponent.
  const Wide<kCount> small =
      (Wide<kCount>)(moved + ((128 - kBias) << 23)) - 1.f / (1 << (kBias - 1));
  const Words finite = size >> kFraction == 0 ? (Words)small : moved + ((127 - kBias) << 23);
  return (Wide<kCount>)((size >= kSpecial ? moved | 0x7f800000 : finite) |
                        (bits & kSign) << (31 - kExponent - kFraction));
}

template <int kCount>
Wide<kCount> read(const Float16* from) {
#ifdef __x86_64__
  if constexpr (kCount == 16)
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  if constexpr (kCount == 8)
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#endif
  return widen<5, 10, 0x7c00, kCount>(from);
}

template <int kCount>
Wide<kCount> read(const Float8* from) {
  return widen<4, 3, 0x7f, kCount>(from);
}

template <int kCount>
void write(float* to, Wide<kCount> x) {
  *reinterpret_cast<typename Packed<float, kCount>::Stored*>(to) = x;
}

// Rounds to nearest, ties to even.
template <int kCount>
void write(Bfloat16* to, Wide<kCount> x) {
  using Words = typename Packed<uint32_t, kCount>::Value;
  using Halves = Packed<Bfloat16, kCount>;
  const Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  *reinterpret_cast<typename Halves::Stored*>(to) =
      __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, typename Halves::Value);
}

template <int kCount>
void write(Float16* to, Wide<kCount> x) {
  using Words = typename Packed<uint32_t, kCount>::Value;
  using Halves = Packed<uint16_t, kCount>;
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words small = (Words)((Wide<kCount>)size + 0.5f) - 0x3f000000;  // the sum rounds
  const Words large = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words rounded = size < 113 << 23 ? small : size < 143 << 23 ? normal : large;
  *reinterpret_cast<typename Halves::Stored*>(to) =
      __builtin_convertvector(rounded | ((Words)x >> 16 & 0x8000), typename Halves::Value);
}

// Calls act with an element of this type, which must not be float8.
template <typename Action>
void with_element(Stored type, Action act) {
  if (type == Stored::kFloat32) return act(float{});
  type == Stored::kBfloat16 ? act(Bfloat16{}) : act(Float16{});
}

}  // namespace
}  // namespace jax_na::attention::cpu
