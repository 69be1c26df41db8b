// A block's share of the work, and how the kernel for a call's types is launched.
#pragma once

#include <algorithm>

#include "attention/triangle/products.cuh"
#include "attention/triangle/stream.cuh"
#include "common/launch.cuh"

namespace jax_na::attention::triangle {

constexpr int kTileTokens = 64;
constexpr int kSteps = kTileTokens / 16;

__device__ __forceinline__ const float* key_terms(const Problem& problem, uint32_t row) {
  return problem.key_terms + int64_t{row} * problem.padded;
}

__device__ __forceinline__ float* statistics(const Problem& problem, const Backward& given,
                                             uint32_t row, int head) {
  return given.statistics + (int64_t{row} * problem.heads + head) * 2 * problem.padded;
}

// A warp's tokens against a run of others.
class BiasStrip {
 public:
  __device__ __forceinline__ BiasStrip(const Problem& problem, int item, int head, int first)
      : at_(offset(problem, item, head, first) + problem.bias), steps_(problem.padded / 16) {}

  __device__ __forceinline__ static int64_t offset(const Problem& problem, int item, int head,
                                                   int first) {
    const int64_t steps = problem.padded / 16;
    return ((int64_t{item} * problem.heads + head) * steps + first / 16) * steps * 64 +
           lane_index();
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

// In the forward, query and key passes a block has kPadding tokens of kRows rows, and a warp has
// kPatches times 16 of those tokens. Each piece of the bias that it loads serves all the rows.
template <int kPatchCount, int kRowCount, int kResidentCount>
struct Shape {
  static constexpr int kPatches = kPatchCount, kRows = kRowCount, kWarps = kPadding / 16 / kPatches;
  static constexpr int kResident = kResidentCount;  // blocks on a multiprocessor
};

// The shape for vectors of 64 bytes, for those of 128, or else the smallest.
template <typename T, int kDim, typename Narrow, typename Middle>
using ShapeFor =
    std::conditional_t<kDim * sizeof(T) == 64, Narrow,
                       std::conditional_t<kDim * sizeof(T) == 128 && !std::is_same_v<T, Float32>,
                                          Middle, Shape<1, 1, 1>>>;

template <typename T, int kDim, int kTerms, typename S>
class Block : public S {
 public:
  using RowTile = Tile<kDim * sizeof(T), kTileTokens, kTerms>;
  static constexpr int kBytes = S::kRows * RowTile::kBytes;

  static int64_t count(const Problem& p) {
    return int64_t{p.batch} * groups(p) * (p.padded / kPadding) * p.heads;
  }

  // Heads vary fastest, since they share cache lines, and then the blocks that share tiles.
  __device__ __forceinline__ explicit Block(const Problem& problem) : problem_(problem) {
    const uint32_t tiles = problem.padded / kPadding, place = blockIdx.x / problem.heads;
    head = blockIdx.x % problem.heads;
    first = place % tiles * kPadding + warp_index() * 16 * S::kPatches;
    item = place / tiles / groups(problem);
    first_row_ = place / tiles % groups(problem) * S::kRows;
  }

  int item, head;
  int first;  // of this warp's tokens

  __device__ __forceinline__ bool has_tokens() const { return first < problem_.tokens; }

  // Counted over the batch. Rows past the last repeat it, and are not stored.
  __device__ __forceinline__ uint32_t row(int r) const {
    return item * problem_.rows + min(first_row_ + r, problem_.rows - 1);
  }
  __device__ __forceinline__ bool has_row(int r) const { return first_row_ + r < problem_.rows; }

  __device__ __forceinline__ int token(int patch, int half) const {
    return first + 16 * patch + lane_index() / 4 + 8 * half;
  }

  __device__ __forceinline__ RowTokens tokens(int r, int patch) const {
    const uint32_t start = row(r) * problem_.tokens, upper = token(patch, 0),
                   lower = token(patch, 1);
    return {{start + upper, start + lower},
            {has_row(r) && upper < problem_.tokens, has_row(r) && lower < problem_.tokens}};
  }

  __device__ __forceinline__ void load(Operand<T, kDim> (&to)[S::kPatches], const Vectors& from,
                                       int r) const {
#pragma unroll
    for (int patch = 0; patch < S::kPatches; ++patch) {
      const RowTokens own = tokens(r, patch);
#pragma unroll
      for (int i = 0; i < 4 * Operand<T, kDim>::kDepths; ++i) {
        const auto* unit = reinterpret_cast<const uint32_t*>(
            from.data + unit_index(from, own.token[i % 2], head, 0) + i / 2);
        const bool exists = own.inside[i % 2] && i / 2 < from.head_units;
        to[patch].at[i / 4][i % 4] = prepare_factor<T>(exists ? __ldg(unit + lane_index() % 4) : 0);
      }
    }
  }

  __device__ __forceinline__ void store(const Accumulator<kDim> (&sums)[S::kPatches], float factor,
                                        const Vectors& to, int r) const {
#pragma unroll
    for (int patch = 0; patch < S::kPatches; ++patch)
      store_rows<T>(sums[patch], {factor, factor}, to, head, tokens(r, patch));
  }

  // All tokens of the block's rows of two arrays. terms(row) gives where a row's terms start.
  template <typename Terms>
  __device__ __forceinline__ auto stream(const void* memory, int buffers, const Vectors& a,
                                         const Vectors& b, bool hides, Terms terms) const {
    const auto fetch = [this, &a, &b, hides, terms](int n, uint32_t buffer, uint32_t earlier,
                                                    int lead) {
#pragma unroll 1
      for (int r = 0; r < S::kRows; ++r) {
        const float* own = terms(row(r)) + n * kTileTokens;
        const TileTerms sources = {own, earlier ? tile(earlier, r).at : 0,
                                   lead ? own + lead * kTileTokens : nullptr};
        tile(buffer, r).template fetch<32 * S::kWarps>(problem_, a, b, sources, hides, row(r), head,
                                                       n * kTileTokens);
      }
    };
    const int count = (problem_.tokens + kTileTokens - 1) / kTileTokens;
    return Stream<kBytes, decltype(fetch)>(memory, buffers, count, fetch);
  }

  __device__ __forceinline__ auto stream_keys(const void* memory, int buffers) const {
    return stream(memory, buffers, problem_.key, problem_.value, problem_.has_mask,
                  [this](uint32_t row) { return key_terms(problem_, row); });
  }

  // Calls act(r, its tile, step, bias) for each row and each step of the stream.
  template <typename Tiles, typename Action>
  __device__ __forceinline__ void for_each_step(const Tiles& tiles, Action act) const {
    const BiasStrip strip(problem_, item, head, first);
    Scores bias[2][S::kPatches];
    strip.read(bias[0], 0);
    tiles.run([&](int n, uint32_t buffer) {
      if (!has_tokens()) return;
#pragma unroll 1
      for (int pair = 0; pair < kSteps; pair += 2) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          strip.read(bias[1 - j], n * kSteps + pair + j + 1);
#pragma unroll
          for (int r = 0; r < S::kRows; ++r) act(r, tile(buffer, r), pair + j, bias[j]);
        }
      }
    });
  }

