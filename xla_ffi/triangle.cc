// Handlers for the triangle kernels: check the buffers against each other, then launch.
#include <algorithm>
#include <cmath>
#include <utility>

#include "attention/triangle/params.h"
#include "cuda_checks.h"
#include "handlers.h"

namespace jax_na::attention::triangle {
namespace {

// An attribute, which jax_na/_attention/backends/triangle.py writes.
struct Settings {
  int32_t is_exact, has_mask, shared_bytes;
  float scale;
};

class Call {
 public:
  // The operands start with query, key, value, bias and the keys' terms.
  Call(ffi::RemainingArgs operands, size_t count, ffi::Span<const int32_t> words)
      : operands_(operands) {
    Settings settings;
    checks.require(operands.size() == count, "the number of operands is wrong");
    if (!checks.record(words, settings)) return;
    const Array query = operand(0), value = operand(2);
    const auto shape = query.dimensions();
    checks.require(shape.size() == 5 && value.dimensions().size() == 5,
                   "query and value must have rank 5");
    checks.require(settings.scale > 0 && std::isfinite(settings.scale),
                   "the scale is not positive");
    if (!checks.ok()) return;
    type_ = VectorType(checks, query);
    dim_ = shape[4], value_dim_ = value.dimensions()[4];
    checks.require(query.element_count() && value_dim_ && std::max(dim_, value_dim_) <= kWidestHead,
                   "an array is empty, or a head size is over 64");
    tokens_ = shape[0] * shape[1] * shape[2];
    problem = {type_.element(),
               settings.is_exact != 0,
               settings.has_mask != 0,
               static_cast<int>(shape[0]),
               static_cast<int>(shape[1]),
               static_cast<int>(shape[2]),
               static_cast<int>((shape[2] + kPadding - 1) / kPadding * kPadding),
               static_cast<int>(shape[3]),
               settings.shared_bytes,
               settings.scale};
    problem.query = like_query("query", query);
    problem.key = like_query("key", operand(1));
    problem.value = like_value("value", value);
    problem.bias = checks.array<float4>("bias", operand(3), ffi::F32, bias_size());
    problem.key_terms =
        checks.array<float>("the keys' terms", operand(4), ffi::F32, padded_tokens());
  }

  Array operand(size_t index) const { return *operands_.get<Array>(index); }

  Vectors like_query(const char* name, Array array) {
    return type_.read(checks, name, array, tokens_, problem.heads, dim_);
  }

  Vectors like_value(const char* name, Array array) {
    return type_.read(checks, name, array, tokens_, problem.heads, value_dim_);
  }

  Backward backward(Array d_out, Array statistics) {
    return {like_value("d_out", d_out), checks.array<float>("statistics", statistics, ffi::F32,
                                                            2 * padded_tokens() * problem.heads)};
  }

  int64_t query_count() const { return tokens_ * problem.heads; }
  int64_t bias_size() const {
    return int64_t{problem.batch} * problem.heads * problem.padded * problem.padded;
  }

  Checks checks;
  Problem problem = {};

 private:
  int64_t padded_tokens() const { return int64_t{problem.batch} * problem.rows * problem.padded; }

  ffi::RemainingArgs operands_;
  VectorType type_;
  int64_t tokens_ = 0, dim_ = 0, value_dim_ = 0;
};

ffi::Error forward(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                   Result lse) {
  Call call(operands, 5, settings);
  const Vectors to = call.like_value("out", *out);
  float* lses = call.checks.optional_array<float>("lse", *lse, ffi::F32, call.query_count());
  return launch_if_ok(call.checks, [&] { return launch_forward(call.problem, to, lses, stream); });
}

// Then come d_out, out and lse.
ffi::Error query_gradient(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                          Result d_query, Result statistics) {
  Call call(operands, 8, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Backward given = call.backward(call.operand(5), *statistics);
  const Vectors out = call.like_value("out", call.operand(6));
  const float* lse = call.checks.array<float>("lse", call.operand(7), ffi::F32, call.query_count());
  const Vectors to = call.like_query("d_query", *d_query);
  return launch_if_ok(call.checks, [&] {
    return launch_query_gradient(call.problem, given, out, lse, to, stream);
  });
}

// In this pass and the next, d_out and the statistics.
ffi::Error key_gradient(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                        Result d_key, Result d_value) {
  Call call(operands, 7, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Backward given = call.backward(call.operand(5), call.operand(6));
  const Vectors keys = call.like_query("d_key", *d_key),
                values = call.like_value("d_value", *d_value);
  return launch_if_ok(
      call.checks, [&] { return launch_key_gradient(call.problem, given, keys, values, stream); });
}

ffi::Error bias_gradient(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                         Result sums) {
  Call call(operands, 7, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Backward given = call.backward(call.operand(5), call.operand(6));
  const int64_t parts = std::clamp<int64_t>(sums->element_count() / call.bias_size(), 1, 65535);
  auto* to = call.checks.array<float4>("the sums", *sums, ffi::F32, parts * call.bias_size());
  return launch_if_ok(call.checks,
                      [&] { return launch_bias_gradient(call.problem, given, to, parts, stream); });
}

auto bind_call() { return bind_stream().Attr<Words>("settings").RemainingArgs().Ret<Array>(); }

XLA_FFI_DEFINE_HANDLER(kForward, forward, bind_call().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kQueryGradient, query_gradient, bind_call().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kKeyGradient, key_gradient, bind_call().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBiasGradient, bias_gradient, bind_call(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_triangle_forward", kForward},
          {"jax_na_triangle_query_gradient", kQueryGradient},
          {"jax_na_triangle_key_gradient", kKeyGradient},
          {"jax_na_triangle_bias_gradient", kBiasGradient}};
}

}  // namespace jax_na::attention::triangle
