// Describes an array to Hopper's copy engine.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

namespace jax_na {

// Five axes of 16-bit elements, innermost first.
struct TensorShape {
  cuuint64_t sizes[5];
  cuuint64_t strides[4];  // in bytes, from the second axis on
  cuuint32_t box[5];      // the extents of one copy
};

inline cudaError_t describe_tensor(CUtensorMap& map, void* data, const TensorShape& shape,
                                   CUtensorMapSwizzle swizzle) {
  // Looked up at run time, so that the module links and loads without a driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, data, shape.sizes, shape.strides, shape.box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jax_na
