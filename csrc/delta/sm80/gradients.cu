// The gradients of query, key and gates, with mma.sync.
#include "delta/gradients.cuh"

#include "delta/channel_gradients.cuh"
#include "delta/sm80/products.cuh"

namespace jax_na::delta {

cudaError_t sm80::launch_chunk_gradients(const Problem& problem, const ChunkTerms* terms,
                                         const Backward& backward, cudaStream_t stream) {
  const auto run = problem.gates_channels ? launch_chunk_pass<ChannelPass, WarpProducts>
                                          : launch_chunk_pass<GradientPass, WarpProducts>;
  return run(problem, terms, backward, stream);
}

}  // namespace jax_na::delta
