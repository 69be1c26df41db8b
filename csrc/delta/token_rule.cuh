// The rule for one token, in float32. Each warp's arithmetic depends on its own sequence alone, so
// every kernel that uses this class gives the same bits.
#pragma once

#include "common/runs.cuh"
#include "delta/chunks.cuh"

namespace jax_na::delta {

// Ways to move a piece of a token. One that does not exist gives zeros.
struct Load {
  template <typename Piece>
  __device__ __forceinline__ void operator()(Piece& to, const Piece* from, bool exists) const {
    to = exists ? *from : Piece{};
  }
};

struct StartCopy {
  template <typename Piece>
  __device__ __forceinline__ void operator()(Piece& to, const Piece* from, bool exists) const {
    using Part = std::conditional_t<sizeof(Piece) == 16, uint4, float>;
#pragma unroll
    for (int n = 0; n < sizeof(Piece) / sizeof(Part); ++n) {
      copy_async(shared_address(&to) + n * sizeof(Part), reinterpret_cast<const Part*>(from) + n,
                 exists);
    }
  }
};

// A lane has kOwn value channels, for an eighth of the key's channels.
template <typename T, int kDim, int kOwn, bool kGatesChannels>
class Recurrence {
  static constexpr int kRows = kDim / 8;
  using Floats = Run<float, kOwn>;

 public:
  using Values = Run<T, kOwn>;
  static constexpr int kChannels = 4 * kOwn;  // of a warp

  // A lane's part of one token.
  struct Token {
    uint4 query[kRows / 8], key[kRows / 8];
    std::conditional_t<kGatesChannels, Run<float, 4>[kRows / 4], float> g;
    float beta;
  };

  // What does not depend on the state. An odd number of units keeps shared memory's banks apart.
  struct alignas(16) Prepared {
    float query[kRows], key[kRows];
    float query_factor, key_norm, beta;
    float decay;  // with a gate for each channel, the sum of those of the rows that exist
    float decays[kGatesChannels ? kRows : 8];
  };

  __device__ __forceinline__ Recurrence(const Problem& problem, int head, int tile)
      : problem_(problem),
        head_(head),
        key_head_(head / (problem.heads / problem.key_heads)),
        first_row_(lane_index() / 4 * kRows),
        channel_(kChannels * tile + lane_index() % 4 * kOwn) {}

  // A warp's own channels are short pieces of every row. So a head's warps first ask for its state
  // in contiguous shares, which the card's memory delivers sooner.
  __device__ __forceinline__ void prefetch_state(const float* states, size_t number) const {
    constexpr int kLine = 32, kShare = kChannels * kDim;
    const int size = problem_.key_dim * problem_.value_dim;
    const int first = channel_ / kChannels * kShare + lane_index() * kLine;
    const float* from = states + (number * problem_.heads + head_) * size + first;
#pragma unroll
    for (int n = 0; n < kShare; n += 32 * kLine) {
      if (first + n < size) bring_into_l2(from + n);
    }
  }

  __device__ __forceinline__ void load_state(const float* states, size_t number, bool exists) {
    const float* from = states + own_state(number);
#pragma unroll
    for (int row = 0; row < kRows; ++row, from += problem_.value_dim) {
      Floats own = {};
      if (exists && owns(row)) own = *reinterpret_cast<const Floats*>(from);
#pragma unroll
      for (int c = 0; c < kOwn; ++c) state_[row][c] = own[c];
    }
  }

  __device__ __forceinline__ void store_state(float* states, size_t number) const {
    float* to = states + own_state(number);
#pragma unroll
    for (int row = 0; row < kRows; ++row, to += problem_.value_dim) {
      const Floats own = Floats::of([&](int c) { return state_[row][c]; });
      if (owns(row)) *reinterpret_cast<Floats*>(to) = own;
    }
  }

