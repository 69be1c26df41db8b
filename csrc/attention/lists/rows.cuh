// Attention over lists of keys. kLanes lanes share one head of one token, and gather its partners.
//
// Neighbouring groups of lanes take the other heads of that token, so a warp reads whole tokens. No
// hidden entry is loaded, which keeps a NaN from the rows that do not see it.
#pragma once

#include "attention/dropout.h"
#include "attention/score.cuh"
#include "common/divisor.cuh"
#include "common/rows.cuh"
#include "common/runs.cuh"

namespace jax_na::attention::lists {

constexpr int kChannels = 16 / sizeof(Element);  // of a unit
constexpr int kEntries = 4;                      // whose loads are on their way together
using Unit = Run<Element, kChannels>;
using Entries = Accumulator<2 * kEntries>;  // a number for each of those, at[0][entry]
using ListScore = Score<Element, kCapped>;

// A lane's part of a vector: every kLanes-th unit.
template <int kUnits>
struct Part {
  Unit units[kUnits];

  Part() = default;

  // Gives zeros unless the vector is `wanted`.
  __device__ __forceinline__ Part(const Vectors& from, uint32_t token, int head, bool wanted) {
    const uint4* first = from.data + unit_index(from, token, head, lane_index() % kLanes);
#pragma unroll
    for (int n = 0; n < kUnits; ++n) {
      const bool exists = kFillsLanes || n * kLanes + lane_index() % kLanes < from.head_units;
      units[n] = elements_of<Element>(wanted && exists ? __ldg(first + n * kLanes) : uint4{});
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    return units[i / kChannels][i % kChannels];
  }
};

// A lane's part of a vector, in float32.
template <int kUnits>
struct Floats {
  static constexpr int kCount = kUnits * kChannels;

  float at[kCount];

  __device__ __forceinline__ static Floats of(const Part<kUnits>& part) {
    Floats wide;
#pragma unroll
    for (int i = 0; i < kCount; ++i) wide.at[i] = part[i];
    return wide;
  }

  // Returns the dot product of the whole vectors. Every pass gets the same bits, whichever of the
  // two it has widened.
  __device__ __forceinline__ float dot(const Part<kUnits>& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(at[i], other[i], sum);
    return sum_over_lanes<kLanes>(sum);
  }

  template <typename Other>
  __device__ __forceinline__ void add(float factor, const Other& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = fmaf(factor, other[i], at[i]);
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float& x : at) x *= factor;
  }

  __device__ __forceinline__ float operator[](int i) const { return at[i]; }

  __device__ __forceinline__ Part<kUnits> rounded() const {
    Part<kUnits> part;
#pragma unroll
    for (int n = 0; n < kUnits; ++n)
      part.units[n] = Unit::of([&](int i) { return at[n * kChannels + i]; });
    return part;
  }

  __device__ __forceinline__ void store(const Vectors& to, uint32_t token, int head) const {
    const Part<kUnits> part = rounded();
#pragma unroll
    for (int n = 0; n < kUnits; ++n) {
      const int unit = n * kLanes + lane_index() % kLanes;
      store_if(unit < to.head_units, to.data + unit_index(to, token, head, unit),
               part.units[n].words);
    }
  }
};

using KeyPart = Part<kKeyUnits>;
using ValuePart = Part<kValueUnits>;
using KeyFloats = Floats<kKeyUnits>;
using ValueFloats = Floats<kValueUnits>;

// What this group of lanes works on. Groups past the last repeat it, and store nothing.
struct Row {
  uint32_t number;  // in [batch, tokens, heads]
  uint32_t token, head, item, position;
  bool exists;

  __device__ __forceinline__ explicit Row(const Rows& rows) {
    number = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    exists = number < rows.count;
    token = number = min(number, rows.count - 1);
    head = divide(token, rows.heads);
    item = token;
    position = divide(item, rows.tokens);
  }

  __device__ __forceinline__ bool leads() const { return exists && lane_index() % kLanes == 0; }
};

// Returns an entry's bias, or -inf if it names no key. `origin` is that of its query's slots.
__device__ __forceinline__ float read_bias(const ScoreInputs& in, uint32_t origin, uint32_t slot,
                                           bool has_key) {
  if (!has_key) return -INFINITY;
  return kBiased ? float(static_cast<const Slot*>(in.slots)[origin + slot]) : -0.f;
}

// Turns products into logits, which are -inf wherever the bias is.
__device__ __forceinline__ auto to_logits(const ListScore& score, Entries& x,
                                          const float (&bias)[kEntries]) {
  const auto derivative = score.bound(x);
  score.to_natural_logits(x, [&](int, int i) { return kBiased ? bias[i] : -0.f; });
  x.for_each([&](float& logit, int, int i) { logit = bias[i] == -INFINITY ? -INFINITY : logit; });
  return derivative;
}

__device__ __forceinline__ float weight_of(float logit, float shift) {
  return fast_exp2(__fsub_rn(logit, shift) * kLog2E);
}

// What dropout multiplies a weight by.
__device__ __forceinline__ float kept_factor(const ScoreInputs& in, uint32_t seed, uint32_t code) {
  if (!kDrops) return 1;
  return keeps(seed, code, in.dropout.least_kept) ? in.dropout.kept_factor : 0;
}

// Some entries of a query's list.
struct Neighbors {
  KeyPart keys[kEntries];
  ValuePart values[kEntries];
  Entries logits;
  Derivative<Element, 2 * kEntries> derivative;
  float kept[kEntries];
};

// Calls act(neighbors) along the list of a row that is a query.
template <typename Action>
__device__ __forceinline__ void for_each_neighbor(const Lists& lists, const Inputs& inputs,
                                                  const Row& row, const ListScore& score,
                                                  Action act) {
  const ScoreInputs& in = inputs.score;
  const KeyFloats query = KeyFloats::of({inputs.query, row.token, int(row.head), true});
  const int kv_head = quotient(row.head, lists.members), length = lists.length.by;
  const int32_t* list = lists.neighbors + (lists.is_shared ? row.position : row.token) * length;
  const uint32_t origin = kBiased ? __ldg(in.slot_origins + row.number) : 0;
  const uint32_t seed = kDrops ? __ldg(in.query_seeds + row.number) : 0;
  uint32_t ahead[kEntries];
  const auto read_ahead = [&](int first) {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) ahead[i] = first + i < length ? __ldg(list + first + i) : -1;
  };
  read_ahead(0);
#pragma unroll 1
  for (int first = 0; first < length; first += kEntries) {
    Neighbors near;
    float bias[kEntries];
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      bias[i] = read_bias(in, origin, first + i, ahead[i] < lists.keys);
      const bool is_visible = bias[i] != -INFINITY;
      const uint32_t key = row.item * lists.keys + ahead[i];
      near.keys[i] = {inputs.key, key, kv_head, is_visible};
      near.values[i] = {inputs.value, key, kv_head, is_visible};
      near.kept[i] = kept_factor(in, seed, kDrops && is_visible ? __ldg(in.key_codes + key) : 0);
    }
    read_ahead(first + kEntries);
#pragma unroll
    for (int i = 0; i < kEntries; ++i) near.logits.at[0][i] = query.dot(near.keys[i]);
    near.derivative = to_logits(score, near.logits, bias);
    act(near);
  }
}

}  // namespace jax_na::attention::lists
