// Carries a state, or its gradient, through a sequence's chunks.
//
// A warp keeps 16 value channels of the transposed state in its accumulators. Every product then
// has the warp's own registers on the left, so warps exchange nothing. Other warps do the copying.
#include "delta/chunks.cuh"

namespace jax_na::delta {
namespace {

constexpr int kScanners = 4;   // warps
constexpr int kCopiers = 128;  // threads
constexpr int kChannels = 16 * kScanners;

template <int kDim>
struct Stage {
  TokenRows<kDim> queries, keys;
  TokenRows<kChannels> values;  // or the output's gradient
  ChunkTerms terms;
};

// Blocks are (sequence, head, run of kChannels channels).
struct Place {
  int head, first_tile;
  uint32_t sequence;  // over all batch items

  __host__ __device__ static int runs(const Problem& problem) {
    return (problem.value_dim - 1) / kChannels + 1;
  }

  __device__ __forceinline__ explicit Place(const Problem& problem)
      : head(blockIdx.x / runs(problem) % problem.heads),
        first_tile(blockIdx.x % runs(problem) * kScanners),
        sequence(blockIdx.x / runs(problem) / problem.heads) {}
};

template <typename T, int kDim>
class Scanner {
  static constexpr int kKeyTiles = kDim / 16;
  using SharedVectors = SharedMatrix<T, TokenRows<kDim>>;
  using Tokens = Tile<T>[kTokenTiles];  // this warp's channels, for all tokens of a chunk

 public:
  __device__ __forceinline__ Scanner(const Problem& problem, const Place& place)
      : problem_(problem), place_(place), tile_(place.first_tile + warp_index()) {}

  // Null stands for zeros.
  __device__ __forceinline__ void load_state(const float* from) {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
      state_[k] = tabulate([&](int row, int column, int) {
        return from && exists(row, 16 * k + column) ? from[index(row, 16 * k + column)] : 0;
      });
    }
  }

  __device__ __forceinline__ void store_state(float* to) const {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
      tabulate([&](int row, int column, int i) {
        if (exists(row, 16 * k + column)) to[index(row, 16 * k + column)] = element(state_[k], i);
        return 0;
      });
    }
  }

  __device__ __forceinline__ void forward(const Stage<kDim>& stage, const Chunk& chunk,
                                          const Vectors& out) {
    const TokenFactors& f = stage.terms.factors;
    const SharedMatrix<T, Triangle> mixing(stage.terms.mixing);
    Tile<T> state[kKeyTiles];
    Scores updates[kTokenTiles] = {}, outputs[kTokenTiles] = {};
    round_state(state);
    find_updates(stage, state, updates);
    read(state, SharedVectors(&stage.queries), outputs);
    advance(stage, updates);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      outputs[i] = outputs[i] * by_column(f.query_from_start, i);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      const Tile<T> update = round_to<T>(updates[j]);
#pragma unroll
      for (int i = j; i < kTokenTiles; ++i) add_product(outputs[i], update, mixing.tile(i, j));
    }
    write_tokens(outputs, out, chunk);
  }

  // The forward pass again, for its states and updates.
  __device__ __forceinline__ void retrace(const Stage<kDim>& stage, const Chunk& chunk,
                                          const History& history) {
    Tile<T> state[kKeyTiles];
    Scores updates[kTokenTiles] = {};
    Tokens rounded;
    round_state(state);
    record(state, history.states, chunk);
    find_updates(stage, state, updates);
    advance(stage, updates);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) rounded[i] = round_to<T>(updates[i]);
    record(rounded, history.updates, chunk);
  }

  // Here the registers hold the state's gradient.
  __device__ __forceinline__ void backward(const Stage<kDim>& stage, const Chunk& chunk,
                                           const History& history, const Vectors& d_value) {
    const TokenFactors& f = stage.terms.factors;
    const SharedMatrix<T, Triangle> mixing(stage.terms.mixing);
    const SharedVectors queries(&stage.queries), keys(&stage.keys);
    Tile<T> d_state[kKeyTiles];
    Scores d_updates[kTokenTiles] = {}, d_targets[kTokenTiles] = {};
    Tokens weights;
    round_state(d_state);
    record(d_state, history.d_states, chunk);
    read(d_state, keys, d_updates);
    decay(f);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const Tile<T> d_out = own_values(stage, i);
      d_updates[i] = d_updates[i] * by_column(f.key_to_end, i);
#pragma unroll
      for (int j = 0; j <= i; ++j) add_product(d_updates[j], d_out, mixing.transposed(i, j));
      weights[i] = round_to<T>(widen(d_out) * by_column(f.query_from_start, i));
    }
    add_to_state(weights, queries);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const Tile<T> d_update = round_to<T>(d_updates[i]);
