// The gradients of query, key and gates, with wgmma for the sums over value channels.
#include "delta/gradients.cuh"

#include "delta/channel_gradients.cuh"
#include "delta/sm90/products.cuh"

namespace jax_na::delta {

cudaError_t sm90::launch_chunk_gradients(const Problem& problem, const ChunkTerms* terms,
                                         const Backward& backward, cudaStream_t stream) {
  const auto run = problem.gates_channels ? launch_chunk_pass<ChannelPass, WarpgroupProducts>
                                          : launch_chunk_pass<GradientPass, WarpgroupProducts>;
  return run(problem, terms, backward, stream);
}

}  // namespace jax_na::delta
