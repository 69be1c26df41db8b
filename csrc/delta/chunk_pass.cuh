// What the kernels for the gradients of query, key and gates share. A block takes a chunk of one
// key head and goes through its value heads, so the sum over them needs no atomics.
#pragma once

#include "delta/chunks.cuh"

namespace jax_na::delta {

constexpr int kWarps = 2 * kTokenTiles;
constexpr int kSlabTiles = kValueSlab / 16;

// kValueSlab channels of one value head.
template <int kDim>
struct Slab {
  TokenRows<kValueSlab> d_out, values;
  StoredTile updates[kSlabTiles][kTokenTiles], d_targets[kSlabTiles][kTokenTiles];
  StoredTile state[kSlabTiles][kDim / 16], d_state[kSlabTiles][kDim / 16];
  TokenFactors factors;  // with the head's last slab
};

template <int kDim>
struct SharedChunk {
  TokenRows<kDim> queries, keys;
  StoredTile d_query_key[kTriangleTiles], d_key_key[kTriangleTiles];  // of the dot products
  float d_beta[2][kChunk];                                            // by side
  float along[2][2][kChunk];  // [array][side]: a vector times its gradient
  float norms[2][kChunk];
};

// Two warps, the sides, share 16 tokens. Each has half of the key's channels, and every other tile
// of pairs. `StateSums` adds up the tiles of the entering state times the leaving gradient.
template <typename T, int kDim, typename StateSums, typename Products>
class ChunkPass {
 public:
  __device__ __forceinline__ ChunkPass(const Problem& problem, const Gradients& gradients,
                                       const Chunk& chunk, SharedChunk<kDim>& shared)
      : problem_(problem),
        gradients_(gradients),
        chunk_(chunk),
        shared_(shared),
        queries_(&shared.queries),
        keys_(&shared.keys),
        side_(uniform(warp_index() / kTokenTiles)),
        // Low rows have more pairs, so each scheduler gets a high and a low one.
        row_(uniform((warp_index() ^ -side_) & (kTokenTiles - 1))) {}

  __device__ __forceinline__ void clear_sums() { head_ = {}; }

  __device__ __forceinline__ void add_slab(const Slab<kDim>& stage) {
    const SharedMatrix<T, TokenRows<kValueSlab>> d_outs(&stage.d_out), values(&stage.values);
    const SharedMatrix<T, Rectangle<kTokenTiles>> updates(stage.updates),
        d_targets(stage.d_targets);
    const SharedMatrix<T, Rectangle<kDim / 16>> state(stage.state), d_state(stage.d_state);
    const auto from = [](const StoredTile* first) {
      return Products(uniform(shared_address(first)));
    };
    const Products of_state = from(stage.state[0] + channels(0)),
                   of_d_state = from(stage.d_state[0] + channels(0)),
                   of_updates = from(stage.updates[0] + column(0));
    HeadSums& h = head_;
#pragma unroll
    for (int v = 0; v < kSlabTiles; ++v) {
      const Tile<T> d_out = d_outs.tile(row_, v), d_target = d_targets.transposed_left(v, row_),
                    update = updates.transposed_left(v, row_);
      v ? Products::open()
        : Products::open(h.read, h.recalled, h.written, h.d_mixing, h.minus_d_lower);
      of_state.add(v * kDim / 16, Into{h.read, d_out}, Into{h.recalled, d_target});
      of_d_state.add(v * kDim / 16, Into{h.written, update});
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if (Products::kWarpsMayDiffer && column(n) > row_) continue;
        of_updates.template add<true>(v * kTokenTiles + 2 * n, Into{h.d_mixing[n], d_out},
                                      Into{h.minus_d_lower[n], d_target});
      }
      Products::close();
    }
    h.d_beta.add(widen(d_targets.transposed(side_, row_)) * widen(values.tile(row_, side_)));
    if (warp_index() < kDim / 16) {
#pragma unroll
      for (int v = 0; v < kSlabTiles; ++v)
        h.states.add(widen(state.tile(v, warp_index())) * widen(d_state.tile(v, warp_index())));
    }
    Products::template wait<0>(h.read, h.recalled, h.written, h.d_mixing, h.minus_d_lower);
  }

  __device__ __forceinline__ void write(int key_head) {
    if (problem_.normalizes) {
      measure_along(queries_, d_query_, 0);
      measure_along(keys_, d_key_, 1);
      __syncthreads();
    }
    write_vectors(queries_, d_query_, 0, gradients_.d_query, key_head);
    write_vectors(keys_, d_key_, 1, gradients_.d_key, key_head);
  }

 protected:
  static constexpr int kOwn = kDim / 32;  // tiles of channels
  using SharedVectors = SharedMatrix<T, TokenRows<kDim>>;

  __device__ __forceinline__ int channels(int k) const { return side_ * kOwn + k; }
  __device__ __forceinline__ int column(int n) const { return side_ + 2 * n; }

