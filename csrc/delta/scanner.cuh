// Carries a state, or its gradient, through a sequence's chunks.
//
// A warp keeps 16 value channels of the transposed state in its accumulators. Every product then
// has the warp's own registers on the left, so warps exchange nothing.
//
// Each family of kernels brings the chunks, and shows one as a stage, which has these members:
//   kDim, kGatesChannels, terms() and decay()
//   values(i): the warp's channels of the value, or of the output's gradient, for a tile of tokens
//   read(sums, state, array): sets the sums to each token's vector times the state
//   write(state, weights, array): adds each token's vector with its weights
//   Products: see sm80/products.cuh
// The last three only start their products, and each makes one group of them.
#pragma once

#include "delta/channels.cuh"

namespace jax_na::delta {

// One way through the sequences.
struct Route {
  int columns;  // of the state
  bool needs_queries;
  bool is_reversed;  // and takes the output's gradient in place of the values
  const float* first_state;
  float* last_state;                  // or null
  bool starts_from_identity = false;  // and takes zeros in place of the values
};

// Blocks are (sequence, head, run of channels) by route.
struct Place {
  int head, first_channel;
  Sequence sequence;

  __device__ __forceinline__ Place(const Problem& problem, uint32_t runs, int channels)
      : head(blockIdx.x / runs % problem.heads),
        first_channel(blockIdx.x % runs * channels),
        sequence(problem, blockIdx.x / runs / problem.heads / problem.sequences,
                 blockIdx.x / runs / problem.heads % problem.sequences) {}

  __device__ __forceinline__ Chunk chunk(const Route& route, int n) const {
    return sequence.chunk(route.is_reversed ? sequence.chunks() - 1 - n : n);
  }
};

template <typename T, typename S>
class Scanner {
  static constexpr int kKeyTiles = S::kDim / 16;
  using Products = typename S::Products;
  using Tokens = Tile<T>[kTokenTiles];  // this warp's channels, for all tokens of a chunk
  using Sums = Scores[kTokenTiles];

 public:
  // `warp` counts the block's scanners.
  __device__ __forceinline__ Scanner(const Problem& problem, const Place& place, const Route& route,
                                     int warp)
      : problem_(problem), place_(place), route_(route), tile_(place.first_channel / 16 + warp) {
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
      state_[k] = tabulate([&](int row, int column, int) {
        return route.starts_from_identity && k == tile_ && row == column;
      });
    }
    if (route.first_state) visit(route.first_state, [](float& own, float given) { own = given; });
  }

  __device__ __forceinline__ void finish() {
    if (route_.last_state) visit(route_.last_state, [](float own, float& stored) { stored = own; });
  }

  __device__ __forceinline__ void forward(const S& stage, const Chunk& chunk, const Vectors& out) {
    const TokenFactors& f = stage.terms().factors;
    Tile<T> state[kKeyTiles];
    Sums recalled, outputs, updates;
    round_all(state, state_);
    stage.read(recalled, state, kKeys);
    stage.read(outputs, state, kQueries);
    decay(stage);
    start_updates<1>(stage, recalled, updates);
    Products::template wait<1>(outputs);
    scale_tokens(outputs, f.query_from_start);
    Products::template wait<0>(updates);
    Tokens rounded;
    round_all(rounded, updates);
    add_triangle<kToLater, false>(outputs, rounded, stage.terms().mixing);
    start_writing(stage, updates);
    Products::template wait<1>(outputs);
    write_tokens(outputs, out, chunk);
    Products::template wait<0>(state_);
  }

  // The forward pass for its last state alone, or with kRecords for all states and updates.
  template <bool kRecords>
  __device__ __forceinline__ void carry(const S& stage, const Chunk& chunk,
                                        const History& history) {
    Tile<T> state[kKeyTiles];
    Sums recalled, updates;
    round_all(state, state_);
    stage.read(recalled, state, kKeys);
    if (kRecords) record(state, history.states, chunk);
    decay(stage);
    start_updates<0>(stage, recalled, updates);
    Products::template wait<0>(updates);
    Tokens rounded;
    round_all(rounded, updates);
    start_writing(stage, updates);
    if (kRecords) record(rounded, history.updates, chunk);
    Products::template wait<0>(state_);
  }

