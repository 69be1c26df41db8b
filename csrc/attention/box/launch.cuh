// Describes a call's arrays to the copy engine, and launches the kernel that fits its types.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "attention/box/masks.cuh"
#include "attention/box/pipeline.cuh"
#include "attention/box/turns.cuh"
#include "attention/score.cuh"
#include "common/launch.cuh"
#include "common/tensor_map.cuh"

namespace jax_na::attention::box {

inline int group_size(int length, int dilation, int group) {
  return (length - 1 - group) / dilation + 1;
}

// The launch's dilation groups of [batch, *grid, heads * dim], read in panels of one tile or one
// box. A step along the grid stays in the group; the channel's coordinate selects the group.
inline cudaError_t describe_array(CUtensorMap& map, const Schedule& schedule, const Vectors& array,
                                  int heads, int32_t AxisPlan::* length,
                                  int32_t AxisPlan::* extent) {
  cuuint64_t channels = 8ull * array.token_units;  // from one position to the next
  TensorShape shape = {{8ull * heads * array.head_units}, {}, {kPanelChannels, 1, 1, 1, 1}};
  auto& [sizes, strides, extents] = shape;
  for (int i = 1, a = kAxes - 1; a >= 0; ++i, --a) {
    const AxisPlan& axis = schedule.plan.axis[a];
    const Groups& groups = schedule.groups[a];
    sizes[0] += (groups.first + groups.count.by - 1) * channels;
    sizes[i] = group_size(axis.*length, axis.dilation, groups.first);
    strides[i - 1] = 2 * channels * axis.dilation;
    extents[i] = axis.*extent;
    channels *= axis.*length;
  }
  sizes[4] = schedule.plan.batch;
  strides[3] = 2 * channels;
  return describe_tensor(map, array.data, shape, CU_TENSOR_MAP_SWIZZLE_128B);
}

// A pass has the types `Memory`, its Pipeline, and `Shared`, the functions produce() and consume(),
// and kTurns, the most tiles for a block. With several, it has stage_count() and failed_turns().
template <typename Pass, typename Arrays>
__global__ __launch_bounds__(kThreads, 1) void box_kernel(const __grid_constant__ Schedule schedule,
                                                          const __grid_constant__ Inputs inputs,
                                                          const __grid_constant__ Arrays arrays,
                                                          const __grid_constant__ Maps maps) {
  extern __shared__ __align__(128) uint4 memory[];
  __shared__ typename Pass::Memory::Barriers barriers;
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  typename Pass::Memory pipeline(schedule, &shared + 1, barriers);
  const auto for_each_tile = [&](auto act) {
    Turns turns(schedule);
    if constexpr (Pass::kTurns == 1) {
      act(turns, Tile(schedule, blockIdx.x));
    } else {
      do {
        const Tile tile = turns.tile(schedule);
        act(turns, tile);
        pipeline.advance(Pass::stage_count(schedule, tile));
      } while (turns.advance([&](int taken) { return Pass::failed_turns(shared, taken); }));
    }
  };
  // Each warpgroup starts with 168 registers a thread; these move to where the accumulators are.
  if (is_producer()) {
    shrink_registers<Pass::kProducerRegisters>();
    for_each_tile([&](const Turns&, const Tile& tile) {
      if (threadIdx.x == 96) pipeline.load_rows(schedule.plan, tile, maps);
      __syncwarp();
      Pass::produce(schedule, inputs, arrays, maps, tile, pipeline, shared);
    });
  } else {
    grow_registers<(3 * 168 - Pass::kProducerRegisters) / 2>();
    write_words(schedule, shared.words);
    for_each_tile([&](const Turns& turns, const Tile& tile) {
      Pass::consume(schedule, inputs, arrays, turns, tile, pipeline, shared);
    });
  }
}

struct ArrayList {
  int heads;
  std::initializer_list<Vectors> arrays;
};

// The arrays that a pass reads through the copy engine.
struct Sources {
  ArrayList rows, columns;
  ArrayList additional;  // in the order of `columns`; none in the key pass
};

// Additional keys are a grid of their own, with one axis.
inline Schedule as_a_grid(int additional_keys, const Schedule& schedule) {
  Schedule line = {};
  for (int a = 0; a < kAxes; ++a) {
    line.plan.axis[a].columns = a == kAxes - 1 ? additional_keys : 1;
    line.plan.axis[a].piece = a == kAxes - 1 ? schedule.box_columns : 1;
    line.plan.axis[a].dilation = line.groups[a].count.by = 1;
  }
  line.plan.batch = schedule.plan.batch;
  return line;
}

inline cudaError_t describe_arrays(Maps& maps, const Schedule& schedule, const Inputs& inputs,
                                   const Sources& from) {
  const auto describe = [](const Schedule& grid, ArrayList list, CUtensorMap* map, int* channels,
                           auto... extents) {
    for (const Vectors& array : list.arrays) {
      if (channels) *channels++ = 8 * array.token_units;
      if (auto error = describe_array(*map++, grid, array, list.heads, extents...)) return error;
    }
    return cudaSuccess;
  };
  if (auto error = describe(schedule, from.rows, maps.rows, maps.row_channels, &AxisPlan::rows,
                            &AxisPlan::tile))
    return error;
  if (auto error = describe(schedule, from.columns, maps.columns, maps.column_channels,
                            &AxisPlan::columns, &AxisPlan::piece))
    return error;
  if (!inputs.additional.count) return cudaSuccess;
  return describe(as_a_grid(inputs.additional.count, schedule), from.additional, maps.additional,
                  nullptr, &AxisPlan::columns, &AxisPlan::piece);
}

template <typename Pass, typename Arrays>
cudaError_t launch_groups(Schedule schedule, const Inputs& inputs, const Arrays& arrays,
                          const Sources& from, cudaStream_t stream) {
  schedule.heads_together = Divisor::of(schedule.plan.heads_together);
  schedule.sets_of_heads = Divisor::of(from.rows.heads / schedule.plan.heads_together);
  uint32_t tiles = from.rows.heads * schedule.plan.batch;
  schedule.tile_rows = schedule.box_columns = 1;
  for (int a = 0; a < kAxes; ++a) {
    const AxisPlan& axis = schedule.plan.axis[a];
    schedule.tile[a] = Divisor::of(axis.tile), schedule.tile_rows *= axis.tile;
    schedule.box[a] = Divisor::of(axis.box), schedule.box_columns *= axis.box;
    tiles *= schedule.groups[a].tiles.by * schedule.groups[a].count.by;
  }
  schedule.additional_boxes =
      (inputs.additional.count + schedule.box_columns - 1) / schedule.box_columns;

  Maps maps = {};
  if (auto error = describe_arrays(maps, schedule, inputs, from)) return error;
  int device, processors;
  if (auto error = cudaGetDevice(&device)) return error;
  if (auto error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device))
    return error;
  const uint32_t blocks = deal_tiles(schedule, tiles, processors, Pass::kTurns);

