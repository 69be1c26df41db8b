// Two sources for a step's additive term: the rpb's entry in base 2, or -inf outside the window.
#pragma once

#include "attention/patch/geometry.cuh"
#include "common/fragments.cuh"

namespace jax_na::attention::patch {

// Which columns of a footprint lie in the windows of this lane's rows.
class WindowMask {
 public:
  WindowMask() = default;

  // window(half, axis) is a row's first column and end, in the halo.
  template <typename Window>
  __device__ __forceinline__ WindowMask(const Footprint& footprint, Window window)
      : column_(16 * footprint.first_step + lane_index() % 4 * 2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      from_[half] = kGuards;
      to_[half] = kGuards - kOnes;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const int2 own = window(half, a);
        const auto packed = [&](int column) {
          return min(max(column - footprint.begin[a], 0), footprint.extent[a])
                 << coordinate_shift(a);
        };
        from_[half] -= packed(own.x), to_[half] += packed(own.y);
      }
    }
  }

  // This lane's two entries for columns 8 n on, of a table in the plan with one for each column.
  __device__ __forceinline__ int2 read(const Schedule& schedule, int table, int step, int n) const {
    return __ldg(pairs_at(schedule, table + column_ + 16 * step) + 4 * n);
  }

  __device__ __forceinline__ bool is_visible(int2 coordinates, int i) const {
    const uint32_t at = i % 2 ? coordinates.y : coordinates.x;
    return keeps_guards((at + from_[i / 2]) & (to_[i / 2] - at));
  }

  __device__ __forceinline__ void apply(const Schedule& schedule, int step, Scores& bias) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int2 coordinates = read(schedule, schedule.plan.coordinates_at, step, n);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias.at[n][i] = is_visible(coordinates, i) ? bias.at[n][i] : -INFINITY;
    }
  }

 private:
  int column_;
  uint32_t from_[2], to_[2];  // each row's window, arranged to leave the guards set
};

// Works each term out from the rows' windows and the rpb. Serves any window.
class LookedUpBias {
 public:
  LookedUpBias() = default;

  __device__ __forceinline__ LookedUpBias(const Schedule& schedule, const Patch& patch,
                                          const Footprint& footprint, int head)
      : mask_(footprint, [&](int half, int a) {
          return read_pair(schedule,
                           patch.axis[a].windows_at + 2 * row_coordinate(schedule.plan, half, a));
        }) {
    const Plan& plan = schedule.plan;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      entry_[half] = rpb_head(plan, head) * plan.rpb_size + plan.rpb_size / 2;
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const int offset = patch.axis[a].lead - row_position(plan, patch, half, a);
        entry_[half] += (offset + (kFine ? 0 : footprint.begin[a])) * plan.axis[a].rpb_step;
        begin_[a] = footprint.begin[a];
      }
    }
  }

  __device__ __forceinline__ Scores read(const Schedule& schedule, const float* rpb,
                                         int step) const {
    Scores bias;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int2 coordinates = mask_.read(schedule, schedule.plan.coordinates_at, step, n);
      const int2 entries = kFine ? make_int2(fine_entry(schedule.plan, coordinates.x),
                                             fine_entry(schedule.plan, coordinates.y))
                                 : mask_.read(schedule, schedule.plan.entries_at, step, n);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool visible = mask_.is_visible(coordinates, i);
        float term = visible ? 0 : -INFINITY;
        if (visible && rpb) {
          term = __ldg(rpb + (entry_[i / 2] + (i % 2 ? entries.y : entries.x)));
        }
        // The flash kernels get an rpb that is rounded alike. The lowest finite entry stays finite.
        bias.at[n][i] = __fmul_rz(term * (kLog2E / 2), 2);
      }
    }
    return bias;
  }

 private:
  // A column's term of the rpb index, where several columns may stand at one position.
  __device__ __forceinline__ int fine_entry(const Plan& plan, uint32_t packed) const {
    int entry = 0;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = plan.axis[a];
      entry += int(quotient(begin_[a] + unpack_coordinate(packed, a), axis.column_ratio)) *
               axis.rpb_step;
    }
    return entry;
  }

  WindowMask mask_;
  int begin_[kAxes];  // of the footprint; used only if kFine
  int entry_[2];      // each row's rpb index at the footprint's corner
};

// This lane's first four terms of a stencil. Those of each next 8 columns lie 32 float4 later.
__device__ __forceinline__ float4* stencil_terms(const Schedule& schedule, int head, int stencil) {
  const Plan& plan = schedule.plan;
  const int first_step =
      ((plan.heads_have_stencils ? rpb_head(plan, head) : 0) * plan.stencils + stencil) *
      plan.most_steps;
  return reinterpret_cast<float4*>(schedule.stencils) + (64 * first_step + lane_index());
}

// Reads terms that stencils.cuh has looked up once for each kind of footprint.
class StencilBias {
 public:
  StencilBias() = default;

  __device__ __forceinline__ explicit StencilBias(const float4* terms) : terms_(terms) {}

  __device__ __forceinline__ Scores read(const Schedule&, const float*, int step) const {
    const float4* terms = terms_ + 64 * step;
    const float4 left = terms[0], right = terms[32];
    return {{{left.x, left.y, left.z, left.w}, {right.x, right.y, right.z, right.w}}};
  }

 private:
  const float4* terms_;  // in shared or in global memory
};

}  // namespace jax_na::attention::patch
