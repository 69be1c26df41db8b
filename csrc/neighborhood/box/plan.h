// The plan that the box kernels follow, and their launchers. docs/kernels.md defines the terms;
// jax_na/_neighborhood/box/plan.py writes it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "neighborhood/params.h"

namespace jax_na::neighborhood::box {

constexpr int kAxes = 3;
constexpr int kTileRows = 128;
constexpr int kKeysInBox = 128;    // forward, and in the query pass
constexpr int kQueriesInBox = 64;  // in the key pass, whose registers hold two gradients

// The copy engine's limits on the step between a box's tokens, and on the length that it spans.
constexpr int kMaxDilation = 8;
constexpr int kMaxSpan = 256;

struct AxisPlan {
  int32_t rows, columns;  // lengths
  int32_t dilation;
  int32_t log_tile, log_box;
  int32_t first_window;  // of this axis, in Schedule::windows
};

struct Plan {
  AxisPlan axis[kAxes];
  int32_t batch;
};

struct Schedule {
  Plan plan;
  const int2* windows;  // each row's first column and end in its dilation group, axis after axis
};

// Query, key and value have one head size, 32, 64 or 128, and there is no table.
cudaError_t launch_forward(const Schedule&, const Inputs&, const ForwardArrays&, cudaStream_t);
cudaError_t launch_query_gradient(const Schedule&, const Inputs&, const QueryGradientArrays&,
                                  cudaStream_t);
cudaError_t launch_key_gradient(const Schedule&, const Inputs&, const KeyGradientArrays&,
                                cudaStream_t);

}  // namespace jax_na::neighborhood::box
