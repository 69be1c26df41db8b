// What every biased kernel for Hopper does around its pass.
#pragma once

#include "attention/biased/sm90/consumer.cuh"
#include "attention/biased/sm90/producer.cuh"

namespace jax_na::attention::biased::sm90 {

// What the producers give up goes to the consumers. By the number of those warpgroups:
constexpr int kProducerRegisters[] = {0, 0, 40, 32, 32};
constexpr int kConsumerRegisters[] = {0, 0, 232, 160, 112};

constexpr int kThreads = 128 * (1 + kGroups);

// A pass has the functions produce() and consume(), and the type Work, which is a Consumer.
template <typename Pass, typename Arrays>
__device__ __forceinline__ void run_pass(const Problem& problem, const Schedule& schedule,
                                         const Arrays& arrays, const Maps& maps) {
  extern __shared__ uint4 memory[];
  __shared__ Barriers barriers;
  Rings rings(schedule, memory, barriers);
  const int group = uniform(threadIdx.x / 128) - 1;
  if (group < 0) {
    shrink_registers<kProducerRegisters[kGroups]>();
    Producer<kDim> producer(problem, maps, rings, barriers);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x) {
      if (warp_index() < kFillers) {
        Pass::produce(producer, producer.share(job), arrays);
      } else if constexpr (kOwnArrays > 0) {
        producer.template load_own<kOwnArrays>(producer.share(job));
      }
    }
  } else {
    grow_registers<kConsumerRegisters[kGroups]>();
    if (group >= schedule.groups) return;
    typename Pass::Work work(problem, rings, group);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x)
      Pass::consume(work, Share(schedule, job, group), arrays);
  }
}

}  // namespace jax_na::attention::biased::sm90
