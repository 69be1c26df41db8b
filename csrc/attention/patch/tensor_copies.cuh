// Brings columns with TMA, for the ring of slabs and the ring of lines.
#pragma once

#include "attention/patch/geometry.cuh"
#include "common/divisor.cuh"
#include "common/hopper.cuh"

namespace jax_na::attention::patch {

// A third array has each column's statistics or code.
constexpr int kSlabArrays = kRowsAreKeys || kDrops ? 3 : 2 * kSources;

// A column's coordinates in a SlabSource.
struct Corner {
  uint32_t at[kAxes], group;
};

__device__ __forceinline__ Corner locate_corner(const RingSchedule& schedule, uint32_t column) {
  Corner corner = {{}, column};
#pragma unroll
  for (int a = 0; a < kAxes; ++a) {
    uint32_t token = column;
    corner.at[a] = divide(token, schedule.period[a]);
    divide(corner.at[a], schedule.column_step[a]);
    corner.group -= corner.at[a] * schedule.plan.axis[a].column_step;
  }
  return corner;
}

// One thread calls this, to copy a box of each array to the cells of `buffer` from `cell` on.
__device__ __forceinline__ void copy_columns(const RingSchedule& schedule, const Corner& corner,
                                             int head, uint32_t buffer, int cell, Barrier arrived) {
  constexpr int kBytes = 2 * kSources * kSlabPitch + kSlabArrays % 2 * 16;
  // TMA writes through another proxy, and the fence orders that after all the warps' loads.
  publish_stores();
  arrived.arrive_expecting(schedule.copied_cells * kBytes);
#pragma unroll
  for (int i = 0; i < kSlabArrays; ++i) {
    const SlabSource& from = schedule.sources[i];
    const int pitch = i < 2 * kSources ? kSlabPitch : 16;
    copy_box(buffer + i * schedule.plan.ring_bytes + cell * pitch, from.map, arrived, 0,
             corner.group * from.token_step + head * from.head_step, corner.at[2], corner.at[1],
             corner.at[0]);
  }
}

// Counts the warps that have left a buffer. The count takes the same way into shared memory as the
// warp's loads, so it cannot overtake them.
__device__ __forceinline__ bool is_last_to_leave(uint32_t* count) {
  const uint32_t others = blockDim.x / 32 - 1;
  uint32_t earlier;
  asm volatile("atom.shared.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "r"(shared_address(count)), "r"(others)
               : "memory");
  return earlier == others;
}

}  // namespace jax_na::attention::patch
