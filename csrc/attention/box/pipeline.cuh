// Shared memory of a box kernel: its tile's rows, and a ring of boxes that producers keep full.
#pragma once

#include "attention/box/geometry.cuh"

namespace jax_na::attention::box {

// A head that ends within a panel brings the next one's channels along. Dot products stop before
// those, and the sums over them are not used.
template <int kDim>
constexpr int kPanelWidth = (kDim + kPanelChannels - 1) / kPanelChannels * kPanelChannels;

// Where a box comes from. Each of the first `pieces` lanes copies the piece at its own `corner`.
struct BoxSource {
  const TensorMap& map;
  int channel;
  int3 corner;
  int pieces, batch;
};

// `corner` is from own_piece().
template <int kDim>
__device__ __forceinline__ BoxSource on_the_grid(const Plan& plan, const Tile& tile,
                                                 const Maps& maps, int array, int head,
                                                 int3 corner) {
  const int channel = tile.group_token(plan, &AxisPlan::columns) * maps.column_channels[array];
  return {maps.columns[array], channel + head * kDim, corner, plan.pieces, int(tile.batch)};
}

// A stage holds one box of both column arrays, each with barriers of its own. Producer warp s
// fills stage s. With `kExtras` it adds data of its own to the first array's box. Boxes
// are counted from the present tile's first, and the ring goes on from one tile to the next.
template <int kDim, int kRowArrays, int kColumns, int kStages, bool kExtras>
class Pipeline {
  static constexpr int kTokenBytes = 2 * kPanelWidth<kDim>, kPanels = kTokenBytes / kPanelPitch;
  static constexpr int kRowBytes = kTileRows * kTokenBytes, kBoxBytes = kColumns * kTokenBytes;
  static constexpr int kAlignment = 1024;  // of the swizzle

 public:
  static constexpr int kBytes = kRowArrays * kRowBytes + 2 * kStages * kBoxBytes + kAlignment;
  using Barriers = uint64_t[2 + 5 * kStages];

  // The whole block constructs this together.
  __device__ __forceinline__ Pipeline(const Schedule& schedule, const void* memory,
                                      Barriers& barriers)
      : schedule_(schedule),
        memory_(uniform((shared_address(memory) + kAlignment - 1) / kAlignment * kAlignment)),
        barriers_(uniform(shared_address(barriers))),
        group_(consumer_group()) {
    if (threadIdx.x == 0) {
      rows_full().initialize(1);
      rows_vacant().initialize(kConsumers / 32);
      for (int i = 0; i < 2 * kStages; ++i) {
        full(i / 2, i % 2).initialize(1 + (kExtras && i % 2 == 0));
        vacant(i / 2, i % 2).initialize(kExtras ? kConsumers / 32 : 2);
      }
      for (int stage = 0; stage < kStages; ++stage) drained(stage).initialize(1);
    }
    erase_spare<kTileRows, kRowArrays>(memory_, schedule.tile_rows);
    erase_spare<kColumns, 2 * kStages>(box(0, 0), schedule.box_columns);
    publish_stores();
    __syncthreads();
  }

  // For every thread, after a tile.
  __device__ __forceinline__ void advance(int boxes) { earlier_ += boxes, tile_parity_ ^= 1; }

  // Of the boxes that this producer warp fills.
  __device__ __forceinline__ int first_own_box() const {
    return (warp_index() - earlier_) % kStages;
  }

  // For one thread of the producers.
  __device__ __forceinline__ void load_rows(const Plan& plan, const Tile& tile,
                                            const Maps& maps) const {
    rows_vacant().wait(tile_parity_ ^ 1);
    rows_full().arrive_expecting(kRowArrays * kTokenBytes * schedule_.tile_rows);
    const int token = tile.group_token(plan, &AxisPlan::rows);
    for (int array = 0; array < kRowArrays; ++array) {
      copy<kTileRows>(memory_ + array * kRowBytes, maps.rows[array], rows_full(),
                      token * maps.row_channels[array] + tile.head * kDim,
                      make_int3(tile.first[2], tile.first[1], tile.first[0]), tile.batch);
    }
  }

  // For a producer warp: until the consumers have released the box that came before box n.
  __device__ __forceinline__ void wait_for_room(int n, int array) const {
    if (lane_index() == 0) vacant(stage_of(n), array).wait(parity(n) ^ 1);
    __syncwarp();
  }

  // Once there is room.
  __device__ __forceinline__ void load_box(int n, int array, const BoxSource& from) const {
    start_copy(full(stage_of(n), array), box(n, array), from);
  }

  // The same, but with zeros in own_column(t) wherever bit t of `hidden` is set. The copy passes
  // through the barrier that only the key pass needs for draining.
  __device__ __forceinline__ void load_box_in_part(int n, int array, const BoxSource& from,
                                                   uint32_t hidden) {
    const Barrier arrived = drained(stage_of(n));
    start_copy(arrived, box(n, array), from);
    arrived.wait(copies_in_part_++ % 2);
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
      if (hidden >> t & 1) erase<kColumns, 1>(box(n, array), own_column(t), lane_index());
    }
    publish_stores();
    __syncwarp();
    if (lane_index() == 0) full(stage_of(n), array).arrive();
  }

  // Makes the warp's stores and asynchronous copies so far a part of box n.
  __device__ __forceinline__ void finish_extras(int n) const {
    full(stage_of(n), 0).expect_copies();
    __syncwarp();
    if (lane_index() == 0) full(stage_of(n), 0).arrive();
  }

