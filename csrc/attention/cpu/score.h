// The score on a CPU: how the product of a query and a key becomes a logit, and the derivative of
// that step. Every pass takes both from here.
#pragma once

#include "attention/cpu/lanes.h"

namespace jax_na::attention::cpu {
namespace {

class Score {
 public:
  Score() = default;
  Score(const ScoreInputs& inputs, int64_t copy) : scale_(inputs.scale[copy]) {}

  float scale() const { return scale_; }

  // The maximum and the sum of weights before the first key. The head is counted over the copies
  // too. The maximum is finite, so that a row of masked logits gives zeros and not NaN.
  static std::array<float, 2> start_softmax(const ScoreInputs&, int64_t) { return {-FLT_MAX, 0}; }

  // Turns `count` columns of products into logits. finish(n, part, term) adds the bias to the term
  // that comes from the product, and hides pairs.
  template <typename Finish>
  void to_logits(Lanes* x, int count, Finish finish) {
    const Floats factor = all(scale_);
    for (int n = 0; n < count; ++n) {
      for (int part = 0; part < kParts; ++part)
        store(x[n], part, finish(n, part, load(x[n], part) * factor));
    }
  }

  // Takes gradients from the last logits back to their products, except for the constant scale(),
  // which passes apply once to each finished row.
  void apply_derivative(Lanes*, int) const {}

 private:
  float scale_ = 0;
};

}  // namespace
}  // namespace jax_na::attention::cpu
