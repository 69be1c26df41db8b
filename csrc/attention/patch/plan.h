// The plan that the patch kernels follow, and their launchers. docs/kernels.md defines the terms;
// jax_na/_attention/backends/cuda/patch/plan.py writes these records.
//
// Rows are queries and columns are keys, except in the key pass, where they swap. Every field that
// ends in `_at` is an offset into one array of 32-bit words.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "attention/params.h"
#include "attention/patch/variants.h"
#include "attention/unfused.h"

namespace jax_na::attention::patch {

constexpr int kAxes = 3;
constexpr int kMaxWarps = 16;
constexpr int kMaxJobLength = 128;
constexpr int kJobStateBytes = 3840;
constexpr int kMaxSlabExtent = 511;
constexpr int kMaxBuffers = 2;  // a third gains nothing, even with tensor copies
constexpr int kMaxCopiedExtent = 256, kRingStateBytes = 128;  // with tensor copies
// A warp copies so many tokens at a time; the list of a slab's tokens is padded to a multiple.
constexpr int kSlabTokensPerWarp = 16;
// With stencils, a block lists its slabs and its warps' visits to them in shared memory.
constexpr int kMaxListedSlabs = 30;
constexpr int kMaxListedVisits = 128;
// The query pass can give the gradients of so many additional keys, in 16-bit types.
constexpr int kFewAdditionalKeys = 8;

struct AxisPlan {
  int32_t log_patch;    // a patch has 2^log_patch rows
  int32_t patches;      // in a tile
  int32_t slab;         // columns
  int32_t row_step;     // tokens between neighbouring rows of a dilation group
  int32_t column_step;  // the same for columns
  int32_t rpb_step;     // change of the rpb index from one column to the next
  int32_t slot_step;    // the same for the slots
  int32_t period;       // tokens between a column and itself, once around the axis
  int32_t classes_at;   // TileClass[]
  int32_t shapes_at;    // [footprint extent]: this axis's term of the index into Plan::shapes_at
  int32_t kinds;        // distinct footprints, where there are stencils
  int32_t examples_at;  // (class, slab, patch)[kinds]
};

struct Plan {
  AxisPlan axis[kAxes];
  int32_t batch;          // of each copy
  int32_t heads;          // of queries
  int32_t rows, columns;  // tokens in one batch item
  int32_t kernel_dim;     // head size that the kernel is compiled for
  int32_t is_exact;       // float32 is multiplied in full, not as TF32
  Extras extras;
  int32_t seams_move;     // a circular axis has several slabs
  int32_t tensor_copies;  // Hopper's copy engine brings the slabs
  int32_t buffers;        // slabs in shared memory at once
  int32_t slab_tokens;
  int32_t slab_tokens_at;  // packed coordinates[slab_tokens, then padding]
  int32_t most_slabs;      // of any tile
  int32_t shapes_at;       // (first step, steps)[footprint shape]
  int32_t addresses_at;    // [step][lane]: two 16-bit ldmatrix offsets from the footprint's corner
  int32_t coordinates_at;  // [step][column]: its packed coordinates in the footprint
  int32_t entries_at;      // [step][column]: its term of the rpb index
  int32_t slots_at;        // the same for the slots
  int32_t most_steps;      // of any footprint
  int32_t stencils;        // for each head; 0 if biases are looked up instead
  int32_t cache_bytes;     // of shared memory, at its end, for the stencils that a job uses
  int32_t rpb_size;        // for each head; 0 without an rpb
  int32_t summed_steps;    // capacity of the rpb gradient's registers; 0 in other passes
  int32_t diagonals;       // most distinct column-minus-row offsets in a footprint
  int32_t takes_additional;  // the variant has code for additional keys
  int32_t additional_chunk;  // additional keys that are copied at a time; 0 without any
  int32_t additional_chunks;
  int32_t tiles;  // in one batch item
  int32_t jobs;
  int32_t jobs_at;          // Job[jobs]
  int32_t classes_of_copy;  // along the last axis, if each copy has its own; else 0
  int32_t words;
};

// Along one axis, the tiles whose rows have the same windows, counted from the start of the halo.
struct TileClass {
  int32_t rows;  // that lie in the grid
  int32_t halo;  // columns
  int32_t slabs;
  int32_t lead;           // first column minus first row
  int32_t before, until;  // the halo's columns outside this range wrap around
  int32_t tiles;
  int32_t tiles_at;    // (first row's token, first column's token)[tiles]
  int32_t windows_at;  // (first column, end)[row]
  int32_t spans_at;    // (first column, end)[patch]
  int32_t kinds_at;    // [slab][patch]: this axis's term of the stencil's index
};

// One block's work for one head: items first, first + stride, ... of [batch, *tiles of a class].
struct Job {
  int32_t tile_class[kAxes];
  int32_t first, stride, length;
  int32_t first_tile;  // the tiles of earlier classes, in one batch item
};

constexpr int kStencilFloatsPerStep = 16 * 16;

struct Schedule {
  Plan plan;
  const int32_t* words;
  float* stencils;  // workspace [heads of the rpb, plan.stencils, plan.most_steps, 16 x 16]
};

// The sources of these are compiled once for each value of JAX_NA_TENSOR_COPIES.
template <bool kTensorCopies>
cudaError_t launch_forward(const Schedule&, const Inputs&, const ForwardArrays&, cudaStream_t);
template <bool kTensorCopies>
cudaError_t launch_query_gradient(const Schedule&, const Inputs&, const QueryGradientArrays&,
                                  cudaStream_t);
template <bool kTensorCopies>
cudaError_t launch_query_and_rpb_gradient(const Schedule&, const Inputs&,
                                          const QueryGradientArrays&, const RpbGradientArrays&,
                                          cudaStream_t);
template <bool kTensorCopies>
cudaError_t launch_key_gradient(const Schedule&, const Inputs&, const KeyGradientArrays&,
                                cudaStream_t);
// With an rpb, the workspace of stencils has a second half for its tangent.
template <bool kTensorCopies>
cudaError_t launch_tangent(const Schedule&, const Inputs&, const TangentArrays&, cudaStream_t);
cudaError_t launch_unfused(const Schedule&, const Inputs&, Unfused, cudaStream_t);

}  // namespace jax_na::attention::patch
