// jax_na._native: hands the FFI handlers to Python, which registers them.
#include <nanobind/nanobind.h>

#include <initializer_list>
#include <stdexcept>

#ifdef JAX_NA_CUDA_TARGETS
#include <cuda_runtime_api.h>
#endif

#include "attention/cpu/plan.h"
#include "attention/patch/variants.h"
#include "handlers.h"

namespace nb = nanobind;
namespace attention = jax_na::attention;

namespace {

nb::dict capsules(std::initializer_list<std::vector<jax_na::Handler>> lists) {
  nb::dict by_name;
  for (const auto& handlers : lists) {
    for (const jax_na::Handler& handler : handlers) {
      by_name[handler.name] = nb::capsule(reinterpret_cast<void*>(handler.function));
    }
  }
  return by_name;
}

bool has_patch_variant(int arithmetic, int dim, bool stencils, int extras, bool additional,
                       bool tensor_copies) {
  using namespace attention::patch;
  return is_compiled(Arithmetic{arithmetic}, dim, stencils, Extras{extras}, additional,
                     tensor_copies);
}

#ifdef JAX_NA_CUDA_TARGETS
nb::dict cuda_handlers() {
  return capsules({attention::patch::handlers(),
#ifdef JAX_NA_WITH_SM90
                   attention::box::handlers(),
#endif
                   attention::biased::handlers(), jax_na::delta::handlers(),
                   jax_na::delta::filter_handlers()});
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

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}
#endif

}  // namespace

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAX_NA_JAXLIB_VERSION;
  module.attr("cpu_instructions") = static_cast<int>(attention::cpu::widest_instructions());
  module.def("cpu_handlers", [] { return capsules({attention::cpu::handlers()}); });
  module.def("has_patch_variant", has_patch_variant, "Whether a CUDA build has this variant.");
#ifdef JAX_NA_CUDA_TARGETS
  module.attr("cuda_version") = CUDART_VERSION;
  module.attr("cuda_targets") = JAX_NA_CUDA_TARGETS;
  module.def("cuda_handlers", cuda_handlers, "Capsules by custom call target.");
  module.def("driver_version", driver_version, "The newest CUDA that the driver knows, or 0.");
  module.def("describe_card", describe_card,
             "Major and minor capability, multiprocessors, and shared bytes for one block.");
#else
  module.attr("cuda_version") = 0;
  module.attr("why_no_cuda") = JAX_NA_WHY_NO_CUDA;
#endif
}