  // Here the registers hold the state's gradient. Without kRecords that is all that it works out.
  template <bool kRecords>
  __device__ __forceinline__ void backward(const S& stage, const Chunk& chunk,
                                           const History& history, const Vectors& d_value) {
    const TokenFactors& f = stage.terms().factors;
    Tile<T> d_state[kKeyTiles];
    Sums of_state, of_outputs = {}, d_targets = {};  // the first two make the updates' gradient
    Tokens d_out, reads, rounded, weights;
    round_all(d_state, state_);
    stage.read(of_state, d_state, kWrittenKeys);
    if (kRecords) record(d_state, history.d_states, chunk);
    decay(stage);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      d_out[i] = stage.values(i);
      reads[i] = round_to<T>(widen(d_out[i]) * by_column(f.query_from_start, i));
    }
    add_triangle<kToEarlier, true>(of_outputs, d_out, stage.terms().mixing);
    stage.write(state_, reads, kQueries);
    Products::template wait<1>(of_state, of_outputs);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      rounded[i] = round_to<T>(of_state[i] * by_column(f.key_to_end, i) + of_outputs[i]);
    add_triangle<kToEarlier, false, 2>(d_targets, rounded, stage.terms().inverse[0]);
    Products::template wait<0>(d_targets);
    Sums d_values;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      d_values[i] = d_targets[i] * by_column(f.beta, i);
      weights[i] = round_to<T>(-1 * d_values[i] * by_column(f.key_from_start, i));
    }
    stage.write(state_, weights, kKeys);
    if (kRecords) {
      round_all(rounded, d_targets);
      record(rounded, history.d_targets, chunk);
      write_tokens(d_values, d_value, chunk);
    }
    Products::template wait<0>(state_);
  }

 private:
  enum Direction { kToLater, kToEarlier };

  // Calls act(register, element of the array) for each that exists.
  template <typename Float, typename Action>
  __device__ __forceinline__ void visit(Float* states, Action act) {
    // Without keep(), the compiler holds every address of the first visit for the last.
    const int columns = keep(route_.columns), keys = keep(problem_.key_dim);
    const size_t state = size_t{place_.sequence.number} * problem_.heads + place_.head;
    Float* own = states + state * keys * columns + 16 * tile_;
#pragma unroll
    for (int k = 0; k < kKeyTiles; ++k) {
      tabulate([&](int row, int column, int i) {
        const int key = 16 * k + column;
        if (16 * tile_ + row < columns && key < keys)
          act(state_[k].at[i / 4][i % 4], own[key * columns + row]);
        return 0;
      });
    }
  }

  template <int kTiles>
  __device__ __forceinline__ static void round_all(Tile<T> (&to)[kTiles],
                                                   const Scores (&from)[kTiles]) {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) to[n] = round_to<T>(from[n]);
  }

  __device__ __forceinline__ static void scale_tokens(Sums& sums, const float* factors) {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) sums[i] = sums[i] * by_column(factors, i);
  }

  // Starts to add each token to the sums of the later or the earlier ones, with the weights of the
  // sum of kParts triangles. With kByRows, a stored row has the weights of one given token.
  template <Direction kDirection, bool kByRows, int kParts = 1>
  __device__ __forceinline__ static void add_triangle(Sums& sums, const Tokens& given,
                                                      const StoredTile* triangles) {
    const Products products(shared_address(triangles));
    products.open(sums);
#pragma unroll
    for (int n = 0; n < kParts * kTokenTiles; ++n) {
      const int from = n / kParts, first = n % kParts * kTriangleTiles;
#pragma unroll
      for (int to = 0; to < kTokenTiles; ++to) {
        if (kDirection == kToLater ? to < from : to > from) continue;
        const int tile = first + Triangle::index(max(from, to), min(from, to));
        products.template add<kByRows>(tile, Into{sums[to], given[from]});
      }
    }
    products.close();
  }

  // kPending groups of products have been started since that of `recalled`.
  template <int kPending>
  __device__ __forceinline__ static void start_updates(const S& stage, Sums& recalled,
                                                       Sums& updates) {
    const TokenFactors& f = stage.terms().factors;
    Tokens targets;
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) targets[j] = stage.values(j), updates[j] = {};
    Products::template wait<kPending>(recalled);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      const Scores error = widen(targets[j]) - by_column(f.key_from_start, j) * recalled[j];
      targets[j] = round_to<T>(by_column(f.beta, j) * error);
    }
    add_triangle<kToLater, true, 2>(updates, targets, stage.terms().inverse[0]);
  }

  __device__ __forceinline__ void decay(const S& stage) {
    if constexpr (S::kGatesChannels) {
#pragma unroll
      for (int k = 0; k < kKeyTiles; ++k) state_[k] = by_column(stage.decay(), k) * state_[k];
    } else {
      const float whole = fast_exp2(stage.terms().factors.log_decay[kChunk - 1]);
#pragma unroll
      for (Scores& tile : state_) tile = whole * tile;
    }
  }

  __device__ __forceinline__ void start_writing(const S& stage, const Sums& updates) {
    Tokens weights;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      weights[i] = round_to<T>(updates[i] * by_column(stage.terms().factors.key_to_end, i));
    stage.write(state_, weights, kWrittenKeys);
  }

  template <int kTiles>
  __device__ __forceinline__ void record(const Tile<T> (&tiles)[kTiles], StoredTile* array,
                                         const Chunk& chunk) const {
    const int rows = kValueSlab / 16 * problem_.value_slabs;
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
      store_tile(transpose(round_to<T>(tiles[i])),
                 to.data + unit_index(to, chunk.first + 16 * i, place_.head, 2 * tile_),
                 to.token_units, chunk.tokens - 16 * i, to.head_units - 2 * tile_);
    }
  }

  const Problem& problem_;
  const Place& place_;
  const Route& route_;
  const int tile_;  // of the value's channels
  Scores state_[kKeyTiles];
};

