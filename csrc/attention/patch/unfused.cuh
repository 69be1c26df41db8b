// The unfused operations: dot products into an array of slots, and sums weighted by such an array.
#include "attention/patch/staged_slots.cuh"
#include "attention/patch/warp.cuh"
#include "attention/retry.cuh"

namespace jax_na::attention::patch {

// With kWritesSlots it writes dot products into the slots, and otherwise its rows' weighted sums.
// Of a slab's two vectors, only the first is in use.
template <typename T>
class UnfusedPass {
 public:
  using W = Warp<1>;
  using Slots = StagedSlots<T>;

  __device__ __forceinline__ explicit UnfusedPass(W& warp)
      : w_(warp), members_(warp.inputs.heads / warp.inputs.kv_heads) {
    w_.go_to({}, 0);
    fetch_slots(0);
  }

  __device__ __forceinline__ Stage next(const Stage& stage) const {
    return w_.job.next(stage, kRowsAreKeys ? members_ : 1);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = w_.inputs;
    if (stage.opens_item()) {
      const RowTokens rows = w_.job.rows(stage.item);
      if (kWritesSlots) w_.rows.fetch(0, in.query, w_.head, rows);
      if (!kRowsAreKeys) w_.pairs.prefetch_queries(in, rows, w_.head);
    }
    w_.follow_seams(stage.slab);
    const SlabExtent slab = w_.extent(stage);
    const int head = kRowsAreKeys ? w_.head * members_ + stage.member : w_.head / members_;
    const Vectors& columns = kRowsAreKeys ? in.query : in.key;
    w_.slabs.template fetch<1>(0, w_.slabs.runs(), slab, buffer, columns, columns, head);
    if (kRowsAreKeys) w_.slabs.fetch_words(slab, buffer, in.score.slot_origins + head, in.heads);
  }

  __device__ __forceinline__ void settle(const Stage&, uint32_t) const { __syncthreads(); }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.moves()) w_.go_to(stage, 0);
    if (!stage.opens_item()) return;
    if (kWritesSlots) w_.rows.load(0, queries_);
    if (!kRowsAreKeys) w_.open_queries(stage.item);
    sums_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    const float scale = __ldg(w_.inputs.score.scale);
    const Slots staged(w_, stage.item);
    if constexpr (kWritesSlots) {
      write_products(buffer, scale, staged);
    } else {
      add_slab(buffer, staged);
    }
    if (!next(stage).opens_item()) return;
    if constexpr (!kWritesSlots) {
      store_rows<T>(sums_, {scale, scale}, kRowsAreKeys ? w_.inputs.key : w_.inputs.query, w_.head,
                    w_.job.rows(stage.item));
    } else if constexpr (kStagesSlots) {
      __syncwarp();
      staged.store();
    }
    fetch_slots(stage.item + 1);
  }

 private:
  // Dot products need the old entries only if some slots are empty, and so must keep theirs.
  __device__ __forceinline__ void fetch_slots(int item) const {
    if (!kStagesSlots || (kWritesSlots && !kKeepsSlots) || item >= w_.job.length) return;
    __syncwarp();
    Slots(w_, item).fetch();
  }

  __device__ __forceinline__ void add_slab(uint32_t buffer, const Slots& staged) {
    Accumulator<kDim> of_slab = weighted_sums<false>(buffer, staged);
    if (!__all_sync(kAllLanes, is_finite<kDim>(of_slab, 0) && is_finite<kDim>(of_slab, 1)))
      of_slab = weighted_sums<true>(buffer, staged);
    sums_.for_each([&](float& sum, int n, int i) { sum += of_slab.at[n][i]; });
  }

  __device__ __forceinline__ void write_products(uint32_t buffer, float scale,
                                                 const Slots& staged) {
    w_.template for_each_step<2>(buffer, [&](int step, const StepColumns& at, const Scores& bias) {
      const StepTerms terms = find_slots(step, at, bias);
      Scores x = {};
      add_dot_products(x, queries_, at.for_products);
      x.scale({scale, scale});
      if constexpr (!kStagesSlots) return write_slots<T>(w_.inputs.score.slots, terms, x);
      x.for_each([&](float& product, int n, int i) {
        if (terms.is_visible(4 * n + i)) staged.write(terms.slot[n][i], i / 2, product);
      });
    });
  }

  // With kIsolates, a column that is not finite reaches only the rows that see it.
  template <bool kIsolates>
  __device__ __forceinline__ Accumulator<kDim> weighted_sums(uint32_t buffer,
                                                             const Slots& staged) const {
    Accumulator<kDim> sums = {};
    const auto add_step = [&](int step, const StepColumns& at, const Scores& bias) {
      const StepTerms terms = find_slots(step, at, bias);
      Scores weights = {}, seen = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!terms.is_visible(i)) continue;
        const uint32_t slot = terms.slot[i / 4][i % 4];
        weights.at[i / 4][i % 4] =
            kStagesSlots ? staged.read(slot, i % 4 / 2) : read_slot<T>(w_.inputs.score.slots, slot);
        seen.at[i / 4][i % 4] = 1;
      }
      if constexpr (kIsolates) {
        add_isolated(sums, round_to<T>(weights), round_to<T>(seen), at.for_sums);
      } else {
        add_weighted(sums, round_to<T>(weights), at.for_sums);
      }
    };
    w_.template for_each_step<kIsolates ? 1 : 2>(buffer, add_step);
    return sums;
  }

  // Sums the finite entries, and counts in a second product how many others each row sees.
  __device__ __forceinline__ static void add_isolated(Accumulator<kDim>& sums,
                                                      const Operand<T, 16>& weights,
                                                      const Operand<T, 16>& seen,
                                                      uint32_t vectors) {
    const auto bad_bits = [](uint32_t word) {
      const uint32_t marks = mark_unless_finite<T>(word);
      return sizeof(T) == 4 ? -(marks >> 31) : (marks >> 15) * 0xffff;
    };
    for_each_factor<T, kDim>(vectors, [&](int depth, int n, uint32_t b0, uint32_t b1) {
      constexpr uint32_t kPositive = 0x3c003c00;  // in every type
      float counts[4] = {};
      multiply<T>(counts, seen.at[depth], bad_bits(b0) & kPositive, bad_bits(b1) & kPositive);
      multiply<T>(sums.at[n], weights.at[depth], b0 & ~bad_bits(b0), b1 & ~bad_bits(b1));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[n][i] = counts[i] > 0 ? NAN : sums.at[n][i];
    });
  }

  __device__ __forceinline__ StepTerms find_slots(int step, const StepColumns& columns,
                                                  const Scores& bias) const {
    StepTerms terms = {bias};
    uint32_t origins[2][2] = {};
    if constexpr (kRowsAreKeys) {
      const uint32_t by_lane =
          load_shared_word(columns.for_sums + 2 * kVector - (lane_index() & 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) origins[i / 2][i % 2] = of_own_column(by_lane, i / 2, i % 2);
    }
    w_.pairs.slots.find(w_.schedule, step, terms, [&](int n, int i) {
      return kRowsAreKeys ? origins[n][i % 2] : w_.pairs.origin[i / 2];
    });
    return terms;
  }

  W& w_;
  const int members_;
  RowOperand<T, kDim> queries_;
  Accumulator<kDim> sums_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_unfused(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs) {
  __shared__ Variant::Job::State state;
  Warp<1> warp(schedule, inputs, state);
  UnfusedPass<Element> pass(warp);
  run_stages<false>(warp, warp.job.length, Stage{}, pass);
}

}  // namespace jax_na::attention::patch
