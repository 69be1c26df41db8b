// The XLA custom call targets that the module offers.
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

namespace attention::patch {
std::vector<Handler> handlers();
}

namespace attention::box {
std::vector<Handler> handlers();
}

namespace attention::biased {
std::vector<Handler> handlers();
}

namespace delta {
std::vector<Handler> handlers();
std::vector<Handler> filter_handlers();
}  // namespace delta

}  // namespace jax_na
