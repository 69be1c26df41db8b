// The terms of a call's logits, as the CPU and CUDA kernels receive them. score.cuh and
// cpu/score.h do the arithmetic. The rpb is apart, because each family stages it in its own way.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_NA_EVERYWHERE __host__ __device__
#else
#define JAX_NA_EVERYWHERE
#endif

namespace jax_na::attention {

enum class SlotType { kBool, kFloat32, kElement };  // the last is the query's type

// The terms that are known while tracing. `Score.constants` in Python writes these words.
struct ScoreConstants {
  uint32_t least_kept;  // dropout keeps a pair whose hash is at least this
  float kept_factor;
  float soft_cap;  // 0 for none

  // Whether the product is only scaled before the bias is added. The quickest kernels need that.
  bool is_linear() const { return soft_cap == 0; }

  // The same as `dropout.keeps` in Python.
  JAX_NA_EVERYWHERE bool keeps(uint32_t query_seed, uint32_t key_code) const {
    uint32_t hash = (query_seed ^ key_code) * 0x21f0aaadu;
    hash = (hash ^ hash >> 15) * 0x735a2d97u;
    return hash >= least_kept;
  }
};

// Each array but `scale` may be null.
struct ScoreInputs : ScoreConstants {
  const float* scale;           // [copies]
  const float* sinks;           // [copies, heads]: one more logit for each query, with no value
  const uint32_t* key_codes;    // [key tokens]: zero hides the key, and other values seed dropout
  const uint32_t* query_seeds;  // [query tokens, heads], with dropout
  // A pair's entry of `slots` is its query's origin, plus along each axis the plan's slot_step
  // times the key's index in its dilation group minus the query's.
  const uint32_t* slot_origins;  // [query tokens, heads]
  void* slots;
  uint32_t slot_count;
  SlotType slot_type;
  uint32_t own_slot_bytes;  // the array's share for each query, to prefetch

  JAX_NA_EVERYWHERE bool depend_on_queries() const { return query_seeds || slots; }
};

}  // namespace jax_na::attention
