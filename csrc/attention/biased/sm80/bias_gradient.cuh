// The third backward pass: a square of the bias and of its gradient stays in registers while the
// rows go by.
#include "attention/biased/sm80/block.cuh"

namespace jax_na::attention::biased::sm80 {

template <typename T, int kDim>
struct BiasPass {
  struct B {
    static constexpr int kVector = kDim * sizeof(T);
    static constexpr int kWarps = kSide / 16;
    using Queries = Tile<kVector, kSide, 2>;
    using Keys = Tile<kVector, kSide, 1>;
    static constexpr int kBytes = Queries::kBytes + Keys::kBytes;
    static_assert(kBytes <= kMostBufferBytes);

    __device__ static int squares(const Side& side) {
      return side.shares_bias ? 1 : (side.tokens - 1) / kSide + 1;
    }
  };
  static_assert(!(kHasPairs || kSharesBias) || kSide == kTileTokens);
  // A warp has kPatches patches of queries, and so many steps of keys.
  static constexpr int kOwnSteps = kSide / 16 / kPatches;
  using Share = Scores[kOwnSteps][kPatches];

  __device__ __forceinline__ static int first_patch() { return warp_index() / kPatches * kPatches; }
  __device__ __forceinline__ static int first_step() { return warp_index() % kPatches * kOwnSteps; }

