// The unfused operations: dot products into an array of slots, and sums weighted by such an array.
#include "attention/patch/warp.cuh"

namespace jax_na::attention::patch {

// Unless it kWritesSlots, it writes its rows' vectors. Of a slab's two vectors, only the first is
// in use.
template <typename T>
class UnfusedPass {
 public:
  using W = Warp<1>;

  __device__ __forceinline__ explicit UnfusedPass(W& warp)
      : w_(warp), members_(warp.inputs.heads / warp.inputs.kv_heads) {
    w_.go_to({}, 0);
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
    take_steps(buffer, scale);
    if (kWritesSlots || !next(stage).opens_item()) return;
    store_rows<T>(sums_, {scale, scale}, kRowsAreKeys ? w_.inputs.key : w_.inputs.query, w_.head,
                  w_.job.rows(stage.item));
  }

 private:
  __device__ __forceinline__ void take_steps(uint32_t buffer, float scale) {
    w_.template for_each_step<2>(buffer, [&](int step, const StepColumns& at, const Scores& bias) {
      const StepTerms terms = find_slots(step, at, bias);
      Scores x = {};
      if constexpr (kWritesSlots) {
        add_dot_products(x, queries_, at.for_products);
        x.scale({scale, scale});
        write_slots<T>(w_.inputs.score.slots, terms, x);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint32_t slot = terms.slot[i / 4][i % 4];
          if (terms.is_visible(i)) x.at[i / 4][i % 4] = read_slot<T>(w_.inputs.score.slots, slot);
        }
        add_weighted(sums_, round_to<T>(x), at.for_sums);
      }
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
