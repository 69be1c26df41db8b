// The CPU kernels in vectors of four floats, which SSE2 and NEON both have.
#define JAX_NA_VECTOR_WIDTH 4
#define JAX_NA_WORKER work_portable
#include "attention/cpu/passes.h"
