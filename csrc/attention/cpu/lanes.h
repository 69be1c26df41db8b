// One float for each row of a patch, in as many vector registers as that takes.
//
// These headers are compiled once for each instruction set, so their contents stay in an unnamed
// namespace.
#pragma once

#include "attention/cpu/baseline.h"

namespace jax_na::attention::cpu {
namespace {

constexpr int kWidth = JAX_NA_VECTOR_WIDTH;
constexpr int kParts = kLanes / kWidth;

// The registers that hold a matrix product's sums: enough to keep both multipliers busy, with room
// left for the factors.
constexpr int kSumRegisters = kWidth == 16 ? 16 : kWidth == 8 ? 12 : 8;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));

// Plain floats, because containers are compiled without the wider instructions.
struct alignas(64) Lanes {
  float at[kLanes];
};

typedef Floats StoredFloats __attribute__((may_alias));

inline Floats load(const Lanes& lanes, int part) {
  return reinterpret_cast<const StoredFloats*>(lanes.at)[part];
}

inline void store(Lanes& lanes, int part, Floats x) {
  reinterpret_cast<StoredFloats*>(lanes.at)[part] = x;
}

inline Floats all(float x) { return x - Floats{}; }

// `x` in the lanes whose bit is set, and `hidden` in the others.
inline Floats where(uint32_t bits, int part, Floats x, float hidden) {
  static constexpr uint32_t kOwn[kLanes] = {1,   2,   4,    8,    16,   32,   64,    128,
                                            256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  Bits own;
  std::memcpy(&own, kOwn + part * kWidth, sizeof own);
  return (own & bits) == 0 ? all(hidden) : x;
}

// A logit of -inf marks a hidden pair. This gives `hidden` for those, and `x` for the others.
inline Floats unless_hidden(Floats logit, Floats x, float hidden) {
  return logit == -INFINITY ? all(hidden) : x;
}

// A bias of -inf hides its pair even if the logit is NaN.
inline Floats with_bias(Floats logit, Floats bias) {
  return unless_hidden(bias, logit + bias, -INFINITY);
}

// Returns exp(x) within two roundings, up to x = 88. It is zero below -87, and NaN stays NaN.
[[gnu::always_inline]] inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  const Floats shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = series * rest + 1.f / 24;
  series = series * rest + 1.f / 6;
  series = series * rest + 0.5f;
  series = series * rest + 1;
  series = series * rest + 1;
  return x < -87.f ? Floats{} : series * (Floats)((Bits)shifted << 23);
}

// For the sums from `first` to `end`, kTogether at a time from each i on:
// sums[i + j] (+)= the sum over k < depth of terms[k] * factors(i)(k)(j).
template <bool kAdd, int kTogether, typename Factors>
void multiply(Lanes* sums, int first, int end, const Lanes* terms, int depth, Factors factors) {
  for (; first + kTogether <= end; first += kTogether) {
    Floats partial[kTogether][kParts];
#pragma GCC unroll 16
    for (int i = 0; i < kTogether * kParts; ++i) {
      partial[i / kParts][i % kParts] =
          kAdd ? load(sums[first + i / kParts], i % kParts) : Floats{};
    }
    const auto at_depth = factors(first);
    for (int64_t k = 0; k < depth; ++k) {
      const auto factor = at_depth(k);
#pragma GCC unroll 16
      for (int i = 0; i < kTogether * kParts; ++i)
        partial[i / kParts][i % kParts] += load(terms[k], i % kParts) * factor(i / kParts);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTogether * kParts; ++i)
      store(sums[first + i / kParts], i % kParts, partial[i / kParts][i % kParts]);
  }
  if constexpr (kTogether > 1)
    multiply<kAdd, kTogether / 2>(sums, first, end, terms, depth, factors);
}

}  // namespace
}  // namespace jax_na::attention::cpu
