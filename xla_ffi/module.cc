// jax_na._native: hands the FFI handlers to Python, which registers them.
#include <nanobind/nanobind.h>

#ifdef JAX_NA_WITH_CUDA
#include <cuda_runtime_api.h>

#include <stdexcept>

#include "handlers.h"
#endif

namespace nb = nanobind;

#ifdef JAX_NA_WITH_CUDA
namespace {

nb::dict cuda_handlers() {
  nb::dict capsules;
  for (const auto& handlers :
       {jax_na::neighborhood::patch_handlers(), jax_na::neighborhood::box_handlers()}) {
    for (const jax_na::Handler& handler : handlers) {
      capsules[handler.name] = nb::capsule(reinterpret_cast<void*>(handler.function));
    }
  }
  return capsules;
}

nb::tuple describe_card(int ordinal) {
  const auto read = [ordinal](cudaDeviceAttr attribute) {
    int value;
    if (const cudaError_t error = cudaDeviceGetAttribute(&value, attribute, ordinal)) {
      cudaGetLastError();  // or the next launch would report it as its own
      throw std::runtime_error(cudaGetErrorString(error));
    }
    return value;
  };
  return nb::make_tuple(
      read(cudaDevAttrComputeCapabilityMajor), read(cudaDevAttrComputeCapabilityMinor),
      read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

}  // namespace
#endif

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAX_NA_JAXLIB_VERSION;
#ifdef JAX_NA_WITH_CUDA
  module.attr("cuda_version") = CUDART_VERSION;
  module.def("cuda_handlers", cuda_handlers, "Capsules by custom call target.");
  module.def("describe_card", describe_card,
             "Major and minor capability, multiprocessors, and shared bytes for one block.");
#else
  module.attr("cuda_version") = 0;
#endif
}
