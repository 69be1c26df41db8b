// The score on a CPU: how the product of a query and a key becomes a logit, and the derivative of
// that step. Every pass takes both from here.
#pragma once

#include "attention/cpu/geometry.h"

namespace jax_na::attention::cpu {
namespace {

// Returns tanh(x) within a few roundings. Near 0 the quotient would cancel, so a series takes over.
inline Floats hyperbolic_tangent(Floats x) {
  const Floats size = x < 0 ? -x : x, square = x * x, decay = exponential(-2 * size);
  Floats series = square * (-1382.f / 155925) + 62.f / 2835;
  series = series * square - 17.f / 315;
  series = series * square + 2.f / 15;
  series = series * square - 1.f / 3;
  const Floats far = (1 - decay) / (1 + decay);
  return size < 0.4f ? x + x * square * series : x < 0 ? -far : far;
}

class Score {
 public:
  void open(const ScoreInputs& inputs, int64_t copy, int head) {
    scale_ = inputs.scale[copy * inputs.scales + head % inputs.scales], cap_ = inputs.soft_cap;
  }

  float scale() const { return scale_; }

  // Returns the running maximum and the sum of weights before the first key. The head is counted
  // over the copies too. The maximum is finite, so that a row of masked logits gives zeros and not
  // NaN.
  static std::array<float, 2> start_softmax(const ScoreInputs& inputs, int64_t head) {
    if (!inputs.sinks || inputs.sinks[head] == -INFINITY) return {-FLT_MAX, 0};
    return {inputs.sinks[head], 1};
  }

  // Turns `count` columns of products into logits. finish(n, part, term) adds the bias to the term
  // that comes from the product, and hides pairs.
  template <typename Finish>
  void to_logits(Lanes* x, int count, Finish finish) {
    for (int n = 0; cap_ != 0 && n < count; ++n) {
      for (int part = 0; part < kParts; ++part) {
        const Floats bounded = hyperbolic_tangent(load(x[n], part) * (scale_ / cap_));
        store(x[n], part, bounded);
        store(slopes_[n], part, 1 - bounded * bounded);
      }
    }
    const Floats factor = all(cap_ != 0 ? cap_ : scale_);
    for (int n = 0; n < count; ++n) {
      for (int part = 0; part < kParts; ++part)
        store(x[n], part, finish(n, part, load(x[n], part) * factor));
    }
  }

  // Takes gradients from the last logits back to their products, except for the constant scale(),
  // which passes apply once to each finished row.
  void apply_derivative(Lanes* gradient, int count) const {
    for (int n = 0; cap_ != 0 && n < count; ++n) {
      for (int part = 0; part < kParts; ++part) {
        const Floats x = load(gradient[n], part);
        store(gradient[n], part, x == 0 ? x : x * load(slopes_[n], part));  // padding may be NaN
      }
    }
  }

  // The sum of weight * (1 - the cap's slope) over the last logits.
  Floats saturation(const Lanes* weights, int count, int part) const {
    Floats sum = {};
    for (int n = 0; cap_ != 0 && n < count; ++n) {
      const Floats weight = load(weights[n], part);
      sum += weight == 0 ? weight : weight * (1 - load(slopes_[n], part));
    }
    return sum;
  }

  // The weight of a query's sink. The head is counted over the copies too.
  static float sink_weight(const ScoreInputs& inputs, int64_t head, const QueryStatistics& query) {
    return inputs.sinks ? std::exp(inputs.sinks[head] - query.lse - query.lse_remainder) : 0;
  }

 private:
  float scale_ = 0, cap_ = 0;
  Lanes slopes_[kChunk];  // of tanh
};

}  // namespace
}  // namespace jax_na::attention::cpu
