// The gradients of query, key and gates, from the scans' history. A block takes a chunk of one
// key head and goes through its value heads, so the sum over them needs no atomics.
#include "delta/chunks.cuh"

namespace jax_na::delta {
namespace {

constexpr int kWarps = 2 * kTokenTiles;
constexpr int kSlabTiles = kValueSlab / 16;

// kValueSlab channels of one value head.
template <int kDim>
struct Stage {
  TokenRows<kValueSlab> d_out, values;
  StoredTile updates[kSlabTiles][kTokenTiles], d_targets[kSlabTiles][kTokenTiles];
  StoredTile state[kSlabTiles][kDim / 16], d_state[kSlabTiles][kDim / 16];
  TokenFactors factors;  // with the head's last slab
};

// A gate's gradient sums the terms whose decay spans its token. A term that spans none is never
// added, rather than added and taken away again, so a strong decay leaves no noise.
struct GateSums {
  float ending[2][kChunk];              // terms whose decay ends with this token, by side
  float starting[kTokenTiles][kChunk];  // those of them that start after this one, by tile of rows
  float to_end[2][kChunk];              // from after this token to the chunk's end
  float whole[kWarps];                  // from the chunk's start to its end
  float d_beta[2][kChunk];
};

template <int kDim>
struct Shared {
  TokenRows<kDim> queries, keys;
  StoredTile d_query_key[kTriangleTiles], d_key_key[kTriangleTiles];  // of the dot products
  GateSums sums;
  float along[2][2][kChunk];  // [array][side]: a vector times its gradient
  float norms[2][kChunk];
};

// Two warps, the sides, share 16 tokens. Each has half of the key's channels, and every other tile
// of pairs.
template <typename T, int kDim>
class GradientPass {
  static constexpr int kOwn = kDim / 32;  // tiles of channels

 public:
  __device__ __forceinline__ GradientPass(const Problem& problem, const Gradients& gradients,
                                          const Chunk& chunk, Shared<kDim>& shared)
      : problem_(problem),
        gradients_(gradients),
        chunk_(chunk),
        shared_(shared),
        queries_(&shared.queries),
        keys_(&shared.keys),
        side_(uniform(warp_index() / kTokenTiles)),
        // Low rows have more pairs, so each scheduler gets a high and a low one.
        row_(uniform((warp_index() ^ -side_) & (kTokenTiles - 1))) {}

  __device__ __forceinline__ void add_slab(const Stage<kDim>& stage) {
    const SharedMatrix<T, TokenRows<kValueSlab>> d_outs(&stage.d_out), values(&stage.values);
    const SharedMatrix<T, Rectangle<kTokenTiles>> updates(stage.updates),
        d_targets(stage.d_targets);
    const SharedMatrix<T, Rectangle<kDim / 16>> state(stage.state), d_state(stage.d_state);
#pragma unroll
    for (int v = 0; v < kSlabTiles; ++v) {
      const Tile<T> d_out = d_outs.tile(row_, v), d_target = d_targets.transposed(v, row_),
                    update = updates.transposed(v, row_);
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        const Tile<T> entering = state.transposed(v, channels(k));
        add_product(head_.read[k], d_out, entering);
        add_product(head_.recalled[k], d_target, entering);
        add_product(head_.written[k], update, d_state.transposed(v, channels(k)));
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if (column(n) > row_) continue;
        const Tile<T> earlier = updates.transposed(v, column(n));
        add_product(head_.d_mixing[n], d_out, earlier);
        add_product(head_.minus_d_lower[n], d_target, earlier);
      }
      if (v == side_) head_.d_beta.add(widen(d_target) * widen(values.tile(row_, v)));
      if (warp_index() < kDim / 16)
        head_.states.add(widen(state.tile(v, warp_index())) * widen(d_state.tile(v, warp_index())));
    }
  }

