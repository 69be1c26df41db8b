// Handlers for the biased kernels: check the buffers against each other, then launch.
#include <algorithm>
#include <cmath>

#include "attention/biased/sm80/launch.h"
#include "attention/biased/sm90/launch.h"
#include "cuda_checks.h"
#include "handlers.h"

namespace jax_na::attention::biased {
namespace {

// An attribute, which jax_na/_attention/backends/biased/problem.py writes.
struct Settings {
  int32_t items, bias_heads, queries_share_bias, keys_share_bias, term_heads;
  int32_t is_exact, has_padding, averages_empty_rows;
  float scale;
  ScoreConstants dropout;
};

// What each family asks of a call. Each gives the entries of one head's bias.
int64_t check_family(Checks& checks, const Problem& problem, const sm80::Plan&) {
  checks.require(problem.has_float32_bias, "the bias is not float32");
  return 256 * int64_t{sm80::bias_steps(problem.queries)} * sm80::bias_steps(problem.keys);
}

[[maybe_unused]] int64_t check_family(Checks& checks, const Problem& problem,
                                      const sm90::Plan& plan) {
  const auto is_within = [](int x, int least, int most) { return least <= x && x <= most; };
  checks.require(problem.element != Element::kFloat32, "query is not float16 or bfloat16");
  checks.require(is_within(plan.across, 1, 4) && is_within(plan.rows, 1, 4) &&
                     is_within(plan.stages, 2, sm90::kMostStages) &&
                     is_within(plan.own_stages, 1, 2) && plan.heads_together > 0 && plan.blocks > 0,
                 "the plan is out of range");
  return int64_t{sm90::bias_tokens(problem.queries)} * sm90::bias_pitch(problem.keys);
}

template <typename Plan>
class Call {
 public:
  // The operands that all passes start with. `more` others follow.
  enum {
    kQuery,
    kKey,
    kValue,
    kBias,
    kTerms,
    kBounds,
    kVisible,
    kKept,
    kSeeds,
    kCommon = kSeeds + 2
  };

  Call(Words words, Words plan_words, ffi::RemainingArgs operands, size_t more,
       bool owns_keys = false)
      : operands_(operands) {
    Settings settings;
    checks.require(operands.size() == kCommon + more, "the number of operands is wrong");
    if (checks.record(words, settings) && checks.record(plan_words, plan)) read_sizes(settings);
    if (checks.ok()) read_arrays(owns_keys);
  }

  Array more(size_t index) const { return operand(kCommon + index); }

  Vectors like_query(const char* name, Array x) { return read(name, x, problem.queries, dim_); }
  Vectors like_out(const char* name, Array x) { return read(name, x, problem.queries, value_dim_); }
  Vectors like_key(const char* name, Array x) { return read(name, x, problem.keys, dim_); }
  Vectors like_value(const char* name, Array x) { return read(name, x, problem.keys, value_dim_); }

  Vectors remainder(Array x) {
    const Side& queries = problem.queries;
    return type_.read_remainder(checks, x, rows_ * queries.tokens, queries.heads, value_dim_);
  }

  Backward backward(Array d_out, Array statistics) {
    const int64_t size = 2 * rows_ * problem.queries.heads * problem.queries.padded;
    return {like_out("d_out", d_out),
            checks.array<float>("statistics", statistics, ffi::F32, size)};
  }

  int64_t query_count() const { return rows_ * problem.queries.tokens * problem.queries.heads; }

  // The bias, or so many arrays like it.
  void* like_bias(const char* name, Array x, int64_t count) {
    const ffi::DataType narrow =
        operand(kBias).element_type() == ffi::F32 ? ffi::F32 : operand(kQuery).element_type();
    return checks.array(name, x, x.element_type() == ffi::F32 ? ffi::F32 : narrow,
                        count * bias_size);
  }

  template <typename Arrays>
  ffi::Error run(const Arrays& arrays, cudaStream_t stream) const {
    return launch_if_ok(checks, [&] { return launch(problem, plan, arrays, stream); });
  }

  Checks checks;
  Problem problem = {};
  Plan plan = {};
  int64_t bias_size = 0;

 private:
  Array operand(size_t index) const { return *operands_.get<Array>(index); }

