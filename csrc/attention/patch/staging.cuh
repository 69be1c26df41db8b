// Moves rows and slabs from the caller's layout into shared memory, one stage ahead of their use.
#pragma once

#include "attention/patch/variant.cuh"
#include "common/rows.cuh"

namespace jax_na::attention::patch {

// Neighbouring quads of lanes write tokens 4 apart, which lie in opposite halves of the banks.
__device__ __forceinline__ int spread(int index) { return index % 8 / 2 + index % 2 * 4; }

// Bytes from a column's first vector to its second.
__device__ __forceinline__ int second_at(const Plan& plan) {
  return kTensorCopies ? plan.ring_bytes : kVector;
}

// Quarantines so many cells from `first` on, in an attempt after the first. `thread` is one of
// `threads`. attention/retry.cuh explains it.
__device__ __forceinline__ void quarantine_cells(const Plan& plan, uint32_t buffer, int first,
                                                 int cells, int thread, int threads) {
#pragma unroll 1
  for (int cell = first + thread; cell < first + cells; cell += threads) {
#pragma unroll 1
    for (int vector = 0; vector < 2 * kSources; ++vector) {
      const uint32_t pair = buffer + vector / 2 * plan.slab_bytes + cell * kSlabPitch;
      const uint32_t own = pair + vector % 2 * second_at(plan);
      const uint32_t tail = (kTensorCopies ? buffer + 16 * cell : pair) + 2 * second_at(plan);
      const uint32_t delta = shared_address(&in_shared<QueryStatistics>(tail).delta);
      if (!kRowsAreKeys && vector % 2 != kSummedVector) continue;
      quarantine<Element>(
          kDim, [=](int n) { return own + 16 * n; },
          kRowsAreKeys ? delta : pair + (1 - vector % 2) * second_at(plan));
    }
  }
}

// A warp's own rows.
template <typename T, int kDim, int kVectors>
class RowBuffer {
 public:
  __device__ __forceinline__ explicit RowBuffer(uint32_t of_block) {
    const int lane = lane_index();
    const uint32_t first = of_block + warp_index() * 16 * kRowPitch;
    own_ = keep(first + spread(lane / 4) * kRowPitch + lane % 4 * kUnit);
    operand_ = keep(first + (spread(lane) + (lane & 8)) * kRowPitch + (lane & 16));
  }

  __device__ __forceinline__ void fetch(int vector, const Vectors& from, int head,
                                        const RowTokens& rows) const {
    const int unit = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* own = units_of(from) + unit_index(from, rows.token[half], head, unit);
#pragma unroll
      for (int n = 0; n < kVector / kUnit; n += 4) {
        copy_async(own_ + 8 * half * kRowPitch + vector * kVector + kUnit * n, own + n,
                   rows.inside[half] && unit + n < from.head_units, has_unit<kVector, 4>(n, unit));
      }
    }
  }

  __device__ __forceinline__ void load(int vector, RowOperand<T, kDim>& to) const {
    to.load(address(vector));
  }

  // Returns this lane's address for Operand::load() and add_weighted().
  __device__ __forceinline__ uint32_t address(int vector) const {
    return operand_ + vector * kVector;
  }

  __device__ __forceinline__ uint32_t statistics(int half) const {
    return own_ - lane_index() % 4 * kUnit + 8 * half * kRowPitch + kVectors * kVector;
  }

 private:
  uint32_t own_, operand_;
};

// How many of a slab's keys the mask hides.
enum class Hidden { kNone, kSome, kAll };

// The whole block copies slabs together, each warp a run of tokens at a time.
class SlabLoader {
  static constexpr int kLanes = kLanesOfVector<kVector>;
  static constexpr int kTokens = 32 / kLanes;  // in one instruction
  static constexpr int kTogether = kSlabTokensPerWarp / kTokens;

 public:
  __device__ __forceinline__ SlabLoader(const Plan& plan, uint32_t list) {
    const int first = warp_index() * kSlabTokensPerWarp, hop = blockDim.x / 32 * kSlabTokensPerWarp;
    cell_ = keep(first + (kLanes == 4 ? spread(lane_index() / 4) : lane_index() / kLanes));
    unit_ = keep(lane_index() % kLanes);
    runs_ = uniform((plan.slab_tokens - first + hop - 1) / hop);
    list_ = keep(list + cell_ * sizeof(int2));
  }

