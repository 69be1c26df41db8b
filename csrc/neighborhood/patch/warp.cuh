// What a warp keeps in every pass: its job, its rows' buffer and its visit to the current slab.
#pragma once

#include "neighborhood/patch/staging.cuh"

namespace jax_na::neighborhood::patch {

template <typename V, int kRowVectors>
struct Warp {
  using L = Layout<V::kDim, kRowVectors>;

  // Block `blockIdx.x` takes one job for one of `heads` heads of rows.
  __device__ __forceinline__ Warp(const Schedule& schedule, const Inputs& inputs, JobState& state,
                                  const void* memory, int heads)
      : schedule(schedule),
        inputs(inputs),
        head(blockIdx.x % heads),
        scale(__ldg(inputs.scale + blockIdx.y) * kLog2E),
        job(schedule, state, blockIdx.x / heads),
        rows(schedule.plan, memory),
        slabs(schedule.plan, shared_address(memory) + L::list_at(schedule.plan, blockDim.x / 32)) {
    slabs.list_tokens(schedule);
  }

  __device__ __forceinline__ Scores bias(int step) const {
    return visit.bias.read(schedule, inputs, step);
  }

  // Calls act(columns, bias) for each step of the visit, with the next step's bias on its way.
  template <int kUnroll, typename Action>
  __device__ __forceinline__ void for_each_step(uint32_t buffer, Action act) const {
    ColumnCursor<V::kDim> cursor(visit, buffer);
    Scores ahead = bias(0);
#pragma unroll kUnroll
    for (int step = 0; step < visit.steps; ++step) {
      const Scores now = ahead;
      ahead = bias(min(step + 1, visit.steps - 1));
      act(cursor.next(), now);
    }
  }

  const Schedule& schedule;
  const Inputs& inputs;
  const int head;
  const float scale;  // into logits in base 2
  const BlockJob<typename V::Bias> job;
  const RowBuffer<typename V::Element, V::kDim, kRowVectors> rows;
  const SlabLoader<V::kDim> slabs;
  Visit<typename V::Bias> visit;
};

}  // namespace jax_na::neighborhood::patch
