// The terms of terms.cuh with a gate for each channel. A block takes a chunk of one value head.
#include "delta/channels.cuh"
#include "delta/inverse.cuh"

namespace jax_na::delta {

constexpr int kWarps = kLogWarps;

template <int kDim>
struct Shared {
  TokenRows<kDim> vectors[2];  // queries, then keys
  ChannelLogs<kDim> logs;
  float norms[2][kChunk], beta[kChunk];
  Scores key_key[kTriangleTiles][32];  // by lane
};

template <typename T, int kDim>
class TermsPass {
  static constexpr int kKeyTiles = kDim / 16;

 public:
  __device__ __forceinline__ TermsPass(Shared<kDim>& shared, float scale, ChunkTerms& terms,
                                       ChannelTerms& more)
      : shared_(shared),
        logs_(shared.logs),
        queries_(shared.vectors[0], shared.norms[0]),
        keys_(shared.vectors[1], shared.norms[1]),
        scale_(scale),
        terms_(terms),
        more_(more) {}

  __device__ __forceinline__ void pairs_within(int i) const {
    const Scores plain = by_row(queries_.norms, i) * by_column(keys_.norms, i) *
                         dot_products(queries_.vectors, i, keys_.vectors, i);
    Products found = {tabulate(
        [&](int row, int column, int n) { return row == column ? element(plain, n) : 0; })};
    Products all[kLevels] = {};
#pragma unroll 1
    for (int k = 0; k < kKeyTiles; ++k) {
      const Scores queries = queries_.tile(i, k), keys = keys_.tile(i, k);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const Scores decay = logs_.to_point_of_level(level, i, k);
        const Tile<T> decayed = round_to<T>(decay * keys);
        all[level].add(round_to<T>(decay * queries), decayed, decayed);
      }
    }
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      found = {found.query_key + of_level(all[level].query_key, level),
               found.key_key + of_level(all[level].key_key, level)};
    }
    keep(found, i, i);
  }

  // Works out the products of tile i with the kCount tiles from `first` on.
  template <int kCount>
  __device__ __forceinline__ void pairs_before(int i, int first) const {
    Products found[kCount] = {};
#pragma unroll 1
    for (int k = 0; k < kKeyTiles; ++k) {
      const Scores decay = logs_.from(16 * i - 1, i, k);
      const Tile<T> queries = round_to<T>(decay * queries_.tile(i, k)),
                    keys = round_to<T>(decay * keys_.tile(i, k));
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const Scores earlier = logs_.until(16 * i - 1, first + n, k) * keys_.tile(first + n, k);
        found[n].add(queries, keys, round_to<T>(earlier));
      }
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) keep(found[n], i, first + n);
  }

  // The scans' vectors carry every decay and norm, so these factors are 1.
  __device__ __forceinline__ void write_factors() const {
    TokenFactors& f = terms_.factors;
    for (int token = lane_index(); token < kChunk; token += 32) {
      f.log_decay[token] = 0, f.beta[token] = shared_.beta[token];
      f.query_norm[token] = queries_.norms[token], f.key_norm[token] = keys_.norms[token];
      f.query_from_start[token] = f.key_from_start[token] = f.key_to_end[token] = 1;
    }
  }

  __device__ __forceinline__ void write_inverse() const {
    store_inverse<T>(terms_, [&](int i, int j) {
      return -1 * by_row(shared_.beta, i) * shared_.key_key[Triangle::index(i, j)][lane_index()];
    });
  }

  // Writes the share of one of so many warps. A lane takes eight channels of a token.
  __device__ __forceinline__ void write_vectors(int warp, int warps) const {
    constexpr int kUnits = kDim / 8;
    using Unit = Run<T, 8>;
    const int unit = lane_index() % kUnits;
    const auto logs_of = [&](int token) {
      return reinterpret_cast<const Run<float, 8>*>(logs_.at[token])[unit];
    };
    const auto last = logs_of(kChunk - 1);
#pragma unroll 1
    for (int token = (32 * warp + lane_index()) / kUnits; token < kChunk;
         token += 32 * warps / kUnits) {
      const auto logs = logs_of(token);
      const auto own = [&](auto& rows) -> Unit& {
        return reinterpret_cast<Unit&>(rows[token][unit]);
      };
      const Unit queries = own(shared_.vectors[0].at), keys = own(shared_.vectors[1].at);
      const float of_query = scale_ * queries_.norms[token], of_key = keys_.norms[token];
      auto& to = more_.vectors;
      own(to[kQueries]) =
          Unit::of([&](int c) { return fast_exp2(logs[c]) * (of_query * queries[c]); });
      own(to[kKeys]) = Unit::of([&](int c) { return fast_exp2(logs[c]) * (of_key * keys[c]); });
      own(to[kWrittenKeys]) =
          Unit::of([&](int c) { return fast_exp2(last[c] - logs[c]) * (of_key * keys[c]); });
    }
  }

 private:
  struct Products {
    Scores query_key, key_key;

    __device__ __forceinline__ void add(const Tile<T>& queries, const Tile<T>& keys,
                                        const Tile<T>& earlier) {
      add_product(query_key, queries, earlier);
      add_product(key_key, keys, earlier);
    }
  };

  __device__ __forceinline__ void keep(const Products& found, int i, int j) const {
    const int index = Triangle::index(i, j);
    store(terms_.mixing[index], round_to<T>(scale_ * found.query_key));
    store(more_.key_key[index], round_to<T>(found.key_key));
    shared_.key_key[index][lane_index()] = found.key_key;
  }

  Shared<kDim>& shared_;
  const ChannelLogs<kDim>& logs_;
  const Normalized<T, kDim> queries_, keys_;
  const float scale_;
  ChunkTerms& terms_;
  ChannelTerms& more_;
};

