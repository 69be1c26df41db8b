// The score on a GPU: how the product of a query and a key becomes a logit, and the derivative of
// that step. Every CUDA kernel takes both from here. Logits are in base 2.
#pragma once

#include "attention/score.h"
#include "common/online_softmax.cuh"

namespace jax_na::attention {

// Whether a kernel applies the terms that are not linear in the product. A branch for them costs
// the quickest kernels too much.
enum class Nonlinear { kNever, kIfGiven, kAlways };

// Takes a fragment of gradients from the logits back to the products, except for the constant
// `Score::scale()`, which kernels apply once to each finished row.
template <typename T, int kColumns>
struct Derivative {
  __device__ __forceinline__ void apply(Accumulator<kColumns>&) const {}
};

// A bias of -0 lets the compiler drop the addition.
struct NoBias {
  __device__ __forceinline__ float operator()(int, int) const { return -0.f; }
};

// T is the type of the vectors.
template <typename T, Nonlinear kNonlinear = Nonlinear::kNever>
class Score {
 public:
  using Element = T;

  __device__ __forceinline__ explicit Score(float scale) : factor_(scale * kLog2E) {}

  __device__ __forceinline__ Score(const ScoreInputs& inputs, int copy)
      : Score(__ldg(inputs.scale + copy)) {}

  __device__ __forceinline__ float scale() const { return factor_ * kLn2; }

  // Whether a logit without a bias is the product times `factor()`, in a range in which a kernel
  // may find a row's maximum before it multiplies.
  __device__ __forceinline__ bool only_scales() const { return factor_ > 1e-20f && factor_ < 1e6f; }
  __device__ __forceinline__ float factor() const { return factor_; }

  // The state of a softmax before the first key. Its head is counted over the copies too.
  __device__ __forceinline__ static OnlineSoftmax start_softmax(const ScoreInputs&, int) {
    return {};
  }

  // Turns products into logits. bias(n, i) is in base 2, and belongs to entry [n][i].
  template <int kColumns, typename Bias>
  __device__ __forceinline__ Derivative<T, kColumns> to_logits(Accumulator<kColumns>& x,
                                                               Bias bias) const {
    x.for_each([&](float& entry, int n, int i) { entry = fmaf(entry, factor_, bias(n, i)); });
    return {};
  }

  __device__ __forceinline__ Derivative<T, 16> to_logits(Scores& x, const Scores& bias) const {
    return to_logits(x, [&](int n, int i) { return bias.at[n][i]; });
  }

 private:
  float factor_;
};

template <typename ScoreType>
struct ScoreTag {
  using Type = ScoreType;
};

// Calls `launch` with the ScoreTag of the quickest Score that serves these inputs.
template <typename T, typename Launch>
cudaError_t with_score(const ScoreInputs&, Launch launch) {
  return launch(ScoreTag<Score<T>>{});
}

}  // namespace jax_na::attention
