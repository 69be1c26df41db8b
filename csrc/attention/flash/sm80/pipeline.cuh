// Without TMA, every warp is a producer too. Before it computes a stage, it starts its share of the
// copies for a later one. A block takes one tile, and other blocks cover its start.
#pragma once

#include "attention/flash/sm80/products.cuh"
// This header needs the layout of products.cuh, so it comes after that.
#include "attention/flash/gather.cuh"

namespace jax_na::attention::flash {

constexpr int kThreads = 32 * kWarps;
static_assert(kItems == 1 && !kIsPersistent && !kOverlaps && (kSlices == 1 || !kRowsInRegisters));

// The whole block, as it fills a stage.
struct Filler {
  static constexpr int kThreads = flash::kThreads;

  __device__ __forceinline__ int thread() const { return threadIdx.x; }

  // Starts the copy of 64 keys of a PairBias.
  template <typename Entry, int kQueries, int kLinePitch, typename Bias>
  __device__ __forceinline__ void copy_panel(uint32_t to, const Bias& bias, int source, int item,
                                             int head, int query, int key) const {
    constexpr int kEntries = 16 / sizeof(Entry), kUnits = 64 / kEntries, kLines = kThreads / kUnits;
    const int unit = thread() % kUnits, own = thread() / kUnits;
    const int64_t first = (int64_t{item} * bias.heads + head) * bias.queries + query + own;
    const uint32_t pitch = bias.keys / kEntries;
    const uint4* from = static_cast<const uint4*>(bias.arrays[source]) + first * pitch +
                        uint32_t(key) / kEntries + unit;
    const int lines = key + unit * kEntries < bias.keys ? bias.queries - query - own : 0;
#pragma unroll
    for (int line = 0; line < kQueries; line += kLines) {
      const int place = sizeof(Entry) == 2 ? unit ^ uint32_t(own + line) % 8 : unit;
      copy_async(to + (own + line) * kLinePitch + 16 * place, from + line * pitch, line < lines);
    }
  }
};

// Has the same interface as Hopper's Pipeline. Products finish at once here, and a stage ends at a
// barrier.
class Pipeline {
 public:
  const int warp = uniform(warp_index()) - slice_index() * kWarpsOfSlice;

  __device__ __forceinline__ Pipeline(const Call& call, const Tile& tile, Attempt attempt)
      : call_(call),
        walk_(call, tile),
        is_first_(attempt == Attempt::kFirst),
        is_idle_(kIsStep && 16 * kStrips * warp >= tile.step.rows) {
    if (!kSumsBias) gathers().start_rows(rows_in(0), call, tile);
    close_group_of_copies();
#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot) fill(slot);
  }

  // Each warp has copied its own rows.
  __device__ __forceinline__ uint32_t wait_for_rows() const {
    wait_for_groups_of_copies<kStages - 1>();
    __syncwarp();
    return rows_in(0);
  }

  __device__ __forceinline__ Stage wait_for_stage() {
    const uint32_t earlier = slot_;
    Stage stage = {slot_ = slot_ + 1 < kStages ? slot_ + 1 : 0};
    const auto refill = [&] {
      fill(earlier);
      if (has_deposits_) collect(call_, {earlier}, warp_index(), kWarps);
    };
    if (kStages == 1) __syncthreads(), refill();
    wait_for_groups_of_copies<(kStages > 1 ? kStages - 2 : 0)>();
    gathers().widen_columns(stage);
    bool has_huge = false;
    if (kRowsAreKeys) {
      has_huge = __syncthreads_or(needed_ >> slot_ & 1 &&
                                  complete_extras(stage.extras(), call_, Filler{}));
    } else {
      __syncthreads();
    }
    if (kStages > 1) refill();
    has_deposits_ = Terms::kCollects && is_first_;
    if (!is_first_) {
      quarantine_columns(stage, stage.extras(), Filler{});
      __syncthreads();
    }
    stage.read_note(warp * kStrips / 4, has_huge * Box::kHasHuge | is_idle_ * Box::kMisses);
    return stage;
  }

  __device__ __forceinline__ void finish(const Stage& stage) const {
    if (!has_deposits_ || !stage.is_last()) return;
    __syncthreads();
    collect(call_, stage, warp_index(), kWarps);
  }

  template <int kPending>
  __device__ __forceinline__ void wait() const {}
  __device__ __forceinline__ void wait_for_values(const Stage&) const {}
  __device__ __forceinline__ void wait_until_collected(const Stage&) const {}
  __device__ __forceinline__ void release_early(const Stage&) const {}
  __device__ __forceinline__ void release_rows() const {}

 private:
  __device__ __forceinline__ static Gathers<kWarps> gathers() { return {warp_index()}; }

  __device__ __forceinline__ void fill(uint32_t slot) {
    if (!is_done_) {
      walk_.visit([&](const Tile& tile, const Box& box) {
        const Stage stage = {slot};
        needed_ = needed_ & ~(1 << slot) | is_needed(box) << slot;
        if (is_needed(box)) {
          gathers().start_columns(stage, call_, tile, box);
          if (kSumsBias) gathers().start_rows(stage.rows(), call_, tile);
        }
        stage_extras(stage.extras(), call_, tile, box, Filler{});
        is_done_ = box.flags & Box::kIsLast;
      });
      if (!is_done_) walk_.advance();
    }
    close_group_of_copies();
  }

  const Call& call_;
  Walk walk_;
  const bool is_first_, is_idle_;
  bool is_done_ = false, has_deposits_ = false;
  uint32_t needed_ = 0;          // a bit for each slot whose box has been copied
  uint32_t slot_ = kStages - 1;  // of the last stage that was returned
};

// Runs a kernel. consume(tile, attempt, pipeline) tells whether this thread has seen the tile fail.
template <bool kHasExactAttempt = false, typename Consume>
__device__ __forceinline__ void run_pass(const Call& call, Consume consume) {
  for_each_tile<kHasExactAttempt>(
      call.schedule,
      [&](const Tile& tile, Attempt attempt) {
        if (attempt != Attempt::kFirst) __syncthreads();
        Pipeline pipeline(call, tile, attempt);
        if (attempt == Attempt::kFirst) write_mask_table(call.schedule, pipeline.warp);
        return consume(tile, attempt, pipeline);
      },
      [](uint32_t failed) { return uniform(__syncthreads_or(failed)); });
}

}  // namespace jax_na::attention::flash
