// On Hopper, a warpgroup of producers keeps the ring full with TMA, and the consumers only compute.
// The producers' first warps fill stages in turn, and their last warp loads each tile's rows.
//
// In a step the consumers gather their rows themselves. The producers gather a box that the
// sequence does not fill, which leaves zeros in place of a page's unused entries.
#pragma once

#include "attention/flash/sm90/products.cuh"
// This header needs the layout of products.cuh, so it comes after that.
#include "attention/flash/sm90/query_sums.cuh"

namespace jax_na::attention::flash {

constexpr int kThreads = 128 + 32 * kWarps, kWarpgroups = kWarps / 4;  // of consumers
// With more fillers than stages, one could run two rounds ahead and misread a barrier's parity.
constexpr int kMostFillers = kFormsDq ? 2 : Terms::kCollects || kSumsBias || kIsStep ? 4 : 3;
constexpr int kFillers = kStages < kMostFillers ? kStages : kMostFillers;

enum NamedBarrier {
  kPingPong = 1,
  kAmongConsumers = kPingPong + kWarpgroups,
  kAmongAll,
  kExchange
};

struct Barriers {
  uint64_t rows[2][2], stages[1 + kSplits][kStages][2];  // full and vacant
  uint64_t landed[kFillers];    // for a stage that its filler must still quarantine
  uint64_t collected[kStages];  // what the consumers have deposited there
  uint32_t failed_tiles;
};

static_assert(sizeof(Barriers) <= kBarrierBytes);

__device__ __forceinline__ Barriers& barriers() {
  return *shared_at<Barriers, kLayout.barriers_at()>();
}

// A stage's barriers for this array of columns.
__device__ __forceinline__ Cursor cursor_of(const Stage& stage, int array) {
  return Cursor(shared_address(barriers().stages[kSplits ? array % 2 : 0]), stage.slot,
                stage.parity);
}

__device__ __forceinline__ void advance(Stage& stage) {
  if (++stage.slot == kStages) stage.slot = 0, stage.parity ^= 1;
}

// One warp that fills a stage. Its copies count towards one barrier.
struct Filler {
  static constexpr int kThreads = 32;

  Barrier arrived;

  __device__ __forceinline__ int thread() const { return lane_index(); }

  // Starts the copy of 64 keys of a PairBias. Its maps count units of 16 bits.
  template <typename Entry, int kQueries, int kLinePitch, typename Bias>
  __device__ __forceinline__ void copy_panel(uint32_t to, const Bias& bias, int source, int item,
                                             int head, int query, int key) const {
    if (lane_index() > 0) return;
    arrived.expect(kQueries * kLinePitch);
    copy_box(to, bias.maps[source], arrived, key * sizeof(Entry) / 2, query, head, item, 0);
  }

  // One lane calls this, to start the copy of `tokens` tokens of one head into a tile of kTokens.
  // `token` is that of the dilation group's first member.
  template <int kTokens, int kGrowth = 1>
  __device__ __forceinline__ void copy_tokens(uint32_t to, const Sources& sources, int array,
                                              int tokens, int token, int head,
                                              const int (&corner)[kAxes], int batch) const {
    arrived.expect((panels_of(dim_of(array)) + kGrowth - 1) / kGrowth * kPitch * tokens);
    const int vector = token * sources.vectors_of_token[array] + head;
#pragma unroll
    for (int panel = 0; panel < panels_of(kDim); panel += kGrowth) {
      if (panel >= panels_of(dim_of(array))) break;
      const uint32_t own = to + panel * kTokens * kPitch, channel = panel / kGrowth * kPanelWidth;
      if (kFirstAxis == 0) {
        copy_box(own, sources.maps[array], arrived, vector * kDim + channel, corner[2], corner[1],
                 corner[0], batch);
      } else {
        copy_box(own, sources.maps[array], arrived, channel, vector, corner[2], corner[1], batch);
      }
    }
  }

