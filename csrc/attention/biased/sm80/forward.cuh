// The forward pass: a warp takes some queries of a few rows through all keys.
#include "attention/biased/sm80/block.cuh"

namespace jax_na::attention::biased::sm80 {

template <typename T, int kDim>
struct ForwardPass {
  using B = Block<T, kDim, false>;
  static constexpr int kChunk = kSteps / kPatches;  // steps that share one rescaling of the output

  struct Row {
    Operand<T, kDim> queries[kPatches];
    Accumulator<kDim> out[kPatches] = {};
    OnlineSoftmax softmax[kPatches];
  };

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const ForwardArrays& arrays) {
    const B block(problem);
    const auto keys = block.stream_keys(memory, buffers);
    const BiasStrip strip = block.strip(block.head);
    Row rows[kRows];
    Scores bias[kChunk][kPatches];
#pragma unroll
    for (int r = 0; r < kRows; ++r) block.load(rows[r].queries, problem.query, r);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) strip.read(bias[j], block.stage(0).tile * kSteps + j);

    keys.run([&](int n, uint32_t buffer) {
      if (!block.has_tokens()) return;
      const Stage stage = block.stage(n);
      const Pairs pairs = block.pairs(stage);
#pragma unroll 1
      for (int step = 0; step < kSteps; step += kChunk) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const auto tile = B::tile(buffer, r);
          Scores logits[kChunk][kPatches];
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            tile.spread_terms(logits[j], step + j, 0);
            add_dot_products(logits[j], rows[r].queries, tile.for_products(step + j, 0));
            to_logits(Score<T>(problem.scale), logits[j], bias[j]);
            pairs.from_step(step + j).hide(logits[j][0], -INFINITY);
            if (r == kRows - 1) strip.read(bias[j], stage.tile * kSteps + step + kChunk + j);
          }
          if (!try_old_maxima(rows[r], logits)) weigh(rows[r], logits);
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            pairs.from_step(step + j).drop(logits[j][0]);
            add_weighted<T>(rows[r].out, logits[j], tile.for_sums(step + j, 1));
          }
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kRows * kPatches; ++i) {
      const int r = i / kPatches, patch = i % kPatches;
      const float kept = problem.dropout.kept_factor;
      if (kDrops) rows[r].out[patch].scale({kept, kept});
      store_attention<T>(rows[r].out[patch], rows[r].softmax[patch], arrays, problem.queries.heads,
                         block.head, block.tokens(r, patch));
    }
  }

  // Any shift near a row's maximum will do, and after the first keys it seldom has to move. So this
  // weighs the logits with the present shifts, unless some weight would come out too large.
  __device__ __forceinline__ static bool try_old_maxima(Row& row,
                                                        Scores (&logits)[kChunk][kPatches]) {
    constexpr float kLargestSum = 4096;  // float16 holds it
    Scores weights[kChunk][kPatches];
    float sums[kPatches][2] = {}, total = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      for_each_pair(weights[j], logits[j], [&](int patch, int half, float& weight, float logit) {
        weight = fast_exp2(logit - row.softmax[patch].top[half]);
        sums[patch][half] += weight;
      });
    }
#pragma unroll
    for (const auto& pair : sums) total += pair[0] + pair[1];
    if (!__all_sync(kAllLanes, total < kLargestSum)) return false;
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i) row.softmax[i / 2].sum[i % 2] += sums[i / 2][i % 2];
#pragma unroll
    for (int i = 0; i < kChunk * kPatches; ++i)
      logits[i / kPatches][i % kPatches] = weights[i / kPatches][i % kPatches];
    return true;
  }

  __device__ __forceinline__ static void weigh(Row& row, Scores (&logits)[kChunk][kPatches]) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      Scores own[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) own[j] = logits[j][patch];
      row.softmax[patch].weigh(own, row.out[patch]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) logits[j][patch] = own[j];
    }
  }
};

using Pass = ForwardPass<Element, kDim>;

extern "C" __device__ const int jax_na_shared_bytes = kBuffers<Pass::B::kBytes> * Pass::B::kBytes;

extern "C" __global__ __launch_bounds__(
    32 * Pass::B::kWarps,
    kResident) void jax_na_biased_sm80_forward(const __grid_constant__ Problem problem,
                                               const __grid_constant__ ForwardArrays arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, kBuffers<Pass::B::kBytes>, memory, arrays);
}

}  // namespace jax_na::attention::biased::sm80
