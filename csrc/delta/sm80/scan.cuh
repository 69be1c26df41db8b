// The scans with mma.sync. Half of a block's warps scan, and the others do the copying.
#include "delta/scanner.cuh"
#include "delta/sm80/products.cuh"

namespace jax_na::delta {

constexpr int kScanners = kScanChannels / 16;  // warps
constexpr int kCopiers = 128;                  // threads
constexpr int kThreads = 32 * kScanners + kCopiers;

template <typename T, int kKeyDim, bool kGated>
class Stage {
 public:
  static constexpr int kDim = kKeyDim, kArrays = kGated ? 3 : 2;
  static constexpr bool kGatesChannels = kGated;
  using Products = WarpProducts;

  __device__ __forceinline__ void fetch(const Problem& problem, const ChunkTerms* terms,
                                        const Vectors& d_out, const Place& place,
                                        const Route& route, const Chunk& chunk) {
    const Copiers<kCopiers> copiers = {static_cast<int>(threadIdx.x) - 32 * kScanners};
    const int key_head = place.head / (problem.heads / problem.key_heads);
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      if (array == kQueries && !route.needs_queries) continue;
      if constexpr (kGated) {
        uint4* decayed = channel_terms(problem, chunk, place.head).vectors[array][0];
        copiers.fetch(vectors_[array], {decayed, kDim / 8, kDim / 8}, {0, kChunk}, 0);
      } else {
        copiers.fetch(vectors_[array], array == kQueries ? problem.query : problem.key, chunk,
                      key_head);
      }
    }
    if (kGated) copiers.fetch(decay_, channel_terms(problem, chunk, place.head).decay);
    Vectors values = route.is_reversed ? d_out : problem.value;
    if (route.starts_from_identity) values.head_units = 0;
    copiers.fetch(values_, values, chunk, place.head, place.first_channel / 8);
    copiers.fetch(terms_, terms + chunk.number * problem.heads + place.head);
  }

  __device__ __forceinline__ const ChunkTerms& terms() const { return terms_; }
  __device__ __forceinline__ const float* decay() const { return decay_; }

  __device__ __forceinline__ Tile<T> values(int i) const {
    return SharedMatrix<T, TokenRows<kScanChannels>>(&values_).transposed_left(i, warp_index());
  }

  __device__ __forceinline__ void read(Scores (&sums)[kTokenTiles],
                                       const Tile<T> (&state)[kDim / 16], Array array) const {
#pragma unroll
    for (Scores& sum : sums) sum = {};
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) add_product(sums[i], state[k], of(array).right(i, k));
    }
  }

  __device__ __forceinline__ void write(Scores (&state)[kDim / 16],
                                        const Tile<T> (&weights)[kTokenTiles], Array array) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int k = 0; k < kDim / 16; ++k)
        add_product(state[k], weights[i], of(array).transposed(i, k));
    }
  }

 private:
  __device__ __forceinline__ auto of(Array array) const {
    return SharedMatrix<T, TokenRows<kDim>>(vectors_ + min(int(array), kArrays - 1));
  }

  TokenRows<kDim> vectors_[kArrays];
  float decay_[kDim];
  TokenRows<kScanChannels> values_;
  ChunkTerms terms_;
};

using S = Stage<Element, kDim, kGatesChannels>;
constexpr int kStages = stages_that_fit(sizeof(S), kCardSharedBytes);

extern "C" __device__ const int jax_na_shared_bytes = kStages * sizeof(S);

extern "C" __global__ __launch_bounds__(kThreads, 1) void jax_na_delta_sm80_scan(
    const __grid_constant__ Problem problem, const ChunkTerms* terms, int runs,
    const __grid_constant__ Vectors d_out, const __grid_constant__ Arrays arrays) {
  extern __shared__ uint4 memory[];
  auto* slots = reinterpret_cast<S*>(memory);
  const Place place(problem, runs, kScanChannels);
  const int count = place.sequence.chunks();
  const auto nothing = [](int, S&) {};
  take_route(problem, arrays, [&](const Route& route, auto step) {
    if (place.first_channel >= route.columns) return;
    if (uniform(warp_index()) >= kScanners) {
      const auto fetch = [&](int n, S& to) {
        to.fetch(problem, terms, d_out, place, route, place.chunk(route, n));
      };
      Ring<WarpProducts, S, decltype(fetch)> ring(slots, kStages, count, fetch);
#pragma unroll 1
      for (int n = 0; n < count; ++n) ring.next();
    } else {
      Scanner<Element, S> scanner(problem, place, route, warp_index());
      Ring<WarpProducts, S, decltype(nothing)> ring(slots, kStages, count, nothing);
#pragma unroll 1
      for (int n = 0; n < count; ++n) step(scanner, ring.next(), place.chunk(route, n));
      scanner.finish();
    }
  });
}

}  // namespace jax_na::delta
