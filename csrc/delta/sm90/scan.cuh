// The scans with wgmma. One warp keeps a ring of chunks full with TMA, and one or two warpgroups
// scan.
#include "delta/scanner.cuh"
#include "delta/sm90/products.cuh"

namespace jax_na::delta {

constexpr int kMostGroups = 2;
constexpr int kPanelBytes = kChunk * kPanelPitch;
constexpr int kAlignment = 1024;  // of the swizzle

// In shared memory: the panels of each array of vectors, the terms, any decay, and a panel of
// values for each warpgroup.
template <typename T, int kKeyDim, bool kGated>
class Stage {
 public:
  static constexpr int kDim = kKeyDim, kArrays = kGated ? 3 : 2;
  static constexpr bool kGatesChannels = kGated;
  using Products = WarpgroupProducts;

  static constexpr int kPanels = kDim / kPanelChannels;  // of an array
  static constexpr int kTerms = kArrays * kPanels * kPanelBytes;
  static constexpr int kDecay = kTerms + sizeof(ChunkTerms), kDecayBytes = kGated * 4 * kDim;
  static constexpr int kValues = (kDecay + kDecayBytes + kAlignment - 1) / kAlignment * kAlignment;

  // `values`: this lane's place among them.
  __device__ __forceinline__ Stage(uint32_t at, uint32_t values) : at_(at), values_(values) {}

  __device__ __forceinline__ static uint32_t own_values(int warp) {
    const int unit = (warp % 4 * 2 + lane_index() / 8 % 2) ^ lane_index() % 8;
    const int token = lane_index() / 16 * 8 + lane_index() % 8;
    return kValues + warp / 4 * kPanelBytes + token * kPanelPitch + 16 * unit;
  }

  __device__ __forceinline__ const ChunkTerms& terms() const {
    return in_shared<ChunkTerms>(at_ + kTerms);
  }

  __device__ __forceinline__ const float* decay() const { return &in_shared<float>(at_ + kDecay); }

  __device__ __forceinline__ Tile<T> values(int i) const {
    Tile<T> tile;
    load_matrices_transposed(tile.at[0], at_ + values_ + 16 * i * kPanelPitch);
    return tile;
  }

  __device__ __forceinline__ void read(Scores (&sums)[kTokenTiles],
                                       const Tile<T> (&state)[kDim / 16], Array array) const {
    side_by_side(sums, [&](auto& all) { start_dot_products(all, joined(state), of(array)); });
  }

  __device__ __forceinline__ void write(Scores (&state)[kDim / 16],
                                        const Tile<T> (&weights)[kTokenTiles], Array array) const {
    side_by_side(state, [&](auto& all) { start_weighted_sum(all, joined(weights), of(array)); });
  }

 private:
  __device__ __forceinline__ uint32_t of(Array array) const {
    return at_ + min(int(array), kArrays - 1) * kPanels * kPanelBytes;
  }

  template <int kTiles>
  __device__ __forceinline__ static Operand<T, 16 * kTiles> joined(const Tile<T> (&tiles)[kTiles]) {
    Operand<T, 16 * kTiles> all;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) all.at[i / 4][i % 4] = tiles[i / 4].at[0][i % 4];
    return all;
  }

  uint32_t at_, values_;
};

// Starts a chunk's copies, for one lane. Gives their bytes.
template <typename S>
__device__ __forceinline__ int start_copies(uint32_t to, Barrier arrived, const Problem& problem,
                                            const ChunkTerms* terms, const Schedule& schedule,
                                            const Place& place, const Route& route,
                                            const Chunk& chunk) {
  const size_t record = chunk.number * problem.heads + place.head;
  const int first = !route.needs_queries * S::kPanels, panels = S::kArrays * S::kPanels;
  const int key_head = place.head / (problem.heads / problem.key_heads);
#pragma unroll
  for (int n = 0; n < panels; ++n) {
    if (n < first) continue;
    copy_box(to + n * kPanelBytes, schedule.vectors[n / S::kPanels], arrived,
             n % S::kPanels * kPanelChannels, S::kGatesChannels ? record : key_head,
             S::kGatesChannels ? 0 : chunk.first, 0, 0);
  }
  copy_bytes(to + S::kTerms, terms + record, sizeof(ChunkTerms), arrived);
  if (S::kGatesChannels) {
    copy_bytes(to + S::kDecay, channel_terms(problem, chunk, place.head).decay, S::kDecayBytes,
               arrived);
  }
  // A head past the last gives zeros.
  const int head = route.starts_from_identity ? problem.heads : place.head;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    copy_box(to + S::kValues + group * kPanelBytes,
             route.is_reversed ? schedule.d_out : schedule.value, arrived,
             place.first_channel + group * kScanChannels, head, chunk.first, 0, 0);
  }
  return (panels - first + kGroups) * kPanelBytes + sizeof(ChunkTerms) + S::kDecayBytes;
}