  // The launch's second axis runs over the parts. A summand's tiles are squares here.
  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const BiasArrays& arrays) {
    const Side &queries = problem.queries, &keys = problem.keys;
    const int head = blockIdx.x % problem.bias_heads, square = blockIdx.x / problem.bias_heads;
    const int across = B::squares(keys), down = B::squares(queries), item = square / across / down;
    const Summand first = {uint32_t(item * problem.rows), head, square / across % down,
                           square % across};
    const auto start_of = [&](int64_t part) {
      return static_cast<int>(arrays.summands * part / gridDim.y);
    };
    const int start = start_of(blockIdx.y);
    const auto summand = [&](int n) -> Summand {
      if constexpr (kSharesBias) return first.later(arrays, start + n);
      return {first.row + start + n, head, first.query_tile, first.key_tile};
    };

    const auto fetch = [&](int n, uint32_t buffer, uint32_t earlier, int lead) {
      fetch_squares(problem, arrays, summand(n), summand(n + lead), buffer, earlier, lead);
    };
    const Stream<B::kBytes, decltype(fetch)> stream(memory, buffers,
                                                    start_of(blockIdx.y + 1) - start, fetch);
    const int own = first.query_tile * kSide + 16 * first_patch();
    const int own_step = first.key_tile * kSide / 16 + first_step();
    const BiasStrip strip(problem, queries, keys, item, head, own);
    Share bias, sums = {};
#pragma unroll
    for (int j = 0; j < kOwnSteps; ++j) strip.read(bias[j], own_step + j);

    stream.run([&](int n, uint32_t buffer) {
      if (own < queries.tokens) add(sums, bias, buffer, pairs_of(problem, summand(n)), problem);
    });
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      float4* tiles = static_cast<float4*>(arrays.sums) + 64 * own_step +
                      BiasStrip::offset(problem, queries, keys, blockIdx.y * problem.items + item,
                                        head, own + 16 * patch);
#pragma unroll
      for (int i = 0; i < 2 * kOwnSteps; ++i) {
        const float* four = sums[i / 2][patch].at[i % 2];
        tiles[32 * i] = {four[0], four[1], four[2], four[3]};
      }
    }
  }

  __device__ __forceinline__ static void fetch_squares(const Problem& problem,
                                                       const BiasArrays& arrays, Summand now,
                                                       Summand later, uint32_t buffer,
                                                       uint32_t earlier, int lead) {
    const auto key_head = [&](Summand x) {
      return kGrouped ? quotient(x.head, problem.group) : x.head;
    };
    const auto of_queries = [&](Summand x) {
      return statistics(problem, arrays, x.row, x.head) + x.query_tile * kSide;
    };
    const auto of_keys = [&](Summand x) {
      return key_terms(problem, x.row, key_head(x)) + x.key_tile * kSide;
    };
    queries_in(buffer).template fetch<32 * B::kWarps>(
        problem.queries, problem.query, arrays.d_out,
        {of_queries(now), earlier, lead ? of_queries(later) : nullptr}, kHasPadding, now.row,
        now.head, now.query_tile * kSide);
    keys_in(buffer).template fetch<32 * B::kWarps>(
        problem.keys, problem.key, problem.value,
        {of_keys(now), earlier ? keys_in(earlier).at : 0, lead ? of_keys(later) : nullptr},
        kHasPadding, now.row, key_head(now), now.key_tile * kSide);
  }

  __device__ __forceinline__ static Pairs pairs_of(const Problem& problem, Summand x) {
    if constexpr (!kHasPairs) return {};
    const int own = x.query_tile * kTileTokens + 16 * warp_index() + lane_index() / 4;
    const Patch<false> patch = {x.row, x.head, own, x.key_tile};
    return patch.pairs(problem, problem.bounds + x.row);
  }

  __device__ __forceinline__ static typename B::Queries queries_in(uint32_t buffer) {
    return {buffer};
  }
  __device__ __forceinline__ static typename B::Keys keys_in(uint32_t buffer) {
    return {buffer + B::Queries::kBytes};
  }

  __device__ __forceinline__ static void add(Share& sums, const Share& bias, uint32_t buffer,
                                             const Pairs& pairs, const Problem& problem) {
    const Score<T> score(problem.scale);
    const auto own = queries_in(buffer);
    const auto keys = keys_in(buffer);
    Operand<T, kDim> queries[kPatches], d_out[kPatches];
    float terms[2][kPatches][2];  // the statistics
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      queries[patch].load(own.for_sums(first_patch() + patch, 0));
      d_out[patch].load(own.for_sums(first_patch() + patch, 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = 16 * (first_patch() + patch) + lane_index() / 4 + i % 2 * 8;
        terms[i / 2][patch][i % 2] = __uint_as_float(load_shared_word(own.term(i / 2, query)));
      }
    }
#pragma unroll
    for (int j = 0; j < kOwnSteps; ++j) {
      Scores logits[kPatches], gradient[kPatches] = {};
      keys.spread_terms(logits, first_step() + j, 0);
      add_dot_products(logits, queries, keys.for_products(first_step() + j, 0));
      add_dot_products(gradient, d_out, keys.for_products(first_step() + j, 1));
      to_logits(score, logits, bias[j]);
      pairs.from_step(j).hide(logits[0], -INFINITY);
      pairs.from_step(j).drop(gradient[0], problem.dropout.kept_factor);
      for_each_pair(logits, gradient, [&](int patch, int half, float& logit, float& change) {
        logit = fast_exp2(fmaf(terms[0][patch][half], score.factor(), logit));
        change += terms[1][patch][half];
      });
#pragma unroll
      for (int i = 0; i < 8 * kPatches; ++i) {
        const auto entry = [i](Scores* tiles) -> float& {
          return tiles[i / 8].at[i / 4 % 2][i % 4];
        };
        entry(sums[j]) += entry(logits) * entry(gradient);
      }
    }
  }
};

using Pass = BiasPass<Element, kDim>;

extern "C" __device__ const int jax_na_shared_bytes = kBuffers<Pass::B::kBytes> * Pass::B::kBytes;

extern "C" __global__ __launch_bounds__(
    32 * Pass::B::kWarps,
    kResident) void jax_na_biased_sm80_bias_gradient(const __grid_constant__ Problem problem,
                                                     const __grid_constant__ BiasArrays arrays) {
  extern __shared__ uint4 memory[];
  Pass::run(problem, kBuffers<Pass::B::kBytes>, memory, arrays);
}

}  // namespace jax_na::attention::biased::sm80