  constexpr int kBytes = sizeof(typename Pass::Shared) + Pass::Memory::kBytes;
  return launch_kernel(box_kernel<Pass, Arrays>, blocks, kThreads, kBytes, stream, schedule, inputs,
                       arrays, maps);
}

// The copy engine must know where a group ends. So along an axis that the dilation does not
// divide, the longer and the shorter groups get a launch each.
template <typename Pass, typename... Rest>
cudaError_t launch_each_group_size(Schedule schedule, const Rest&... rest) {
  for (int part = 0; part < 1 << kAxes; ++part) {
    bool exists = true;
    for (int a = 0; a < kAxes; ++a) {
      const AxisPlan& axis = schedule.plan.axis[a];
      const int longer = std::max(axis.rows % axis.dilation, axis.columns % axis.dilation);
      const int first = part >> a & 1 ? longer : 0, end = part >> a & 1 ? axis.dilation : longer;
      exists &= end > first;
      if (!exists) break;
      const int rows = group_size(axis.rows, axis.dilation, first);
      schedule.groups[a] = {first, rows, Divisor::of(end - first),
                            Divisor::of((rows - 1) / axis.tile + 1)};
    }
    if (!exists) continue;
    if (auto error = launch_groups<Pass>(schedule, rest...)) return error;
  }
  return cudaSuccess;
}

template <template <typename, int, bool> class Pass, typename S, typename Arrays>
cudaError_t launch_with(const Schedule& schedule, const Inputs& inputs, const Arrays& arrays,
                        const Sources& from, cudaStream_t stream) {
  const auto run = [&](auto pass) {
    return launch_each_group_size<decltype(pass)>(schedule, inputs, arrays, from, stream);
  };
  const auto with_dim = [&](auto rpb) {
    constexpr bool kRpb = decltype(rpb)::value;
    const int dim = 8 * inputs.query.head_units;
    return dim == 32   ? run(Pass<S, 32, kRpb>{})
           : dim == 64 ? run(Pass<S, 64, kRpb>{})
                       : run(Pass<S, 128, kRpb>{});
  };
  return inputs.rpb ? with_dim(std::true_type{}) : with_dim(std::false_type{});
}

template <template <typename, int, bool> class Pass, typename Arrays>
cudaError_t launch(const Schedule& schedule, const Inputs& inputs, const Arrays& arrays,
                   const Sources& from, cudaStream_t stream) {
  using NonlinearScore = Score<__nv_bfloat16, Nonlinear::kAlways>;
  const auto run = inputs.element == Element::kFloat16 ? launch_with<Pass, Score<__half>, Arrays>
                   : inputs.score.is_linear() ? launch_with<Pass, Score<__nv_bfloat16>, Arrays>
                                              : launch_with<Pass, NonlinearScore, Arrays>;
  return run(schedule, inputs, arrays, from, stream);
}

}  // namespace jax_na::attention::box
