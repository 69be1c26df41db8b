// What crosses the FFI to the CPU kernels, and how their handlers are bound to it.
// jax_na/_attention/backends/cpu/launcher.py is the other side.
#pragma once

#include <type_traits>
#include <utility>

#include "checks.h"

namespace jax_na::attention {

// The operands that every handler starts with, in order. Absent ones are empty.
struct Operands {
  Array words;  // the plan's tables
  Array query, key, value;
  Array scale;  // one for each copy
  Array rpb, sinks;
  Array key_codes, query_seeds, slot_origins, slots;
  Array additional_key, additional_value, additional_codes;
  Array ranges, column_segments;
  Array bias, mask, keep;  // each broadcasts to [batch, heads, queries, keys]
  Array listed_blocks, first_positions;
  Array page_table;
};

// Where the heads lie in their arrays. The query's come first in its own. Query, key and value may
// be one packed array, and a gradient is always laid out like its input.
struct Heads {
  int32_t heads, kv_heads;
  int32_t first_key, first_value;  // zero unless packed
};

struct Attributes {
  Words plan;
  Words heads;      // Heads
  Words constants;  // ScoreConstants
};

struct Arguments : Operands, Attributes {};

}  // namespace jax_na::attention

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_na::attention::Attributes,
                                      xla::ffi::StructMember<jax_na::Words>("plan"),
                                      xla::ffi::StructMember<jax_na::Words>("heads"),
                                      xla::ffi::StructMember<jax_na::Words>("constants"));

namespace jax_na::attention {

// Binds an operand for each Array in the list and a result for each Result, and then the function.
template <typename... Types>
struct Buffers {
  template <typename Binding, typename Function>
  static auto* bind(Binding binding, Function function) {
    return std::move(binding).To(function, {ffi::Traits::kCmdBufferCompatible}).release();
  }
};

template <typename First, typename... Rest>
struct Buffers<First, Rest...> {
  template <typename Binding, typename Function>
  static auto* bind(Binding binding, Function function) {
    if constexpr (std::is_same_v<First, Result>) {
      return Buffers<Rest...>::bind(std::move(binding).template Ret<Array>(), function);
    } else {
      return Buffers<Rest...>::bind(std::move(binding).template Arg<Array>(), function);
    }
  }
};

// The handler for function(context, Arguments, more operands and results...). XLA decodes the
// context as `Context`.
template <typename Context, auto kFunction,
          typename = std::make_index_sequence<sizeof(Operands) / sizeof(Array)>>
struct Bound;

template <typename Context, typename Return, typename Decoded, typename... Rest,
          Return (*kFunction)(Decoded, const Arguments&, Rest...), size_t... kIndices>
struct Bound<Context, kFunction, std::index_sequence<kIndices...>> {
  template <size_t>
  struct Operand {
    using Type = Array;
  };

  static Return call(Decoded context, Attributes attributes,
                     typename Operand<kIndices>::Type... operands, Rest... rest) {
    return kFunction(context, {{operands...}, attributes}, rest...);
  }

  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    using All = Buffers<typename Operand<kIndices>::Type..., Rest...>;
    static const auto* bound =
        All::bind(ffi::Ffi::Bind().Ctx<Context>().template Attrs<Attributes>(), call);
    return bound->Call(frame);
  }
};

}  // namespace jax_na::attention
