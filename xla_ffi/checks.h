// Collects the first thing wrong with a handler's arguments, so that no kernel runs on them.
#pragma once

#include <cstdint>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_na {

class Checks {
 public:
  void require(bool holds, const char* complaint) {
    if (!holds && ok()) fault_ = complaint;
  }

  // Returns the buffer's data once its type, size and alignment are known to be right.
  template <typename T = void>
  T* array(const char* name, const xla::ffi::AnyBuffer& buffer, xla::ffi::DataType type,
           int64_t elements) {
    if (!ok()) return nullptr;
    const int64_t given = static_cast<int64_t>(buffer.element_count());
    if (buffer.element_type() != type) {
      fault_ = std::string(name) + " has the wrong dtype";
    } else if (given != elements) {
      fault_ = std::string(name) + " has " + std::to_string(given) + " elements, not " +
               std::to_string(elements);
    } else if (elements && reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16) {
      fault_ = std::string(name) + " is not aligned to 16 bytes";
    }
    return ok() && elements ? static_cast<T*>(buffer.untyped_data()) : nullptr;
  }

  // The same for an array that the caller may leave empty, which gives null.
  template <typename T = void>
  T* optional_array(const char* name, const xla::ffi::AnyBuffer& buffer, xla::ffi::DataType type,
                    int64_t elements) {
    return array<T>(name, buffer, type, buffer.element_count() ? elements : 0);
  }

  bool ok() const { return fault_.empty(); }
  xla::ffi::Error error() const { return xla::ffi::Error::InvalidArgument("jax_na: " + fault_); }

 private:
  std::string fault_;
};

}  // namespace jax_na
