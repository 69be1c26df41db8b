// The rule one token at a time, in float32. Decoding and batch_invariant=True run this one class,
// and each warp's arithmetic depends on its own sequence alone, so they give the same bits.
#include "common/runs.cuh"
#include "delta/chunks.cuh"

namespace jax_na::delta {
namespace {

constexpr int kMostWarps = 4;
constexpr int kTokensAhead = 6;  // that are on their way to the cache

// A lane has kOwn value channels, for an eighth of the key's channels.
template <typename T, int kDim, int kOwn, bool kGatesChannels>
class Recurrence {
  static constexpr int kRows = kDim / 8;
  using Floats = Run<float, kOwn>;

 public:
  using Values = Run<T, kOwn>;
  static constexpr int kChannels = 4 * kOwn;  // of a warp

  struct Token {
    uint4 query[kRows / 8], key[kRows / 8];
    Values value;
    std::conditional_t<kGatesChannels, Run<float, 4>[kRows / 4], float> g;
    float beta;
  };

  __device__ __forceinline__ Recurrence(const Problem& problem, int head, int tile)
      : problem_(problem),
        head_(head),
        key_head_(head / (problem.heads / problem.key_heads)),
        first_row_(lane_index() / 4 * kRows),
        channel_(kChannels * tile + lane_index() % 4 * kOwn) {}

  __device__ __forceinline__ void load_state(const float* states, size_t number, bool exists) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Floats own = {};
      if (exists && owns(row)) own = *reinterpret_cast<const Floats*>(states + at(number, row));
#pragma unroll
      for (int c = 0; c < kOwn; ++c) state_[row][c] = own[c];
    }
  }

  __device__ __forceinline__ void store_state(float* states, size_t number) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Floats own = Floats::of([&](int c) { return state_[row][c]; });
      if (owns(row)) *reinterpret_cast<Floats*>(states + at(number, row)) = own;
    }
  }

  __device__ __forceinline__ Token read(uint32_t token) const {
    Token found = {};
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      if (first_row_ + 8 * n >= problem_.key_dim) continue;
      found.query[n] = __ldg(own_rows(problem_.query, token) + n);
      found.key[n] = __ldg(own_rows(problem_.key, token) + n);
    }
    if (channel_ < problem_.value_dim) found.value = *own_channels(problem_.value, token);
    if constexpr (kGatesChannels) {
#pragma unroll
      for (int n = 0; n < kRows / 4; ++n) {
        if (first_row_ + 4 * n < problem_.key_dim)
          found.g[n] = reinterpret_cast<const Run<float, 4>*>(gates(token))[n];
      }
    } else {
      found.g = __ldg(gates(token));
    }
    found.beta = __ldg(problem_.beta + token * problem_.heads + head_);
    return found;
  }

  __device__ __forceinline__ void prefetch(uint32_t token) const {
    if (first_row_ >= problem_.key_dim || channel_ >= problem_.value_dim) return;
    const uint32_t gate = token * problem_.heads + head_;
    const void* line = own_rows(lane_index() % 2 ? problem_.key : problem_.query, token);
    if (lane_index() == 2) line = own_channels(problem_.value, token);
    if (kGatesChannels ? lane_index() % 8 == 3 : lane_index() == 3) line = gates(token);
    if (lane_index() == 7) line = problem_.beta + gate;
    touch(line);
  }

  // Gives this lane's outputs.
  __device__ __forceinline__ Values advance(const Token& token) {
    float query[kRows], key[kRows], recalled[kOwn], out[kOwn], decay = 1;
    const float query_norm = unpack(token.query, query), key_norm = unpack(token.key, key);
    if constexpr (kGatesChannels) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float own = fast_exp2(token.g[row / 4][row % 4] * kLog2E);
#pragma unroll
        for (float& entry : state_[row]) entry = __fmul_rn(own, entry);
      }
    } else {
      decay = expf(token.g);
    }
    multiply(key, recalled);
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const float error = fmaf(-decay * key_norm, recalled[c], token.value[c]);
      const float update = token.beta * key_norm * error;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        state_[row][c] = fmaf(key[row], update, decay * state_[row][c]);
    }
    multiply(query, out);
    const float factor = problem_.scale * query_norm;
    return Values::of([&](int c) { return factor * out[c]; });
  }

  __device__ __forceinline__ void write(const Vectors& out, uint32_t token, Values own) const {
    if (first_row_ == 0 && channel_ < problem_.value_dim) *own_channels(out, token) = own;
  }

 private:
  __device__ __forceinline__ bool owns(int row) const {
    return first_row_ + row / 8 * 8 < problem_.key_dim && channel_ < problem_.value_dim;
  }

  __device__ __forceinline__ size_t at(size_t number, int row) const {
    const size_t first = (number * problem_.heads + head_) * problem_.key_dim + first_row_;
    return first * problem_.value_dim + channel_ + row * problem_.value_dim;
  }

  __device__ __forceinline__ const uint4* own_rows(const Vectors& array, uint32_t token) const {
    return array.data + unit_index(array, token, key_head_, first_row_ / 8);
  }

  __device__ __forceinline__ Values* own_channels(const Vectors& array, uint32_t token) const {
    return reinterpret_cast<Values*>(array.data + unit_index(array, token, head_, 0)) +
           channel_ / kOwn;
  }

  __device__ __forceinline__ const float* gates(uint32_t token) const {
    const uint32_t number = token * problem_.heads + head_;
    return problem_.g + (kGatesChannels ? size_t{number} * problem_.key_dim + first_row_ : number);
  }

  __device__ __forceinline__ static float sum_over_rows(float x) {
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
    return x;
  }

  // Gives the vector's norm, as TokenFactors has it.
  __device__ __forceinline__ float unpack(const uint4 (&units)[kRows / 8],
                                          float (&to)[kRows]) const {
    float squares = 0;
#pragma unroll
    for (int n = 0; n < kRows / 2; ++n) {
      const uint4& unit = units[n / 4];
      const uint32_t words[4] = {unit.x, unit.y, unit.z, unit.w};
      const float2 pair = widen_pair<T>(words[n % 4]);
      to[2 * n] = pair.x, to[2 * n + 1] = pair.y;
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    }
    const float norm = rsqrtf(sum_over_rows(squares) + kNormEpsilon);
    return problem_.normalizes ? norm : 1;
  }

  __device__ __forceinline__ void multiply(const float (&vector)[kRows],
                                           float (&sums)[kOwn]) const {
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      sums[c] = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[c] = fmaf(vector[row], state_[row][c], sums[c]);
      sums[c] = sum_over_rows(sums[c]);
    }
  }

  const Problem& problem_;
  const int head_, key_head_, first_row_, channel_;
  float state_[kRows][kOwn];
};

