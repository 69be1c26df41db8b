// The CPU kernels in AVX2.
#ifdef __x86_64__
#include "attention/cpu/baseline.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define JAX_NA_VECTOR_WIDTH 8
#define JAX_NA_WORKER work_avx2
#include "attention/cpu/passes.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