  __device__ __forceinline__ void finish_head(const TokenFactors& f, int head) {
    RowSums ending;
    add_state_terms(f, ending);
    share_pair_terms(f, ending);
    ending.store(shared_.sums.ending[side_], row_);
    head_.d_beta.store(shared_.sums.d_beta[side_], row_);
    if (threadIdx.x < kChunk) {
      shared_.norms[0][threadIdx.x] = f.query_norm[threadIdx.x];
      shared_.norms[1][threadIdx.x] = f.key_norm[threadIdx.x];
    }
    head_ = {};
    if (problem_.initial && gradients_.d_final) use_unrounded_states(f, head);
    __syncthreads();
    if (warp_index() == 0) write_gate_gradients(head);
    add_pair_terms();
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

 private:
  using SharedVectors = SharedMatrix<T, TokenRows<kDim>>;

  __device__ __forceinline__ int channels(int k) const { return side_ * kOwn + k; }
  __device__ __forceinline__ int column(int n) const { return side_ + 2 * n; }

  __device__ __forceinline__ void add_state_terms(const TokenFactors& f, RowSums& ending) {
    RowSums to_end;
#pragma unroll
    for (int k = 0; k < kOwn; ++k) {
      const Scores key = widen(keys_.tile(row_, channels(k)));
      const Scores read = by_row(f.query_from_start, row_) * head_.read[k];
      const Scores unweighted = -1 * by_row(f.key_from_start, row_) * head_.recalled[k];
      const Scores recalled = by_row(f.beta, row_) * unweighted;
      const Scores written = by_row(f.key_to_end, row_) * head_.written[k];
      d_query_[k] = d_query_[k] + read;
      d_key_[k] = d_key_[k] + recalled + written;
      ending.add(read * widen(queries_.tile(row_, channels(k))));
      ending.add(recalled * key);
      head_.d_beta.add(unweighted * key);
      to_end.add(written * key);
    }
    to_end.store(shared_.sums.to_end[side_], row_);
    share_whole(f, head_.states.at[0] + head_.states.at[1]);
  }

  // Takes this lane's share of the dot product of the entering state and the leaving gradient.
  __device__ __forceinline__ void share_whole(const TokenFactors& f, float states) const {
    states = sum_through_lane(states);
    if (lane_index() == 31)
      shared_.sums.whole[warp_index()] = fast_exp2(f.log_decay[kChunk - 1]) * states;
  }

  // In a sequence of one chunk, that product can outweigh every other term of the gates' gradient,
  // and the caller has given both of its factors in float32.
  __device__ __forceinline__ void use_unrounded_states(const TokenFactors& f, int head) const {
    const Sequence sequence = find_sequence(problem_, chunk_.number);
    if (sequence.chunks() > 1) return;
    const int size = problem_.key_dim * problem_.value_dim;
    const size_t first = (size_t{sequence.number} * problem_.heads + head) * size;
    float sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += 32 * kWarps)
      sum = fmaf(__ldg(problem_.initial + first + i), __ldg(gradients_.d_final + first + i), sum);
    share_whole(f, sum);
  }

  __device__ __forceinline__ void share_pair_terms(const TokenFactors& f, RowSums& ending) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int i = row_, j = column(n);
      Scores terms = {};
      if (j <= i) {
        const Scores weight = decay_between(f, i, j) * by_column(f.key_norm, j);
        const Scores d_query_key = lower_part(
            problem_.scale * by_row(f.query_norm, i) * weight * head_.d_mixing[n], i, j, 0);
        const Scores unweighted =
            lower_part(-1 * by_row(f.key_norm, i) * weight * head_.minus_d_lower[n], i, j, 1);
        const Scores d_beta = unweighted * dot_products(keys_, i, keys_, j);
        store(shared_.d_query_key[Triangle::index(i, j)], round_to<T>(d_query_key));
        store(shared_.d_key_key[Triangle::index(i, j)],
              round_to<T>(by_row(f.beta, i) * unweighted));
        head_.d_beta.add(d_beta);
        terms = lower_part(d_query_key * dot_products(queries_, i, keys_, j), i, j, 1) +
                by_row(f.beta, i) * d_beta;
        ending.add(terms);
      }
      store_column_sums(terms, shared_.sums.starting[i], j);
    }
  }

  __device__ __forceinline__ void add_pair_terms() {
    const SharedMatrix<T, Triangle> d_query_key(shared_.d_query_key), d_key_key(shared_.d_key_key);
#pragma unroll 1
    for (int j = 0; j <= row_; ++j) {
      const Tile<T> for_query = d_query_key.tile(row_, j), for_key = d_key_key.tile(row_, j);
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        const Tile<T> key = keys_.transposed(j, channels(k));
        add_product(d_query_[k], for_query, key);
        add_product(d_key_[k], for_key, key);
      }
    }
