// The buffers of a call of the patch or box kernels, checked and put into the kernels' structs.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <limits>

#include "attention/params.h"
#include "attention_arguments.h"
#include "common/exact_sum.h"
#include "cuda_checks.h"

namespace jax_na::attention {

enum class Rows { kQueries, kKeys };

// The operands that a tangent pass takes after its Arguments, and its results.
struct TangentBuffers {
  Array query, key, value, rpb, additional_key, additional_value;  // the tangents of those
  Array out, remainder, lse;
  Array t_out, t_lse;
};

// The same for a query pass.
struct QueryGradientBuffers {
  Array out, remainder, lse, d_out, d_lse;
  Array d_query, statistics, summaries, d_slots;
};

class Call {
 public:
  // The counts of tokens come from the plan.
  void read_inputs(Rows rows, int64_t batch, int64_t row_tokens, int64_t column_tokens,
                   const Arguments& given) {
    type_ = VectorType(checks, given.query);
    layout = read_layout(checks, given);
    const int64_t copies = given.scale.element_count();
    checks.require(copies >= 1 && copies <= 65535, "there are no scales, or over 65535");
    if (!checks.ok()) return;
    const int64_t queries = rows == Rows::kKeys ? column_tokens : row_tokens;
    key_tokens_ = rows == Rows::kKeys ? row_tokens : column_tokens;
    inputs = {type_.element(),
              static_cast<int>(queries),
              layout.query.count,
              layout.key.count,
              static_cast<int>(copies),
              vectors("query", given.query, queries, layout.query),
              vectors("key", given.key, key_tokens_, layout.key),
              vectors("value", given.value, key_tokens_, layout.value),
              nullptr,
              read_score(checks, given, queries, layout.query.count, key_tokens_)};
    read_additional_keys(batch, given);
  }

  int64_t per_unit() const { return type_.per_unit(); }
  int64_t rpb_heads() const { return int64_t{inputs.copies} * inputs.heads; }
  int64_t query_rows() const { return int64_t{inputs.query_tokens} * inputs.heads; }

  ForwardArrays forward_arrays(Array out, Array lse, Array remainder) {
    return {like_out("out", out), checks.optional_array<float>("lse", lse, ffi::F32, query_rows()),
            read_remainder(remainder)};
  }

  QueryGradientArrays query_gradient_arrays(const Arguments& given, const QueryGradientBuffers& x,
                                            int mean_channels = 0) {
    checks.require(!x.summaries.element_count() || !inputs.additional.count,
                   "a summary cannot name an additional key");
    return {like_out("out", x.out),
            read_remainder(x.remainder),
            checks.array<float>("lse", x.lse, ffi::F32, query_rows()),
            like_out("d_out", x.d_out),
            checks.optional_array<float>("d_lse", x.d_lse, ffi::F32, query_rows()),
            vectors("d_query", x.d_query, inputs.query_tokens, layout.query),
            query_statistics(x.statistics),
            checks.optional_array<RowSummary>("the summaries", x.summaries, ffi::S32,
                                              (4 + mean_channels) * query_rows()),
            read_slot_gradient(checks, given, x.d_slots)};
  }

  KeyGradientArrays key_gradient_arrays(Array d_out, Array statistics, Array d_query, Array d_key,
                                        Array d_value, cudaStream_t stream) {
    d_value = buffer_for_d_value(checks, layout, d_query, d_key, d_value);
    // An error here is reported with the launch's.
    if (checks.ok() && layout.is_packed()) copy_unless_aliased(d_key, d_query, stream);
    return {like_out("d_out", d_out), query_statistics(statistics),
            vectors("d_key", d_key, key_tokens_, layout.key),
            vectors("d_value", d_value, key_tokens_, layout.value)};
  }

