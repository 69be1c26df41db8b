// The XLA custom call targets that the module offers.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_na {

struct Handler {
  const char* name;
  XLA_FFI_Handler* function;
};

namespace neighborhood {
std::vector<Handler> cpu_handlers();
std::vector<Handler> patch_handlers();
std::vector<Handler> box_handlers();
}  // namespace neighborhood

namespace triangle {
std::vector<Handler> handlers();
}  // namespace triangle

namespace delta {
std::vector<Handler> handlers();
std::vector<Handler> filter_handlers();
}  // namespace delta

}  // namespace jax_na
