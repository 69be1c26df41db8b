// Describes a call's arrays to the copy engine, and launches the kernel that fits its types.
#pragma once

#include <cudaTypedefs.h>

#include <initializer_list>

#include "neighborhood/box/pipeline.cuh"

namespace jax_na::neighborhood::box {

// [batch, *grid, heads * dim], read in panels of one tile or one box.
inline cudaError_t describe_array(CUtensorMap& map, const Plan& plan, const Vectors& array,
                                  int32_t AxisPlan::* length, int32_t AxisPlan::* log_extent) {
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
  cuuint64_t sizes[5] = {8ull * array.token_units}, strides[4];
  cuuint32_t extents[5] = {kPanelChannels, 1, 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};
  for (int i = 1; i <= 4; ++i) {
    strides[i - 1] = (i == 1 ? 2 : strides[i - 2]) * sizes[i - 1];
    sizes[i] = i == 4 ? plan.batch : plan.axis[kAxes - i].*length;
    if (i == 4) break;
    steps[i] = plan.axis[kAxes - i].dilation;
    extents[i] = steps[i] << plan.axis[kAxes - i].*log_extent;
  }
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, array.data, sizes, strides, extents, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// `Pass<T, kDim>` has a type `Memory`, its Pipeline, and the functions produce() and consume().
template <typename Pass, typename Arrays>
__global__ __launch_bounds__(kThreads, 1) void box_kernel(const __grid_constant__ Schedule schedule,
                                                          const __grid_constant__ Inputs inputs,
                                                          const __grid_constant__ Arrays arrays,
                                                          const __grid_constant__ Maps maps) {
  extern __shared__ uint4 memory[];
  __shared__ typename Pass::Memory::Barriers barriers;
  __shared__ typename Pass::Shared shared;
  const Tile tile(schedule);
  const typename Pass::Memory pipeline(memory, barriers);
  if (is_producer()) {
    shrink_registers<kProducerRegisters>();
    Pass::produce(schedule, inputs, arrays, maps, tile, pipeline, shared);
  } else {
    grow_registers<kConsumerRegisters>();
    Pass::consume(schedule, inputs, arrays, tile, pipeline, shared);
  }
}

template <template <typename, int> class Pass, typename Arrays>
cudaError_t launch(const Schedule& schedule, const Inputs& inputs, const Arrays& arrays,
                   std::initializer_list<Vectors> rows, std::initializer_list<Vectors> columns,
                   cudaStream_t stream) {
  const Plan& plan = schedule.plan;
  Maps maps = {};
  CUtensorMap* map = maps.rows;
  for (const Vectors& array : rows) {
    if (auto error = describe_array(*map++, plan, array, &AxisPlan::rows, &AxisPlan::log_tile))
      return error;
  }
  map = maps.columns;
  for (const Vectors& array : columns) {
    if (auto error = describe_array(*map++, plan, array, &AxisPlan::columns, &AxisPlan::log_box))
      return error;
  }
  dim3 blocks(1, rows.begin()->token_units / rows.begin()->head_units, plan.batch);
  for (const AxisPlan& axis : plan.axis) blocks.x *= tile_count(axis);

  const auto run = [&](auto pass) {
    using Chosen = decltype(pass);
    constexpr int kBytes = Chosen::Memory::kBytes;
    const auto kernel = box_kernel<Chosen, Arrays>;
    if (auto error =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes))
      return error;
    kernel<<<blocks, kThreads, kBytes, stream>>>(schedule, inputs, arrays, maps);
    return cudaGetLastError();
  };
  const auto run_with = [&](auto element) {
    using T = decltype(element);
    const int dim = 8 * inputs.query.head_units;
    return dim == 32 ? run(Pass<T, 32>{}) : dim == 64 ? run(Pass<T, 64>{}) : run(Pass<T, 128>{});
  };
  return inputs.element == Element::kFloat16 ? run_with(__half{}) : run_with(__nv_bfloat16{});
}

// The producers of the two passes whose columns are keys.
template <typename Memory>
__device__ __forceinline__ void produce_keys(const Schedule& schedule, const Inputs& inputs,
                                             const Maps& maps, const Tile& tile,
                                             const Memory& pipeline) {
  const int kv_head = blockIdx.y / (inputs.heads / inputs.kv_heads);
  pipeline.produce(schedule.plan, tile, maps, kv_head, 1, nullptr);
}

}  // namespace jax_na::neighborhood::box
