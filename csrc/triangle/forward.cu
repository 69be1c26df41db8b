// The forward pass: a warp takes 16 queries of a few rows through all keys.
#include "triangle/block.cuh"

namespace jax_na::triangle {
namespace {

template <typename T, int kDim>
struct ForwardPass {
  using B = Block<T, kDim, 256, 1, 8, 1>;  // TUNE

  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Vectors& to, float* lse) {
    const B block(problem);
    const auto keys = block.stream_keys(memory, buffers);
    const BiasStrip strip(problem, block.item, block.head, block.first);
    const float scale = problem.scale * kLog2E;
    Operand<T, kDim> queries[B::kRows];
    Accumulator<kDim> out[B::kRows] = {};
    OnlineSoftmax softmax[B::kRows];
    Scores bias[kSteps];
#pragma unroll
    for (int r = 0; r < B::kRows; ++r) block.load(queries[r], problem.query, r);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) bias[step] = strip.read(step);

    keys.run([&](int n, uint32_t buffer) {
      if (!block.has_tokens()) return;
#pragma unroll
      for (int r = 0; r < B::kRows; ++r) {
        const auto tile = B::tile(buffer, r);
        Scores scores[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          scores[step] = tile.column_terms(step, 0);
          add_dot_products(scores[step], queries[r], tile.for_products(step, 0));
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& score = scores[step].at[i / 4][i % 4];
            score = fmaf(score, scale, bias[step].at[i / 4][i % 4]);
          }
          if (r == B::kRows - 1) bias[step] = strip.read((n + 1) * kSteps + step);
        }
        softmax[r].weigh(scores, out[r]);
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          add_weighted(out[r], round_to<T>(scores[step]), tile.for_sums(step, 1));
      }
    });
#pragma unroll
    for (int r = 0; r < B::kRows; ++r)
      store_attention<T>(out[r], softmax[r], to, lse, problem.heads, block.head, block.tokens(r));
  }
};

}  // namespace

cudaError_t launch_forward(const Problem& problem, const Vectors& out, float* lse,
                           cudaStream_t stream) {
  if (const cudaError_t error = launch<ForwardPass>(problem, 1, stream, out, lse)) return error;
  return launch_means(problem, problem.value, out, stream);
}

}  // namespace jax_na::triangle