  // The warp has read what the consumers left in the stage before box n.
  __device__ __forceinline__ void finish_draining(int n) const {
    __syncwarp();
    if (lane_index() == 0) drained(stage_of(n)).arrive();
  }

  // The rest is for the consumers. This warpgroup's rows of one array:
  __device__ __forceinline__ uint32_t rows(int array) const {
    return memory_ + array * kRowBytes + group_ * 64 * kPanelPitch;
  }

  __device__ __forceinline__ void wait_for_rows() const { rows_full().wait(tile_parity_); }

  // Once this warp's loads and products that read them have finished.
  __device__ __forceinline__ void release_rows() const {
    __syncwarp();
    if (lane_index() == 0) rows_vacant().arrive();
  }

  // A quad of lanes zeroes its row in the given half, of every array.
  __device__ __forceinline__ void erase_row(int half) const {
    const int row = warp_index() % 4 * 16 + lane_index() / 4 + 8 * half;
#pragma unroll
    for (int array = 0; array < kRowArrays; ++array)
      erase<kTileRows, 4>(rows(array), row, lane_index());
  }

  __device__ __forceinline__ uint32_t box(int n, int array) const {
    return memory_ + kRowArrays * kRowBytes + (2 * stage_of(n) + array) * kBoxBytes;
  }

  __device__ __forceinline__ uint32_t wait_for_box(int n, int array) const {
    full(stage_of(n), array).wait(parity(n));
    return box(n, array);
  }

  __device__ __forceinline__ void wait_until_drained(int n) const {
    drained(stage_of(n)).wait(parity(n));
  }

  // After the warpgroup's products that read the box have finished. Each warp answers for its own
  // use of the extras.
  __device__ __forceinline__ void release(int n, int array) const {
    if (kExtras) __syncwarp();
    if (keeps_count_) vacant(stage_of(n), array).arrive();
  }

  // For a warpgroup that does not need the box.
  __device__ __forceinline__ void pass_over(int n) const {
    static_assert(kExtras, "or one warp would answer for others that may lag behind");
    wait_for_box(n, 1);
    release(n, 0);
    release(n, 1);
  }

  __device__ __forceinline__ int stage_of(uint32_t n) const { return (earlier_ + n) % kStages; }

  // Box n's place in a ring that is twice as long.
  __device__ __forceinline__ int long_stage_of(uint32_t n) const {
    return (earlier_ + n) % (2 * kStages);
  }

 private:
  __device__ __forceinline__ int parity(uint32_t n) const { return (earlier_ + n) / kStages % 2; }

  __device__ __forceinline__ Barrier rows_full() const { return {barriers_}; }

  __device__ __forceinline__ Barrier rows_vacant() const {
    return {barriers_ + 8 * (1 + 5 * kStages)};
  }

  __device__ __forceinline__ Barrier full(int stage, int array) const {
    return {barriers_ + 8 * (1 + 4 * stage + array)};
  }

  __device__ __forceinline__ Barrier vacant(int stage, int array) const {
    return {barriers_ + 8 * (3 + 4 * stage + array)};
  }

  __device__ __forceinline__ Barrier drained(int stage) const {
    return {barriers_ + 8 * (1 + 4 * kStages + stage)};
  }

  __device__ __forceinline__ void start_copy(Barrier arrived, uint32_t to,
                                             const BoxSource& from) const {
    if (lane_index() == 0) arrived.arrive_expecting(kTokenBytes * schedule_.box_columns);
    if (lane_index() >= from.pieces) return;
    copy<kColumns>(to + lane_index() * kColumns / 2 * kPanelPitch, from.map, arrived, from.channel,
                   from.corner, from.batch);
  }

  // No copy writes the tokens from `used` on, and the products multiply them by weights of zero.
  template <int kTokens, int kArrays>
  __device__ __forceinline__ static void erase_spare(uint32_t first, int used) {
#pragma unroll 1
    for (int at = used * kPanelPitch + 16 * threadIdx.x; at < kTokens * kPanelPitch;
         at += 16 * kThreads) {
#pragma unroll
      for (int panel = 0; panel < kArrays * kPanels; ++panel)
        store_shared_unit(first + panel * kTokens * kPanelPitch + at, 0);
    }
  }

  // Zeroes a token's panels, or a kStep-th of them. `first` spreads the lanes over the banks.
  template <int kTokens, int kStep>
  __device__ __forceinline__ static void erase(uint32_t panels, int token, int first) {
#pragma unroll
    for (int unit = 0; unit < kPanelWidth<kDim> / 8; unit += kStep) {
      store_shared_unit(
          panels + (unit / 8 * kTokens + token) * kPanelPitch + ((first ^ unit) & 7) * 16, 0);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ static void copy(uint32_t to, const TensorMap& map, Barrier arrived,
                                              int channel, int3 corner, int batch) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box(to + panel * kTokens * kPanelPitch, map, arrived, channel + panel * kPanelChannels,
               corner.x, corner.y, corner.z, batch);
    }
  }

  const Schedule& schedule_;
  uint32_t memory_, barriers_, group_;
  const bool keeps_count_ = keep(threadIdx.x % (kExtras ? 32 : 128)) == 0;
  uint32_t earlier_ = 0, tile_parity_ = 0, copies_in_part_ = 0;
};

__device__ __forceinline__ bool is_producer() { return uniform(threadIdx.x / 128) == 0; }

}  // namespace jax_na::attention::box