  // Lists this warp's tokens in shared memory: each one's offset and its packed coordinates. A load
  // from global memory would queue behind the copies that it steers, even if it hit the cache, so
  // kAgain takes the coordinates from the list.
  template <bool kAgain>
  __device__ __forceinline__ void list_tokens(const Schedule& schedule, const Seams& seams) const {
    const Plan& plan = schedule.plan;
    __syncwarp();
    for_each_own_token([&](int cell, uint32_t listed) {
      int2 token = {0, kAgain ? static_cast<int>(load_shared_word(listed + 4))
                              : read_word(schedule, plan.slab_tokens_at + cell)};
#pragma unroll
      for (int a = 0; a < kAxes; ++a) {
        const int at = unpack_coordinate(token.y, a);
        token.x += at * plan.axis[a].column_step;
        if (at < unpack_coordinate(seams.before, a)) token.x += plan.axis[a].period;
        if (at >= unpack_coordinate(seams.until, a)) token.x -= plan.axis[a].period;
      }
      store_shared_pair(listed, token);
    });
    __syncwarp();
  }

  __device__ __forceinline__ int runs() const { return runs_; }

  // Copies runs `begin` to `end` of one head of kArrays arrays. The third is `statistics`, which is
  // indexed by token.
  template <int kArrays = 2>
  __device__ __forceinline__ void fetch(int begin, int end, const SlabExtent& slab, uint32_t buffer,
                                        const Vectors& first, const Vectors& second, int head,
                                        const QueryStatistics* statistics = nullptr) const {
    const int hop = blockDim.x / 32 * kSlabTokensPerWarp;
    const uint32_t first_origin = opaque(unit_index(first, slab.first_token, head, unit_));
    const uint32_t second_origin = opaque(unit_index(second, slab.first_token, head, unit_));
    uint32_t listed = list_ + begin * hop * sizeof(int2);
    uint32_t to = buffer + (cell_ + begin * hop) * kColumnPitch + kUnit * unit_;
#pragma unroll 1
    for (int run = begin; run < end;
         ++run, listed += hop * sizeof(int2), to += hop * kColumnPitch) {
      uint2 tokens[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        tokens[i] = load_shared_pair(listed + i * kTokens * sizeof(int2));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const bool inside = keeps_guards(slab.last - tokens[i].y);
        const uint32_t token = tokens[i].x, own = to + i * kTokens * kColumnPitch;
#pragma unroll
        for (int n = 0; n < kVector / kUnit; n += kLanes) {
          const bool writes = inside && has_unit<kVector, kLanes>(n, unit_);
          copy_async(own + kUnit * n,
                     units_of(first) + (first_origin + token * first.token_units) + n,
                     unit_ + n < first.head_units, writes);
          if constexpr (kArrays == 1) continue;
          copy_async(own + kVector + kUnit * n,
                     units_of(second) + (second_origin + token * second.token_units) + n,
                     unit_ + n < second.head_units, writes);
        }
        if constexpr (kArrays == 3) {
          copy_async(own + 2 * kVector,
                     reinterpret_cast<const uint4*>(statistics + (slab.first_token + token)), true,
                     inside && unit_ == 0);
        }
      }
    }
  }

  // Copies each token's word to the start of its last 16 bytes.
  __device__ __forceinline__ void fetch_words(const SlabExtent& slab, uint32_t buffer,
                                              const uint32_t* words, uint32_t stride) const {
    for_each_own_token([&](int cell, uint32_t listed) {
      const uint2 token = load_shared_pair(listed);
      if (!keeps_guards(slab.last - token.y)) return;
      const uint32_t* from = words + (slab.first_token + token.x) * stride;
      copy_async(buffer + cell * kColumnPitch + 2 * kVector, reinterpret_cast<const float*>(from),
                 true);
    });
  }