  __device__ __forceinline__ void copy_rows(uint32_t to, const Call& call, const Tile& tile) const {
    if (lane_index() >= kRowArrays * kItems) return;
    const int array = lane_index() / kItems, item = lane_index() % kItems;
    copy_tokens<kTileRows>(to + tile_offset<kTileRows>(array, item), call.sources, kOfRows + array,
                           call.schedule.tile_rows, group_token(call, tile, &AxisPlan::rows),
                           tile.head, tile.first, tile.batch + item);
  }

  // Copies every `step`-th array from `first` on. A lane takes one piece of one item of one array.
  __device__ __forceinline__ void copy_columns(const Stage& stage, const Call& call,
                                               const Tile& tile, const Box& box, int first,
                                               int step) const {
    const Schedule& schedule = call.schedule;
    const int pieces = kWraps && !box.is_additional() ? schedule.pieces : 1;
    const uint32_t piece = lane_index() & pieces - 1, rest = lane_index() >> pieces - 1;
    const int item = rest % kItems, array = first + rest / kItems * step;
    if (array >= kColumnArrays) return;
    const uint32_t to = stage.columns(array, item) + piece * kColumns / 2 * kPitch;
    if (box.is_additional()) {
      return copy_tokens<kColumns>(to, call.sources, kOfAdditional + array, kColumns, 0, box.head,
                                   box.corner, tile.batch + item);
    }
    int corner[kAxes] = {};
#pragma unroll
    for (int a = kFirstAxis; a < kAxes; ++a) {
      const AxisPlan& axis = schedule.axis[a];
      corner[a] = Box::wrapped(axis, box.corner[a] + piece * (axis.box.by - axis.piece));
    }
    copy_tokens<kColumns>(to, call.sources, kOfColumns + array, schedule.box_columns >> pieces - 1,
                          group_token(call, tile, &AxisPlan::columns), box.head, corner,
                          tile.batch + item);
  }

  // In a step, a lane takes sixteen tokens of one array. They lie in one page, and as in a Gather.
  __device__ __forceinline__ void copy_cache(const Stage& stage, const Call& call, const Tile& tile,
                                             const Box& box) const {
    const int first = lane_index() % (kColumns / 16) * 16, array = lane_index() / (kColumns / 16);
    if (array >= kColumnArrays) return;
    const int token = tile.step.stored_token(call.schedule.step, box.corner[kAxes - 1] + first, 0);
    copy_tokens<kColumns, kGrowthOfCache>(stage.columns(array, 0) + first * kPitch, call.sources,
                                          kOfColumns + array, 16, 0, box.head,
                                          {0, 0, token < 0 ? -16 : token}, 0);
  }

  __device__ __forceinline__ static int group_token(const Call& call, const Tile& tile,
                                                    int32_t AxisPlan::* length) {
    const AxisPlan* axis = call.schedule.axis;
    return (tile.group[0] * axis[1].*length + tile.group[1]) * axis[2].*length + tile.group[2];
  }
};

class Producer {
 public:
  __device__ __forceinline__ explicit Producer(const Call& call) : call_(call) {}

  __device__ __forceinline__ void produce(const Tile& tile, Attempt attempt) {
    if (kRowSlots > 0 && !kIsStep && warp_ == 3) {
      rows_.wait_for_room();
      Filler{rows_.full()}.copy_rows(rows_in(rows_.slot()), call_, tile);
      rows_.full().arrive_for_warp();
      rows_.advance(kRowSlots);
    }
    if (kFormsDq && warp_ >= 2 && attempt == Attempt::kFirst)
      add_query_sums(call_, tile, warp_ - 2);
    if (warp_ >= kFillers) return;
#pragma unroll 1
    for (Walk walk(call_, tile);; walk.advance()) {
      if (filler_ == warp_)
        walk.visit([&](const Tile& rows, const Box& box) { fill(rows, box, attempt); });
      if (++filler_ == kFillers) filler_ = 0;
      advance(stage_);
      used_slots_ = max(used_slots_, stage_.parity ? kStages : stage_.slot);
      if (walk.is_last()) return;
    }
  }