#pragma unroll
      for (const auto& part : stage.terms.inverse) {
        const SharedMatrix<T, Triangle> inverse(part);
#pragma unroll
        for (int j = 0; j <= i; ++j) add_product(d_targets[j], d_update, inverse.tile(i, j));
      }
    }
    Tokens rounded;
    Scores d_values[kTokenTiles];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      rounded[i] = round_to<T>(d_targets[i]);
      d_values[i] = d_targets[i] * by_column(f.beta, i);
      weights[i] = round_to<T>(-1 * d_values[i] * by_column(f.key_from_start, i));
    }
    add_to_state(weights, keys);
    record(rounded, history.d_targets, chunk);
    write_tokens(d_values, d_value, chunk);
  }

 private:
  __device__ __forceinline__ bool exists(int row, int key) const {
    return 16 * tile_ + row < problem_.value_dim && key < problem_.key_dim;
  }

  __device__ __forceinline__ size_t index(int row, int key) const {
    const size_t state = size_t{place_.sequence} * problem_.heads + place_.head;
    return (state * problem_.key_dim + key) * problem_.value_dim + 16 * tile_ + row;
  }

  __device__ __forceinline__ static Tile<T> own_values(const Stage<kDim>& stage, int i) {
    return SharedMatrix<T, TokenRows<kChannels>>(&stage.values).transposed(i, warp_index());
  }

  __device__ __forceinline__ void round_state(Tile<T> (&to)[kKeyTiles]) const {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) to[k] = round_to<T>(state_[k]);
  }

  // Adds each token's vector times the state.
  __device__ __forceinline__ static void read(const Tile<T> (&state)[kKeyTiles],
                                              const SharedVectors& vectors,
                                              Scores (&sums)[kTokenTiles]) {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) add_product(sums[i], state[k], vectors.tile(i, k));
    }
  }

  __device__ __forceinline__ static void find_updates(const Stage<kDim>& stage,
                                                      const Tile<T> (&state)[kKeyTiles],
                                                      Scores (&updates)[kTokenTiles]) {
    const TokenFactors& f = stage.terms.factors;
    Scores recalled[kTokenTiles] = {};
    read(state, SharedVectors(&stage.keys), recalled);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      const Scores error =
          widen(own_values(stage, j)) - by_column(f.key_from_start, j) * recalled[j];
      const Tile<T> target = round_to<T>(by_column(f.beta, j) * error);
#pragma unroll
      for (const auto& part : stage.terms.inverse) {
        const SharedMatrix<T, Triangle> inverse(part);
#pragma unroll
        for (int i = j; i < kTokenTiles; ++i)
          add_product(updates[i], target, inverse.transposed(i, j));
      }
    }
  }

  __device__ __forceinline__ void decay(const TokenFactors& f) {
    const float whole = fast_exp2(f.log_decay[kChunk - 1]);
#pragma unroll
    for (Scores& tile : state_) tile = whole * tile;
  }

  __device__ __forceinline__ void add_to_state(const Tokens& weights,
                                               const SharedVectors& vectors) {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int k = 0; k < kKeyTiles; ++k)
        add_product(state_[k], weights[i], vectors.transposed(i, k));
    }
  }

  __device__ __forceinline__ void advance(const Stage<kDim>& stage,
                                          const Scores (&updates)[kTokenTiles]) {
    Tokens weights;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      weights[i] = round_to<T>(updates[i] * by_column(stage.terms.factors.key_to_end, i));
    decay(stage.terms.factors);
    add_to_state(weights, SharedVectors(&stage.keys));
  }

  template <int kTiles>
  __device__ __forceinline__ void record(const Tile<T> (&tiles)[kTiles], StoredTile* array,
                                         const Chunk& chunk) const {
    const int rows = kValueSlab / 16 * problem_.value_slabs();
    if (tile_ >= rows) return;
    StoredTile* own =
        array + ((chunk.number * problem_.heads + place_.head) * rows + tile_) * kTiles;
#pragma unroll
    for (int n = 0; n < kTiles; ++n) store(own[n], tiles[n]);
  }

  __device__ __forceinline__ void write_tokens(const Scores (&tiles)[kTokenTiles],
                                               const Vectors& to, const Chunk& chunk) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      store_tokens(transpose(round_to<T>(tiles[i])),
                   to.data + unit_index(to, chunk.first + 16 * i, place_.head, 2 * tile_),
                   to.token_units, chunk.tokens - 16 * i, to.head_units - 2 * tile_);
    }
  }

  const Problem& problem_;
  const Place& place_;
  const int tile_;  // of the value's channels
  Scores state_[kKeyTiles];
};

