// Zeroes the results of tokens that lie before the first packed sequence or after the last.
#include "common/launch.cuh"
#include "delta/sequences.cuh"

namespace jax_na::delta {
namespace {

constexpr int kBlocks = 256, kThreads = 256;

__global__ void clearing_kernel(const __grid_constant__ Packing packing, uint32_t* array,
                                size_t words) {
  const auto clear = [&](uint32_t first, uint32_t end) {
    for (size_t at = first * words + blockIdx.x * kThreads + threadIdx.x; at < end * words;
         at += kBlocks * kThreads) {
      array[at] = 0;
    }
  };
  for (int item = 0; item < packing.batch; ++item) {
    const Sequence last(packing, item, packing.sequences - 1);
    clear(item * packing.length, Sequence(packing, item, 0).first);
    clear(last.first + last.tokens, (item + 1) * packing.length);
  }
}

}  // namespace

cudaError_t launch_clearing(const Packing& packing, void* array, int64_t words,
                            cudaStream_t stream) {
  if (!packing.offsets) return cudaSuccess;
  return launch_kernel(clearing_kernel, kBlocks, kThreads, 0, stream, packing,
                       static_cast<uint32_t*>(array), words);
}

}  // namespace jax_na::delta