  void read_sizes(const Settings& settings) {
    const Array query = operand(kQuery), value = operand(kValue);
    const auto shape = query.dimensions(), of_values = value.dimensions();
    checks.require(shape.size() == 4 && of_values.size() == 4, "query and value must have rank 4");
    checks.require(query.element_count() && value.element_count(), "an array is empty");
    checks.require(settings.scale > 0 && std::isfinite(settings.scale),
                   "the scale is not positive");
    if (!checks.ok()) return;
    type_ = VectorType(checks, query);
    rows_ = shape[0], dim_ = shape[3], value_dim_ = of_values[3];
    checks.require(std::max(dim_, value_dim_) <= kWidestHead, "a head size is over 128");
    checks.require(std::max(shape[1], of_values[1]) <= 1 << 28, "a row has over 2^28 tokens");
    checks.require(shape[2] % of_values[2] == 0, "the key heads do not divide the query heads");
    checks.require(settings.items > 0 && rows_ % settings.items == 0,
                   "the items do not divide the rows");
    checks.require((settings.bias_heads == 1 || settings.bias_heads == shape[2]) &&
                       (settings.term_heads == 1 || settings.term_heads == of_values[2]),
                   "the heads of the bias or of the keys' terms do not fit");
    checks.require(
        !settings.averages_empty_rows || (shape[1] == of_values[1] && shape[2] == of_values[2]),
        "empty rows can be averaged only with a value for each query");
    if (!checks.ok()) return;
    const auto side = [](ffi::Span<const int64_t> shape, bool shares_bias) {
      const int tokens = shape[1];
      return Side{tokens, (tokens + kPadding - 1) / kPadding * kPadding, int(shape[2]),
                  shares_bias};
    };
    problem = {type_.element(),
               settings.is_exact != 0,
               settings.has_padding != 0,
               settings.averages_empty_rows != 0,
               operand(kBias).element_type() == ffi::F32,
               settings.items,
               static_cast<int>(rows_ / settings.items),
               settings.bias_heads,
               settings.term_heads,
               side(shape, settings.queries_share_bias),
               side(of_values, settings.keys_share_bias),
               Divisor::of(shape[2] / of_values[2]),
               settings.scale,
               settings.dropout};
    bias_size = check_family(checks, problem, plan) * problem.items * problem.bias_heads;
  }

  void read_arrays(bool owns_keys) {
    const Side &queries = problem.queries, &keys = problem.keys;
    problem.query = like_query("query", operand(kQuery));
    problem.key = like_key("key", operand(kKey));
    problem.value = like_value("value", operand(kValue));
    problem.bias = like_bias("bias", operand(kBias), 1);
    problem.key_terms = checks.array<float>("the keys' terms", operand(kTerms), ffi::F32,
                                            rows_ * problem.term_heads * keys.padded);
    problem.bounds = checks.optional_array<Bounds>("bounds", operand(kBounds), ffi::S32, 4 * rows_);
    const Side &own = owns_keys ? keys : queries, &others = owns_keys ? queries : keys;
    problem.visible = read_bits("the mask", operand(kVisible), own, others);
    problem.kept = read_bits("dropout's mask", operand(kKept), own, others);
    problem.query_seeds = checks.optional_array<uint32_t>(
        "the queries' seeds", operand(kSeeds), ffi::U32, rows_ * queries.heads * queries.padded);
    problem.key_seeds = checks.array<uint32_t>("the keys' seeds", operand(kSeeds + 1), ffi::U32,
                                               problem.query_seeds ? rows_ * keys.padded : 0);
  }

  Vectors read(const char* name, Array array, const Side& side, int64_t dim) {
    return type_.read(checks, name, array, rows_ * side.tokens, side.heads, dim);
  }

  PairBits read_bits(const char* name, Array array, const Side& own, const Side& others) {
    if (!array.element_count()) return {};
    const auto shape = array.dimensions();
    const int64_t full[] = {rows_, problem.queries.heads, own.tokens, others.tiles()};
    bool fits = shape.size() == 5 && shape[4] == 2;
    for (int axis = 0; fits && axis < 4; ++axis)
      fits = shape[axis] == 1 || shape[axis] == full[axis];
    checks.require(fits, "an array of bits does not broadcast to the pairs");
    if (!fits) return {};
    return {checks.array<uint64_t>(name, array, ffi::U32, array.element_count()), int(shape[0]),
            int(shape[1]), int(shape[2]), int(shape[3])};
  }

