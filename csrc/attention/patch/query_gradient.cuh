// The first backward pass when no rpb is differentiated: dQ, and the statistics of each query.
#include "attention/patch/query_patch.cuh"

namespace jax_na::attention::patch {

template <bool kCareful>
class QueryPass {
 public:
  using W = typename QueryPatch<kCareful>::W;

  __device__ __forceinline__ QueryPass(W& warp, Attempt, const QueryGradientArrays& arrays)
      : w_(warp), patch_(warp, arrays) {
    if (!kVisitsMove) w_.go_to({}, w_.head);
  }

  __device__ __forceinline__ void run(uint32_t wanted) { run_items<kCareful>(w_, wanted, *this); }

  __device__ __forceinline__ Stage next(const Stage& stage) const { return w_.job.next(stage); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    if (stage.opens_item()) patch_.fetch_rows(stage.item);
    w_.follow_seams(stage.slab);
    patch_.fetch_columns(stage, buffer, w_.runs());
  }

  __device__ __forceinline__ void settle(const Stage& stage, uint32_t buffer) {
    hidden_ = w_.settle_keys(stage, buffer);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (w_.moves()) w_.go_to(stage, w_.head);
    if (!stage.opens_item()) return;
    patch_.load_rows(stage.item);
    patch_.clear();
    patch_.backpropagate_additional(stage.item);
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    if (hidden_ != Hidden::kAll) {
      w_.template for_each_step<kTuned && !kHasSlots && !kCareful ? 2 : 1>(
          buffer, [&](int step, const StepColumns& columns, const Scores& bias) {
            patch_.backpropagate(stage.slab, step, columns, bias);
          });
    }
    if (next(stage).opens_item()) patch_.finish(stage, buffer);
  }

 private:
  W& w_;
  Hidden hidden_;
  QueryPatch<kCareful> patch_;
};

extern "C" __global__ __launch_bounds__(32 * kResidentWarps, 1) void jax_na_patch_query_gradient(
    const __grid_constant__ Variant::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ QueryGradientArrays arrays) {
  run_attempts<QueryPass>(schedule, inputs, arrays);
}

}  // namespace jax_na::attention::patch
