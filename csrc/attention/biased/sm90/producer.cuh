// The warpgroup that keeps the rings full. In each of its warps, eight lanes stand for one
// warpgroup of consumers, and each of those lanes for eight tokens of a tile.
#pragma once

#include "attention/biased/sm90/rings.cuh"

namespace jax_na::attention::biased::sm90 {

template <int kDim>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Problem& problem, const Maps& maps, Rings& rings,
                                      Barriers& barriers)
      : problem_(problem),
        maps_(maps),
        rings_(rings),
        landed_{shared_address(barriers.landed + warp_index())} {}

  // Lanes without a warpgroup repeat the last, and copy nothing.
  __device__ __forceinline__ Share share(uint32_t job) const {
    return {rings_.schedule, job, uint32_t(min(group(), rings_.schedule.groups - 1))};
  }

  template <int kArrays>
  __device__ __forceinline__ void load_own(const Share& share) {
    Cursor& own = rings_.own;
    own.wait_for_room();
    if (lane_index() == 0) own.full().arrive_expecting(rings_.schedule.own_bytes);
    if (has_group() && eighth() < kArrays) {
      copy_tile(rings_.own_tile<kDim, kArrays>(group(), eighth()), maps_.own[eighth()], own.full(),
                share.whole_row(problem_), share.head, share.tile);
    }
    __syncwarp();
    own.advance(rings_.schedule.own_stages);
  }

  // A job of the forward, query or key pass. kCleaned other arrays from kFirstCleaned on are summed
  // with weights, which do not cancel a NaN in padding.
  template <bool kOwnsKeys, int kCleaned, int kFirstCleaned>
  __device__ __forceinline__ void stream(const Share& share, const Backward& given) {
    const Side& others = kOwnsKeys ? problem_.queries : problem_.keys;
    const uint32_t row = share.whole_row(problem_);
    TileRange range = seen(row, share.tile, others);
    if (!share.exists(problem_, kOwnsKeys ? problem_.keys : problem_.queries)) range = {0, 0};
    // Even a job that sees nothing has one stage.
    const int end = max(__reduce_max_sync(kAllLanes, range.end), 1);
    const int first = __reduce_min_sync(kAllLanes, range.end ? range.first : end - 1);
    const int heads = kOwnsKeys ? problem_.group.by : 1;
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
      const int head = share.head * heads + member;
      const int other_head = kOwnsKeys ? head : quotient(head, problem_.group);
#pragma unroll 1
      for (int tile = first; tile < end; ++tile) {
        if (!is_own_turn()) continue;
        const float* terms = (kOwnsKeys ? statistics(problem_, given, row, head)
                                        : key_terms(problem_, row, other_head)) +
                             tile * kTileTokens;
        const uint32_t padding = find_padding(terms, tile, others);
        const bool is_last = member == heads - 1 && tile == end - 1;
        const uint32_t columns = range.has(tile) ? existing(tile, others) & ~padding : 0;
        const bool is_needed = __any_sync(kAllLanes, columns);
        const bool cleans = is_needed && __any_sync(kAllLanes, padding);
        const Barrier arrived = cleans ? landed_ : rings_.stages.full();
        write_note(columns, is_last, row, head, share.tile, tile);
        if (is_needed && has_group()) {
          if (share.across == 0 && eighth() < 2) {
            copy_tile(tile_at(share.down, eighth()), maps_.others[eighth()], arrived, row,
                      other_head, tile);
            if (kOwnsKeys) copy_statistics(share.down, terms, arrived);
          }
          if (share.down == 0 && eighth() == 2) {
            copy_bias(share, head, kOwnsKeys ? tile : share.tile, kOwnsKeys ? share.tile : tile,
                      arrived);
          }
        }
        finish(arrived, is_needed, kOwnsKeys);
        if (cleans) {
          const uint32_t tokens = has_group() && share.across == 0 ? padding : 0;
          clean<kCleaned>(tile_at(share.down, kFirstCleaned), tokens);
        }
        advance();
      }
    }
  }

  // A job of the bias pass, in which nothing is summed with weights.
  __device__ __forceinline__ void stream_summands(const Share& share, const BiasArrays& arrays) {
    const uint32_t count = arrays.summands, each = (count - 1) / arrays.parts + 1;
    const Summand first = {uint32_t(share.item * problem_.rows), share.head, share.query_tile,
                           share.tile};
#pragma unroll 1
    for (uint32_t n = 0; n < each; ++n) {
      if (!is_own_turn()) continue;
      const uint32_t number = share.row * each + n;
      const Summand x = first.later(arrays, min(number, count - 1));
      const int key_head = quotient(x.head, problem_.group);
      uint32_t columns = 0;
      if (number < count && share.tile < problem_.keys.bias_tiles &&
          seen(x.row, x.query_tile, problem_.keys).has(x.key_tile)) {
        const float* terms = key_terms(problem_, x.row, key_head) + x.key_tile * kTileTokens;
        columns =
            existing(x.key_tile, problem_.keys) & ~find_padding(terms, x.key_tile, problem_.keys);
      }
      const bool is_needed = __any_sync(kAllLanes, columns);
      const Barrier arrived = rings_.stages.full();
      write_note(columns, n == each - 1, x.row, x.head, x.query_tile, x.key_tile);
      if (is_needed && has_group() && eighth() < 2) {
        copy_tile(tile_at(rings_.schedule.rows + group(), eighth()), maps_.others[eighth()],
                  arrived, x.row, key_head, x.key_tile);
        if (share.across == 0) {
          copy_tile(tile_at(share.down, eighth()), maps_.own[eighth()], arrived, x.row, x.head,
                    x.query_tile);
          const float* terms = statistics(problem_, arrays, x.row, x.head);
          copy_statistics(share.down, terms + x.query_tile * kTileTokens, arrived);
        }
      }
      finish(arrived, is_needed, true);
      advance();
    }
  }

 private:
  __device__ __forceinline__ static int group() { return lane_index() / 8; }
  __device__ __forceinline__ static int eighth() { return lane_index() % 8; }
  __device__ __forceinline__ bool has_group() const { return group() < rings_.schedule.groups; }

  __device__ __forceinline__ uint32_t tile_at(int pair, int array) const {
    return rings_.stage() + Rings::tile_offset<kDim>(pair, array);
  }

  // If not, this goes on to the next stage.
  __device__ __forceinline__ bool is_own_turn() {
    if (turn_ == warp_index()) return true;
    advance();
    return false;
  }

  // With more fillers than stages, one could run two rounds ahead and misread a barrier's parity.
  __device__ __forceinline__ void advance() {
    rings_.stages.advance(rings_.schedule.stages);
    if (++turn_ == min(rings_.schedule.stages, kFillers)) turn_ = 0;
  }

  __device__ __forceinline__ TileRange seen(uint32_t row, int own_tile, const Side& others) const {
    if (!kBounded) return {0, others.tiles};
    return TileRange::seen(problem_.bounds[row], own_tile * kTileTokens, kTileTokens, others);
  }

  // A bit for each of this lane's eight tokens.
  __device__ __forceinline__ static uint32_t existing(int tile, const Side& side) {
    return (1 << min(max(side.tokens - tile * kTileTokens - 8 * eighth(), 0), 8)) - 1;
  }

  __device__ __forceinline__ uint32_t find_padding(const float* terms, int tile,
                                                   const Side& side) const {
    if (!kHasPadding) return 0;
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 x = __ldg(reinterpret_cast<const float4*>(terms) + 2 * eighth() + i);
      found |= ((x.x == -INFINITY) | (x.y == -INFINITY) << 1 | (x.z == -INFINITY) << 2 |
                (x.w == -INFINITY) << 3)
               << 4 * i;
    }
    return found & existing(tile, side);
  }

  // Waits for room first.
  __device__ __forceinline__ void write_note(uint32_t columns, bool is_last, uint32_t row, int head,
                                             int own_tile, int other_tile) const {
    rings_.stages.wait_for_room();
    Note& note = in_shared<Header>(rings_.stage()).notes[group()];
    reinterpret_cast<uint8_t*>(&note.columns)[eighth()] = columns;
    const auto in_group = [](bool x) { return __ballot_sync(kAllLanes, x) >> 8 * group() & 255; };
    const bool has_work = in_group(columns), hides = in_group(columns != 255);
    if (eighth() == 0) {
      bool is_cut = false;
      if (kBounded) {
        const Bounds bounds = note.bounds = problem_.bounds[row];
        const int own = own_tile * kTileTokens, other = other_tile * kTileTokens;
        constexpr int kLast = kTileTokens - 1;
        is_cut = own + kLast >= bounds.own || other + kLast >= bounds.others ||
                 other < own + kLast - bounds.before || other + kLast > own + bounds.after;
      }
      note.flags = has_work * Note::kHasWork | is_last * Note::kIsLast |
                   hides * Note::kHidesColumns | (is_cut || kMasked) * Note::kHidesPairs |
                   kDrops * Note::kDropsPairs;
      note.row = row, note.head = head, note.own_tile = own_tile, note.other_tile = other_tile;
    }
  }

  __device__ __forceinline__ static void copy_tile(uint32_t to, const TensorMap& map,
                                                   Barrier arrived, int row, int head, int tile) {
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kPanelChannels) {
      copy_box(to + channel * 2 * kTileTokens, map, arrived, channel, head, tile * kTileTokens, row,
               0);
    }
  }

  // For the first two of a group's lanes.
  __device__ __forceinline__ void copy_statistics(int down, const float* from,
                                                  Barrier arrived) const {
    copy_bytes(shared_address(in_shared<Header>(rings_.stage()).statistics[down][eighth()]),
               from + eighth() * problem_.queries.padded, sizeof(float[kTileTokens]), arrived);
  }

  // The map counts units of 16 bits.
  __device__ __forceinline__ void copy_bias(const Share& share, int head, int query_tile,
                                            int key_tile, Barrier arrived) const {
    const int query = problem_.queries.shares_bias ? 0 : query_tile * kTileTokens;
    const int key = problem_.keys.shares_bias ? 0 : key_tile * kTileTokens;
    copy_box(rings_.stage() + rings_.bias_offset<kDim>(share.across), maps_.bias, arrived,
             key << kWideBias, query, min(head, problem_.bias_heads - 1), share.item, 0);
  }

  // Makes the warp's notes and copies a part of the barrier's phase.
  __device__ __forceinline__ void finish(Barrier arrived, bool has_copies,
                                         bool with_statistics) const {
    const Schedule& schedule = rings_.schedule;
    const int statistics = with_statistics * schedule.rows * sizeof(Header::statistics[0]);
    __syncwarp();
    if (lane_index() == 0)
      arrived.arrive_expecting(has_copies ? schedule.stage_bytes - kHeaderBytes + statistics : 0);
  }

  // Once the copies have landed, zeroes some of this lane's tokens in consecutive tiles.
  template <int kArrays>
  __device__ __forceinline__ void clean(uint32_t tiles, uint32_t tokens) {
    constexpr int kPitch = kLeastPitch<kDim>, kUnits = kPitch / 16;
    landed_.wait(cleanings_++ % 2);
#pragma unroll 1
    for (; tokens; tokens &= tokens - 1) {
      const uint32_t at = tiles + (8 * eighth() + __ffs(tokens) - 1) * kPitch;
#pragma unroll
      for (int unit = 0; unit < kArrays * kDim / 8; ++unit) {
        // Lanes start at different units, and so in different banks.
        store_shared_unit(
            at + unit / kUnits * kTileTokens * kPitch + (unit ^ eighth()) % kUnits * 16, 0);
      }
    }
    publish_stores();
    __syncwarp();
    if (lane_index() == 0) rings_.stages.full().arrive();
  }

  const Problem& problem_;
  const Maps& maps_;
  Rings& rings_;
  const Barrier landed_;
  int turn_ = 0;
  uint32_t cleanings_ = 0;
};

}  // namespace jax_na::attention::biased::sm90
