// A block's share of the work in the forward, query and key passes.
#pragma once

#include "attention/biased/pairs.cuh"
#include "attention/biased/sm80/products.cuh"
#include "attention/biased/sm80/stream.cuh"

namespace jax_na::attention::biased::sm80 {

constexpr int kSteps = kTileTokens / 16;

// A warp has the bits of one patch's pairs.
constexpr bool kHasPairs = kBounded || kMasked || kDrops;
static_assert(!kHasPairs || kPatches * kRows == 1);

// As many buffers of this size as each of the resident blocks has room for, up to three.
template <int kBytes, int kRoom = kCardSharedBytes / kResident / kBytes>
constexpr int kBuffers = kRoom < 1   ? 1
                         : kRoom > 3 ? 3
                                     : kRoom;

// A warp's tokens against a run of others.
class BiasStrip {
 public:
  __device__ __forceinline__ BiasStrip(const Problem& problem, const Side& own, const Side& others,
                                       int item, int head, int first)
      : at_(static_cast<const float4*>(problem.bias) +
            offset(problem, own, others, item, head, first)),
        steps_(others.bias_size / 16) {}

  __device__ __forceinline__ static int64_t offset(const Problem& problem, const Side& own,
                                                   const Side& others, int item, int head,
                                                   int first) {
    const int64_t plane = int64_t{item} * problem.bias_heads + min(head, problem.bias_heads - 1);
    const int step = (own.shares_bias ? first % kPadding : first) / 16;
    return (plane * (own.bias_size / 16) + step) * (others.bias_size / 16) * 64 + lane_index();
  }

  template <int kPatches>
  __device__ __forceinline__ void read(Scores (&to)[kPatches], int step) const {
#pragma unroll
    for (int i = 0; i < 2 * kPatches; ++i) {
      const float4 four = __ldg(at_ + (64 * (i / 2 * steps_ + min(step, steps_ - 1)) + i % 2 * 32));
      float* entries = to[i / 2].at[i % 2];
      entries[0] = four.x, entries[1] = four.y, entries[2] = four.z, entries[3] = four.w;
    }
  }

 private:
  const float4* at_;
  int steps_;
};

// What one stage of the stream holds: a tile of the others, for a query head.
struct Stage {
  int head, tile;
};

// A block has kPadding tokens of kRows rows, and a warp has kPatches times 16 of those tokens. Each
// piece of the bias that it loads serves all the rows.
template <typename T, int kDim, bool kOwnsKeys>
class Block {
  static constexpr bool kChangesHead = kGrouped && kOwnsKeys;

 public:
  using RowTile = Tile<kDim * sizeof(T), kTileTokens, kOwnsKeys ? 2 : 1>;
  static constexpr int kWarps = kPadding / 16 / kPatches;
  static constexpr int kBytes = kRows * RowTile::kBytes;

  // Heads vary fastest, since they share cache lines, and then the blocks that share tiles.
  __device__ __forceinline__ explicit Block(const Problem& problem) : problem_(problem) {
    const uint32_t tiles = own().padded / kPadding, place = blockIdx.x / own().heads;
    head = blockIdx.x % own().heads;
    first = place % tiles * kPadding + warp_index() * 16 * kPatches;
    item = place / tiles / groups(problem);
    first_row_ = place / tiles % groups(problem) * kRows;
    range_ = {0, others().tiles};
    if (kBounded)
      range_ =
          TileRange::seen(problem.bounds[row(0)], place % tiles * kPadding, kPadding, others());
  }

  int item, head;  // the head is that of the own tokens
  int first;       // of this warp's tokens

  __device__ __forceinline__ bool has_tokens() const { return first < own().tokens; }

  // Counted over the items. Rows past the last repeat it, and are not stored.
  __device__ __forceinline__ uint32_t row(int r) const {
    return item * problem_.rows + min(first_row_ + r, problem_.rows - 1);
  }
  __device__ __forceinline__ bool has_row(int r) const { return first_row_ + r < problem_.rows; }

  __device__ __forceinline__ int token(int patch, int half) const {
    return first + 16 * patch + lane_index() / 4 + 8 * half;
  }

  __device__ __forceinline__ RowTokens tokens(int r, int patch) const {
    const uint32_t count = own().tokens, start = row(r) * count;
    const uint32_t upper = token(patch, 0), lower = token(patch, 1);
    return {{start + upper, start + lower},
            {has_row(r) && upper < count, has_row(r) && lower < count}};
  }

