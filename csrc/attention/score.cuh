// The score on a GPU: how the product of a query and a key becomes a logit, and the derivative of
// that step. Every CUDA kernel takes both from here.
#pragma once

#include "common/fragments.cuh"

namespace jax_na::attention {

// Takes a fragment of gradients from the logits back to the products, except for the constant
// `Score::scale()`, which kernels apply once to each finished row.
template <typename T, int kColumns>
struct Derivative {
  bool is_capped;
  // The slopes of tanh. Beside 16-bit vectors they are float16, which halves their registers.
  std::conditional_t<sizeof(T) == 2, uint32_t, float2> slopes[kColumns / 4];

  // Returns the slope of entry [n][i], if there is a cap.
  __device__ __forceinline__ float slope(int n, int i) const {
    float2 pair;
    if constexpr (sizeof(T) == 2) {
      pair = widen_pair<Float16>(slopes[2 * n + i / 2]);
    } else {
      pair = slopes[2 * n + i / 2];
    }
    return i % 2 ? pair.y : pair.x;
  }

  __device__ __forceinline__ void apply(Accumulator<kColumns>& gradient) const {
    if (is_capped) gradient.for_each([&](float& x, int n, int i) { x *= slope(n, i); });
  }

  __device__ __forceinline__ void keep(int pair, float left, float right) {
    if constexpr (sizeof(T) == 2) {
      slopes[pair] = round_pair<Float16>(left, right);
    } else {
      slopes[pair] = {left, right};
    }
  }
};

// A bias of -0 lets the compiler drop the addition.
struct NoBias {
  __device__ __forceinline__ float operator()(int, int) const { return -0.f; }
};

// Returns a head's sink, or -inf if there is none.
__device__ __forceinline__ float read_sink(const Inputs& inputs, int copy, int head) {
  return inputs.score.sinks ? __ldg(inputs.score.sinks + copy * inputs.heads + head) : -INFINITY;
}

// T is the type of the vectors.
template <typename T, bool kCapped>
class Score {
 public:
  __device__ __forceinline__ Score(const ScoreInputs& inputs, int copy, int head, float times = 1)
      : factor_(kLog2E * times *
                __ldg(inputs.scale + copy * inputs.scales + min(head, inputs.scales - 1))) {
    if (!kCapped) return;
    cap_ = inputs.soft_cap * kLog2E;
    into_tanh_ = factor_ / cap_;
  }

  __device__ __forceinline__ float scale() const { return factor_ * kLn2; }

  // The multiplier after the optional tanh: the cap, or else the scale.
  __device__ __forceinline__ float unit() const { return factor() * kLn2; }

  // Like unit(), for logits in base 2.
  __device__ __forceinline__ float factor() const { return kCapped ? cap_ : factor_; }

  // Whether a kernel may find a row's maximum before it multiplies by unit().
  __device__ __forceinline__ bool has_usual_unit() const {
    return factor() > 1e-20f && factor() < 1e6f;
  }

  // Applies the soft cap's tanh to products.
  template <int kColumns>
  __device__ __forceinline__ Derivative<T, kColumns> bound(Accumulator<kColumns>& x) const {
    Derivative<T, kColumns> derivative;
    derivative.is_capped = kCapped;
    if (kCapped) {
#pragma unroll
      for (int pair = 0; pair < kColumns / 4; ++pair) {
        float &left = x.at[pair / 2][pair % 2 * 2], &right = x.at[pair / 2][pair % 2 * 2 + 1];
        left = tanh(left * into_tanh_);
        right = tanh(right * into_tanh_);
        derivative.keep(pair, fmaf(-left, left, 1), fmaf(-right, right, 1));
      }
    }
    return derivative;
  }

  // Turns what bound() leaves into logits. bias(n, i) belongs to entry [n][i]. Every pass rounds a
  // huge logit in this way, so that they all agree on its weight.
  template <int kColumns, typename Bias>
  __device__ __forceinline__ void to_natural_logits(Accumulator<kColumns>& x, Bias bias) const {
    x.for_each([&](float& entry, int n, int i) { entry = fmaf(entry, unit(), bias(n, i)); });
  }

  // Like to_natural_logits(), for logits and a bias in base 2.
  __device__ __forceinline__ void to_logits_in_base_2(Scores& x, const Scores& bias) const {
    x.for_each([&](float& entry, int n, int i) { entry = fmaf(entry, factor(), bias.at[n][i]); });
  }

  // Turns the tangents of products into those of their logits. bias(n, i) is the bias's tangent.
  template <int kColumns, typename Bias>
  __device__ __forceinline__ void to_tangents(Accumulator<kColumns>& x,
                                              const Derivative<T, kColumns>& derivative,
                                              Bias bias) const {
    derivative.apply(x);
    x.for_each([&](float& entry, int n, int i) { entry = fmaf(entry, scale(), bias(n, i)); });
  }

 private:
  __device__ __forceinline__ static float tanh(float x) {
    return sizeof(T) == 4 ? tanhf(x) : fast_tanh(x);
  }

  float factor_, cap_ = 0, into_tanh_ = 0;
};

}  // namespace jax_na::attention
