// The gradients of gradients.cuh with a gate for each channel.
#pragma once

#include "delta/channels.cuh"
#include "delta/chunk_pass.cuh"

namespace jax_na::delta {

template <int kDim>
struct ChannelShared : SharedChunk<kDim> {
  ChannelLogs<kDim> logs;           // and at the end of a head, the terms of the gates' gradient
  float diagonal[kChunk];           // of d_query_key
  float to_end[kTokenTiles][kDim];  // terms whose decay lasts to the chunk's end, by tile of rows
  // The entering state times the leaving gradient, and then all terms that span the chunk.
  float states[kDim];
};

static_assert(sizeof(ChannelShared<kDim>) + sizeof(Slab<kDim>) <= kChannelGradientsBytes);

struct TileSum {
  Scores sum = {};

  __device__ __forceinline__ void add(const Scores& tile) { sum = sum + tile; }
};

// Joins two tiles that have no element in common.
template <typename T>
__device__ __forceinline__ Tile<T> operator|(Tile<T> a, const Tile<T>& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a.at[0][i] |= b.at[0][i];
  return a;
}

// Negates the rows whose token is the earlier one in the pairs of a level.
template <typename T>
__device__ __forceinline__ Tile<T> negate_earlier(Tile<T> tile, int level) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    tile.at[0][i] ^= lane_index() / 4 + i % 2 * 8 >> level & 1 ? 0 : 0x80008000;
  return tile;
}

template <typename T, int kDim, typename Products>
class ChannelPass : public ChunkPass<T, kDim, TileSum, Products> {
  using Base = ChunkPass<T, kDim, TileSum, Products>;
  using Base::problem_, Base::gradients_, Base::chunk_, Base::head_, Base::row_, Base::side_,
      Base::kOwn, Base::channels, Base::column;

 public:
  using Shared = ChannelShared<kDim>;

  __device__ __forceinline__ ChannelPass(const Problem& problem, const Gradients& gradients,
                                         const Chunk& chunk, Shared& shared)
      : Base(problem, gradients, chunk, shared), shared_(shared) {}

  __device__ __forceinline__ void start_head(int head) const {
    shared_.logs.template fetch<32 * kWarps>(problem_, chunk_, head);
    const Copiers<32 * kWarps> copiers = {static_cast<int>(threadIdx.x)};
    copiers.fetch(shared_.d_key_key, channel_terms(problem_, chunk_, head).key_key);
  }

