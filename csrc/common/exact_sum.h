#pragma once

namespace jax_na {

// 64-bit counters of workspace for each sum in exact_sum.cuh: 16 exponent ranges and a NaN flag.
constexpr int kExactSumBins = 17;

}  // namespace jax_na