  __device__ __forceinline__ void load(Operand<T, kDim> (&to)[kPatches], const Vectors& from,
                                       int r) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch)
      load_rows(to[patch], from, head, tokens(r, patch));
  }

  __device__ __forceinline__ void store(const Accumulator<kDim> (&sums)[kPatches], float factor,
                                        const Vectors& to, int r) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch)
      store_rows<T>(sums[patch], {factor, factor}, to, head, tokens(r, patch));
  }

  // A key head goes through the queries of each head in its group.
  __device__ __forceinline__ Stage stage(int n) const {
    if constexpr (!kChangesHead) return {head, range_.first + n};
    const int tiles = range_.end - range_.first;
    return {int(head * problem_.group.by) + n / tiles, range_.first + n % tiles};
  }

  // The other tokens of the block's rows of two arrays. terms(row, head) gives where a row's terms
  // start, for a head of those arrays.
  template <typename Terms>
  __device__ __forceinline__ auto stream(const void* memory, int buffers, const Vectors& a,
                                         const Vectors& b, bool hides, Terms terms) const {
    const auto fetch = [this, &a, &b, hides, terms](int n, uint32_t buffer, uint32_t earlier,
                                                    int lead) {
      const Stage now = stage(n), later = stage(n + lead);
#pragma unroll 1
      for (int r = 0; r < kRows; ++r) {
        const auto terms_of = [&](Stage x) {
          return terms(row(r), head_of_others(x)) + x.tile * kTileTokens;
        };
        const TileTerms sources = {terms_of(now), earlier ? tile(earlier, r).at : 0,
                                   lead ? terms_of(later) : nullptr};
        tile(buffer, r).template fetch<32 * kWarps>(others(), a, b, sources, hides, row(r),
                                                    head_of_others(now), now.tile * kTileTokens);
      }
    };
    const int count = (range_.end - range_.first) * (kChangesHead ? problem_.group.by : 1);
    return Stream<kBytes, decltype(fetch)>(memory, buffers, count, fetch);
  }

  __device__ __forceinline__ auto stream_keys(const void* memory, int buffers) const {
    return stream(memory, buffers, problem_.key, problem_.value, kHasPadding,
                  [this](uint32_t row, int head) { return key_terms(problem_, row, head); });
  }

  __device__ __forceinline__ BiasStrip strip(int query_head) const {
    return {problem_, own(), others(), item, query_head, first};
  }

  __device__ __forceinline__ Pairs pairs(Stage stage) const {
    if constexpr (!kHasPairs) return {};
    const Patch<kOwnsKeys> patch = {row(0), stage.head, token(0, 0), stage.tile};
    return patch.pairs(problem_, problem_.bounds + row(0));
  }

  // Calls act(r, its tile, that tile's number, step, bias, pairs) for each row and each step.
  template <typename Tiles, typename Action>
  __device__ __forceinline__ void for_each_step(const Tiles& tiles, Action act) const {
    BiasStrip bias_strip = strip(head);
    Scores bias[2][kPatches];
    if (!kChangesHead) bias_strip.read(bias[0], range_.first * kSteps);
    tiles.run([&](int n, uint32_t buffer) {
      if (!has_tokens()) return;
      const Stage now = stage(n);
      if (kChangesHead) (bias_strip = strip(now.head)).read(bias[0], now.tile * kSteps);
      const Pairs of_tile = pairs(now);
#pragma unroll 1
      for (int pair = 0; pair < kSteps; pair += 2) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          bias_strip.read(bias[1 - j], now.tile * kSteps + pair + j + 1);
#pragma unroll
          for (int r = 0; r < kRows; ++r)
            act(r, tile(buffer, r), now.tile, pair + j, bias[j], of_tile.from_step(pair + j));
        }
      }
    });
  }

  __device__ __forceinline__ static RowTile tile(uint32_t buffer, int r) {
    return {buffer + r * RowTile::kBytes};
  }

 private:
  __device__ static int groups(const Problem& p) { return (p.rows - 1) / kRows + 1; }

  __device__ __forceinline__ const Side& own() const {
    return kOwnsKeys ? problem_.keys : problem_.queries;
  }
  __device__ __forceinline__ const Side& others() const {
    return kOwnsKeys ? problem_.queries : problem_.keys;
  }

  __device__ __forceinline__ int head_of_others(Stage stage) const {
    return kGrouped && !kOwnsKeys ? quotient(stage.head, problem_.group) : stage.head;
  }

  const Problem& problem_;
  int first_row_;
  TileRange range_;
};

}  // namespace jax_na::attention::biased::sm80
