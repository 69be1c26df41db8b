// The first backward pass when no rpb is differentiated: dQ, and the statistics of each query.
#include "attention/patch/launch.cuh"
#include "attention/patch/query_patch.cuh"

namespace jax_na::attention::patch {
namespace {

template <typename V>
class QueryPass {
 public:
  using W = typename QueryPatch<V>::W;

  __device__ __forceinline__ QueryPass(W& warp, const QueryGradientArrays& arrays)
      : w_(warp), patch_(warp, arrays) {
    w_.go_to(0, w_.head);
  }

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
    if (w_.job.slabs > 1) w_.go_to(stage.slab, w_.head);
    if (!stage.opens_item()) return;
    patch_.load_rows(stage.item);
    patch_.clear();
    patch_.backpropagate_additional(stage.item);
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    if (hidden_ != Hidden::kAll) {
      w_.template for_each_step<V::kTuned && !V::kPairs ? 2 : 1>(
          buffer, [&](int step, const StepColumns& columns, const Scores& bias) {
            patch_.backpropagate(stage.slab, step, columns, bias);
          });
    }
    if (next(stage).opens_item()) patch_.finish(stage, buffer);
  }

 private:
  W& w_;
  Hidden hidden_;
  QueryPatch<V> patch_;
};

template <typename V>
__global__ __launch_bounds__(32 * V::kWarps, 1) void query_kernel(
    const __grid_constant__ typename V::Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ QueryGradientArrays arrays) {
  extern __shared__ uint4 memory[];
  __shared__ JobState state;
  typename QueryPass<V>::W warp(schedule, inputs, state, memory, inputs.heads);
  QueryPass<V> pass(warp, arrays);
  run_stages(warp, warp.job.length, memory, Stage{}, pass);
}

}  // namespace

template <bool kTensorCopies>
cudaError_t launch_query_gradient(const Schedule& schedule, const Inputs& inputs,
                                  const QueryGradientArrays& arrays, cudaStream_t stream) {
  return with_variant<kTensorCopies>(schedule, inputs, stream, [&](auto variant) {
    using V = decltype(variant);
    if constexpr (V::kTensorCopies && V::kAdditional) {
      return cudaErrorInvalidValue;
    } else {
      const int bytes = QueryPass<V>::W::L::bytes(schedule.plan, warps_per_block(schedule.plan));
      return launch_jobs<typename QueryPass<V>::W>(query_kernel<V>, {{inputs.key}, {inputs.value}},
                                                   inputs.heads, bytes, stream, schedule, inputs,
                                                   arrays);
    }
  });
}

template cudaError_t launch_query_gradient<JAX_NA_TENSOR_COPIES>(const Schedule&, const Inputs&,
                                                                 const QueryGradientArrays&,
                                                                 cudaStream_t);

}  // namespace jax_na::attention::patch
