// Handlers for the patch kernels: check the buffers against the plan, then launch.
#include <algorithm>
#include <cstring>
#include <limits>
#include <string>

#include "checks.h"
#include "common/exact_sum.h"
#include "handlers.h"
#include "neighborhood/patch/plan.h"
#include "xla/ffi/api/ffi.h"

namespace jax_na {
namespace {

namespace ffi = xla::ffi;
namespace patch = neighborhood::patch;
using neighborhood::Vectors;
using Array = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Words = ffi::Span<const int32_t>;

enum class Rows { kQueries, kKeys };

// What all three handlers receive. Query, key and value are [tokens, heads, dim].
struct Call {
  Call(Rows rows, Array query, Array key, Array value, Array table, Array scale, Array words,
       Array patterns, Words plan_words)
      : type(query.element_type()) {
    checks.require(plan_words.size() * sizeof(int32_t) == sizeof(patch::Plan),
                   "the plan is from another version; reinstall jax_na");
    checks.require(type == ffi::F16 || type == ffi::BF16, "query is not float16 or bfloat16");
    for (const Array& array : {query, key, value}) {
      checks.require(array.dimensions().size() == 3, "query, key and value must have rank 3");
    }
    if (!checks.ok()) return;
    std::memcpy(&schedule.plan, plan_words.begin(), sizeof(patch::Plan));
    check_plan();
    read_inputs(rows, query, key, value, table, scale);

    const patch::Plan& plan = schedule.plan;
    const int64_t pattern_steps =
        int64_t{plan.patterns} * plan.most_steps * (plan.table_size ? inputs.heads : 1);
    schedule.words = checks.array<int32_t>("the plan's tables", words, ffi::S32, plan.words);
    schedule.patterns = checks.array<float>("the pattern workspace", patterns, ffi::F32,
                                            pattern_steps * patch::kPatternFloatsPerStep);
  }

  void check_plan() {
    int64_t warps = 1, slab_tokens = 1, log_rows = 0;
    for (const patch::AxisPlan& axis : schedule.plan.axis) {
      checks.require(axis.patches >= 1 && axis.patches <= patch::kMaxWarps && axis.slab >= 1 &&
                         axis.slab <= patch::kMaxSlabExtent && axis.log_patch >= 0,
                     "the plan's tiles are out of range");
      if (!checks.ok()) return;
      warps *= axis.patches;
      slab_tokens *= axis.slab;
      log_rows += axis.log_patch;
    }
    const patch::Plan& plan = schedule.plan;
    checks.require(warps <= patch::kMaxWarps && log_rows == 4 && slab_tokens == plan.slab_tokens &&
                       (plan.buffers == 1 || plan.buffers == 2) && plan.jobs >= 1,
                   "the plan's tiles are inconsistent");
    checks.require(!plan.patterns || (plan.most_slabs <= patch::kMaxListedSlabs &&
                                      plan.most_slabs * warps <= patch::kMaxListedVisits),
                   "the plan has too many slabs for patterns");
  }

  void read_inputs(Rows rows, Array query, Array key, Array value, Array table, Array scale) {
    const patch::Plan& plan = schedule.plan;
    const int64_t queries = int64_t{plan.batch} * (rows == Rows::kKeys ? plan.columns : plan.rows);
    const int64_t keys = int64_t{plan.batch} * (rows == Rows::kKeys ? plan.rows : plan.columns);
    const int64_t heads = query.dimensions()[1], kv_heads = key.dimensions()[1];
    const int64_t dim = query.dimensions()[2], value_dim = value.dimensions()[2];
    checks.require(kv_heads >= 1 && heads >= 1 && heads % kv_heads == 0,
                   "key heads do not divide query heads");
    checks.require(key.dimensions()[2] == dim && value.dimensions()[1] == kv_heads,
                   "key and value do not match query");
    for (const int64_t size : {dim, value_dim}) {
      checks.require(size >= 8 && size % 8 == 0 && size <= plan.kernel_dim,
                     "a head size is not a multiple of 8 within the plan's");
    }
    checks.require(std::max({queries, keys, heads * plan.kernel_dim, heads * plan.table_size,
                             heads * plan.jobs}) <= std::numeric_limits<int32_t>::max(),
                   "there are 2^31 or more tokens, channels or table entries");
    checks.require(std::max(queries * heads, keys * kv_heads) * (std::max(dim, value_dim) / 8) <=
                       std::numeric_limits<uint32_t>::max(),
                   "an array has 64 GiB or more");
    if (!checks.ok()) return;
    query_rows = queries * heads;
    key_tokens = keys;
    inputs = {type == ffi::F16 ? neighborhood::Element::kFloat16 : neighborhood::Element::kBfloat16,
              static_cast<int>(queries),
              static_cast<int>(heads),
              static_cast<int>(kv_heads),
              vectors("query", query, queries, heads, dim),
              vectors("key", key, keys, kv_heads, dim),
              vectors("value", value, keys, kv_heads, value_dim),
              checks.array<float>("table", table, ffi::F32, heads * plan.table_size),
              checks.array<float>("scale", scale, ffi::F32, 1)};
  }

  Vectors vectors(const char* name, Array array, int64_t tokens, int64_t heads, int64_t dim) {
    return {checks.array<uint4>(name, array, type, tokens * heads * dim),
            static_cast<uint32_t>(heads * dim / 8), static_cast<uint32_t>(dim / 8)};
  }

  // An array with a vector as long as `like`'s for each query, or for each key.
  Vectors per_query(const char* name, Array array, const Vectors& like) {
    return vectors(name, array, inputs.query_tokens, inputs.heads, 8 * like.head_units);
  }

