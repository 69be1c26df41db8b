// The rule one token at a time, in float32. Decoding and batch_invariant=True run this one kernel,
// and each warp's arithmetic depends on its own sequence alone, so they give the same bits.
#include "delta/chunks.cuh"

namespace jax_na::delta {
namespace {

constexpr int kMostWarps = 4;
constexpr int kTokensAhead = 6;  // that are on their way to the cache

// A warp has 16 value channels. A lane has 4 of them, for an eighth of the key's channels.
template <typename T, int kDim>
class Recurrence {
  static constexpr int kRows = kDim / 8;

 public:
  struct Token {
    uint4 query[kRows / 8], key[kRows / 8];
    uint2 value;
    float g, beta;
  };

  __device__ __forceinline__ Recurrence(const Problem& problem, int head, int tile)
      : problem_(problem),
        head_(head),
        key_head_(head / (problem.heads / problem.key_heads)),
        first_row_(lane_index() / 4 * kRows),
        channel_(16 * tile + lane_index() % 4 * 4) {}

  __device__ __forceinline__ void load_state(const float* states, size_t number, bool exists) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float4 four = {0, 0, 0, 0};
      if (exists && owns(row)) four = *reinterpret_cast<const float4*>(states + at(number, row));
      state_[row][0] = four.x, state_[row][1] = four.y, state_[row][2] = four.z,
      state_[row][3] = four.w;
    }
  }

  __device__ __forceinline__ void store_state(float* states, size_t number) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float4 four = {state_[row][0], state_[row][1], state_[row][2], state_[row][3]};
      if (owns(row)) *reinterpret_cast<float4*>(states + at(number, row)) = four;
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
    if (channel_ < problem_.value_dim) found.value = __ldg(own_channels(problem_.value, token));
    found.g = __ldg(problem_.g + token * problem_.heads + head_);
    found.beta = __ldg(problem_.beta + token * problem_.heads + head_);
    return found;
  }

  __device__ __forceinline__ void prefetch(uint32_t token) const {
    if (first_row_ >= problem_.key_dim || channel_ >= problem_.value_dim) return;
    const uint32_t gate = token * problem_.heads + head_;
    const void* line = own_rows(lane_index() % 2 ? problem_.key : problem_.query, token);
    if (lane_index() == 2) line = own_channels(problem_.value, token);
    if (lane_index() == 3) line = problem_.g + gate;
    if (lane_index() == 7) line = problem_.beta + gate;
    touch(line);
  }

  // Gives this lane's four outputs, rounded.
  __device__ __forceinline__ uint2 advance(const Token& token) {
    float query[kRows], key[kRows], recalled[4], out[4];
    const float query_norm = unpack(token.query, query), key_norm = unpack(token.key, key);
    const float2 low = widen_pair<T>(token.value.x), high = widen_pair<T>(token.value.y);
    const float value[4] = {low.x, low.y, high.x, high.y}, decay = expf(token.g);
    multiply(key, recalled);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float update = token.beta * key_norm * fmaf(-decay * key_norm, recalled[c], value[c]);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        state_[row][c] = fmaf(key[row], update, decay * state_[row][c]);
    }
    multiply(query, out);
    const float factor = problem_.scale * query_norm;
    return {round_pair<T>(factor * out[0], factor * out[1]),
            round_pair<T>(factor * out[2], factor * out[3])};
  }

  __device__ __forceinline__ void write(const Vectors& out, uint32_t token, uint2 four) const {
    if (first_row_ == 0 && channel_ < problem_.value_dim) *own_channels(out, token) = four;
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

  __device__ __forceinline__ uint2* own_channels(const Vectors& array, uint32_t token) const {
    return reinterpret_cast<uint2*>(array.data + unit_index(array, token, head_, 0)) + channel_ / 4;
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

  __device__ __forceinline__ void multiply(const float (&vector)[kRows], float (&sums)[4]) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      sums[c] = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[c] = fmaf(vector[row], state_[row][c], sums[c]);
      sums[c] = sum_over_rows(sums[c]);
    }
  }

  const Problem& problem_;
  const int head_, key_head_, first_row_, channel_;
  float state_[kRows][4];
};

__host__ __device__ inline int value_tiles(const Problem& problem) {
  return (problem.value_dim + 15) / 16;
}

// Warps are (sequence, head, tile of channels).
template <typename T, int kDim>
__global__ __launch_bounds__(32 * kMostWarps,
                             2) void recurrence_kernel(const __grid_constant__ Problem problem,
                                                       const Paging paging, const Vectors out,
                                                       float* final) {
  const uint32_t warp = blockIdx.x * (blockDim.x / 32) + warp_index(), tiles = value_tiles(problem);
  const uint32_t sequence = warp / tiles / problem.heads, item = sequence / problem.sequences;
  if (item >= problem.batch) return;
  Recurrence<T, kDim> recurrence(problem, warp / tiles % problem.heads, warp % tiles);
  uint32_t token = sequence, end = token + 1, slot = sequence % problem.sequences;
  if (paging.slots) {
    slot = paging.slots[sequence];
    if (slot >= static_cast<uint32_t>(problem.states)) return recurrence.write(out, token, {0, 0});
  } else {
    const Sequence own(problem, item, slot);
    token = own.first, end = token + own.tokens;
  }
  const size_t state = size_t{item} * problem.states + slot;
  recurrence.load_state(problem.initial, state, !paging.slots || paging.has_state[sequence]);
  if (token < end) {
    auto ahead = recurrence.read(token);
#pragma unroll 1
    for (; token < end; ++token) {
      const auto now = ahead;
      if (token + 1 < end) ahead = recurrence.read(token + 1);
      if (token + kTokensAhead < end) recurrence.prefetch(token + kTokensAhead);
      recurrence.write(out, token, recurrence.advance(now));
    }
  }
  recurrence.store_state(final, state);
}

}  // namespace

cudaError_t launch_recurrence(const Problem& problem, const Paging& paging, const Vectors& out,
                              float* final, cudaStream_t stream) {
  // A few long sequences should spread over the whole card.
  const int warps = problem.batch * problem.sequences * problem.heads * value_tiles(problem);
  const int together = paging.slots ? kMostWarps : 2;
  return with_types(problem, [&](auto element, auto dim) {
    return launch_kernel(recurrence_kernel<decltype(element), dim>, (warps - 1) / together + 1,
                         32 * together, 0, stream, problem, paging, out, final);
  });
}

}  // namespace jax_na::delta