template <typename R>
__host__ __device__ inline int value_tiles(const Problem& problem) {
  return (problem.value_dim - 1) / R::kChannels + 1;
}

// Keeps the state after each token in that token's slot.
template <typename R>
__device__ __forceinline__ void decode(R& recurrence, const Problem& problem, const Paging& paging,
                                       uint32_t sequence, const Vectors& out, float* pool) {
  const uint32_t tokens = problem.length / problem.sequences, slots = problem.states;
  const size_t first_slot = size_t{sequence / problem.sequences} * slots;
  const uint32_t initial = paging.initial_slots[sequence];
  recurrence.load_state(problem.initial, first_slot + initial, initial < slots);
#pragma unroll 1
  for (uint32_t token = sequence * tokens; token < (sequence + 1) * tokens; ++token) {
    const uint32_t slot = paging.slots[token];
    const auto given = recurrence.read(token);
    if (slot < slots) {
      recurrence.write(out, token, recurrence.advance(given));
      recurrence.store_state(pool, first_slot + slot);
    } else {
      recurrence.write(out, token, {});
    }
  }
}

template <typename R>
__device__ __forceinline__ void go_through(R& recurrence, const Problem& problem,
                                           const Sequence& own, const Vectors& out, float* final) {
  recurrence.load_state(problem.initial, own.number, true);
  if (own.tokens) {
    const uint32_t end = own.first + own.tokens;
    auto ahead = recurrence.read(own.first);
#pragma unroll 1
    for (uint32_t token = own.first; token < end; ++token) {
      const auto now = ahead;
      if (token + 1 < end) ahead = recurrence.read(token + 1);
      if (token + kTokensAhead < end) recurrence.prefetch(token + kTokensAhead);
      recurrence.write(out, token, recurrence.advance(now));
    }
  }
  recurrence.store_state(final, own.number);
}

// Warps are (sequence, head, tile of channels).
template <typename R, bool kIsPaged>
__global__ __launch_bounds__(32 * kMostWarps,
                             2) void recurrence_kernel(const __grid_constant__ Problem problem,
                                                       const Paging paging, const Vectors out,
                                                       float* final) {
  const uint32_t warp = blockIdx.x * (blockDim.x / 32) + warp_index();
  const uint32_t tiles = value_tiles<R>(problem);
  const uint32_t sequence = warp / tiles / problem.heads, item = sequence / problem.sequences;
  if (item >= problem.batch) return;
  R recurrence(problem, warp / tiles % problem.heads, warp % tiles);
  if constexpr (kIsPaged) {
    decode(recurrence, problem, paging, sequence, out, final);
  } else {
    go_through(recurrence, problem, {problem, int(item), int(sequence % problem.sequences)}, out,
               final);
  }
}

template <typename R, bool kIsPaged>
cudaError_t launch_variant(const Problem& problem, const Paging& paging, const Vectors& out,
                           float* final, cudaStream_t stream) {
  // A few long sequences should spread over the whole card.
  constexpr int kTogether = kIsPaged ? kMostWarps : 2;
  const int warps = problem.batch * problem.sequences * problem.heads * value_tiles<R>(problem);
  return launch_kernel(recurrence_kernel<R, kIsPaged>, (warps - 1) / kTogether + 1, 32 * kTogether,
                       0, stream, problem, paging, out, final);
}

}  // namespace

cudaError_t launch_recurrence(const Problem& problem, const Paging& paging, bool narrow_warps,
                              const Vectors& out, float* final, cudaStream_t stream) {
  return with_types(problem, [&](auto element, auto dim) {
    const auto with_gates = [&](auto of_channels) {
      using Wide = Recurrence<decltype(element), dim, 4, of_channels>;
      using Narrow = Recurrence<decltype(element), dim, 2, of_channels>;
      const auto run = paging.slots   ? launch_variant<Wide, true>
                       : narrow_warps ? launch_variant<Narrow, false>
                                      : launch_variant<Wide, false>;
      return run(problem, paging, out, final, stream);
    };
    return problem.gates_channels ? with_gates(std::true_type{}) : with_gates(std::false_type{});
  });
}

}  // namespace jax_na::delta
