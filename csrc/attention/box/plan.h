// The plan that the box kernels follow, and their launchers. docs/kernels.md defines the terms;
// jax_na/_attention/backends/cuda/box/plan.py writes it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "attention/params.h"
#include "common/divisor.h"

namespace jax_na::attention::box {

constexpr int kAxes = 3;
// Tiles and boxes may have fewer tokens than these, except with an rpb or a circular axis.
constexpr int kTileRows = 128;
constexpr int kKeysInBox = 128;    // wherever rows are queries
constexpr int kQueriesInBox = 64;  // in the key pass, whose registers hold two gradients

constexpr int kMaxShifts = 64;
constexpr int kNoBlock = kTileRows / 8 * kQueriesInBox / 8;

struct AxisPlan {
  int32_t rows, columns;  // lengths
  int32_t dilation;
  int32_t period;        // columns of a dilation group on a circular axis; else more than there are
  int32_t tile, box;     // extents
  int32_t piece;         // of a box; only its outermost axis may be halved
  int32_t first_window;  // of this axis, in Schedule::windows
};

// In the terms of rpb.cuh. A warp's upper line of rows has the shift warp_shift + run_shift + i
// against line i of a run of four lines of columns, and its lower line has one more.
struct alignas(8) RpbPlan {
  uint8_t blocks[kMaxShifts][8];  // in the key pass: those with each shift, then kNoBlock
  int32_t entry[kMaxShifts];      // each shift's term of the rpb index
  int32_t warp_shift[kTileRows / 16];
  int32_t run_shift[kKeysInBox / 32];
  int32_t shifts;
  int32_t step[kAxes];  // change of the rpb index from one column to the next
  int32_t origin;       // rpb index of the first row and the first column
  int32_t size;         // for each head; 0 without an rpb
};

struct Plan {
  RpbPlan rpb;
  AxisPlan axis[kAxes];
  int32_t batch, batch_of_copy;
  int32_t pieces;  // of a box: 1 or 2
  // Neighbouring tiles are those of so many heads in turn. With the last axis reversed if need
  // be, that leaves the short tiles of a causal band for the end of the launch.
  int32_t heads_together, is_reversed;
  int32_t single_rounds;  // at least so many rounds at the end have blocks of one tile
};

// The dilation groups that one launch covers along an axis. They are all of one size.
struct Groups {
  int32_t first, rows;
  Divisor count, tiles;  // the tiles of each
};

struct Schedule {
  Plan plan;
  const int2* windows;  // each row's first column and end in its dilation group, axis after axis
  Ranges ranges;        // if there are any, they replace the last axis's windows
  // The launcher sets the rest.
  Groups groups[kAxes];
  Divisor tile[kAxes], box[kAxes], heads_together, sets_of_heads;
  int32_t tile_rows, box_columns, additional_boxes;
  Divisor processors;           // that many blocks take neighbouring tiles
  uint32_t long_blocks, turns;  // the first blocks take that many tiles each, and the others one
};

// Query, key and value have one head size, 32, 64 or 128, and the rpb is in base 2. Of ScoreInputs
// these take the key mask.
cudaError_t launch_forward(const Schedule&, const Inputs&, const ForwardArrays&, cudaStream_t);
cudaError_t launch_query_gradient(const Schedule&, const Inputs&, const QueryGradientArrays&,
                                  cudaStream_t);
// The tangent of the rpb is not in base 2.
cudaError_t launch_tangent(const Schedule&, const Inputs&, const TangentArrays&, cudaStream_t);
// Also gives the rpb's gradient, unless its arrays are null.
cudaError_t launch_key_gradient(const Schedule&, const Inputs&, const KeyGradientArrays&,
                                const RpbGradientArrays&, cudaStream_t);

}  // namespace jax_na::attention::box