// The tokens after a short chunk are another sequence's, or padding that may hold anything.
__device__ __forceinline__ void clear_rest(uint32_t first, int panels, const Chunk& chunk) {
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel) {
    for (int at = chunk.tokens * kPanelPitch + 16 * lane_index(); at < kPanelBytes; at += 16 * 32)
      store_shared_unit(first + panel * kPanelBytes + at, 0);
  }
}

using S = Stage<Element, kDim, kGatesChannels>;
constexpr int kStageBytes = S::kValues + kGroups * kPanelBytes;
constexpr int kStages = stages_that_fit(kStageBytes, kCardSharedBytes - 2 * kAlignment);

extern "C" __device__ const int jax_na_shared_bytes = kStages * kStageBytes + kAlignment;

extern "C" __global__ __launch_bounds__(128 * (1 + kMostGroups), 1) void jax_na_delta_sm90_scan(
    const __grid_constant__ Problem problem, const ChunkTerms* terms,
    const __grid_constant__ Schedule schedule, const __grid_constant__ Arrays arrays) {
  extern __shared__ uint4 memory[];
  __shared__ uint64_t barriers[kMostStages][2], short_chunk;
  const Barrier landed = {shared_address(&short_chunk)};
  if (threadIdx.x == 0) {
    for (auto& two : barriers) Cursor::initialize(two, 4 * kGroups);
    landed.initialize(1);
  }
  publish_stores();
  __syncthreads();
  const uint32_t ring = (shared_address(memory) + kAlignment - 1) / kAlignment * kAlignment;
  Cursor cursor(shared_address(barriers));
  const Place place(problem, schedule.runs, kGroups * kScanChannels);
  const int warp = uniform(warp_index()) - 4, count = uniform(place.sequence.chunks());
  if (warp < 0) {
    shrink_registers<40>();
    if (warp < -1) return;
    take_route(problem, arrays, [&](const Route& route, auto) {
      if (place.first_channel >= route.columns) return;
#pragma unroll 1
      for (int n = 0; n < count; ++n, cursor.advance(kStages)) {
        const Chunk chunk = place.chunk(route, n);
        const uint32_t to = ring + cursor.slot() * kStageBytes;
        const bool is_short = chunk.tokens < kChunk;  // which one chunk is at most
        const Barrier arrived = is_short ? landed : cursor.full();
        cursor.wait_for_room();
        if (lane_index() == 0) {
          arrived.arrive_expecting(
              start_copies<S>(to, arrived, problem, terms, schedule, place, route, chunk));
        }
        __syncwarp();
        if (!is_short) continue;
        landed.wait(0);
        if (!S::kGatesChannels) clear_rest(to, S::kArrays * S::kPanels, chunk);
        clear_rest(to + S::kValues, kGroups, chunk);
        publish_stores();
        __syncwarp();
        if (lane_index() == 0) cursor.full().arrive();
      }
    });
  } else {
    grow_registers<232>();
    if (warp >= 4 * kGroups) return;
    const uint32_t values = keep(S::own_values(warp));
    take_route(problem, arrays, [&](const Route& route, auto step) {
      if (place.first_channel >= route.columns) return;
      Scanner<Element, S> scanner(problem, place, route, warp);
#pragma unroll 1
      for (int n = 0; n < count; ++n, cursor.advance(kStages)) {
        const S stage(ring + cursor.slot() * kStageBytes, values);
        cursor.wait_until_full();
        wait_for_products<0>();  // none is pending, but ptxas would add a wait in a worse place
        step(scanner, stage, place.chunk(route, n));
        cursor.release();
      }
      scanner.finish();
    });
  }
}

}  // namespace jax_na::delta
