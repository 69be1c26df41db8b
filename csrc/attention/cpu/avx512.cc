// The CPU kernels in AVX-512.
#ifdef __x86_64__
#include "attention/cpu/baseline.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

#define JAX_NA_VECTOR_WIDTH 16
#define JAX_NA_WORKER work_avx512
#include "attention/cpu/passes.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
