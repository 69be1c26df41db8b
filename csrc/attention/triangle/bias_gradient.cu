// The third backward pass: a square of the bias and of its gradient stays in registers while the
// rows go by.
#include "attention/triangle/block.cuh"

namespace jax_na::attention::triangle {
namespace {

template <typename T, int kDim>
struct BiasPass {
  struct B {
    static constexpr int kVector = kDim * sizeof(T);
    // `_square` in Python knows these two.
    static constexpr int kSide = kVector == 64 ? 128 : 64, kResident = kVector == 128 ? 2 : 1;
    static constexpr int kWarps = kSide / 16;
    using Queries = Tile<kVector, kSide, 2>;
    using Keys = Tile<kVector, kSide, 1>;
    static constexpr int kBytes = Queries::kBytes + Keys::kBytes;

    __host__ __device__ static int sides(const Problem& p) { return (p.tokens - 1) / kSide + 1; }
    static int64_t count(const Problem& p) {
      return int64_t{p.batch} * sides(p) * sides(p) * p.heads;
    }
  };
  // A warp has so many patches of queries, and so many steps of keys.
  static constexpr int kPatches = B::kVector == 64 ? 2 : 1, kOwnSteps = B::kSide / 16 / kPatches;
  using Pairs = Scores[kOwnSteps][kPatches];

  __device__ __forceinline__ static int first_patch() { return warp_index() / kPatches * kPatches; }
  __device__ __forceinline__ static int first_step() { return warp_index() % kPatches * kOwnSteps; }

  // The launch's second axis runs over the parts of the rows.
  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             float4* to) {
    const int head = blockIdx.x % problem.heads, square = blockIdx.x / problem.heads;
    const int sides = B::sides(problem), item = square / sides / sides;
    const int first_key = square % sides * B::kSide,
              first_query = square / sides % sides * B::kSide;
    const int own = first_query + 16 * first_patch(), own_step = first_key / 16 + first_step();
    const auto row_of = [&](int64_t part) {
      return static_cast<int>(problem.rows * part / gridDim.y);
    };
    const uint32_t first_row = item * problem.rows + row_of(blockIdx.y);

    const auto fetch = [&](int n, uint32_t buffer, uint32_t earlier, int lead) {
      const uint32_t row = first_row + n;
      const TileTerms of_queries = {
          statistics(problem, given, row, head) + first_query, earlier,
          lead ? statistics(problem, given, row + lead, head) + first_query : nullptr};
      const TileTerms of_keys = {key_terms(problem, row) + first_key,
                                 earlier ? keys_in(earlier).at : 0,
                                 lead ? key_terms(problem, row + lead) + first_key : nullptr};
      queries_in(buffer).template fetch<32 * B::kWarps>(problem, problem.query, given.d_out,
                                                        of_queries, problem.has_mask, row, head,
                                                        first_query);
      keys_in(buffer).template fetch<32 * B::kWarps>(problem, problem.key, problem.value, of_keys,
                                                     problem.has_mask, row, head, first_key);
    };
    const Stream<B::kBytes, decltype(fetch)> rows(
        memory, buffers, row_of(blockIdx.y + 1) - row_of(blockIdx.y), fetch);
    const BiasStrip strip(problem, item, head, own);
    Pairs bias, sums = {};
#pragma unroll
    for (int j = 0; j < kOwnSteps; ++j) strip.read(bias[j], own_step + j);

    rows.run([&](int, uint32_t buffer) {
      if (own < problem.tokens) add_row(sums, bias, buffer, Score<T>(problem.scale));
    });
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      float4* tiles =
          to + 64 * own_step +
          BiasStrip::offset(problem, blockIdx.y * problem.batch + item, head, own + 16 * patch);
#pragma unroll
      for (int i = 0; i < 2 * kOwnSteps; ++i) {
        const float* four = sums[i / 2][patch].at[i % 2];
        tiles[32 * i] = {four[0], four[1], four[2], four[3]};
      }
    }
  }

  __device__ __forceinline__ static typename B::Queries queries_in(uint32_t buffer) {
    return {buffer};
  }
  __device__ __forceinline__ static typename B::Keys keys_in(uint32_t buffer) {
    return {buffer + B::Queries::kBytes};
  }

  __device__ __forceinline__ static void add_row(Pairs& sums, const Pairs& bias, uint32_t buffer,
                                                 const Score<T>& score) {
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

}  // namespace

cudaError_t launch_bias_gradient(const Problem& problem, const Backward& given, float4* sums,
                                 int parts, cudaStream_t stream) {
  return launch<BiasPass>(problem, parts, stream, given, sums);
}

}  // namespace jax_na::attention::triangle
