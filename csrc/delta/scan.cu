// Carries a state, or its gradient, through a sequence's chunks.
//
// A warp keeps 16 value channels of the transposed state in its accumulators. Every product then
// has the warp's own registers on the left, so warps exchange nothing. Other warps do the copying.
#include "delta/channels.cuh"

namespace jax_na::delta {
namespace {

constexpr int kScanners = 4;   // warps
constexpr int kCopiers = 128;  // threads
constexpr int kChannels = 16 * kScanners;

template <int kDim>
struct PlainVectors {
  TokenRows<kDim> queries, keys;
};

template <int kKeyDim, bool kGated>
struct Stage : std::conditional_t<kGated, DecayedVectors<kKeyDim>, PlainVectors<kKeyDim>> {
  static constexpr int kDim = kKeyDim;
  static constexpr bool kGatesChannels = kGated;

  TokenRows<kChannels> values;  // or the output's gradient
  ChunkTerms terms;

  // Those with which the updates enter the state.
  __device__ __forceinline__ const TokenRows<kDim>* written_keys() const {
    if constexpr (kGated) {
      return &this->keys_to_end;
    } else {
      return &this->keys;
    }
  }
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

template <typename T, typename S>
class Scanner {
  static constexpr int kDim = S::kDim, kKeyTiles = kDim / 16;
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

  __device__ __forceinline__ void load_identity() {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k)
      state_[k] = tabulate([&](int row, int column, int) { return k == tile_ && row == column; });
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

