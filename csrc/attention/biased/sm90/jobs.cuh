// How a launch is cut into jobs. Each block takes every gridDim.x-th of them in turn.
#pragma once

#include "attention/biased/pairs.cuh"

namespace jax_na::attention::biased::sm90 {

// One warpgroup's share of a job. Its tile and its row may lie past the last.
struct Share {
  int across, down;  // its place in the block
  int item, head, tile, row;
  int query_tile;  // in the bias pass

  __device__ __forceinline__ Share(const Schedule& schedule, uint32_t job, uint32_t group) {
    across = divide(group, schedule.of_across), down = group;
    head = divide(job, schedule.near_heads);
    uint32_t run = divide(job, schedule.tile_runs);
    query_tile = divide(job, schedule.query_tiles);
    const uint32_t row_run = divide(job, schedule.row_runs);
    head += divide(job, schedule.head_sets) * schedule.heads_together;
    item = job;
    // Under a causal mask tiles differ in their work, so a block must not always get the same one.
    run += row_run + item;
    tile = divide(run, schedule.tile_runs) * schedule.across + across;
    row = row_run * schedule.rows + down;
  }

  __device__ __forceinline__ bool exists(const Problem& problem, const Side& own) const {
    return row < problem.rows && tile < own.tiles;
  }

  // Counted over the items. Rows past the last repeat it.
  __device__ __forceinline__ uint32_t whole_row(const Problem& problem) const {
    return item * problem.rows + min(row, problem.rows - 1);
  }

  // Of a consumer's lane.
  __device__ __forceinline__ RowTokens tokens(const Problem& problem, const Side& own) const {
    const uint32_t upper = own_token(tile), first = whole_row(problem) * own.tokens + upper;
    const uint32_t end = row < problem.rows ? own.tokens : 0;
    return {{first, first + 8}, {upper < end, upper + 8 < end}};
  }

  // The upper of the two that a consumer's lane has in a tile.
  __device__ __forceinline__ static int own_token(int tile) {
    return tile * kTileTokens + warp_index() % 4 * 16 + lane_index() / 4;
  }
};

}  // namespace jax_na::attention::biased::sm90