  // Calls move(to, from, whether that exists) for each piece.
  template <typename Move>
  __device__ __forceinline__ void read(Token& to, uint32_t token, Move move) const {
#pragma unroll
    for (int n = 0; n < kRows / 8; ++n) {
      const bool exists = first_row_ + 8 * n < problem_.key_dim;
      move(to.query[n], own_rows(problem_.query, token) + n, exists);
      move(to.key[n], own_rows(problem_.key, token) + n, exists);
    }
    if constexpr (kGatesChannels) {
#pragma unroll
      for (int n = 0; n < kRows / 4; ++n) {
        move(to.g[n], reinterpret_cast<const Run<float, 4>*>(gates(token)) + n,
             first_row_ + 4 * n < problem_.key_dim);
      }
    } else {
      move(to.g, gates(token), true);
    }
    move(to.beta, problem_.beta + token * problem_.heads + head_, true);
  }

  template <typename Move>
  __device__ __forceinline__ void read(Values& to, uint32_t token, Move move) const {
    move(to, own_channels(problem_.value, token), channel_ < problem_.value_dim);
  }

  __device__ __forceinline__ Prepared prepare(const Token& token) const {
    Prepared found;
    found.query_factor = problem_.scale * unpack(token.query, found.query);
    found.key_norm = unpack(token.key, found.key);
    found.beta = token.beta;
    if constexpr (kGatesChannels) {
      found.decay = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        found.decays[row] = fast_exp2(token.g[row / 4][row % 4] * kLog2E);
        if (first_row_ + row / 8 * 8 < problem_.key_dim) found.decay += found.decays[row];
      }
    } else {
      found.decay = expf(token.g);
    }
    return found;
  }

  // Whether the token's gates leave nothing of this lane's rows, as at the start of a document.
  __device__ __forceinline__ bool clears(const Prepared& token) const {
    return token.decay == 0 && first_row_ < problem_.key_dim;
  }

  // Before advance(), whose product with zero would keep a NaN.
  __device__ __forceinline__ void clear_if_asked(const Prepared& token) {
    if (!__any_sync(kAllLanes, clears(token))) return;
#pragma unroll
    for (auto& row : state_) {
#pragma unroll
      for (float& entry : row) entry = token.decay == 0 ? 0 : entry;
    }
  }

  // Gives this lane's outputs.
  __device__ __forceinline__ Values advance(const Prepared& token, const Values& values) {
    float recalled[kOwn], out[kOwn];
    const float decay = kGatesChannels ? 1 : token.decay;
    if constexpr (kGatesChannels) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (float& entry : state_[row]) entry = __fmul_rn(token.decays[row], entry);
      }
    }
    multiply(token.key, recalled);
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const float error = fmaf(-decay * token.key_norm, recalled[c], values[c]);
      const float update = token.beta * token.key_norm * error;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        state_[row][c] = fmaf(token.key[row], update, decay * state_[row][c]);
    }
    multiply(token.query, out);
    return Values::of([&](int c) { return token.query_factor * out[c]; });
  }

  __device__ __forceinline__ void write(const Vectors& out, uint32_t token, Values own) const {
    if (channel_ < problem_.value_dim) *own_channels(out, token) = own;
  }

  // Stores this lane's outputs only in the place of those that are not finite.
  __device__ __forceinline__ void repair(const Vectors& out, uint32_t token, Values own) const {
    if (channel_ >= problem_.value_dim) return;
    const Values old = *own_channels(out, token);
    write(out, token, Values::of([&](int c) { return old[c] * 0 == 0 ? old[c] : own[c]; }));
  }

  // All lanes must call.
  __device__ __forceinline__ bool has_finite_state() const {
    float zero = 0;
#pragma unroll
    for (int i = 0; i < kRows * kOwn; ++i) zero = fmaf(state_[i / kOwn][i % kOwn], 0, zero);
    return __all_sync(kAllLanes, zero == 0);
  }

 private:
  __device__ __forceinline__ bool owns(int row) const {
    return first_row_ + row / 8 * 8 < problem_.key_dim && channel_ < problem_.value_dim;
  }

  __device__ __forceinline__ size_t own_state(size_t number) const {
    const size_t first = (number * problem_.heads + head_) * problem_.key_dim + first_row_;
    return first * problem_.value_dim + channel_;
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
    return sum_over_lanes<32, 4>(x);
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

}  // namespace jax_na::delta
