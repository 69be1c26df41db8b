// Normalizes and rotates the query and key heads of a packed projection, in one pass.
//
// kLanes lanes share a head, with a unit each. They keep that head and go through some tokens.
#include "common/runs.cuh"

namespace jax_na::attention {

constexpr int kChannels = 16 / sizeof(Element);  // of a unit
using Unit = Run<Element, kChannels>;
using Channels = Run<float, kChannels>;

// Returns the mean of term(i) over all channels of the head.
template <typename Term>
__device__ __forceinline__ float mean_of(const Norms& norms, Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum += term(i);
  return sum_over_lanes<kLanes>(sum) * norms.over_dim;
}

// `table` has each channel's cosine, and then the factor of its partner. A `sign` of -1 rotates
// back.
__device__ __forceinline__ Channels rotated(const Norms& norms, const Channels& x,
                                            const Channels* table, int unit, float sign) {
  const int half = norms.rotated_units / 2, partner = unit < half ? unit + half : unit - half;
  const Channels partners = Channels::of([&](int i) {
    return kInterleaved ? x[i ^ 1] : __shfl_sync(kAllLanes, x[i], partner, kLanes);
  });
  if (unit >= norms.rotated_units) return x;
  const Channels own = table[unit], other = table[norms.rotated_units + unit];
  return Channels::of([&](int i) { return fmaf(sign * other[i], partners[i], own[i] * x[i]); });
}

// With kBackward, `from` is the result's gradient and `to` that of `norms.x`. Both may be one
// array. `d_scales` has a sum for each thread.
extern "C" __global__ __launch_bounds__(kThreads) void jax_na_query_key_norm(
    const __grid_constant__ Norms norms, const uint4* from, uint4* to, Channels* d_scales) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x, unit = thread % kLanes;
  const uint32_t stripe = thread / kLanes / norms.heads, head = thread / kLanes % norms.heads;
  const bool has_unit = unit < norms.units && stripe < norms.stripes;
  const bool changes = head < norms.query_heads + norms.key_heads;
  const auto* scales = reinterpret_cast<const Channels*>(norms.scales);
  const uint32_t of_head = 2 * blockIdx.y + (head >= norms.query_heads);
  const Channels scale =
      kNormalizes && has_unit ? scales[of_head * norms.units + unit] : Channels{};
  Channels d_scale = {};
#pragma unroll 1
  for (uint32_t first = 0; first < norms.tokens; first += kTogether * norms.stripes) {
    uint4 given[kTogether] = {}, inputs[kTogether] = {};
    const auto token = [&](int n) { return first + n * norms.stripes + stripe; };
    const auto place = [&](int n) {
      return ((blockIdx.y * norms.tokens + token(n)) * norms.all_heads + head) * norms.units + unit;
    };
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      if (!has_unit || token(n) >= norms.tokens) continue;
      given[n] = from[place(n)];
      if (kBackward && kNormalizes && changes) inputs[n] = __ldg(norms.x + place(n));
    }
#pragma unroll
    for (int n = 0; n < kTogether; ++n) {
      const auto widened = [](const uint4& x) {
        return Channels::of([own = elements_of<Element>(x)](int i) { return own[i]; });
      };
      const uint32_t position =
          (blockIdx.y * norms.tokens + min(token(n), norms.tokens - 1)) % norms.positions;
      const Channels* table = reinterpret_cast<const Channels*>(norms.factors) +
                              uint64_t{position} * 2 * norms.rotated_units;
      Channels y = widened(given[n]);
      if (kBackward && kRotates) y = rotated(norms, y, table, unit, -1);
      if (kNormalizes) {
        const Channels x = kBackward ? widened(inputs[n]) : y;
        const float mean = kCenters ? mean_of(norms, [&](int i) { return x[i]; }) : 0;
        const Channels centered = Channels::of([&](int i) { return has_unit ? x[i] - mean : 0; });
        const float inverse = rsqrtf(
            mean_of(norms, [&](int i) { return centered[i] * centered[i]; }) + norms.epsilon);
        const Channels normal = Channels::of([&](int i) { return centered[i] * inverse; });
        if (kBackward)
          d_scale = Channels::of([&](int i) { return fmaf(y[i], normal[i], d_scale[i]); });
        y = Channels::of([&](int i) { return scale[i] * (kBackward ? y[i] : normal[i]); });
        if (kBackward) {
          const float common = kCenters ? mean_of(norms, [&](int i) { return y[i]; }) : 0;
          const float along = mean_of(norms, [&](int i) { return y[i] * normal[i]; });
          y = Channels::of([&](int i) { return inverse * (y[i] - common - along * normal[i]); });
        }
      }
      if (!kBackward && kRotates) y = rotated(norms, y, table, unit, 1);
      const Unit same = elements_of<Element>(given[n]);
      const Unit found = changes ? Unit::of([&](int i) { return y[i]; }) : same;
      store_if(has_unit && token(n) < norms.tokens, to + place(n), found.words);
    }
  }
  if (kBackward && kNormalizes && has_unit)
    d_scales[((blockIdx.y * norms.stripes + stripe) * norms.heads + head) * norms.units + unit] =
        d_scale;
}

}  // namespace jax_na::attention
