// The few functions of NVIDIA's driver that the launcher calls. They are found at run time, so the
// module builds without a CUDA toolkit and loads without a driver.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace jax_na::driver {

using Handle = void*;  // of a context, a stream, a module or a function

// The values of cuda.h.
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76, kMostSharedBytes = 97;  // of a device
constexpr int kStaticSharedBytes = 1, kMostDynamicSharedBytes = 8;                  // of a function
constexpr int kUint16 = 1, kNotInterleaved = 0, kPromote128Bytes = 2, kFillWithZeros = 0;
constexpr int kNoSwizzle = 0, kSwizzle64Bytes = 2, kSwizzle128Bytes = 3;

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

inline void* find(const char* symbol) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library ? dlsym(library, symbol) : nullptr;
  if (!function) throw std::runtime_error(std::string("NVIDIA's driver has no ") + symbol);
  return function;
}

// Calling it throws the driver's error, if there is one.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* symbol)
      : symbol_(symbol), function_(reinterpret_cast<int (*)(Arguments...)>(find(symbol))) {}

  int unchecked(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == 0) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(find("cuGetErrorString"))(status, &text);
    throw std::runtime_error(std::string(symbol_) + " failed: " + (text ? text : "unknown error"));
  }

 private:
  const char* symbol_;
  int (*function_)(Arguments...);
};

struct Api {
  Function<Handle, Handle*> stream_context{"cuStreamGetCtx"};
  Function<Handle> push_context{"cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Function<int*> current_device{"cuCtxGetDevice"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<Handle*, const void*> load_module{"cuModuleLoadData"};
  Function<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  Function<int*, int, Handle> function_attribute{"cuFuncGetAttribute"};
  Function<Handle, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Function<void*, unsigned char, size_t, Handle> fill{"cuMemsetD8Async"};
  Function<void*, const void*, size_t, Handle> copy{"cuMemcpyDtoDAsync_v2"};
  Function<TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
           const uint32_t*, int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
           void**, void**>
      launch{"cuLaunchKernel"};
};

inline const Api& api() {
  static const Api functions;
  return functions;
}

}  // namespace jax_na::driver