  __device__ __forceinline__ void keep_norms(const TokenFactors& f) const {
    if (threadIdx.x < kChunk) {
      shared_.norms[0][threadIdx.x] = f.query_norm[threadIdx.x];
      shared_.norms[1][threadIdx.x] = f.key_norm[threadIdx.x];
    }
  }

  __device__ __forceinline__ void measure_along(const SharedVectors& vectors,
                                                const Scores (&gradient)[kOwn], int array) const {
    RowSums along;
#pragma unroll
    for (int k = 0; k < kOwn; ++k) along.add(gradient[k] * widen(vectors.tile(row_, channels(k))));
    along.store(shared_.along[array][side_], row_);
  }

  // So far the norms counted as constants. Their own gradient removes the part along the vector.
  __device__ __forceinline__ void write_vectors(const SharedVectors& vectors,
                                                const Scores (&gradient)[kOwn], int array,
                                                const Vectors& to, int key_head) const {
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      Scores tile = gradient[k];
      if (problem_.normalizes) {
        const Scores norm = by_row(shared_.norms[array], row_);
        const Scores along =
            by_row(shared_.along[array][0], row_) + by_row(shared_.along[array][1], row_);
        tile = tile - norm * norm * along * widen(vectors.tile(row_, channels(k)));
      }
      store_tile(round_to<T>(tile),
                 to.data + unit_index(to, chunk_.first + 16 * row_, key_head, 2 * channels(k)),
                 to.token_units, chunk_.tokens - 16 * row_, to.head_units - 2 * channels(k));
    }
  }

  // Sums over one head's value channels.
  struct HeadSums {
    Scores read[kOwn], recalled[kOwn], written[kOwn];  // d_out S^T, d_targets S^T and U d_state^T
    Scores d_mixing[2], minus_d_lower[2];
    RowSums d_beta;
    StateSums states;
  };

  const Problem& problem_;
  const Gradients& gradients_;
  const Chunk& chunk_;
  SharedChunk<kDim>& shared_;
  const SharedVectors queries_, keys_;
  const int side_, row_;
  HeadSums head_;
  Scores d_query_[kOwn] = {}, d_key_[kOwn] = {};
};

// A pass is a ChunkPass with the type Shared, start_head() and finish_head().
template <typename Pass>
constexpr int kSlabStages =
    stages_that_fit(sizeof(Slab<kDim>), kCardSharedBytes - sizeof(typename Pass::Shared));
template <typename Pass>
constexpr int kChunkPassBytes =
    sizeof(typename Pass::Shared) + kSlabStages<Pass> * sizeof(Slab<kDim>);

template <typename Pass, typename Products>
__device__ __forceinline__ void run_chunk_pass(const Problem& problem, const ChunkTerms* terms,
                                               const History& history, const Gradients& gradients) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  const Chunk chunk = find_chunk(problem, blockIdx.x / problem.key_heads);
  if (chunk.tokens <= 0) return;
  const int key_head = blockIdx.x % problem.key_heads, members = problem.heads / problem.key_heads;
  const uint32_t slabs = problem.value_slabs;
  const Copiers<32 * kWarps> copiers = {static_cast<int>(threadIdx.x)};
  copiers.fetch(shared.queries, problem.query, chunk, key_head);
  copiers.fetch(shared.keys, problem.key, chunk, key_head);

  const size_t first_record = chunk.number * problem.heads + key_head * members;
  auto fetch = [&, member = 0, slab = 0](int n, Slab<kDim>& to) mutable {
    const int head = key_head * members + member, unit = slab * kValueSlab / 8;
    const size_t tile = (first_record * slabs + n) * kSlabTiles;
    copiers.fetch(to.d_out, gradients.d_out, chunk, head, unit);
    copiers.fetch(to.values, problem.value, chunk, head, unit);
    copiers.fetch(to.updates, history.updates + tile * kTokenTiles);
    copiers.fetch(to.d_targets, history.d_targets + tile * kTokenTiles);
    copiers.fetch(to.state, history.states + tile * (kDim / 16));
    copiers.fetch(to.d_state, history.d_states + tile * (kDim / 16));
    if (++slab < slabs) return;
    copiers.fetch(to.factors, &terms[first_record + member].factors);
    slab = 0, ++member;
  };
  Ring<Products, Slab<kDim>, decltype(fetch)> ring(reinterpret_cast<Slab<kDim>*>(&shared + 1),
                                                   kSlabStages<Pass>, members * slabs, fetch);
  Pass pass(problem, gradients, chunk, shared);
#pragma unroll 1
  for (int head = key_head * members; head < (key_head + 1) * members; ++head) {
    pass.clear_sums();
    const Slab<kDim>* stage;
    int slab = 0;
#pragma unroll 1
    do {
      stage = &ring.next();
      if (slab == 0) pass.start_head(head);
      pass.add_slab(*stage);
    } while (++slab < slabs);
    pass.finish_head(stage->factors, head);
  }
  pass.write(key_head);
}

}  // namespace jax_na::delta