#pragma unroll 1
    for (int i = row_; i < kTokenTiles; ++i) {
      const Tile<T> of_query = d_query_key.transposed(i, row_),
                    of_key = d_key_key.transposed(i, row_);
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        add_product(d_key_[k], of_query, queries_.transposed(i, channels(k)));
        add_product(d_key_[k], of_key, keys_.transposed(i, channels(k)));
      }
    }
  }

  // Lanes take two tokens each, in reverse for the sums over later tokens.
  __device__ __forceinline__ void write_gate_gradients(int head) const {
    const GateSums& s = shared_.sums;
    float later[2], earlier[2], all_later = 0, all_earlier = 0;
#pragma unroll
    for (const float part : s.whole) all_later += part;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = lane_index() + 32 * half, mirrored = kChunk - 1 - token;
      float term = s.ending[0][mirrored] + s.ending[1][mirrored];
#pragma unroll
      for (const auto& part : s.starting) term -= part[mirrored];
      const float sum = all_later + sum_through_lane(term);
      later[1 - half] = __shfl_xor_sync(kAllLanes, sum, 31);
      all_later = __shfl_sync(kAllLanes, sum, 31);
      term = token ? s.to_end[0][token - 1] + s.to_end[1][token - 1] : 0;
      earlier[half] = all_earlier + sum_through_lane(term);
      all_earlier = __shfl_sync(kAllLanes, earlier[half], 31);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = lane_index() + 32 * half;
      if (token >= chunk_.tokens) continue;
      const uint32_t at = (chunk_.first + token) * problem_.heads + head;
      gradients_.d_g[at] = later[half] + earlier[half];
      gradients_.d_beta[at] = s.d_beta[0][token] + s.d_beta[1][token];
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
      store_tokens(round_to<T>(tile),
                   to.data + unit_index(to, chunk_.first + 16 * row_, key_head, 2 * channels(k)),
                   to.token_units, chunk_.tokens - 16 * row_, to.head_units - 2 * channels(k));
    }
  }

  // Sums over one head's value channels.
  struct HeadSums {
    Scores read[kOwn], recalled[kOwn], written[kOwn];  // d_out S^T, d_targets S^T and U d_state^T
    Scores d_mixing[2], minus_d_lower[2];
    RowSums d_beta, states;
  };

  const Problem& problem_;
  const Gradients& gradients_;
  const Chunk& chunk_;
  Shared<kDim>& shared_;
  const SharedVectors queries_, keys_;
  const int side_, row_;
  HeadSums head_ = {};
  Scores d_query_[kOwn] = {}, d_key_[kOwn] = {};
};

template <typename T, int kDim>
__global__ __launch_bounds__(32 * kWarps, 1) void chunk_gradients_kernel(
    const __grid_constant__ Problem problem, const ChunkTerms* terms, int stages,
    const __grid_constant__ History history, const __grid_constant__ Gradients gradients) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const Chunk chunk = find_chunk(problem, blockIdx.x / problem.key_heads);
  if (chunk.tokens <= 0) return;
  const int key_head = blockIdx.x % problem.key_heads, members = problem.heads / problem.key_heads;
  const uint32_t slabs = problem.value_slabs();
  const Copiers<32 * kWarps> copiers = {static_cast<int>(threadIdx.x)};
  copiers.fetch(shared.queries, problem.query, chunk, key_head);
  copiers.fetch(shared.keys, problem.key, chunk, key_head);

  const auto fetch = [&](int n, Stage<kDim>& to) {
    const int head = key_head * members + n / slabs, slab = n % slabs;
    const size_t record = chunk.number * problem.heads + head;
    const size_t tile = (record * slabs + slab) * kSlabTiles;
    copiers.fetch(to.d_out, gradients.d_out, chunk, head, slab * kValueSlab / 8);
    copiers.fetch(to.values, problem.value, chunk, head, slab * kValueSlab / 8);
    copiers.fetch(to.updates, history.updates + tile * kTokenTiles);
    copiers.fetch(to.d_targets, history.d_targets + tile * kTokenTiles);
    copiers.fetch(to.state, history.states + tile * (kDim / 16));
    copiers.fetch(to.d_state, history.d_states + tile * (kDim / 16));
    if (slab == slabs - 1) copiers.fetch(to.factors, &terms[record].factors);
  };
  GradientPass<T, kDim> pass(problem, gradients, chunk, shared);
  const auto compute = [&](int n, const Stage<kDim>& stage) {
    pass.add_slab(stage);
    if (n % slabs == slabs - 1) pass.finish_head(stage.factors, key_head * members + n / slabs);
  };
  run_ring(reinterpret_cast<Stage<kDim>*>(&shared + 1), stages, members * slabs, fetch, compute);
  pass.write(key_head);
}

}  // namespace

cudaError_t launch_chunk_gradients(const Problem& problem, const ChunkTerms* terms,
                                   const History& history, const Gradients& gradients,
                                   cudaStream_t stream) {
  return with_types(problem, [&](auto element, auto dim) {
    constexpr int kFixed = sizeof(Shared<dim>);
    const int stages = stages_that_fit<Stage<dim>>(problem.shared_bytes - kFixed);
    return launch_kernel(chunk_gradients_kernel<decltype(element), dim>,
                         problem.batch * problem.chunks() * problem.key_heads, 32 * kWarps,
                         kFixed + stages * sizeof(Stage<dim>), stream, problem, terms, stages,
                         history, gradients);
  });
}

}  // namespace jax_na::delta
