// Which queries pass on a gradient. The CPU and CUDA kernels share this rule.
#pragma once

namespace jax_na {

// `LOWEST_LIVE_LSE` in Python. A query whose log-sum-exp is lower sees no key, or only keys with a
// bias such as -1e9 whose rounding has swallowed the logits. Such a query is dead.
constexpr float kLowestLiveLse = -0x1p24f;

// Stands in for a dead query's log-sum-exp, which makes all its weights zero. It is finite, because
// the tensor cores multiply it by zero.
constexpr float kLseOfTheDead = 0x1p100f;

}  // namespace jax_na