  ffi::RemainingArgs operands_;
  VectorType type_;
  int64_t rows_ = 0, dim_ = 0, value_dim_ = 0;
};

template <typename Plan>
ffi::Error forward(cudaStream_t stream, Words settings, Words plan, ffi::RemainingArgs operands,
                   Result out, Result lse, Result remainder) {
  Call<Plan> call(settings, plan, operands, 0);
  const ForwardArrays arrays = {
      call.like_out("out", *out),
      call.checks.template optional_array<float>("lse", *lse, ffi::F32, call.query_count()),
      call.remainder(*remainder)};
  return call.run(arrays, stream);
}

// Then come d_out, out, its remainder, lse and d_lse.
template <typename Plan>
ffi::Error query_gradient(cudaStream_t stream, Words settings, Words plan,
                          ffi::RemainingArgs operands, Result d_query, Result statistics,
                          Result summaries) {
  Call<Plan> call(settings, plan, operands, 5);
  Checks& checks = call.checks;
  if (!checks.ok()) return checks.error();
  const QueryArrays arrays = {
      call.backward(call.more(0), *statistics),
      call.like_out("out", call.more(1)),
      call.remainder(call.more(2)),
      checks.array<float>("lse", call.more(3), ffi::F32, call.query_count()),
      checks.optional_array<float>("d_lse", call.more(4), ffi::F32, call.query_count()),
      call.like_query("d_query", *d_query),
      checks.optional_array<RowSummary>("the summaries", *summaries, ffi::S32,
                                        4 * call.query_count())};
  return call.run(arrays, stream);
}

// In this pass and the next, d_out and the statistics.
template <typename Plan>
ffi::Error key_gradient(cudaStream_t stream, Words settings, Words plan,
                        ffi::RemainingArgs operands, Result d_key, Result d_value) {
  Call<Plan> call(settings, plan, operands, 2, true);
  if (!call.checks.ok()) return call.checks.error();
  const KeyArrays arrays = {call.backward(call.more(0), call.more(1)),
                            call.like_key("d_key", *d_key), call.like_value("d_value", *d_value)};
  return call.run(arrays, stream);
}

template <typename Plan>
ffi::Error bias_gradient(cudaStream_t stream, Words settings, Words plan,
                         ffi::RemainingArgs operands, Result sums) {
  Call<Plan> call(settings, plan, operands, 2);
  if (!call.checks.ok()) return call.checks.error();
  const Problem& problem = call.problem;
  const int parts = std::clamp<int64_t>(sums->element_count() / call.bias_size, 1, 65535);
  const int heads = problem.queries.heads / problem.bias_heads;
  const int query_tiles = problem.queries.tiles() / problem.queries.bias_tiles();
  const int key_tiles = problem.keys.tiles() / problem.keys.bias_tiles();
  call.checks.require(double(problem.rows) * heads * query_tiles * key_tiles <= 1 << 30,
                      "over 2^30 tiles share one of the bias");
  const BiasArrays arrays = {call.backward(call.more(0), call.more(1)),
                             call.like_bias("the sums", *sums, parts),
                             sums->element_type() == ffi::F32,
                             parts,
                             Divisor::of(heads),
                             Divisor::of(query_tiles),
                             Divisor::of(key_tiles)};
  return call.run(arrays, stream);
}

auto bind_call() {
  return bind_stream().Attr<Words>("settings").Attr<Words>("plan").RemainingArgs().Ret<Array>();
}

// In the order of the passes.
template <typename Plan>
void add_family(std::vector<Handler>& to, const char* const (&names)[4]) {
  XLA_FFI_DEFINE_HANDLER(kForward, forward<Plan>, bind_call().Ret<Array>().Ret<Array>(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kQueries, query_gradient<Plan>, bind_call().Ret<Array>().Ret<Array>(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kKeys, key_gradient<Plan>, bind_call().Ret<Array>(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kBias, bias_gradient<Plan>, bind_call(),
                         {ffi::Traits::kCmdBufferCompatible});
  to.insert(to.end(),
            {{names[0], kForward}, {names[1], kQueries}, {names[2], kKeys}, {names[3], kBias}});
}

}  // namespace

std::vector<Handler> handlers() {
  std::vector<Handler> found;
  add_family<sm80::Plan>(found,
                         {"jax_na_biased_sm80_forward", "jax_na_biased_sm80_query_gradient",
                          "jax_na_biased_sm80_key_gradient", "jax_na_biased_sm80_bias_gradient"});
#ifdef JAX_NA_WITH_SM90
  add_family<sm90::Plan>(found,
                         {"jax_na_biased_sm90_forward", "jax_na_biased_sm90_query_gradient",
                          "jax_na_biased_sm90_key_gradient", "jax_na_biased_sm90_bias_gradient"});
#endif
  return found;
}

}  // namespace jax_na::attention::biased
