// The second backward pass: each warp takes a patch of 16 keys through the queries that see them,
// so dK and dV need no atomics.
#include "neighborhood/patch/launch.cuh"
#include "neighborhood/patch/staging.cuh"

namespace jax_na::neighborhood::patch {
namespace {

template <typename V>
class KeyPass {
  using T = typename V::Element;
  static constexpr int kDim = V::kDim;
  enum Vector { kKey, kValue, kVectors };

 public:
  using L = Layout<kDim, kVectors>;
  static constexpr int kWarps = kDim == 32 ? 16 : kDim == 64 ? 12 : 8;

  __device__ __forceinline__ KeyPass(const Schedule& schedule, const Inputs& inputs,
                                     const KeyGradientArrays& arrays, const JobState& job,
                                     const void* memory, int kv_head)
      : schedule_(schedule),
        inputs_(inputs),
        arrays_(arrays),
        job_(job),
        kv_head_(kv_head),
        members_(inputs.heads / inputs.kv_heads),
        scale_(__ldg(inputs.scale) * kLog2E),
        rows_(schedule.plan, job),
        row_buffer_(schedule.plan, memory),
        visit_(schedule, inputs, job, Stage{}, head(Stage{})) {}

  __device__ __forceinline__ Stage next(const Stage& stage) const {
    return stage.next(job_, members_);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, uint32_t buffer) const {
    const Inputs& in = inputs_;
    fetch_slab<T, kDim, true>(
        schedule_, job_, stage, buffer, view_head<const T>(in.query, in.heads, in.dim, head(stage)),
        view_head<const T>(arrays_.d_out, in.heads, in.value_dim, head(stage)),
        arrays_.statistics + int64_t{head(stage)} * in.query_tokens);
    if (!stage.opens_item()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(job_, stage.item, half);
      row_buffer_.fetch(kKey, half, view_head<const T>(in.key, in.kv_heads, in.dim, kv_head_),
                        token, rows_.inside(half));
      row_buffer_.fetch(kValue, half,
                        view_head<const T>(in.value, in.kv_heads, in.value_dim, kv_head_), token,
                        rows_.inside(half));
    }
  }

  __device__ __forceinline__ void open(const Stage& stage) {
    if (job_.slabs > 1 || members_ > 1) visit_ = {schedule_, inputs_, job_, stage, head(stage)};
    if (!stage.opens_item()) return;
    row_buffer_.load(kKey, keys_);
    row_buffer_.load(kValue, values_);
    d_key_ = {};
    d_value_ = {};
  }

  __device__ __forceinline__ void compute(const Stage& stage, uint32_t buffer) {
#pragma unroll(kDim == 32 ? 2 : 1)
    for (int step = 0; step < visit_.steps; ++step) backpropagate(buffer, step);
    if (next(stage).opens_item()) store(stage.item);
  }

 private:
  __device__ __forceinline__ int head(const Stage& stage) const {
    return kv_head_ * members_ + stage.member;
  }

  __device__ __forceinline__ void backpropagate(uint32_t buffer, int step) {
    const uint32_t columns = visit_.columns(schedule_, buffer, step);
    Scores shift = visit_.bias.read(schedule_, inputs_, step);
    Scores weights = {}, gradient = {};
    // Statistics belong to columns here. A product with a row of -1 and 0 spreads them down the
    // tile for one load, where reading them lane by lane would take four.
    uint32_t statistics[2];
    load_matrices(statistics, columns + 2 * L::kVector - (lane_index() & 16));
    const float take_lse = lane_index() % 4 < 2 ? -1.f : 0.f, take_delta = -1.f - take_lse;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      mma_tf32(shift.at[n], take_lse, statistics[n]);
      mma_tf32(gradient.at[n], take_delta, statistics[n]);
    }
    add_dot_products(weights, keys_, columns);
    add_dot_products(gradient, values_, columns + L::kVector);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& weight = weights.at[i / 4][i % 4];
      weight = fast_exp2(fmaf(weight, scale_, shift.at[i / 4][i % 4]));
      gradient.at[i / 4][i % 4] *= weight;
    }
    add_weighted(d_value_, round_to<T>(weights), columns + L::kVector);
    add_weighted(d_key_, round_to<T>(gradient), columns);
  }

  __device__ __forceinline__ void store(int item) const {
    const Inputs& in = inputs_;
    const auto d_key = view_head<T>(arrays_.d_key, in.kv_heads, in.dim, kv_head_);
    const auto d_value = view_head<T>(arrays_.d_value, in.kv_heads, in.value_dim, kv_head_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = rows_.token(job_, item, half);
      const bool inside = rows_.inside(half);
      store_half(d_key_, half, scale_ * kLn2, d_key.at(token), inside ? d_key.dim : 0);
      store_half(d_value_, half, 1, d_value.at(token), inside ? d_value.dim : 0);
    }
  }

  const Schedule& schedule_;
  const Inputs& inputs_;
  const KeyGradientArrays& arrays_;
  const JobState& job_;
  const int kv_head_, members_;
  const float scale_;
  const LaneRows rows_;
  const RowBuffer<T, kDim, kVectors> row_buffer_;
  Visit<kDim, typename V::Bias> visit_;
  Operand<T, kDim> keys_, values_;
  Accumulator<kDim> d_key_, d_value_;
};

template <typename V>
__global__ __launch_bounds__(32 * KeyPass<V>::kWarps, 1) void key_kernel(
    const __grid_constant__ Schedule schedule, const __grid_constant__ Inputs inputs,
    const __grid_constant__ KeyGradientArrays arrays) {
  extern __shared__ uint4 memory[];
  __shared__ JobState job;
  job.open(schedule, blockIdx.x / inputs.kv_heads);
  KeyPass<V> pass(schedule, inputs, arrays, job, memory, blockIdx.x % inputs.kv_heads);
  run_stages<V::kDim>(schedule.plan, job, memory, Stage{}, pass);
}

}  // namespace

cudaError_t launch_key_gradient(const Schedule& schedule, const Inputs& inputs,
                                const KeyGradientArrays& arrays, cudaStream_t stream) {
  return with_variant(schedule, inputs, stream, [&](auto variant) {
    using V = decltype(variant);
    const int bytes = KeyPass<V>::L::bytes(schedule.plan, warps_per_block(schedule.plan));
    return launch_jobs(key_kernel<V>, inputs.kv_heads, bytes, stream, schedule, inputs, arrays);
  });
}

}  // namespace jax_na::neighborhood::patch
