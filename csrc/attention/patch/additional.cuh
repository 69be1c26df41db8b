// Takes a warp's queries through the additional keys, before the first slab of each item.
//
// The keys come in chunks, which alternate between two buffers from one item to the next too. So a
// chunk can be fetched while slower warps still read the one before.
#pragma once

#include "attention/patch/warp.cuh"

namespace jax_na::attention::patch {

template <typename W>
class AdditionalSteps {
 public:
  // `tangents` goes with two sources.
  __device__ __forceinline__ AdditionalSteps(const W& warp, int kv_head,
                                             const AdditionalKeys* tangents = nullptr)
      : w_(warp), keys_(warp.inputs.additional), tangents_(tangents), kv_head_(kv_head) {}

  // The whole block calls this with the copies that open an item.
  __device__ __forceinline__ void fetch(int item, int chunk = 0) const {
    constexpr int kUnits = kVector / 16;
    if (chunks() == 0) return;
#pragma unroll 1
    for (uint32_t i = thread(); i < tokens(chunk) * kUnits; i += blockDim.x) {
      const uint32_t cell = i / kUnits, unit = i % kUnits;
      const uint32_t token = w_.job.place(item).batch * keys_.count + first_key(chunk) + cell;
      const uint32_t to = buffer(item, chunk) + cell * kColumnPitch;
      copy(to, keys_, token, unit);
      if constexpr (kSources == 2) copy(to + tangents_at(), *tangents_, token, unit);
      if (keys_.codes && unit == 0)
        copy_async(to + 2 * kVector, reinterpret_cast<const float*>(keys_.codes + token), true);
    }
  }

  // Calls act(first key, columns, terms) for each step. The whole block calls this when it opens an
  // item, or, if there is one chunk, at any time until it has finished the item.
  template <typename Action>
  __device__ __forceinline__ void for_each(int item, Action act) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks(); ++chunk) {
      if (chunk > 0) {
        wait_for_copies();
        __syncthreads();
      }
      if (chunk + 1 < chunks()) fetch(item, chunk + 1);
#pragma unroll 1
      for (int first = 0; first < tokens(chunk); first += 16)
        take_step(buffer(item, chunk), first, tokens(chunk) - 1,
                  [&](auto&&... step) { act(first_key(chunk) + first, step...); });
    }
  }

  // Until an item with one slab is finished, keys that take one chunk stay in shared memory.
  __device__ __forceinline__ const uint4* key(int item, uint32_t number) const {
    if (chunks() == 1 && w_.job.slabs == 1)
      return &in_shared<uint4>(buffer(item, 0) + number * kColumnPitch);
    const uint32_t token = w_.job.place(item).batch * keys_.count + number;
    return place_in(keys_.key, token, kv_head_).vector;
  }

  // Bytes from a key to its tangent.
  __device__ __forceinline__ uint32_t tangents_at() const { return w_.schedule.plan.chunk_bytes; }

  // Returns threadIdx.x, in a form that the compiler cannot hoist out of the loop over the items,
  // where it would take registers from the window's steps.
  __device__ __forceinline__ static uint32_t thread() { return keep(threadIdx.x); }

 private:
  // Columns past the `last` are hidden copies of it.
  template <typename Action>
  __device__ __forceinline__ void take_step(uint32_t buffer, int first, int last,
                                            Action act) const {
    const int lane = thread() % 32;
    const auto address = [&](int column) {
      return buffer + min(first + column, last) * kColumnPitch;
    };
    const uint32_t own = address(lane % 16);
    const uint32_t code = keys_.codes ? load_shared_word(own + 2 * kVector) : 1;
    StepTerms terms = {};
    w_.pairs.template add_codes<true>(w_.inputs.score, first + lane % 16 <= last ? code : 0, terms);
    act(StepColumns{address(lane % 8 + lane / 16 * 8) + lane / 8 % 2 * 16, own + (lane & 16),
                    kVector},
        terms);
  }

  __device__ __forceinline__ void copy(uint32_t to, const AdditionalKeys& from, uint32_t token,
                                       uint32_t unit) const {
    copy_async(to + 16 * unit, from.key.data + unit_index(from.key, token, kv_head_, unit),
               unit < from.key.head_units);
    copy_async(to + kVector + 16 * unit,
               from.value.data + unit_index(from.value, token, kv_head_, unit),
               unit < from.value.head_units);
  }

  __device__ __forceinline__ int chunks() const {
    return kAdditional ? w_.schedule.plan.additional_chunks : 0;
  }

  __device__ __forceinline__ int first_key(int chunk) const {
    return chunk * w_.schedule.plan.additional_chunk;
  }

  __device__ __forceinline__ int tokens(int chunk) const {
    return min(w_.schedule.plan.additional_chunk, keys_.count - first_key(chunk));
  }

  __device__ __forceinline__ uint32_t buffer(int item, int chunk) const {
    const Plan& plan = w_.schedule.plan;
    const int parity = (item * chunks() + chunk) & 1;
    return shared_address(memory) + plan.additional_at + parity * kSources * plan.chunk_bytes;
  }

  const W& w_;
  const AdditionalKeys& keys_;
  const AdditionalKeys* tangents_;
  const int kv_head_;
};

}  // namespace jax_na::attention::patch
