// The arguments that the neighborhood handlers of every platform have in common.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "checks.h"
#include "neighborhood/pairs.h"
#include "xla/ffi/api/ffi.h"

namespace jax_na::neighborhood {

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

// The operands that every pass starts with. Absent ones are empty.
struct Operands {
  Array query, key, value;
  Array scale;  // one for each copy
  Array words;  // the plan's tables
  Array table;
  Array key_codes, query_seeds, slot_origins, slots;  // of PairInputs
  Words plan;
  double dropout_rate;
};

inline PairInputs read_pairs(Checks& checks, const Operands& given, int64_t query_rows,
                             int64_t key_tokens) {
  const double dropout_rate = given.dropout_rate;
  const auto words = [&](const char* name, Array array, int64_t count) {
    return checks.optional_array<uint32_t>(name, array, ffi::U32, count);
  };
  checks.require(dropout_rate >= 0 && dropout_rate <= 1, "the dropout rate is out of range");
  const ffi::DataType type = given.slots.element_type();
  const int64_t slots = given.slots.element_count();
  checks.require(type == ffi::PRED || type == ffi::F32 || type == given.query.element_type(),
                 "the slots are not bool, float32 or of the query's type");
  checks.require(slots < std::numeric_limits<uint32_t>::max(), "there are 2^32 slots");
  if (!checks.ok()) return {};
  const PairInputs pairs = {
      words("the key codes", given.key_codes, key_tokens),
      words("the query seeds", given.query_seeds, query_rows),
      static_cast<uint32_t>(std::min(dropout_rate * 0x1p32, 0x1p32 - 1)),
      dropout_rate < 1 ? static_cast<float>(1 / (1 - dropout_rate)) : 0,
      words("the slot origins", given.slot_origins, slots ? query_rows : 0),
      checks.array("the slots", given.slots, type, slots),
      static_cast<uint32_t>(slots),
      type == ffi::PRED  ? SlotType::kBool
      : type == ffi::F32 ? SlotType::kFloat32
                         : SlotType::kElement,
      static_cast<uint32_t>(given.slots.size_bytes() / std::max<int64_t>(query_rows, 1))};
  checks.require(!pairs.slots || pairs.slot_origins, "the slots have no origins");
  checks.require(!pairs.query_seeds || pairs.key_codes, "dropout needs key codes");
  return pairs;
}

// The slots' gradient, or null if it is not wanted.
inline void* read_slot_gradient(Checks& checks, const Operands& given, Array d_slots) {
  checks.require(!d_slots.element_count() || given.slots.element_type() != ffi::PRED,
                 "a mask has no gradient");
  return checks.optional_array("d_slots", d_slots, given.slots.element_type(),
                               given.slots.element_count());
}

// A part's result takes the place of an operand. The products leave empty slots as they are, so
// where there are any, the caller passes filled slots that share the result's buffer.
inline Operands with_result(Operands given, Part part, Array result) {
  (part == Part::kProducts        ? given.slots
   : part == Part::kSumForQueries ? given.query
                                  : given.key) = result;
  given.value = given.key;
  return given;
}

inline void check_part(Checks& checks, const Operands& given, Part part, ffi::DataType slot_type) {
  checks.require(part >= Part::kProducts && part <= Part::kSumForKeys, "there is no such part");
  checks.require(given.slots.element_count() && given.slots.element_type() == slot_type,
                 "the slots are empty or have the wrong dtype");
}

// Whether the caller has passed filled slots for the products.
inline bool has_filled_slots(Checks& checks, const Operands& given, Part part, Array result) {
  if (part != Part::kProducts || !given.slots.element_count()) return false;
  return checks.array("the filled slots", given.slots, result.element_type(),
                      result.element_count());
}

// Turns function(context, Operands, rest...) into one that takes each operand singly.
template <auto kFunction>
struct Unpacked;

template <typename Return, typename Context, typename... Rest,
          Return (*kFunction)(Context, const Operands&, Rest...)>
struct Unpacked<kFunction> {
  static Return call(Context context, Array query, Array key, Array value, Array scale, Array words,
                     Array table, Array key_codes, Array query_seeds, Array slot_origins,
                     Array slots, Words plan, double dropout_rate, Rest... rest) {
    return kFunction(context,
                     {query, key, value, scale, words, table, key_codes, query_seeds, slot_origins,
                      slots, plan, dropout_rate},
                     rest...);
  }
};

template <typename Binding>
auto bind_inputs(Binding context) {
  return std::move(context)
      .template Arg<Array>()  // query
      .template Arg<Array>()  // key
      .template Arg<Array>()  // value
      .template Arg<Array>()  // scale
      .template Arg<Array>()  // words
      .template Arg<Array>()  // table
      .template Arg<Array>()  // key_codes
      .template Arg<Array>()  // query_seeds
      .template Arg<Array>()  // slot_origins
      .template Arg<Array>()  // slots
      .template Attr<Words>("plan")
      .template Attr<double>("dropout_rate");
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
      .template Ret<Array>()   // statistics
      .template Ret<Array>();  // d_slots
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
