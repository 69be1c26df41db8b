// The XLA custom call targets that the module offers.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_na {

struct Handler {
  const char* name;
  XLA_FFI_Handler* function;
};

std::vector<Handler> neighborhood_cuda_handlers();

}  // namespace jax_na
