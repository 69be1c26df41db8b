// jax_na._native: hands the FFI handlers to Python, which registers them.
#include <nanobind/nanobind.h>

#include "attention/cpu/plan.h"
#include "handlers.h"

namespace nb = nanobind;
namespace cpu = jax_na::attention::cpu;

namespace {

nb::dict capsules(const std::vector<jax_na::Handler>& handlers) {
  nb::dict by_name;
  for (const jax_na::Handler& handler : handlers)
    by_name[handler.name] = nb::capsule(reinterpret_cast<void*>(handler.function));
  return by_name;
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAX_NA_JAXLIB_VERSION;
  module.attr("cpu_instructions") = static_cast<int>(cpu::widest_instructions());
  module.def("cpu_handlers", [] { return capsules(cpu::handlers()); }, "By custom call target.");
  module.def("launcher", [] { return capsules(jax_na::launcher::stages()); }, "By XLA's stage.");
}