  __device__ __forceinline__ void finish_head(const TokenFactors& f, int head) {
    wait_for_copies();
    __syncthreads();
    share_pairs(f);
    if (warp_index() < kDim / 16) store_column_sums(head_.states.sum, shared_.states, warp_index());
    this->keep_norms(f);
    shared_.logs.accumulate();
    __syncthreads();
    if (threadIdx.x < kDim) shared_.states[threadIdx.x] *= shared_.logs.whole_decay(threadIdx.x);
    Scores terms[kOwn];
#pragma unroll
    for (int k = 0; k < kOwn; ++k) terms[k] = add_gradients(f, k);
    head_.d_beta.store(shared_.d_beta[side_], row_);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      tabulate([&](int row, int column, int i) {
        return shared_.logs.at[16 * row_ + row][16 * channels(k) + column] = element(terms[k], i);
      });
    }
    if (threadIdx.x < kDim) {
#pragma unroll
      for (const auto& part : shared_.to_end) shared_.states[threadIdx.x] += part[threadIdx.x];
    }
    __syncthreads();
    write_gate_gradients(head);
    __syncthreads();
  }

 private:
  // The sums for one tile of tokens and channels. A pair's term enters `ending` at its later token
  // and leaves it at the earlier one, from the same rounded factors, so that the two cancel outside
  // its span.
  struct Sums {
    Scores query, key, d_query, d_key, ending;

    __device__ __forceinline__ void add_as_later(const Scores& decay, const Scores& for_query,
                                                 const Scores& for_key) {
      d_query = d_query + decay * for_query, d_key = d_key + decay * for_key;
      ending = ending + rounded(decay * query) * for_query + rounded(decay * key) * for_key;
    }

    __device__ __forceinline__ void add_as_earlier(const Scores& decay, const Scores& for_key) {
      d_key = d_key + decay * for_key, ending = ending - rounded(decay * key) * for_key;
    }

    __device__ __forceinline__ static Scores rounded(const Scores& tile) {
      return widen(round_to<T>(tile));
    }
  };

  // Each tile of d_key_key takes the place of the dot products that start_head() has brought.
  __device__ __forceinline__ void share_pairs(const TokenFactors& f) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int i = row_, j = column(n), index = Triangle::index(i, j);
      if (j > i) continue;
      const Scores d_query_key = problem_.scale * head_.d_mixing[n];
      const Scores d_lower = lower_part(-1 * head_.minus_d_lower[n], i, j, 1);
      head_.d_beta.add(d_lower * widen(load<T>(shared_.d_key_key[index])));
      store(shared_.d_query_key[index], round_to<T>(d_query_key));
      store(shared_.d_key_key[index], round_to<T>(by_row(f.beta, i) * d_lower));
      tabulate([&](int row, int column, int e) {
        if (i == j && row == column) shared_.diagonal[16 * i + row] = element(d_query_key, e);
        return 0;
      });
    }
  }

  // Gives the terms whose sums over later tokens are the gates' gradient, but for a constant.
  __device__ __forceinline__ Scores add_gradients(const TokenFactors& f, int own) {
    const int k = channels(own);
    const ChannelLogs<kDim>& logs = shared_.logs;
    const Normalized<T, kDim> queries(shared_.queries, f.query_norm),
        keys(shared_.keys, f.key_norm);
    Sums sums = {queries.tile(row_, k), keys.tile(row_, k)};
    const Scores from_start = logs.from_start(row_, k), diagonal = by_row(shared_.diagonal, row_);
    const Scores read = problem_.scale * from_start * head_.read[own];
    const Scores unweighted = -1 * from_start * head_.recalled[own];
    const Scores recalled = by_row(f.beta, row_) * unweighted;
    const Scores written = logs.until(kChunk - 1, row_, k) * head_.written[own];
    head_.d_beta.add(unweighted * sums.key);
    store_column_sums(written * sums.key, shared_.to_end[row_], k);
    sums.d_query = read + diagonal * sums.key;
    sums.d_key = recalled + written + diagonal * sums.query;
    sums.ending = read * sums.query + (recalled - written) * sums.key;
    add_pairs_within(sums, k);
    add_pairs_between(sums, queries, keys, k);
    this->d_query_[own] = this->d_query_[own] + by_row(f.query_norm, row_) * sums.d_query;
    this->d_key_[own] = this->d_key_[own] + by_row(f.key_norm, row_) * sums.d_key;
    return sums.ending;
  }

  __device__ __forceinline__ void add_pairs_within(Sums& sums, int k) const {
    const SharedMatrix<T, Triangle> d_query_key(shared_.d_query_key), d_key_key(shared_.d_key_key);
#pragma unroll 1
    for (int level = 0; level < kLevels; ++level) {
      const Scores decay = shared_.logs.to_point_of_level(level, row_, k);
      const Tile<T> own_queries = round_to<T>(decay * sums.query),
                    own_keys = round_to<T>(decay * sums.key), keys = transpose(own_keys);
      // On each level a token is either the later or the earlier one, so the two share a sum.
      Scores for_query = {}, for_key = {};
      add_product(for_query, of_level<false>(d_query_key.tile(row_, row_), level), keys);
      add_product(for_key,
                  of_level<false>(d_key_key.tile(row_, row_), level) |
                      of_level<true>(d_key_key.transposed_left(row_, row_), level),
                  keys);
      add_product(for_key, of_level<true>(d_query_key.transposed_left(row_, row_), level),
                  transpose(own_queries));
      sums.d_query = sums.d_query + decay * for_query, sums.d_key = sums.d_key + decay * for_key;
      sums.ending = sums.ending + widen(own_queries) * for_query +
                    widen(negate_earlier(own_keys, level)) * for_key;
    }
  }

  __device__ __forceinline__ void add_pairs_between(Sums& sums, const Normalized<T, kDim>& queries,
                                                    const Normalized<T, kDim>& keys, int k) const {
    const SharedMatrix<T, Triangle> d_query_key(shared_.d_query_key), d_key_key(shared_.d_key_key);
    const ChannelLogs<kDim>& logs = shared_.logs;
    const auto decayed = [k](const Scores& decay, const Normalized<T, kDim>& vectors, int i) {
      return transpose(round_to<T>(decay * vectors.tile(i, k)));
    };
    if (const int point = 16 * row_ - 1; row_ > 0) {
      Scores for_query = {}, for_key = {};
#pragma unroll 1
      for (int j = 0; j < row_; ++j) {
        const Tile<T> earlier = decayed(logs.until(point, j, k), keys, j);
        add_product(for_query, d_query_key.tile(row_, j), earlier);
        add_product(for_key, d_key_key.tile(row_, j), earlier);
      }
      sums.add_as_later(logs.from(point, row_, k), for_query, for_key);
    }
#pragma unroll 1
    for (int i = row_ + 1; i < kTokenTiles; ++i) {
      const Scores decay = logs.from(16 * i - 1, i, k);
      Scores for_key = {};
      add_product(for_key, d_query_key.transposed_left(i, row_), decayed(decay, queries, i));
      add_product(for_key, d_key_key.transposed_left(i, row_), decayed(decay, keys, i));
      sums.add_as_earlier(logs.until(16 * i - 1, row_, k), for_key);
    }
  }

  __device__ __forceinline__ void write_gate_gradients(int head) const {
    const auto at = [&](int token) { return size_t{chunk_.first + token} * problem_.heads + head; };
    if (const int token = threadIdx.x; token < chunk_.tokens)
      gradients_.d_beta[at(token)] = shared_.d_beta[0][token] + shared_.d_beta[1][token];
    shared_.logs.sum_backwards(shared_.states, [&](int token, int channel, const Four& sums) {
      if (token < chunk_.tokens && channel < problem_.key_dim)
        *reinterpret_cast<Four*>(gradients_.d_g + at(token) * problem_.key_dim + channel) = sums;
    });
  }

  Shared& shared_;
};

}  // namespace jax_na::delta
