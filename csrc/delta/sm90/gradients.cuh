// The gradients of query, key and gates, with wgmma for the sums over value channels.
#include "delta/gradients.cuh"

#include "delta/channel_gradients.cuh"
#include "delta/sm90/products.cuh"

namespace jax_na::delta {

using Pass = std::conditional_t<kGatesChannels, ChannelPass<Element, kDim, WarpgroupProducts>,
                                GradientPass<Element, kDim, WarpgroupProducts>>;

extern "C" __device__ const int jax_na_shared_bytes = kChunkPassBytes<Pass>;

extern "C" __global__ __launch_bounds__(32 * kWarps, 1) void jax_na_delta_sm90_gradients(
    const __grid_constant__ Problem problem, const ChunkTerms* terms,
    const __grid_constant__ History history, const __grid_constant__ Gradients gradients) {
  run_chunk_pass<Pass, WarpgroupProducts>(problem, terms, history, gradients);
}

}  // namespace jax_na::delta
