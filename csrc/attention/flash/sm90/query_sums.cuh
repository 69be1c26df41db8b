// Lets the key pass form dQ too, which saves the query pass's two dot products.
//
// Both warpgroups leave a stage's logit gradients in shared memory. They take turns to multiply
// those by the tile's keys, one stage later, so that neither waits for the other. Two warps of the
// producers then add the result to the box's sums in global memory. The tiles of a head do so in
// their order, which gives the same bits on every run.
#pragma once

#include "attention/flash/gather.cuh"

namespace jax_na::attention::flash {

constexpr int kGradientBytes = 2 * kTileRows * kColumns, kGradientSlots = 3;

struct QuerySumMemory {
  char gradients[kGradientSlots][kGradientBytes];
  BoxSums<kDim> sums;
  uint64_t of_gradients[kGradientSlots][2];  // full and vacant
  uint64_t of_sums[2][2];                    // the same for each warpgroup
  uint32_t ticket;
};

static_assert(!kFormsDq || sizeof(QuerySumMemory) <= kQuerySumBytes);

__device__ __forceinline__ QuerySumMemory& query_sums() {
  return *shared_at<QuerySumMemory, kLayout.query_sums_at()>();
}

__device__ __forceinline__ Cursor cursor_of_sums(uint32_t stage) {
  return Cursor(shared_address(query_sums().of_sums), stage % 2, stage / 2 % 2);
}

// Call this before a barrier for the block. A block takes the next tile that no other has, so it
// never waits for one that has not started.
__device__ __forceinline__ void prepare_query_sums(const QuerySums& global) {
  QuerySumMemory& own = query_sums();
  if (threadIdx.x > 0) return;
  own.ticket = atomicAdd(global.tickets, 1);
  for (auto& two : own.of_gradients) Cursor::initialize(two, 4, kWarps);
  for (auto& two : own.of_sums) Cursor::initialize(two, 1, 4);
}

// One producer warp calls this for each warpgroup, and adds its dQ to the sums in global memory.
__device__ __forceinline__ void add_query_sums(const Call& call, const Tile& tile, int warpgroup) {
  const QuerySums& global = call.schedule.query_sums;
  const uint32_t place = tile.first[2] / kTileRows;
  // Windows never move backwards, so a box that the tile before has missed is new.
  const int end_before = place ? tile.window(call, 2, 0, -1).y : 0;
  uint32_t stage = 0;
#pragma unroll 1
  for (Walk walk(call, tile);; walk.advance(), ++stage) {
    if (stage % 2 == warpgroup) {
      walk.visit([&](const Tile&, const Box& box) {
        if (lane_index() > 0) return;
        const uint32_t number =
            (tile.batch * call.inputs.heads + box.head) * global.boxes + box.corner[2] / kColumns;
        const bool adds = box.corner[2] < end_before;
        if (adds) wait_for_flag(global.next_tiles + number, place);
        cursor_of_sums(stage).wait_until_full();
        start_bulk_store(static_cast<BoxSums<kDim>*>(global.sums) + number,
                         shared_address(&query_sums().sums), sizeof(BoxSums<kDim>), adds);
        wait_until_stores_are_read();
        cursor_of_sums(stage + 1).vacant().arrive();
        set_flag_after_stores(global.next_tiles + number, place + 1);
      });
      __syncwarp();
    }
    if (walk.is_last()) return;
  }
}

// A consumer warp's part in forming dQ. Only the first attempt forms it, so that one must be right.
template <int kChannels>
class QueryProducts {
 public:
  // A key that is not finite would reach the queries that it is hidden from.
  __device__ __forceinline__ QueryProducts(uint32_t rows, int warp, bool is_first)
      : warp_(warp), is_first_(is_first) {
    Operand<Element, kChannels> keys;
    load_panels<kTileRows, kPitch>(keys, rows + warp / 4 * 64 * kPitch);
    if (!is_first || __builtin_expect(__all_sync(kAllLanes, is_finite(keys)), true)) return;
    const auto unit = [=](int array, int n) {
      const uint32_t tile = rows + tile_offset<kTileRows>(array);
      return unit_address<kTileRows>(tile, 16 * warp + lane_index(), n);
    };
    if (lane_index() < 16)
      quarantine<Element>(kDim, [&](int n) { return unit(kKey, n); }, unit(kValue, 0));
    publish_stores();
    __syncwarp();
    is_quarantined = true;
  }

  __device__ __forceinline__ void deposit(const Operand<Element, kWidth>& gradients) const {
    if (!is_first_) return;
    const Cursor cursor = cursor_of(stages_);
    const int row = 16 * warp_ + lane_index() % 16;
    const uint32_t own = shared_address(query_sums().gradients[cursor.slot()]) + row * kPanelPitch +
                         16 * (lane_index() / 16 ^ row % 8);
    cursor.wait_for_room();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) store_matrices(own ^ 32 * k, gradients.at[k]);
    publish_stores();
    cursor.full().arrive_for_warp();
  }

  // Call this once the stage's other products have finished.
  __device__ __forceinline__ void finish_stage() {
    if (stages_++ > 0) multiply(stages_ - 2);
  }

  __device__ __forceinline__ void finish_tile() const { multiply(stages_ - 1); }

  bool is_quarantined = false;  // some key of this warp, so its own gradients need another attempt

 private:
  __device__ __forceinline__ static Cursor cursor_of(uint32_t stage) {
    return Cursor(shared_address(query_sums().of_gradients), stage % kGradientSlots,
                  stage / kGradientSlots % 2);
  }

  __device__ __forceinline__ void multiply(uint32_t stage) const {
    if (!is_first_ || stage % 2 != warp_ / 4) return;
    QuerySumMemory& memory = query_sums();
    const Cursor cursor = cursor_of(stage);
    Sums<kChannels> d_query;
    Accumulator<8> totals;
    cursor.wait_until_full();
    start_transposed_sums<Element, kTileRows>(
        d_query, totals, shared_address(memory.gradients[cursor.slot()]), rows_in(0), ones());
    wait_for_products<0>();
    jax_na::pin(d_query), jax_na::pin(totals);
    cursor.release();
    if (stage > 0) cursor_of_sums(stage).vacant().wait((stage - 1) / 2 % 2);
    memory.sums.write(warp_ % 4, d_query, {totals.at[0][0], totals.at[0][2]});
    publish_stores();
    cursor_of_sums(stage).full().arrive_for_warp();
  }

  const int warp_;
  const bool is_first_;
  uint32_t stages_ = 0;
};

}  // namespace jax_na::attention::flash
