// A user's score function, with its derivatives.
#pragma once

#include "attention/terms/operations.cuh"
#include "attention/terms/value_sums.cuh"

namespace jax_na::attention::flash {

// Function::evaluate(s, read, note) returns the new logit and its slope, or if the function only
// adds to the score, what it adds. It reads the arrays V, and calls note(array, index, slope) for
// each entry that has a gradient in this pass. In the tangent pass, it names that entry's tangent.
template <typename Function, bool kOnlyAdds, typename... V>
class ScoreFunction : public ReadsValues<ScoreFunction<Function, kOnlyAdds, V...>, V...> {
  using Base = ReadsValues<ScoreFunction, V...>;

  template <typename Own>
  struct KeptFor {
    typename ValueSums<Own>::Kept sums;
  };

  struct Sums : ValueSums<V>... {};

 public:
  static constexpr bool kAddsBias = kOnlyAdds, kModifies = !kOnlyAdds;
  static constexpr bool kSums = ((V::kSumming != Summing::kNone) || ...);

  using typename Base::Staged;
  struct Kept : Base::OfRows, KeptFor<V>... {};

  __device__ __forceinline__ void open(const Strip& strip) {
    Base::open(strip);
    (sums<V>().open(strip, memory<V>()), ...);
  }

  __device__ __forceinline__ auto bias(const Staged& staged, const Block& block, int first,
                                       int source) const {
    if (kOnlyAdds) Base::wait_for_rows();
    return [=, &staged](int n, int i) {
      if (!kOnlyAdds || block.box.is_additional()) return -0.f;
      float change = -0.f;
      const float added = evaluate(staged, block, first, n, i, 0, change).x;
      return source == 0 ? added : change;
    };
  }

  __device__ __forceinline__ void modify(const Staged& staged, const Block& block, int first,
                                         Accumulator<kWidth>& logits, Modified& modified) const {
    if (kOnlyAdds) return;
    Base::wait_for_rows();
    modified.before = logits;
    logits.for_each([&](float& x, int n, int i) {
      float change = -0.f;
      const float2 found = evaluate(staged, block, first, n, i, x, change);
      const bool skips = block.box.is_additional();
      x = skips ? x : found.x;
      modified.slopes.at[n][i] = skips ? 1 : found.y;
      modified.changes.at[n][i] = skips ? 0 : change;
    });
  }

  __device__ __forceinline__ void accumulate(const Staged& staged, const Block& block, int first,
                                             const Modified& modified,
                                             Accumulator<kWidth>& gradient) {
    if constexpr (kSums) {
      if (block.box.is_additional()) return;
      gradient.for_each([&](float x, int n, int i) {
        Function::evaluate(
            kOnlyAdds ? 0 : modified.before.at[n][i], Base::reader(staged, block, first, n, i),
            [&](auto value, int index, auto slope) {
              using Own = decltype(value);
              // A hidden pair may have any slope, unless that is a constant.
              const bool counts = !std::is_same_v<decltype(slope), float> || x != 0;
              sums<Own>().add(block, memory<Own>(), n, i, index, counts ? x * slope : 0);
            });
      });
      (sums<V>().finish(), ...);
    }
  }

  __device__ __forceinline__ void close(const Strip& strip) {
    (sums<V>().close(strip, memory<V>()), ...);
  }

 private:
  // Adds the tangents of the arrays, times their slopes, to `change`.
  __device__ __forceinline__ static float2 evaluate(const Staged& staged, const Block& block,
                                                    int first, int n, int i, float logit,
                                                    float& change) {
    const auto read = Base::reader(staged, block, first, n, i);
    return Function::evaluate(logit, read, [&](auto tangent, int index, auto slope) {
      change += slope * float(read(tangent, index));
    });
  }

  template <typename Own>
  __device__ __forceinline__ ValueSums<Own>& sums() {
    return sums_;
  }

  template <typename Own>
  __device__ __forceinline__ static auto& memory() {
    return static_cast<KeptFor<Own>&>(kept<ScoreFunction>()).sums;
  }

  Sums sums_;
};

}  // namespace jax_na::attention::flash