  __device__ __forceinline__ void forward(const S& stage, const Chunk& chunk, const Vectors& out) {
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
  __device__ __forceinline__ void retrace(const S& stage, const Chunk& chunk,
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

  // The forward pass for its last state alone.
  __device__ __forceinline__ void carry(const S& stage) {
    Tile<T> state[kKeyTiles];
    Scores updates[kTokenTiles] = {};
    round_state(state);
    find_updates(stage, state, updates);
    advance(stage, updates);
  }

  // Here the registers hold the state's gradient. Without kWrites that is all that it works out.
  template <bool kWrites>
  __device__ __forceinline__ void backward(const S& stage, const Chunk& chunk,
                                           const History& history, const Vectors& d_value) {
    const TokenFactors& f = stage.terms.factors;
    const SharedMatrix<T, Triangle> mixing(stage.terms.mixing);
    const SharedVectors queries(&stage.queries), keys(&stage.keys);
    Tile<T> d_state[kKeyTiles];
    Scores d_updates[kTokenTiles] = {}, d_targets[kTokenTiles] = {};
    Tokens weights;
    round_state(d_state);
    if (kWrites) record(d_state, history.d_states, chunk);
    read(d_state, SharedVectors(stage.written_keys()), d_updates);
    decay(stage);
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
    if (!kWrites) return;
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

  __device__ __forceinline__ static Tile<T> own_values(const S& stage, int i) {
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

  __device__ __forceinline__ static void find_updates(const S& stage,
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

  __device__ __forceinline__ void decay(const S& stage) {
    if constexpr (S::kGatesChannels) {
#pragma unroll
      for (int k = 0; k < kKeyTiles; ++k) state_[k] = by_column(stage.decay, k) * state_[k];
    } else {
      const float whole = fast_exp2(stage.terms.factors.log_decay[kChunk - 1]);
#pragma unroll
      for (Scores& tile : state_) tile = whole * tile;
    }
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

  __device__ __forceinline__ void advance(const S& stage, const Scores (&updates)[kTokenTiles]) {
    Tokens weights;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      weights[i] = round_to<T>(updates[i] * by_column(stage.terms.factors.key_to_end, i));
    decay(stage);
    add_to_state(weights, SharedVectors(stage.written_keys()));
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
  bool starts_from_identity = false;
};

// Calls step(scanner, stage, chunk) for each chunk of the block's sequence.
template <typename T, typename S, typename Step>
__device__ __forceinline__ void scan(const Problem& problem, const ChunkTerms* terms, int stages,
                                     const Route& route, Step step) {
  extern __shared__ uint4 memory[];
  auto* ring = reinterpret_cast<S*>(memory);
  const Place place(problem);
  const Sequence sequence(problem, place.sequence / problem.sequences,
                          place.sequence % problem.sequences);
  const int count = sequence.chunks();
  const auto chunk_at = [&](int n) {
    return sequence.chunk(route.is_reversed ? count - 1 - n : n);
  };
  const auto nothing = [](int, S&) {};
  if (uniform(warp_index()) >= kScanners) {
    const Copiers<kCopiers> copiers = {static_cast<int>(threadIdx.x) - 32 * kScanners};
    const int key_head = place.head / (problem.heads / problem.key_heads);
    const auto fetch = [&](int n, S& to) {
      const Chunk chunk = chunk_at(n);
      if constexpr (S::kGatesChannels) {
        const auto& from = ChannelTerms<S::kDim>::of(problem, chunk, place.head).vectors;
        if (route.needs_queries) copiers.fetch(to.queries, &from.queries);
        copiers.fetch(to.keys, &from.keys);
        copiers.fetch(to.keys_to_end, &from.keys_to_end);
        copiers.fetch(to.decay, from.decay);
      } else {
        if (route.needs_queries) copiers.fetch(to.queries, problem.query, chunk, key_head);
        copiers.fetch(to.keys, problem.key, chunk, key_head);
      }
      copiers.fetch(to.values, route.values, chunk, place.head, 2 * place.first_tile);
      copiers.fetch(to.terms, terms + chunk.number * problem.heads + place.head);
    };
    run_ring(ring, stages, count, fetch, nothing);
  } else {
    Scanner<T, S> scanner(problem, place);
    route.starts_from_identity ? scanner.load_identity() : scanner.load_state(route.first_state);
    run_ring(ring, stages, count, nothing,
             [&](int n, S& stage) { step(scanner, stage, chunk_at(n)); });
    if (route.last_state) scanner.store_state(route.last_state);
  }
}

constexpr int kThreads = 32 * kScanners + kCopiers;

template <typename T, typename S>
__global__ __launch_bounds__(kThreads,
                             1) void forward_scan_kernel(const __grid_constant__ Problem problem,
                                                         const ChunkTerms* terms, int stages,
                                                         const __grid_constant__ Vectors out,
                                                         float* final) {
  scan<T, S>(problem, terms, stages, {problem.value, true, false, problem.initial, final},
             [&](auto& scanner, auto& stage, const Chunk& c) { scanner.forward(stage, c, out); });
}

// Neither scan needs the other, and a few long sequences leave room on the card for both.
template <typename T, typename S>
__global__ __launch_bounds__(kThreads, 1) void backward_scans_kernel(
    const __grid_constant__ Problem problem, const ChunkTerms* terms, int stages,
    const __grid_constant__ History history, const __grid_constant__ Gradients gradients) {
  if (blockIdx.y == 0) {
    const Route route = {gradients.d_out, true, true, gradients.d_final, gradients.d_initial};
    scan<T, S>(problem, terms, stages, route, [&](auto& scanner, auto& stage, const Chunk& c) {
      scanner.template backward<true>(stage, c, history, gradients.d_value);
    });
  } else {
    const Route route = {problem.value, false, false, problem.initial, nullptr};
    scan<T, S>(problem, terms, stages, route, [&](auto& scanner, auto& stage, const Chunk& c) {
      scanner.retrace(stage, c, history);
    });
  }
}

// Runs a route for its last state alone.
template <typename T, typename S>
__global__ __launch_bounds__(kThreads, 1) void carry_kernel(const __grid_constant__ Problem problem,
                                                            const ChunkTerms* terms, int stages,
                                                            const __grid_constant__ Vectors values,
                                                            float* last, bool is_reversed) {
  if (is_reversed) {
    scan<T, S>(problem, terms, stages, {values, true, true, nullptr, last},
               [&](auto& scanner, auto& stage, const Chunk& c) {
                 scanner.template backward<false>(stage, c, {}, {});
               });
  } else {
    scan<T, S>(problem, terms, stages, {values, false, false, nullptr, last, !values.head_units},
               [&](auto& scanner, auto& stage, const Chunk&) { scanner.carry(stage); });
  }
}

// kernel_for(a value of the element type, a null pointer to a stage) gives the kernel.
template <typename KernelFor, typename... Rest>
cudaError_t launch_scans(KernelFor kernel_for, int scans, cudaStream_t stream,
                         const Problem& problem, const ChunkTerms* terms, const Rest&... rest) {
  const dim3 blocks(problem.batch * problem.sequences * problem.heads * Place::runs(problem),
                    scans);
  return with_types(problem, [&](auto element, auto dim) {
    const auto run = [&](auto* stage) {
      const int stages = stages_that_fit<decltype(*stage)>(problem.shared_bytes);
      return launch_kernel(kernel_for(element, stage), blocks, kThreads, stages * sizeof *stage,
                           stream, problem, terms, stages, rest...);
    };
    return problem.gates_channels ? run(static_cast<Stage<dim, true>*>(nullptr))
                                  : run(static_cast<Stage<dim, false>*>(nullptr));
  });
}

template <typename Pointer>
using At = std::remove_pointer_t<Pointer>;

}  // namespace

cudaError_t launch_forward_scan(const Problem& problem, const ChunkTerms* terms, const Vectors& out,
                                float* final, cudaStream_t stream) {
  const auto kernel = [](auto x, auto s) {
    return forward_scan_kernel<decltype(x), At<decltype(s)>>;
  };
  return launch_scans(kernel, 1, stream, problem, terms, out, final);
}

cudaError_t launch_backward_scans(const Problem& problem, const ChunkTerms* terms,
                                  const History& history, const Gradients& gradients,
                                  cudaStream_t stream) {
  const auto kernel = [](auto x, auto s) {
    return backward_scans_kernel<decltype(x), At<decltype(s)>>;
  };
  return launch_scans(kernel, 2, stream, problem, terms, history, gradients);
}

cudaError_t launch_maps(const Problem& problem, const ChunkTerms* terms, const Maps& maps,
                        cudaStream_t stream) {
  const auto carry = [&](const Problem& own, const Vectors& values, float* last, bool is_reversed) {
    const auto kernel = [](auto x, auto s) { return carry_kernel<decltype(x), At<decltype(s)>>; };
    return launch_scans(kernel, 1, stream, own, terms, values, last, is_reversed);
  };
  // A is what becomes of the identity, with values that have no channels and so read as zeros.
  Problem square = problem;
  square.value_dim = problem.key_dim;
  if (auto error = carry(square, {problem.value.data}, maps.a, false)) return error;
  if (auto error = carry(problem, problem.value, maps.b, false)) return error;
  return maps.d_out.data ? carry(problem, maps.d_out, maps.c, true) : cudaSuccess;
}

}  // namespace jax_na::delta