  // After read_rpb().
  TangentArrays tangent_arrays(const TangentBuffers& t) {
    checks.require(inputs.rpb || !t.rpb.element_count(), "there is no rpb for its tangent");
    return {{vectors("the query's tangent", t.query, inputs.query_tokens, layout.query),
             vectors("the key's tangent", t.key, key_tokens_, layout.key),
             vectors("the value's tangent", t.value, key_tokens_, layout.value),
             checks.optional_array<float>("the rpb's tangent", t.rpb, ffi::F32, rpb_entries_),
             additional_vectors(t.additional_key, t.additional_value)},
            like_out("out", t.out),
            read_remainder(t.remainder),
            checks.array<float>("lse", t.lse, ffi::F32, query_rows()),
            like_out("t_out", t.t_out),
            checks.array<float>("t_lse", t.t_lse, ffi::F32, query_rows())};
  }

  void read_rpb(Array rpb, int64_t size) {
    checks.require(size >= 0 && rpb_heads() * size <= std::numeric_limits<int32_t>::max(),
                   "the rpb has 2^31 entries");
    rpb_entries_ = rpb_heads() * size;
    inputs.rpb = checks.array<float>("rpb", rpb, ffi::F32, rpb_entries_);
  }

  RpbGradientArrays rpb_gradient_arrays(Array d_rpb, Array counters, int64_t size) {
    const int64_t entries = rpb_heads() * size;
    return {checks.array<float>("d_rpb", d_rpb, ffi::F32, entries),
            checks.array<unsigned long long>("counters", counters, ffi::U32,
                                             2 * kExactSumBins * entries),
            nullptr};
  }

  template <typename Launcher, typename Schedule, typename... Arrays>
  ffi::Error launch(Launcher launcher, cudaStream_t stream, const Schedule& schedule,
                    const Arrays&... arrays) const {
    return launch_if_ok(checks, [&] { return launcher(schedule, inputs, arrays..., stream); });
  }

  Checks checks;
  Layout layout = {};
  Inputs inputs = {};

 private:
  Vectors vectors(const char* name, Array array, int64_t tokens, const HeadRange& heads) {
    Vectors found = type_.read(checks, name, array, tokens, heads.all, heads.dim);
    if (found.data) found.data += heads.first * found.head_units;
    return found;
  }

  void read_additional_keys(int64_t batch, const Arguments& given) {
    checks.require(batch >= 1, "the plan has no batch");
    if (!checks.ok()) return;
    inputs.additional.count = static_cast<int>(given.additional_key.element_count() /
                                               (batch * layout.key.count * layout.key.dim));
    additional_tokens_ = batch * inputs.additional.count;
    inputs.additional = additional_vectors(given.additional_key, given.additional_value);
    inputs.additional.codes = checks.optional_array<uint32_t>(
        "the additional codes", given.additional_codes, ffi::U32, additional_tokens_);
    checks.require(!inputs.score.query_seeds || !additional_tokens_ || inputs.additional.codes,
                   "dropout needs codes for the additional keys");
  }

  AdditionalKeys additional_vectors(Array key, Array value) {
    const auto read = [&](const char* name, Array array, const HeadRange& like) {
      if (!additional_tokens_ && !array.element_count()) return Vectors{};
      return type_.read(checks, name, array, additional_tokens_, like.count, like.dim);
    };
    return {inputs.additional.count, read("an additional key", key, layout.key),
            read("an additional value", value, layout.value), nullptr};
  }

  Vectors like_out(const char* name, Array array) {
    return vectors(name, array, inputs.query_tokens, layout.out());
  }

  Vectors read_remainder(Array array) {
    return type_.read_remainder(checks, array, inputs.query_tokens, inputs.heads, layout.value.dim);
  }

  QueryStatistics* query_statistics(Array array) {
    constexpr int kFloats = sizeof(QueryStatistics) / sizeof(float);
    return checks.array<QueryStatistics>("statistics", array, ffi::F32, kFloats * query_rows());
  }

  VectorType type_;
  int64_t key_tokens_ = 0, additional_tokens_ = 0, rpb_entries_ = 0;
};

template <auto kFunction>
constexpr XLA_FFI_Handler* kCudaHandler =
    Bound<ffi::PlatformStream<cudaStream_t>, kFunction>::handler;

}  // namespace jax_na::attention
