// What the handlers of all CUDA kernels check and report alike.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "checks.h"
#include "common/vectors.h"

namespace jax_na {

// The dtype that a call's vectors share.
class VectorType {
 public:
  VectorType() = default;

  VectorType(Checks& checks, const Array& query) : type_(query.element_type()) {
    checks.require(type_ == ffi::F16 || type_ == ffi::BF16 || type_ == ffi::F32,
                   "query is not float16, bfloat16 or float32");
  }

  Element element() const {
    if (type_ == ffi::F32) return Element::kFloat32;
    return type_ == ffi::F16 ? Element::kFloat16 : Element::kBfloat16;
  }

  int64_t per_unit() const { return type_ == ffi::F32 ? 4 : 8; }  // elements in 16 bytes

  Vectors read(Checks& checks, const char* name, const Array& array, int64_t tokens, int64_t heads,
               int64_t dim) const {
    checks.require(dim % 8 == 0, "a head size is not a multiple of 8");
    checks.require(tokens * heads <= INT32_MAX && tokens * heads * (dim / per_unit()) <= UINT32_MAX,
                   "an array has 2^31 vectors or 64 GiB");
    return {checks.array<uint4>(name, array, type_, tokens * heads * dim),
            static_cast<uint32_t>(heads * dim / per_unit()),
            static_cast<uint32_t>(dim / per_unit())};
  }

  // The remainder of attention's output, which the caller may leave empty.
  Vectors read_remainder(Checks& checks, const Array& array, int64_t tokens, int64_t heads,
                         int64_t dim) const {
    if (!array.element_count()) return {};
    checks.require(type_ != ffi::F32, "a float32 output has no remainder");
    return read(checks, "the remainder", array, tokens, heads, dim);
  }

 private:
  ffi::DataType type_ = ffi::F16;
};

inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// For a result that Python has aliased to an operand. XLA drops such an alias when it makes the
// result a slice of a loop's output, so the operand must then be copied.
inline cudaError_t copy_unless_aliased(const Array& result, const Array& operand,
                                       cudaStream_t stream) {
  if (result.untyped_data() == operand.untyped_data()) return cudaSuccess;
  return cudaMemcpyAsync(result.untyped_data(), operand.untyped_data(), result.size_bytes(),
                         cudaMemcpyDeviceToDevice, stream);
}

// Calls `launch`, which gives a cudaError_t, if the checks have passed.
template <typename Launch>
ffi::Error launch_if_ok(const Checks& checks, Launch launch) {
  if (!checks.ok()) return checks.error();
  const cudaError_t error = launch();
  if (!error) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jax_na: the kernel did not launch: ") +
                              cudaGetErrorString(error));
}

}  // namespace jax_na