  // Collects the last stages, once the consumers have finished their first attempts.
  __device__ __forceinline__ void collect_the_rest() const {
    for (uint32_t slot = warp_; Terms::kCollects && slot < used_slots_; slot += 4)
      collect(call_, {slot}, 0, 1);
  }

 private:
  __device__ __forceinline__ void fill(const Tile& tile, const Box& box, Attempt attempt) {
    const int corner = box.corner[kAxes - 1];
    const bool is_whole = tile.step.has(corner) && tile.step.has(corner + kColumns - 1);
    // Two blocks on a multiprocessor come a little nearer to the memory's speed without TMA.
    const bool gathers = kIsStep && (!is_whole || (kResident > 1 && kGrowthOfCache == 1));
    // Otherwise the filler waits for its copies, and hands the stage over itself.
    const bool is_direct = attempt == Attempt::kFirst && !gathers && kGrowthOfCache == 1;
    const Barrier landed = {shared_address(barriers().landed + warp_)};
    if (kSplits) stage_extras(stage_.extras(), call_, tile, box, Filler{});
#pragma unroll
    for (int part = 0; part <= kSplits; ++part) {
      const Cursor cursor = cursor_of(stage_, part);
      const Filler filler = {is_direct ? cursor.full() : landed};
      cursor.wait_for_room();
      if constexpr (kIsStep) {
        gathers ? Gathers<1>{}.start_columns(stage_, call_, tile, box)
                : filler.copy_cache(stage_, call_, tile, box);
      } else if (is_needed(box)) {
        filler.copy_columns(stage_, call_, tile, box, part, 1 + kSplits);
      }
      __syncwarp();
      if (is_needed(box) && kSumsBias) filler.copy_rows(stage_.rows(), call_, tile);
      __syncwarp();
      if (!kSplits) stage_extras(stage_.extras(), call_, tile, box, filler);
      if (kRowsAreKeys) {
        wait_for_copies();
        const bool has_huge = is_needed(box) && complete_extras(stage_.extras(), call_, filler);
        if (__any_sync(kAllLanes, has_huge) && lane_index() == 0)
          stage_.extras().box.flags |= Box::kHasHuge;
      } else if (part == 0 && (sizeof(Extras) > 64 || gathers)) {
        filler.arrived.expect_copies();
      }
      if (is_direct || part == kSplits) filler.arrived.arrive_for_warp();
    }
    if (!is_direct) {
      landed.wait(landings_++ % 2);
      if constexpr (kIsStep) Gathers<1>{}.widen_columns(stage_), __syncwarp();
      if (attempt != Attempt::kFirst && is_needed(box))
        quarantine_columns(stage_, stage_.extras(), Filler{});
      publish_stores();
#pragma unroll
      for (int part = 0; part <= kSplits; ++part) cursor_of(stage_, part).full().arrive_for_warp();
    } else if (Terms::kCollects) {
      if (stage_.slot < used_slots_) collect(call_, stage_, 0, 1);
      Barrier{shared_address(barriers().collected + stage_.slot)}.arrive_for_warp();
    }
  }

  const Call& call_;
  const int warp_ = uniform(warp_index());
  Cursor rows_ = Cursor(shared_address(barriers().rows));
  Stage stage_ = {};
  int filler_ = 0;
  uint32_t landings_ = 0, used_slots_ = 0;
};

// A consumer warp's view of the rings.
class Pipeline {
 public:
  const int warp = uniform(warp_index()) - 4 - slice_index() * kWarpsOfSlice;

  // Returns the address of the tile's rows.
  __device__ __forceinline__ uint32_t wait_for_rows() const {
    if (!kIsStep) rows_.wait_until_full();
    return rows_in(kRowSlots > 1 ? rows_.slot() : 0);
  }

