// The forward pass: each warp attends from a patch of 16 queries to the keys of its box.
#include "common/online_softmax.cuh"
#include "neighborhood/patch/launch.cuh"
#include "neighborhood/patch/staging.cuh"

namespace jax_na::neighborhood::patch {
namespace {

template <typename V>
class ForwardPass {
  using T = typename V::Element;
  static constexpr int kDim = V::kDim;
  static constexpr int kChunk = 4;  // steps that share one rescaling of the output

 public:
  using L = Layout<kDim, 1>;
  static constexpr int kWarps = kDim == 32 ? 16 : kDim == 64 ? 12 : 8;

  __device__ __forceinline__ ForwardPass(const Schedule& schedule, const Inputs& inputs,
                                         const ForwardArrays& arrays, const JobState& job,
                                         const void* memory, int head)
      : schedule_(schedule),
        inputs_(inputs),
        arrays_(arrays),
        job_(job),
        head_(head),
        kv_head_(head / (inputs.heads / inputs.kv_heads)),
        scale_(__ldg(inputs.scale) * kLog2E),
        rows_(schedule.plan, job),
        row_buffer_(schedule.plan, memory),
        visit_(schedule, inputs, job, Stage{}, head) {}

  __device__ __forceinline__ Stage next(const Stage& stage) const { return stage.next(job_); }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = inputs_;
    fetch_slab<T, kDim>(schedule_, job_, stage, buffer,
                        view_head<const T>(in.key, in.kv_heads, in.dim, kv_head_),
                        view_head<const T>(in.value, in.kv_heads, in.value_dim, kv_head_));
    if (!stage.opens_item()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_buffer_.fetch(0, half, view_head<const T>(in.query, in.heads, in.dim, head_),
                        rows_.token(job_, stage.item, half), rows_.inside(half));
    }
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (job_.slabs > 1) visit_ = {schedule_, inputs_, job_, stage, head_};
    if (!stage.opens_item()) return;
    row_buffer_.load(0, queries_);
    softmax_ = {};
    out_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
    int step = 0;
    for (; step + kChunk <= visit_.steps; step += kChunk) attend<kChunk>(buffer, step);
    attend_to_rest<kChunk - 1>(buffer, step);
    if (next(stage).opens_item()) store(stage.item);
  }

 private:
  template <int kSteps>
  __device__ __forceinline__ void attend(uint32_t buffer, int first_step) {
    uint32_t columns[kSteps];
    Scores scores[kSteps] = {};
#pragma unroll
    for (int j = 0; j < kSteps; ++j) columns[j] = visit_.columns(schedule_, buffer, first_step + j);
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      const Scores bias = visit_.bias.read(schedule_, inputs_, first_step + j);
      add_dot_products(scores[j], queries_, columns[j]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[j].at[i / 4][i % 4];
        score = fmaf(score, scale_, bias.at[i / 4][i % 4]);
      }
    }
    softmax_.weigh(scores, out_);
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      add_weighted(out_, round_to<T>(scores[j]), columns[j] + L::kVector);
    }
  }

  template <int kMostSteps>
  __device__ __forceinline__ void attend_to_rest(uint32_t buffer, int first_step) {
    if (visit_.steps - first_step == kMostSteps) {
      attend<kMostSteps>(buffer, first_step);
    } else if constexpr (kMostSteps > 1) {
      attend_to_rest<kMostSteps - 1>(buffer, first_step);
    }
  }

  __device__ __forceinline__ void store(int item) const {
    const auto out = view_head<T>(arrays_.out, inputs_.heads, inputs_.value_dim, head_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(job_, item, half);
      const OnlineSoftmax::Result row = softmax_.finish(half);
      store_half(out_, half, row.normalizer, out.at(token), rows_.inside(half) ? out.dim : 0);
      if (arrays_.lse && rows_.inside(half) && lane_index() % 4 == 0) {
        arrays_.lse[int64_t{token} * inputs_.heads + head_] = row.log_sum_exp;
      }
    }
  }

  const Schedule& schedule_;
  const Inputs& inputs_;
  const ForwardArrays& arrays_;
  const JobState& job_;
  const int head_, kv_head_;
  const float scale_;
  const LaneRows rows_;
  const RowBuffer<T, kDim, 1> row_buffer_;
  Visit<kDim, typename V::Bias> visit_;
  Operand<T, kDim> queries_;
  OnlineSoftmax softmax_;
  Accumulator<kDim> out_;
};

template <typename V>
__global__ __launch_bounds__(32 * ForwardPass<V>::kWarps, 1) void forward_kernel(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ ForwardArrays arrays) {
  extern __shared__ uint4 memory[];
  __shared__ JobState job;
  job.open(schedule, blockIdx.x / inputs.heads);
  ForwardPass<V> pass(schedule, inputs, arrays, job, memory, blockIdx.x % inputs.heads);
  run_stages<V::kDim>(schedule.plan, job, memory, Stage{}, pass);
}

}  // namespace

cudaError_t launch_forward(const Schedule& schedule, const Inputs& inputs,
                           const ForwardArrays& arrays, cudaStream_t stream) {
  return with_variant(schedule, inputs, stream, [&](auto variant) {
    using V = decltype(variant);
    const int bytes = ForwardPass<V>::L::bytes(schedule.plan, warps_per_block(schedule.plan));
    return launch_jobs(forward_kernel<V>, inputs.heads, bytes, stream, schedule, inputs, arrays);
  });
}

}  // namespace jax_na::neighborhood::patch
