// The rpb in the box kernels: each pair's bias, and the sums behind the gradient.
//
// A line is 8 consecutive rows or columns. A line of rows against a line of columns is a block of
// 64 pairs on 15 diagonals, and blocks with the same shift between their lines share those 15
// rpb entries.
#pragma once

#include "attention/box/geometry.cuh"
#include "attention/exact_sum.cuh"
#include "attention/score.cuh"

namespace jax_na::attention::box {

constexpr int kMainDiagonal = 7;

__device__ __forceinline__ int first_entry(const Plan& plan, const Inputs& inputs, const Tile& tile,
                                           int head) {
  return (tile.copy(plan) * inputs.heads + head) * plan.rpb.size;
}

// The rpb index of the pair that a tile's first row and a box's first column form.
__device__ __forceinline__ int corner_entry(const RpbPlan& rpb, const Tile& tile, int3 corner) {
  return rpb.origin + (corner.z - tile.first[0]) * rpb.step[0] +
         (corner.y - tile.first[1]) * rpb.step[1] + (corner.x - tile.first[2]) * rpb.step[2];
}

// Only masked pairs can lie outside the rpb.
__device__ __forceinline__ int entry_of(const RpbPlan& rpb, int corner, int shift, int diagonal) {
  const int entry = corner + rpb.entry[shift] + (diagonal - kMainDiagonal) * rpb.step[2];
  return __vimin_s32_relu(entry, rpb.size - 1);
}

// The entries that one tile needs for one box.
struct BoxBias {
  float terms[kMaxShifts][16];

  // A producer warp starts the copies.
  __device__ __forceinline__ void fetch(const RpbPlan& rpb, const float* of_head, int corner) {
#pragma unroll 4
    for (int shift = lane_index() / 16; shift < rpb.shifts; shift += 2) {
      copy_async(shared_address(&terms[shift][lane_index() % 16]),
                 of_head + entry_of(rpb, corner, shift, lane_index() % 16), true);
    }
  }

  // A producer warp, for a box without a bias.
  __device__ __forceinline__ void clear(const RpbPlan& rpb) {
    for (int shift = lane_index() / 16; shift < rpb.shifts; shift += 2)
      terms[shift][lane_index() % 16] = 0;
  }

  // A consumer's place in `terms`, for the upper line of its rows and the first line of columns.
  __device__ __forceinline__ static int own_offset(const RpbPlan& rpb) {
    const int diagonal = lane_index() % 4 * 2 - lane_index() / 4 + kMainDiagonal;
    return 16 * rpb.warp_shift[warp_index() - 4] + diagonal;
  }

  // The bias of a consumer's pairs, for Score::to_logits(). A warp's two lines against a run of
  // four lines are five shifts.
  template <int kColumns>
  __device__ __forceinline__ auto of_pairs(const RpbPlan& rpb, int own_offset) const {
    const float* runs[kColumns / 32];
#pragma unroll
    for (int run = 0; run < kColumns / 32; ++run)
      runs[run] = &terms[rpb.run_shift[run]][0] + own_offset;
    return [=](int n, int i) { return runs[n / 4][16 * (n % 4 + 1 - i / 2) + i % 2]; };
  }
};

// Turns one box's products into logits, and adds shift(n, i) to each. `staged` has an entry for
// each stage if there is an rpb.
template <bool kRpb, typename Score, int kColumns, typename Shift>
__device__ __forceinline__ auto to_logits(const Score& score, Accumulator<kColumns>& x,
                                          const BoxBias* staged, int stage, const RpbPlan& rpb,
                                          int own_offset, Shift shift) {
  if constexpr (kRpb) {
    const auto derivative = score.to_logits(x, staged[stage].of_pairs<kColumns>(rpb, own_offset));
    x.for_each([&](float& logit, int n, int i) { logit += shift(n, i); });
    return derivative;
  } else {
    return score.to_logits(x, shift);
  }
}

// One box's gradients of the logits, on their way from the consumers to the producer that sums
// their diagonals. Row g of a block lies at g ^ shift, so that neither side has a bank conflict.
template <typename T>
struct BoxGradient {
  alignas(128) uint4 blocks[kNoBlock + 1][8];

  // A producer warp, before anything else.
  __device__ __forceinline__ void prepare() { blocks[kNoBlock][lane_index() % 8] = {}; }

  __device__ __forceinline__ void store(const RpbPlan& rpb,
                                        const Operand<T, kQueriesInBox>& gradient) {
    const int warp = warp_index() - 4, half = lane_index() / 8 % 2;
#pragma unroll
    for (int k = 0; k < kQueriesInBox / 16; ++k) {
      const int line = 2 * k + lane_index() / 16;
      const int shift = rpb.warp_shift[warp] + rpb.run_shift[k / 2] + line % 4 + 1 - half;
      store_matrices(
          shared_address(&blocks[8 * (2 * warp + half) + line][(lane_index() ^ shift) & 7]),
          gradient.at[k]);
    }
  }

  // A quad of lanes adds up the blocks of one shift in T, and then their diagonals in float32.
  __device__ __forceinline__ void add_to(const ExactSums& sums, uint32_t first_of_head,
                                         const RpbPlan& rpb, int corner) const {
    const int lane = lane_index();
#pragma unroll 1
    for (int first = 0; first < rpb.shifts; first += 8) {
      const uint2 listed = *reinterpret_cast<const uint2*>(rpb.blocks[first + lane % 8]);
      const uint32_t place = shared_address(&blocks[0][(lane / 8 ^ lane) & 7]);
      uint32_t rows[8];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t block = __byte_perm(i < 8 ? listed.x : listed.y, 0, 0x4440 + i / 2 % 4);
        uint32_t four[4];
        load_matrices(four, (place + block * sizeof blocks[0]) ^ i % 2 * 4 * sizeof(uint4));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          uint32_t& row = rows[i % 2 * 4 + j];
          row = i < 2 ? four[j] : add_pairs<T>(row, four[j]);
        }
      }
      float own[9] = {};  // from diagonal 2 * (lane % 4) on
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const float2 pair = widen_pair<T>(rows[row]);
        own[kMainDiagonal - row] += pair.x;
        own[kMainDiagonal - row + 1] += pair.y;
      }
      float totals[4] = {own[0], own[1], own[8], 0};  // the first two of those, and 8 further on
#pragma unroll
      for (int i = 2; i < 8; ++i) {
        const float given = __shfl_sync(kAllLanes, own[i], lane - i / 2, 4);
        totals[i % 2] += lane % 4 >= i / 2 ? given : 0;
        totals[i % 2 + 2] += lane % 4 >= i / 2 ? 0 : given;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int entry = entry_of(rpb, corner, first + lane / 4, lane % 4 * 2 + i % 2 + i / 2 * 8);
        add_exactly(sums, first_of_head + entry, totals[i]);
      }
    }
  }
};

}  // namespace jax_na::attention::box