  // Call this once the warp's loads and products that read the rows have finished.
  __device__ __forceinline__ void release_rows() {
    if (kIsStep) return;
    rows_.release();
    rows_.advance(kRowSlots);
  }

  // Returns the next stage, which may not have arrived.
  __device__ __forceinline__ Stage take() {
    const Stage stage = next_;
    advance(next_);
    return stage;
  }

  // Returns the next stage once its first array and its extras have arrived.
  __device__ __forceinline__ Stage wait_for_stage() {
    Stage stage = take();
    cursor_of(stage, 0).wait_until_full();
    stage.read_note(warp / 4);
    return stage;
  }

  __device__ __forceinline__ const Stage& next() const { return next_; }

  __device__ __forceinline__ void wait_for_values(const Stage& stage) const {
    if (kSplits) cursor_of(stage, kValue).wait_until_full();
  }

  // The array that is not summed with weights may go before the rest of its stage.
  __device__ __forceinline__ void release_early(const Stage& stage) const {
    if (kSplits) cursor_of(stage, kSummedArray ^ 1).release();
  }

  // Waits until at most kPending groups of products are unfinished. With kRunsOn, the last products
  // of a stage run on into the next one, whose first wait releases it.
  template <int kPending>
  __device__ __forceinline__ void wait() {
    wait_for_products<kPending>();
    if (kRunsOn && earlier_.at) earlier_.arrive_for_warp();
    earlier_ = {};
  }

  __device__ __forceinline__ void finish(const Stage& stage) {
    if (!stage.has_work()) wait_for_values(stage), release_early(stage);
    if (kRunsOn && !stage.has_work()) wait<0>();
    if (kRunsOn) earlier_ = cursor_of(stage, kSummedArray).vacant();
    if (!kRunsOn || stage.is_last()) wait<0>();
    if (!kRunsOn) cursor_of(stage, kSummedArray).release();
  }

  __device__ __forceinline__ void wait_until_collected(const Stage& stage) const {
    Barrier{shared_address(barriers().collected + stage.slot)}.wait(stage.parity);
  }

  // Gives the other slice a fragment, and returns its own. Each then writes where it has just read.
  __device__ __forceinline__ Accumulator<kWidth> exchange(Accumulator<kWidth> x) {
    Exchange& both = *shared_at<Exchange, kLayout.exchange_at()>();
    const int own = 32 * warp + lane_index();
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n)
      both[side_][n][own] = {x.at[n][0], x.at[n][1], x.at[n][2], x.at[n][3]};
    sync_named(kExchange, 32 * kWarps);
    side_ ^= 1;
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n) {
      const float4 four = both[side_][n][own];
      x.at[n][0] = four.x, x.at[n][1] = four.y, x.at[n][2] = four.z, x.at[n][3] = four.w;
    }
    return x;
  }

  // Ping-pong: in the overlapped forward, the warpgroups alternate on the tensor cores.
  __device__ __forceinline__ void wait_for_turn() const {
    if (kWarpgroups > 1) sync_named(kPingPong + warpgroup(), 256);
  }

  __device__ __forceinline__ void pass_turn() const {
    if (kWarpgroups > 1) arrive_named(kPingPong + (warpgroup() + 1) % kWarpgroups, 256);
  }

  __device__ __forceinline__ int warpgroup() const { return slice_index() * kGroups + warp / 4; }

 private:
  Cursor rows_ = Cursor(shared_address(barriers().rows));
  Stage next_ = {};
  Barrier earlier_ = {};
  int side_ = slice_index();  // of the exchange
};

// No copy writes the tokens from `used` on, and the products multiply them by weights of zero.
template <int kTokens>
__device__ __forceinline__ void erase_spare(uint32_t first, int bytes, int used) {
#pragma unroll 1
  for (int at = used * kPitch + 16 * threadIdx.x; at < kTokens * kPitch; at += 16 * kThreads) {
#pragma unroll 1
    for (int panel = 0; panel < bytes / (kTokens * kPitch); ++panel)
      store_shared_unit(first + panel * kTokens * kPitch + at, 0);
  }
}