  // Zeroes the vectors of the tokens whose word is zero, so that not even a NaN in them has an
  // effect. kAsTerms: also turns the words into what add_key_mask() reads. Ends with a barrier for
  // the block.
  template <bool kAsTerms>
  __device__ __forceinline__ Hidden erase_hidden(const SlabExtent& slab, uint32_t buffer) const {
    bool saw_hidden = false, saw_visible = false;
    __syncwarp();
    for_each_own_token([&](int cell, uint32_t listed) {
      if (!keeps_guards(slab.last - load_shared_pair(listed).y)) return;
      const uint32_t own = buffer + cell * kColumnPitch;
      const bool hidden = load_shared_word(own + 2 * kVector) == 0;
      if (kAsTerms) store_shared_unit(own + 2 * kVector, hidden ? __float_as_uint(-INFINITY) : 0);
      saw_hidden |= hidden;
      saw_visible |= !hidden;
      if (!hidden) return;
#pragma unroll 8
      for (int at = 0; at < 2 * kVector; at += 16) store_shared_unit(own + at, 0);
    });
    // One count answers both questions: the first has one vote for each warp, and the second more
    // than all of those together.
    constexpr int kWeight = kMaxWarps + 1;
    saw_hidden = __any_sync(kAllLanes, saw_hidden);
    saw_visible = __any_sync(kAllLanes, saw_visible);
    const int votes = __syncthreads_count(
        lane_index() == 31 ? saw_hidden : saw_visible && lane_index() < kWeight);
    return votes < kWeight ? Hidden::kAll : votes % kWeight ? Hidden::kSome : Hidden::kNone;
  }

 private:
  // Calls act(cell, its address in the list) for the tokens of this warp's runs, a lane each.
  template <typename Action>
  __device__ __forceinline__ void for_each_own_token(Action act) const {
    constexpr int kRun = kSlabTokensPerWarp;
    const uint32_t list = list_ - cell_ * sizeof(int2), hop = blockDim.x / 32 * kRun;
    uint32_t cell = cell_ / kRun * kRun + lane_index() % kRun + lane_index() / kRun * hop;
#pragma unroll 1
    for (int run = lane_index() / kRun; run < runs_; run += 2, cell += 2 * hop)
      act(cell, list + cell * sizeof(int2));
  }

  uint32_t cell_, unit_, list_;
  int runs_;
};

// This lane's ldmatrix addresses for one step, in the first of the columns' two vectors.
struct StepColumns {
  uint32_t for_products;  // add_dot_products
  uint32_t for_sums;      // add_weighted
  uint32_t to_second;     // bytes from there to the second vector
  uint32_t tails;         // in the first 16 lanes, each column's statistics or code
};

// Walks through a visit's steps. Each step's offsets are read during the one before, which is why
// the plan's list ends with a spare step.
template <typename Bias>
class ColumnCursor {
 public:
  __device__ __forceinline__ ColumnCursor(const Plan& plan, const Visit<Bias>& visit,
                                          uint32_t buffer)
      : buffer_(buffer),
        to_second_(second_at(plan)),
        back_(-plan.ring_bytes),
        corner_((kSweeps ? 0 : buffer) + visit.cell * kSlabPitch),
        addresses_(visit.addresses),
        units_(visit.first_address) {}

  __device__ __forceinline__ StepColumns next() {
    const uint32_t for_sums = address(units_, 1);
    const StepColumns columns = {address(units_, 0), for_sums, to_second_, tails(for_sums)};
    addresses_ += 32;
    // Only a stencil's may lie in shared memory. Beside a plain load, the compiler branches for
    // each term that is looked up.
    units_ = std::is_same_v<Bias, StencilBias> ? *addresses_ : __ldg(addresses_);
    return columns;
  }

  // Returns where the first vector of any of the visit's columns lies. Call it before the first
  // step.
  __device__ __forceinline__ uint32_t address_of(int column) const {
    return address(addresses_[column / 16 * 32 + column % 16 - lane_index()], 1);
  }

 private:
  // The dp2a picks one 16-bit half, multiplies it by 16 and adds the corner. A footprint may go
  // around the end of the ring.
  __device__ __forceinline__ uint32_t address(uint32_t units, int half) const {
    const uint32_t at = __dp2a_lo(units, 16u << 8 * half, corner_);
    return kSweeps ? buffer_ + __viaddmin_u32(at, back_, at) : at;
  }

  __device__ __forceinline__ uint32_t tails(uint32_t vector) const {
    constexpr uint32_t kOverUnits = ~0u / (kSlabPitch / 16) + 1;
    const uint32_t apart = buffer_ + (__umulhi(vector - buffer_, kOverUnits) & ~15u);
    return (kTensorCopies ? apart : vector) + 2 * to_second_;
  }

  uint32_t buffer_, to_second_, back_, corner_;
  const uint32_t* addresses_;
  uint32_t units_;
};

}  // namespace jax_na::attention::patch