extern "C" __device__ const int jax_na_shared_bytes = sizeof(Shared<kDim>);

extern "C" __global__ __launch_bounds__(32 * kWarps, 2) void jax_na_delta_channel_terms(
    const __grid_constant__ Problem problem, ChunkTerms* all_terms) {
  using T = Element;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const Chunk chunk = find_chunk_from_last(problem, blockIdx.x / problem.heads);
  if (chunk.tokens <= 0) return;
  const int head = blockIdx.x % problem.heads,
            key_head = head / (problem.heads / problem.key_heads);
  const Copiers<32 * kWarps> copiers = {static_cast<int>(threadIdx.x)};
  copiers.fetch(shared.vectors[0], problem.query, chunk, key_head);
  copiers.fetch(shared.vectors[1], problem.key, chunk, key_head);
  shared.logs.template fetch<32 * kWarps>(problem, chunk, head);
  const int token = threadIdx.x % kChunk;
  if (threadIdx.x < kChunk) {
    shared.beta[token] =
        token < chunk.tokens ? problem.beta[(chunk.first + token) * problem.heads + head] : 0;
  }
  wait_for_copies();
  __syncthreads();

  if (const int array = threadIdx.x / kChunk; array < 2)
    shared.norms[array][token] = norm_of<T>(problem, shared.vectors[array], token);
  shared.logs.accumulate();
  __syncthreads();

  ChannelTerms& more = channel_terms(problem, chunk, head);
  if (threadIdx.x < kDim) more.decay[threadIdx.x] = shared.logs.whole_decay(threadIdx.x);
  const TermsPass<T, kDim> pass(shared, problem.scale,
                                all_terms[chunk.number * problem.heads + head], more);
  const int warp = uniform(warp_index());
  if (warp < kTokenTiles) {
    pass.pairs_within(warp);
  } else if (warp < kTokenTiles + 2) {  // the other four share six tiles
    pass.pairs_before<2>(warp - 2, 0);
  } else {
    pass.pairs_before<1>(warp % 2 ? 3 : 1, warp % 2 * 2);
    if (warp % 2) pass.write_factors();
  }
  __syncthreads();
  // The inverse goes to another scheduler in each block.
  if (const int role = (warp + blockIdx.x) % kWarps; role == 0) {
    pass.write_inverse();
  } else {
    pass.write_vectors(role - 1, kWarps - 1);
  }
}

}  // namespace jax_na::delta
