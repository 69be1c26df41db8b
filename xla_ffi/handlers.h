// The FFI handlers that the module offers.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_na {

struct Handler {
  const char* name;
  XLA_FFI_Handler* function;
};

namespace attention::cpu {
std::vector<Handler> handlers();
}

namespace launcher {
std::vector<Handler> stages();
}

}  // namespace jax_na
