// Launches a kernel that needs more shared memory than the default 48 KB.
#pragma once

#include <cuda_runtime.h>

namespace jax_na {

template <typename Kernel, typename... Arguments>
cudaError_t launch_kernel(Kernel kernel, dim3 blocks, int threads, int shared_bytes,
                          cudaStream_t stream, const Arguments&... arguments) {
  // Always ask for the card's whole allowance: a limit fitted to this launch could be lowered by
  // another host thread before the launch happens.
  int device, allowance;
  cudaFuncAttributes attributes;
  cudaError_t error = cudaGetDevice(&device);
  if (!error)
    error = cudaDeviceGetAttribute(&allowance, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (!error) error = cudaFuncGetAttributes(&attributes, kernel);
  if (!error) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 allowance - static_cast<int>(attributes.sharedSizeBytes));
  }
  if (error) return error;
  kernel<<<blocks, threads, shared_bytes, stream>>>(arguments...);
  return cudaGetLastError();
}

}  // namespace jax_na
