// The third backward pass: a square of the bias and of its gradient stays in registers while the
// rows go by.
#include "triangle/block.cuh"

namespace jax_na::triangle {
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
  static constexpr int kSquareSteps = B::kSide / 16;

  // The launch's second axis runs over the parts of the rows.
  __device__ __forceinline__ static void run(const Problem& problem, int buffers,
                                             const void* memory, const Backward& given,
                                             float4* to) {
    const int head = blockIdx.x % problem.heads, square = blockIdx.x / problem.heads;
    const int sides = B::sides(problem), item = square / sides / sides;
    const int first_key = square % sides * B::kSide,
              first_query = square / sides % sides * B::kSide;
    const int own = first_query + 16 * warp_index();
    const auto row_of = [&](int64_t part) {
      return static_cast<int>(problem.rows * part / gridDim.y);
    };
    const uint32_t first_row = item * problem.rows + row_of(blockIdx.y);

    const auto fetch = [&](int n, uint32_t buffer) {
      const uint32_t row = first_row + n;
      queries_in(buffer).template fetch<32 * B::kWarps>(problem, problem.query, given.d_out,
                                                        statistics(problem, given, row, head), row,
                                                        head, first_query);
      keys_in(buffer).template fetch<32 * B::kWarps>(problem, problem.key, problem.value,
                                                     key_terms(problem, row), row, head, first_key);
    };
    const Stream<B::kBytes, decltype(fetch)> rows(
        memory, buffers, row_of(blockIdx.y + 1) - row_of(blockIdx.y), fetch);
    const BiasStrip strip(problem, item, head, own);
    Scores bias[kSquareSteps], sums[kSquareSteps] = {};
#pragma unroll
    for (int step = 0; step < kSquareSteps; ++step) bias[step] = strip.read(first_key / 16 + step);

    rows.run([&](int, uint32_t buffer) {
      if (own < problem.tokens) add_row(sums, bias, buffer, problem.scale * kLog2E);
    });
    to += BiasStrip::offset(problem, blockIdx.y * problem.batch + item, head, own) + 4 * first_key;
#pragma unroll
    for (int i = 0; i < 2 * kSquareSteps; ++i) {
      const float* four = sums[i / 2].at[i % 2];
      to[32 * i] = {four[0], four[1], four[2], four[3]};
    }
  }

  __device__ __forceinline__ static typename B::Queries queries_in(uint32_t buffer) {
    return {buffer};
  }
  __device__ __forceinline__ static typename B::Keys keys_in(uint32_t buffer) {
    return {buffer + B::Queries::kBytes};
  }

  __device__ __forceinline__ static void add_row(Scores (&sums)[kSquareSteps],
                                                 const Scores (&bias)[kSquareSteps],
                                                 uint32_t buffer, float scale) {
    const auto own = queries_in(buffer);
    const auto keys = keys_in(buffer);
    Operand<T, kDim> queries, d_out;
    queries.load(own.for_sums(warp_index(), 0));
    d_out.load(own.for_sums(warp_index(), 1));
    float shift[2];
    Scores start;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = 16 * warp_index() + lane_index() / 4 + 8 * half;
      shift[half] = __uint_as_float(load_shared_word(own.term(0, query))) * scale;
      const float delta = __uint_as_float(load_shared_word(own.term(1, query)));
#pragma unroll
      for (int i = 0; i < 4; ++i) start.at[i / 2][2 * half + i % 2] = delta;
    }
#pragma unroll
    for (int step = 0; step < kSquareSteps; ++step) {
      Scores scores = keys.column_terms(step, 0), gradient = start;
      add_dot_products(scores, queries, keys.for_products(step, 0));
      add_dot_products(gradient, d_out, keys.for_products(step, 1));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float logit = fmaf(scores.at[i / 4][i % 4], scale, bias[step].at[i / 4][i % 4]);
        sums[step].at[i / 4][i % 4] +=
            fast_exp2(logit + shift[i % 4 / 2]) * gradient.at[i / 4][i % 4];
      }
    }
  }
};

}  // namespace

cudaError_t launch_bias_gradient(const Problem& problem, const Backward& given, float4* sums,
                                 int parts, cudaStream_t stream) {
  return launch<BiasPass>(problem, parts, stream, given, sums);
}

}  // namespace jax_na::triangle