struct Route {
  const Vectors& values;
  bool needs_queries, is_reversed;
  const float* first_state;
  float* last_state;  // or null
};

// Calls step(scanner, stage, chunk) for each chunk of the block's sequence.
template <typename T, int kDim, typename Step>
__device__ __forceinline__ void scan(const Problem& problem, const ChunkTerms* terms, int stages,
                                     const Route& route, Step step) {
  extern __shared__ uint4 memory[];
  auto* ring = reinterpret_cast<Stage<kDim>*>(memory);
  const Place place(problem);
  const Sequence sequence(problem, place.sequence / problem.sequences,
                          place.sequence % problem.sequences);
  const int count = sequence.chunks();
  const auto chunk_at = [&](int n) {
    return sequence.chunk(route.is_reversed ? count - 1 - n : n);
  };
  const auto nothing = [](int, Stage<kDim>&) {};
  if (uniform(warp_index()) >= kScanners) {
    const Copiers<kCopiers> copiers = {static_cast<int>(threadIdx.x) - 32 * kScanners};
    const int key_head = place.head / (problem.heads / problem.key_heads);
    const auto fetch = [&](int n, Stage<kDim>& to) {
      const Chunk chunk = chunk_at(n);
      if (route.needs_queries) copiers.fetch(to.queries, problem.query, chunk, key_head);
      copiers.fetch(to.keys, problem.key, chunk, key_head);
      copiers.fetch(to.values, route.values, chunk, place.head, 2 * place.first_tile);
      copiers.fetch(to.terms, terms + chunk.number * problem.heads + place.head);
    };
    run_ring(ring, stages, count, fetch, nothing);
  } else {
    Scanner<T, kDim> scanner(problem, place);
    scanner.load_state(route.first_state);
    run_ring(ring, stages, count, nothing,
             [&](int n, Stage<kDim>& stage) { step(scanner, stage, chunk_at(n)); });
    if (route.last_state) scanner.store_state(route.last_state);
  }
}

constexpr int kThreads = 32 * kScanners + kCopiers;

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads,
                             1) void forward_scan_kernel(const __grid_constant__ Problem problem,
                                                         const ChunkTerms* terms, int stages,
                                                         const __grid_constant__ Vectors out,
                                                         float* final) {
  scan<T, kDim>(
      problem, terms, stages, {problem.value, true, false, problem.initial, final},
      [&](auto& scanner, auto& stage, const Chunk& c) { scanner.forward(stage, c, out); });
}

// Neither scan needs the other, and a few long sequences leave room on the card for both.
template <typename T, int kDim>
__global__ __launch_bounds__(kThreads, 1) void backward_scans_kernel(
    const __grid_constant__ Problem problem, const ChunkTerms* terms, int stages,
    const __grid_constant__ History history, const __grid_constant__ Gradients gradients) {
  if (blockIdx.y == 0) {
    const Route route = {gradients.d_out, true, true, gradients.d_final, gradients.d_initial};
    scan<T, kDim>(problem, terms, stages, route, [&](auto& scanner, auto& stage, const Chunk& c) {
      scanner.backward(stage, c, history, gradients.d_value);
    });
  } else {
    const Route route = {problem.value, false, false, problem.initial, nullptr};
    scan<T, kDim>(problem, terms, stages, route, [&](auto& scanner, auto& stage, const Chunk& c) {
      scanner.retrace(stage, c, history);
    });
  }
}

template <int kDim, typename Kernel, typename... Rest>
cudaError_t launch_scans(Kernel kernel, int scans, cudaStream_t stream, const Problem& problem,
                         const ChunkTerms* terms, const Rest&... rest) {
  const int stages = stages_that_fit<Stage<kDim>>(problem.shared_bytes);
  const dim3 blocks(problem.batch * problem.sequences * problem.heads * Place::runs(problem),
                    scans);
  return launch_kernel(kernel, blocks, kThreads, stages * sizeof(Stage<kDim>), stream, problem,
                       terms, stages, rest...);
}

}  // namespace

cudaError_t launch_forward_scan(const Problem& problem, const ChunkTerms* terms, const Vectors& out,
                                float* final, cudaStream_t stream) {
  return with_types(problem, [&](auto element, auto dim) {
    return launch_scans<dim>(forward_scan_kernel<decltype(element), dim>, 1, stream, problem, terms,
                             out, final);
  });
}

cudaError_t launch_backward_scans(const Problem& problem, const ChunkTerms* terms,
                                  const History& history, const Gradients& gradients,
                                  cudaStream_t stream) {
  return with_types(problem, [&](auto element, auto dim) {
    return launch_scans<dim>(backward_scans_kernel<decltype(element), dim>, 2, stream, problem,
                             terms, history, gradients);
  });
}

}  // namespace jax_na::delta
