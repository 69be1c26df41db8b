// The first backward pass when no table is differentiated: dQ, and the statistics of each query.
#include "neighborhood/patch/launch.cuh"
#include "neighborhood/patch/query_patch.cuh"

namespace jax_na::neighborhood::patch {
namespace {

template <typename V>
class QueryPass : public QueryPatch<V> {
 public:
  static constexpr int kWarps = V::kDim == 32 ? 16 : V::kDim == 64 ? 12 : 8;

  using QueryPatch<V>::QueryPatch;

  __device__ __forceinline__ Stage next(const Stage& stage) const { return stage.next(this->job_); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    this->fetch_columns(stage, buffer);
    if (stage.opens_item()) this->fetch_rows(stage.item);
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (this->job_.slabs > 1) {
      this->visit_ = {this->schedule_, this->inputs_, this->job_, stage, this->head_};
    }
    if (!stage.opens_item()) return;
    this->load_rows();
    this->d_query_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
#pragma unroll 2
    for (int step = 0; step < this->visit_.steps; ++step) this->backpropagate(buffer, step);
    if (next(stage).opens_item()) this->store(stage.item);
  }
};

template <typename V>
__global__ __launch_bounds__(32 * QueryPass<V>::kWarps, 1) void query_kernel(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ QueryGradientArrays arrays) {
  extern __shared__ uint4 memory[];
  __shared__ JobState job;
  job.open(schedule, blockIdx.x / inputs.heads);
  QueryPass<V> pass(schedule, inputs, arrays, job, memory, blockIdx.x % inputs.heads);
  run_stages<V::kDim>(schedule.plan, job, memory, Stage{}, pass);
}

}  // namespace

cudaError_t launch_query_gradient(const Schedule& schedule, const Inputs& inputs,
                                  const QueryGradientArrays& arrays, cudaStream_t stream) {
  return with_variant(schedule, inputs, stream, [&](auto variant) {
    using V = decltype(variant);
    const int bytes = QueryPass<V>::L::bytes(schedule.plan, warps_per_block(schedule.plan));
    return launch_jobs(query_kernel<V>, inputs.heads, bytes, stream, schedule, inputs, arrays);
  });
}

}  // namespace jax_na::neighborhood::patch
