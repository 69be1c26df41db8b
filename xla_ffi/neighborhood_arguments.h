// The arguments that the neighborhood handlers of every platform have in common.
#pragma once

#include <limits>
#include <utility>

#include "checks.h"
#include "xla/ffi/api/ffi.h"

namespace jax_na::neighborhood {

namespace ffi = xla::ffi;
using Array = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Words = ffi::Span<const int32_t>;

struct HeadSizes {
  int heads, kv_heads, dim, value_dim;
};

// Query, key and value are [tokens, heads, dim].
inline HeadSizes read_head_sizes(Checks& checks, Array query, Array key, Array value) {
  for (const Array& array : {query, key, value}) {
    const auto shape = array.dimensions();
    checks.require(shape.size() == 3, "query, key and value must have rank 3");
    if (!checks.ok()) return {};
    checks.require(shape[1] >= 1 && shape[2] >= 1 &&
                       shape[1] * shape[2] <= std::numeric_limits<int32_t>::max(),
                   "a token has no channels, or 2^31");
  }
  if (!checks.ok()) return {};
  const auto size = [](Array array, int axis) {
    return static_cast<int>(array.dimensions()[axis]);
  };
  const HeadSizes sizes = {size(query, 1), size(key, 1), size(query, 2), size(value, 2)};
  checks.require(sizes.heads % sizes.kv_heads == 0, "key heads do not divide query heads");
  checks.require(size(key, 2) == sizes.dim && size(value, 1) == sizes.kv_heads,
                 "key and value do not match query");
  return sizes;
}

template <typename Binding>
auto bind_inputs(Binding context) {
  return std::move(context)
      .template Arg<Array>()  // query
      .template Arg<Array>()  // key
      .template Arg<Array>()  // value
      .template Arg<Array>()  // scale, one for each copy
      .template Arg<Array>()  // the plan's tables
      .template Attr<Words>("plan")
      .template Arg<Array>();  // the position table
}

template <typename Binding>
auto bind_forward(Binding inputs) {
  return std::move(inputs)
      .template Ret<Array>()   // out
      .template Ret<Array>();  // lse
}

template <typename Binding>
auto bind_query_gradient(Binding inputs) {
  return std::move(inputs)
      .template Arg<Array>()   // out
      .template Arg<Array>()   // lse
      .template Arg<Array>()   // d_out
      .template Arg<Array>()   // d_lse
      .template Ret<Array>()   // d_query
      .template Ret<Array>();  // statistics
}

template <typename Binding>
auto bind_key_gradient(Binding inputs) {
  return std::move(inputs)
      .template Arg<Array>()   // d_out
      .template Arg<Array>()   // statistics
      .template Ret<Array>()   // d_key
      .template Ret<Array>();  // d_value
}

}  // namespace jax_na::neighborhood
