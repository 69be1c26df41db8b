// Picks the kernels that this processor can run.
#include "attention/cpu/plan.h"

namespace jax_na::attention::cpu {

Worker work_portable, work_avx2, work_avx512;

Instructions widest_instructions() {
#ifdef __x86_64__
  // Every processor with these two has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? Instructions::kAvx512 : Instructions::kAvx2;
  }
#endif
  return Instructions::kPortable;
}

Worker* worker_for([[maybe_unused]] Instructions instructions) {
#ifdef __x86_64__
  if (instructions == Instructions::kAvx512) return work_avx512;
  if (instructions == Instructions::kAvx2) return work_avx2;
#endif
  return work_portable;
}

void add_up_rpb_gradient(const Call& call) {
  const int64_t size = call.rpb_size();
  for (int64_t head = 0; head < int64_t{call.copies} * call.query.heads; ++head) {
    const float* parts = call.partial_d_rpb + head * call.plan.jobs * size;
    for (int64_t entry = 0; entry < size; ++entry) {
      double sum = 0;
      for (int job = 0; job < call.plan.jobs; ++job) sum += parts[job * size + entry];
      call.d_rpb[head * size + entry] = static_cast<float>(sum);
    }
  }
}

}  // namespace jax_na::attention::cpu