  Vectors per_key(const char* name, Array array, const Vectors& like) {
    return vectors(name, array, key_tokens, inputs.kv_heads, 8 * like.head_units);
  }

  neighborhood::QueryStatistics* statistics(Array array) {
    constexpr int kFloats = sizeof(neighborhood::QueryStatistics) / sizeof(float);
    return checks.array<neighborhood::QueryStatistics>("statistics", array, ffi::F32,
                                                       kFloats * query_rows);
  }

  template <typename Launcher, typename... Arrays>
  ffi::Error launch(Launcher launcher, cudaStream_t stream, const Arrays&... arrays) const {
    if (!checks.ok()) return checks.error();
    const cudaError_t error = launcher(schedule, inputs, arrays..., stream);
    if (!error) return ffi::Error::Success();
    return ffi::Error::Internal(std::string("jax_na: the kernel did not launch: ") +
                                cudaGetErrorString(error));
  }

  const ffi::DataType type;
  Checks checks;
  patch::Schedule schedule = {};
  neighborhood::Inputs inputs = {};
  int64_t query_rows = 0;  // tokens times heads
  int64_t key_tokens = 0;
};

ffi::Error forward(cudaStream_t stream, Array query, Array key, Array value, Array table,
                   Array scale, Array words, Words plan, Result patterns, Result out, Result lse) {
  Call call(Rows::kQueries, query, key, value, table, scale, words, *patterns, plan);
  const neighborhood::ForwardArrays arrays = {
      call.per_query("out", *out, call.inputs.value),
      call.checks.optional_array<float>("lse", *lse, ffi::F32, call.query_rows)};
  return call.launch(patch::launch_forward, stream, arrays);
}

ffi::Error query_gradient(cudaStream_t stream, Array query, Array key, Array value, Array table,
                          Array scale, Array words, Words plan_words, Result patterns, Array out,
                          Array lse, Array d_out, Array d_lse, Result d_query, Result statistics,
                          Result d_table, Result counters, Result partial_d_query) {
  Call call(Rows::kQueries, query, key, value, table, scale, words, *patterns, plan_words);
  Checks& checks = call.checks;
  const neighborhood::QueryGradientArrays arrays = {
      call.per_query("out", out, call.inputs.value),
      checks.array<float>("lse", lse, ffi::F32, call.query_rows),
      call.per_query("d_out", d_out, call.inputs.value),
      checks.optional_array<float>("d_lse", d_lse, ffi::F32, call.query_rows),
      call.per_query("d_query", *d_query, call.inputs.query),
      call.statistics(*statistics)};
  const patch::Plan& plan = call.schedule.plan;
  if (!plan.summed_steps) return call.launch(patch::launch_query_gradient, stream, arrays);

  checks.require(plan.table_size >= 1 && plan.most_steps <= plan.summed_steps,
                 "the plan cannot give the table's gradient");
  const int64_t entries = int64_t{call.inputs.heads} * plan.table_size;
  const neighborhood::TableGradientArrays table_arrays = {
      checks.array<float>("d_table", *d_table, ffi::F32, entries),
      checks.array<unsigned long long>("counters", *counters, ffi::U32,
                                       2 * kExactSumBins * entries),
      checks.array<float>("partial d_query", *partial_d_query, ffi::F32,
                          plan.most_slabs > 1 ? call.query_rows * plan.kernel_dim : 0)};
  return call.launch(patch::launch_query_and_table_gradient, stream, arrays, table_arrays);
}

ffi::Error key_gradient(cudaStream_t stream, Array query, Array key, Array value, Array table,
                        Array scale, Array words, Words plan, Result patterns, Array d_out,
                        Array statistics, Result d_key, Result d_value) {
  Call call(Rows::kKeys, query, key, value, table, scale, words, *patterns, plan);
  const neighborhood::KeyGradientArrays arrays = {
      call.per_query("d_out", d_out, call.inputs.value), call.statistics(statistics),
      call.per_key("d_key", *d_key, call.inputs.key),
      call.per_key("d_value", *d_value, call.inputs.value)};
  return call.launch(patch::launch_key_gradient, stream, arrays);
}

auto bind_call() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<Array>()  // query
      .Arg<Array>()  // key
      .Arg<Array>()  // value
      .Arg<Array>()  // table
      .Arg<Array>()  // scale
      .Arg<Array>()  // words
      .Attr<Words>("plan")
      .Ret<Array>();  // patterns
}

XLA_FFI_DEFINE_HANDLER(kForward, forward,
                       bind_call()
                           .Ret<Array>()   // out
                           .Ret<Array>(),  // lse
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kQueryGradient, query_gradient,
                       bind_call()
                           .Arg<Array>()   // out
                           .Arg<Array>()   // lse
                           .Arg<Array>()   // d_out
                           .Arg<Array>()   // d_lse
                           .Ret<Array>()   // d_query
                           .Ret<Array>()   // statistics
                           .Ret<Array>()   // d_table
                           .Ret<Array>()   // counters
                           .Ret<Array>(),  // partial_d_query
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kKeyGradient, key_gradient,
                       bind_call()
                           .Arg<Array>()   // d_out
                           .Arg<Array>()   // statistics
                           .Ret<Array>()   // d_key
                           .Ret<Array>(),  // d_value
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> neighborhood_cuda_handlers() {
  return {{"jax_na_patch_forward", kForward},
          {"jax_na_patch_query_gradient", kQueryGradient},
          {"jax_na_patch_key_gradient", kKeyGradient}};
}

}  // namespace jax_na
