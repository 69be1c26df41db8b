// Collects the first thing wrong with a handler's arguments, so that no kernel runs on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_na {

namespace ffi = xla::ffi;
using Array = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Words = ffi::Span<const int32_t>;

class Checks {
 public:
  void require(bool holds, const char* complaint) {
    if (!holds && ok()) fault_ = complaint;
  }

  // Returns the buffer's data once its type, size and alignment are known to be right.
  template <typename T = void>
  T* array(const char* name, const Array& buffer, ffi::DataType type, int64_t elements) {
    if (!ok()) return nullptr;
    const int64_t given = static_cast<int64_t>(buffer.element_count());
    if (buffer.element_type() != type) {
      fault_ = std::string(name) + " has the wrong dtype";
    } else if (given != elements) {
      fault_ = std::string(name) + " has " + std::to_string(given) + " elements, not " +
               std::to_string(elements);
    } else if (elements && reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kAlignment) {
      fault_ = std::string(name) + " is not aligned to " + std::to_string(kAlignment) + " bytes";
    }
    return ok() && elements ? static_cast<T*>(buffer.untyped_data()) : nullptr;
  }

  // Like array(), for one that the caller may leave empty, which gives null.
  template <typename T = void>
  T* optional_array(const char* name, const Array& buffer, ffi::DataType type, int64_t elements) {
    return buffer.element_count() ? array<T>(name, buffer, type, elements) : nullptr;
  }

  // Fills a struct from the words of an attribute.
  template <typename Record>
  bool record(Words words, Record& to) {
    require(words.size() * sizeof(int32_t) == sizeof to,
            "the plan is from another version; reinstall jax_na");
    if (ok()) std::memcpy(&to, words.begin(), sizeof to);
    return ok();
  }

  bool ok() const { return fault_.empty(); }
  ffi::Error error() const { return ffi::Error::InvalidArgument("jax_na: " + fault_); }

 private:
  static constexpr int kAlignment = alignof(float);

  std::string fault_;
};

}  // namespace jax_na