  __device__ __forceinline__ static RowTile tile(uint32_t buffer, int r) {
    return {buffer + r * RowTile::kBytes};
  }

 private:
  __host__ __device__ static int groups(const Problem& p) { return (p.rows - 1) / S::kRows + 1; }

  const Problem& problem_;
  int first_row_;
};

// A pass is a class with the type B, which is like Block, and run(problem, buffers, memory, ...).
template <typename Pass, typename... Arrays>
__global__ __launch_bounds__(32 * Pass::B::kWarps, Pass::B::kResident) void triangle_kernel(
    const __grid_constant__ Problem problem, int buffers, Arrays... arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, buffers, memory, arrays...);
}

template <typename Pass, typename... Arrays>
cudaError_t launch_pass(const Problem& problem, int copies, cudaStream_t stream,
                        const Arrays&... arrays) {
  using B = typename Pass::B;
  const int buffers = std::clamp(problem.shared_bytes / B::kResident / B::kBytes, 1, 3);
  return launch_kernel(triangle_kernel<Pass, Arrays...>, dim3(B::count(problem), copies),
                       32 * B::kWarps, buffers * B::kBytes, stream, problem, buffers, arrays...);
}

template <template <typename, int> class Pass, typename T, typename... Rest>
cudaError_t launch_for_type(const Problem& problem, const Rest&... rest) {
  const int dim = std::max(problem.query.head_units, problem.value.head_units) * 16 / sizeof(T);
  return dim <= 32 ? launch_pass<Pass<T, 32>>(problem, rest...)
                   : launch_pass<Pass<T, 64>>(problem, rest...);
}

// Takes what launch_pass() takes.
template <template <typename, int> class Pass, typename... Rest>
cudaError_t launch(const Problem& problem, const Rest&... rest) {
  if (problem.element == Element::kFloat16) return launch_for_type<Pass, __half>(problem, rest...);
  if (problem.element == Element::kBfloat16)
    return launch_for_type<Pass, __nv_bfloat16>(problem, rest...);
  return problem.is_exact ? launch_for_type<Pass, Float32>(problem, rest...)
                          : launch_for_type<Pass, Tf32>(problem, rest...);
}

}  // namespace jax_na::attention::triangle
