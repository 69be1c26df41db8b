// Keeps a job's stencils in the shared memory that the slabs leave over.
//
// From global memory, even a load that hits L1 waits behind the copies of the next slab, so the
// arithmetic would hardly overlap with them.
#pragma once

#include "attention/patch/bias.cuh"

namespace jax_na::attention::patch {

extern __shared__ uint4 memory[];  // laid out as the Plan says

__device__ __forceinline__ int consumer_warps() { return blockDim.x / 32 - kProducer; }

struct alignas(8) ListedVisit {
  uint16_t cell, steps, first_step, stencil;
};

// This lane's part of a stencil, in global memory or in the cache. Both have the same layout.
struct alignas(16) Stencil {
  const float4* terms;
  const uint32_t* addresses;
};

// Visits are numbered [kind][warp], where each slab is a kind unless the block sweeps. Those with
// one stencil share an entry, and entries are assigned in order until there is no room.
class StencilCache {
  static constexpr int kLine = 128;  // bytes
  static constexpr int kLinesOfTerms = kStencilFloatsPerStep * sizeof(float) / kLine;
  static constexpr int kLeastUses = 4;
  static constexpr uint16_t kAbsent = 0xffff;

 public:
  __device__ __forceinline__ static int number(int kind) {
    return kind * consumer_warps() + warp_index();
  }

  // The whole block calls this. The entries arrive with its first copies.
  __device__ __forceinline__ void fill(const Schedule& schedule, const ListedVisit* visits,
                                       int kinds, int uses, int head) {
    const int room = uses < kLeastUses ? 0 : schedule.plan.cache_bytes / kLine;
    const bool has_visit = lane_index() < kinds && warp_index() < consumer_warps();
    const int own = has_visit ? number(lane_index()) : 0;
    const ListedVisit visit = visits[own];
    const int lines = (kLinesOfTerms + 1) * visit.steps + 1;  // the addresses have a spare step
    int owner = kSweeps && has_visit ? own - warp_index() : 0, line = 0;
    if (room) {
      while (visits[owner].stencil != visit.stencil) ++owner;
      if (has_visit) lines_[own] = owner == own && visit.steps ? lines : 0;
      __syncthreads();
#pragma unroll kSweeps ? 8 : 1
      for (int earlier = 0; earlier < owner; ++earlier) line += lines_[earlier];
      __syncthreads();
    }
    const bool fits = has_visit && visit.steps && line + lines <= room;
    if (has_visit) lines_[own] = fits ? line : kAbsent;
    __syncwarp();
    for (uint32_t left = __ballot_sync(kAllLanes, fits && owner == own); left; left &= left - 1) {
      const int next = number(__ffs(left) - 1);
      copy(schedule, visits[next], head, entry(schedule.plan, next));
    }
  }

  __device__ __forceinline__ Stencil find(const Plan& plan, int visit, int steps,
                                          Stencil in_global) const {
    Stencil found = in_global;
    if (lines_[visit] != kAbsent) {
      const char* first = entry(plan, visit);
      const char* addresses = first + steps * kLinesOfTerms * kLine;
      found = {reinterpret_cast<const float4*>(first) + lane_index(),
               reinterpret_cast<const uint32_t*>(addresses) + lane_index()};
    }
    // Hides where the pointers come from. nvcc 13.2 can take them for global ones otherwise.
    asm("" : "+l"(found.terms), "+l"(found.addresses));
    return found;
  }

 private:
  __device__ __forceinline__ const char* entry(const Plan& plan, int visit) const {
    uint32_t bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return reinterpret_cast<const char*>(memory) +
           (bytes - plan.cache_bytes + lines_[visit] * kLine);
  }

  __device__ __forceinline__ static void copy(const Schedule& schedule, const ListedVisit& visit,
                                              int head, const char* entry) {
    const auto* terms =
        reinterpret_cast<const uint4*>(stencil_terms(schedule, head, visit.stencil));
    const auto* addresses = reinterpret_cast<const float*>(schedule.words) +
                            schedule.plan.addresses_at + 32 * visit.first_step + lane_index();
    const uint32_t to = shared_address(entry), after = to + visit.steps * kLinesOfTerms * kLine;
#pragma unroll 1
    for (int step = 0; step < visit.steps; ++step) {
#pragma unroll
      for (int n = 64 * step; n < 64 * step + 64; n += 32)
        copy_async(to + 16 * (n + lane_index()), terms + n, true);
      copy_async(after + step * kLine + 4 * lane_index(), addresses + 32 * step, true);
    }
  }

  uint16_t lines_[kMaxListedVisits];  // where each visit's entry starts; during fill(), its size
};

}  // namespace jax_na::attention::patch