// Runs a kernel. consume(tile, attempt, pipeline) tells whether this thread has seen the tile fail.
template <bool kHasExactAttempt = false, typename Consume>
__device__ __forceinline__ void run_pass(const Call& call, Consume consume) {
  const Schedule& schedule = call.schedule;
  Barriers& all = barriers();
  if (threadIdx.x == 0) {
    for (auto& two : all.rows) Cursor::initialize(two, kWarps);
    for (auto& part : all.stages) {
      for (auto& two : part) Cursor::initialize(two, kWarps);
    }
    for (uint64_t& one : all.landed) Barrier{shared_address(&one)}.initialize(1);
    for (uint64_t& one : all.collected) Barrier{shared_address(&one)}.initialize(1);
    all.failed_tiles = 0;
  }
  if (int(threadIdx.x) < kOnesBytes / 4)
    in_shared<uint32_t>(ones() + 4 * threadIdx.x) = round_pair<Element>(1, 1);
  if (kFormsDq) prepare_query_sums(schedule.query_sums);
  if (kIsStep) touch(call.inputs.score.scale);
  if (kSpares) {
    erase_spare<kTileRows>(rows_in(0), kRowSlots * kAllRowBytes, schedule.tile_rows);
    erase_spare<kColumns>(Stage{}.vectors(), kStages * kAllBoxBytes, schedule.box_columns);
  }
  publish_stores();
  __syncthreads();
  const uint32_t block = kFormsDq ? uniform(query_sums().ticket) : blockIdx.x;
  const auto failed_tiles = [&](uint32_t own) {
    if (own) atomicOr(&all.failed_tiles, own);
    __syncwarp();
    sync_named(kAmongAll, kThreads);
    return uniform(all.failed_tiles);
  };

  // The registers that the producers give up go to the consumers' accumulators.
  constexpr int kOfFew = kIsStep && kResident > 1      ? 72
                         : Terms::kCollects || kIsStep ? 56
                         : kRowsAreKeys && kDim > 128  ? 24
                                                       : 40;
  constexpr int kOfProducers = kWarpgroups > 2 ? 32 : kOfFew;
  constexpr int kOfAll = 65536 / kResident / kThreads / 8 * 8 * (1 + kWarpgroups);
  if (uniform(threadIdx.x / 128) == 0) {
    if constexpr (kWarpgroups * kResident > 1) shrink_registers<kOfProducers>();
    Producer producer(call);
    for_each_tile<kHasExactAttempt>(
        schedule,
        [&](const Tile& tile, Attempt attempt) { return producer.produce(tile, attempt), false; },
        [&](uint32_t) {
          const uint32_t failed = failed_tiles(0);
          producer.collect_the_rest();
          return failed;
        },
        block);
  } else {
    if constexpr (kWarpgroups * kResident > 1)
      grow_registers<(kOfAll - kOfProducers) / kWarpgroups / 8 * 8>();
    Pipeline pipeline;
    write_mask_table(schedule, pipeline.warp);
    sync_named(kAmongConsumers, 32 * kWarps);
    if (kOverlaps && pipeline.warpgroup() == kWarpgroups - 1) pipeline.pass_turn();
    for_each_tile<kHasExactAttempt>(
        schedule,
        [&](const Tile& tile, Attempt attempt) {
          if constexpr (kIsStep) {
            if (attempt == Attempt::kFirst) {
              Gathers<kWarps>{warp_index() - 4}.start_rows(rows_in(0), call, tile);
              wait_for_copies(), publish_stores(), sync_named(kAmongConsumers, 32 * kWarps);
            }
          }
          return consume(tile, attempt, pipeline);
        },
        failed_tiles, block);
  }
}

}  // namespace jax_na::attention::flash
