// The kernel that all passes share, and the description of a call's arrays to the copy engine.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "attention/biased/sm90/consumer.cuh"
#include "attention/biased/sm90/producer.cuh"
#include "common/launch.cuh"
#include "common/tensor_map.cuh"

namespace jax_na::attention::biased::sm90 {

// What the producers give up goes to the consumers. By the number of those warpgroups:
constexpr int kProducerRegisters[] = {0, 0, 40, 32, 32};
constexpr int kConsumerRegisters[] = {0, 0, 232, 160, 112};

// A pass has the functions produce() and consume(), the type Work, which is a Consumer, and these:
// kGroups, the most warpgroups of consumers, and kOwnArrays, which is 0 in the bias pass.
template <typename Pass, int kDim, typename Arrays>
__global__ __launch_bounds__(128 * (1 + Pass::kGroups),
                             1) void biased_kernel(const __grid_constant__ Problem problem,
                                                   const __grid_constant__ Schedule schedule,
                                                   const __grid_constant__ Arrays arrays,
                                                   const __grid_constant__ Maps maps) {
  extern __shared__ uint4 memory[];
  __shared__ Barriers barriers;
  Rings rings(schedule, memory, barriers);
  const int group = uniform(threadIdx.x / 128) - 1;
  if (group < 0) {
    shrink_registers<kProducerRegisters[Pass::kGroups]>();
    Producer<kDim> producer(problem, maps, rings, barriers);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x) {
      if (warp_index() < kFillers) {
        Pass::produce(producer, producer.share(job), arrays);
      } else if constexpr (Pass::kOwnArrays > 0) {
        producer.template load_own<Pass::kOwnArrays>(producer.share(job));
      }
    }
  } else {
    grow_registers<kConsumerRegisters[Pass::kGroups]>();
    if (group >= schedule.groups()) return;
    typename Pass::Work work(problem, rings, group);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < schedule.jobs; job += gridDim.x)
      Pass::consume(work, Share(schedule, job, group), arrays);
  }
}

// The arrays that a pass reads, and what its jobs cover.
struct Sources {
  bool owns_keys;
  std::initializer_list<Vectors> own, others;
  int heads, tiles, query_tiles, rows;
};

inline Sources over_keys(const Problem& p, const std::initializer_list<Vectors>& own,
                         const std::initializer_list<Vectors>& others) {
  return {false, own, others, p.queries.heads, p.queries.tiles(), 1, p.rows};
}

inline cudaError_t describe_vectors(CUtensorMap* to, std::initializer_list<Vectors> arrays,
                                    const Problem& problem, const Side& side, int pitch) {
  for (const Vectors& array : arrays) {
    const cuuint64_t tokens = side.tokens, rows = problem.items * problem.rows;
    const cuuint64_t token_bytes = 16ull * array.token_units;
    const TensorShape shape = {
        {8ull * array.head_units, cuuint64_t(side.heads), tokens, rows, 1},
        {16ull * array.head_units, token_bytes, token_bytes * tokens, token_bytes * tokens * rows},
        {cuuint32_t(pitch / 2), 1, kTileTokens, 1, 1}};
    const auto swizzle =
        pitch == kPanelPitch ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
    if (auto error = describe_tensor(*to++, array.data, shape, swizzle)) return error;
  }
  return cudaSuccess;
}

inline cudaError_t describe_bias(CUtensorMap& to, const Problem& problem, int pitch) {
  const bool is_wide = problem.has_float32_bias;
  const cuuint64_t line = bias_pitch(problem.keys) * (is_wide ? 4ull : 2ull);
  const cuuint64_t queries = bias_tokens(problem.queries), plane = line * queries;
  const cuuint64_t heads = problem.bias_heads, items = problem.items;
  const TensorShape shape = {{line / 2, queries, heads, items, 1},
                             {line, plane, plane * heads, plane * heads * items},
                             {cuuint32_t(pitch / 2), kTileTokens, 1, 1, 1}};
  return describe_tensor(to, const_cast<void*>(problem.bias), shape,
                         is_wide ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B);
}

template <typename Pass, int kDim, typename Arrays>
cudaError_t launch_variant(const Problem& problem, const Plan& plan, const Arrays& arrays,
                           const Sources& from, cudaStream_t stream) {
  if (plan.across * plan.rows > Pass::kGroups || from.heads % plan.heads_together)
    return cudaErrorInvalidConfiguration;
  Schedule schedule = {plan,
                       Divisor::of(plan.heads_together),
                       Divisor::of((from.tiles - 1) / plan.across + 1),
                       Divisor::of(from.query_tiles),
                       Divisor::of((from.rows - 1) / plan.rows + 1),
                       Divisor::of(from.heads / plan.heads_together)};
  const int64_t jobs = int64_t{problem.items} * from.heads * schedule.tile_runs.by *
                       from.query_tiles * schedule.row_runs.by;
  if (jobs > INT32_MAX) return cudaErrorInvalidConfiguration;
  schedule.jobs = jobs;
  schedule.of_across = Divisor::of(plan.across);

  // `_shared_bytes` in Python agrees with this.
  const int wide_pitch = from.owns_keys ? kWideBiasPitch<true> : kWideBiasPitch<false>;
  const int pitch = problem.has_float32_bias ? 4 * wide_pitch : kPanelPitch;
  schedule.bias_bytes = kTileTokens * pitch;
  schedule.own_bytes = schedule.groups() * Pass::kOwnArrays * kTileBytes<kDim>;
  schedule.stage_bytes = kHeaderBytes + 2 * plan.rows * kTileBytes<kDim> +
                         (Pass::kOwnArrays ? plan.across * schedule.bias_bytes
                                           : 2 * schedule.groups() * kTileBytes<kDim>);
  const int bytes =
      plan.own_stages * schedule.own_bytes + plan.stages * schedule.stage_bytes + kAlignment;

  Maps maps = {};
  const Side &own = from.owns_keys ? problem.keys : problem.queries,
             &others = from.owns_keys ? problem.queries : problem.keys;
  if (auto error = describe_vectors(maps.own, from.own, problem, own, kLeastPitch<kDim>))
    return error;
  if (auto error = describe_vectors(maps.others, from.others, problem, others, kLeastPitch<kDim>))
    return error;
  if (auto error = describe_bias(maps.bias, problem, pitch)) return error;
  return launch_kernel(biased_kernel<Pass, kDim, Arrays>, std::min<int>(plan.blocks, jobs),
                       128 * (1 + Pass::kGroups), bytes, stream, problem, schedule, arrays, maps);
}

template <template <typename, int> class Pass, typename T, typename Arrays>
cudaError_t launch_for_type(const Problem& problem, const Plan& plan, const Arrays& arrays,
                            const Sources& from, cudaStream_t stream) {
  const int dim = 8 * std::max(problem.query.head_units, problem.value.head_units);
  const auto run = dim <= 32   ? launch_variant<Pass<T, 32>, 32, Arrays>
                   : dim <= 64 ? launch_variant<Pass<T, 64>, 64, Arrays>
                               : launch_variant<Pass<T, 128>, 128, Arrays>;
  return run(problem, plan, arrays, from, stream);
}

template <template <typename, int> class Pass, typename Arrays>
cudaError_t launch_pass(const Problem& problem, const Plan& plan, const Arrays& arrays,
                        const Sources& from, cudaStream_t stream) {
  const auto run = problem.element == Element::kFloat16
                       ? launch_for_type<Pass, __half, Arrays>
                       : launch_for_type<Pass, __nv_bfloat16, Arrays>;
  return run(problem, plan, arrays, from, stream);
}

}  // namespace jax_na::attention::biased::sm90