// Each of these calls scan(route, step) for the block's route. `scan` must call step(scanner,
// stage, chunk) for each chunk.
template <typename Scan>
__device__ __forceinline__ void take_route(const Problem& problem, const Outputs& to, Scan scan) {
  scan(Route{problem.value_dim, true, false, problem.initial, to.final},
       [&](auto& scanner, auto& stage, const Chunk& c) { scanner.forward(stage, c, to.out); });
}

// Neither scan needs the other, and a few long sequences leave room on the card for both.
template <typename Scan>
__device__ __forceinline__ void take_route(const Problem& problem, const Backward& to, Scan scan) {
  const Gradients& gradients = to.gradients;
  if (blockIdx.y == 0) {
    scan(Route{problem.value_dim, true, true, gradients.d_final, gradients.d_initial},
         [&](auto& scanner, auto& stage, const Chunk& c) {
           scanner.template backward<true>(stage, c, to.history, gradients.d_value);
         });
  } else {
    scan(Route{problem.value_dim, false, false, problem.initial, nullptr},
         [&](auto& scanner, auto& stage, const Chunk& c) {
           scanner.template carry<true>(stage, c, to.history);
         });
  }
}

// A is what becomes of the identity.
template <typename Scan>
__device__ __forceinline__ void take_route(const Problem& problem, const Maps& to, Scan scan) {
  if (blockIdx.y == 2) {
    scan(Route{problem.value_dim, true, true, nullptr, to.c},
         [](auto& scanner, auto& stage, const Chunk& c) {
           scanner.template backward<false>(stage, c, {}, {});
         });
  } else {
    const bool is_a = blockIdx.y == 0;
    const int columns = is_a ? problem.key_dim : problem.value_dim;
    scan(Route{columns, false, false, nullptr, is_a ? to.a : to.b, is_a},
         [](auto& scanner, auto& stage, const Chunk& c) {
           scanner.template carry<false>(stage, c, {});
         });
  }
}

}  // namespace jax_na::delta
