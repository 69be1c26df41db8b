// Which pairs dropout keeps. The CPU and CUDA kernels share this rule.
#pragma once

#include <cstdint>

namespace jax_na::attention {

// The same as `dropout.keeps` in Python.
#ifdef __CUDACC__
__device__
#endif
    inline bool keeps(uint32_t query_seed, uint32_t key_code, uint32_t least_kept) {
  uint32_t hash = (query_seed ^ key_code) * 0x21f0aaadu;
  hash = (hash ^ hash >> 15) * 0x735a2d97u;
  return hash >= least_kept;
}

}  // namespace jax_na::attention
