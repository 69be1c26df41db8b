// Checks of the arguments that the CPU handlers have in common.
#pragma once

#include <limits>

#include "attention/cpu/score_inputs.h"
#include "attention/cpu/unfused.h"
#include "attention_binding.h"

namespace jax_na::attention {

// `count` heads from `first` on, in an array [tokens, all, dim].
struct HeadRange {
  int first, count, all, dim;
};

struct Layout {
  HeadRange query, key, value;

  bool is_packed() const { return key.first > 0; }
  HeadRange out() const { return {0, query.count, query.count, value.dim}; }
};

inline HeadRange read_head_range(Checks& checks, Array array, int first, int count) {
  const auto shape = array.dimensions();
  checks.require(shape.size() == 3, "query, key and value must have rank 3");
  if (!checks.ok()) return {};
  checks.require(
      shape[1] >= 1 && shape[2] >= 1 && shape[1] * shape[2] <= std::numeric_limits<int32_t>::max(),
      "a token has no channels, or 2^31");
  checks.require(first >= 0 && count >= 1 && count <= shape[1] - first,
                 "some heads lie outside their array");
  return {first, count, static_cast<int>(shape[1]), static_cast<int>(shape[2])};
}

inline Layout read_layout(Checks& checks, const Arguments& given) {
  Heads heads;
  if (!checks.record(given.heads, heads)) return {};
  checks.require(heads.kv_heads >= 1 && heads.heads % heads.kv_heads == 0,
                 "key heads do not divide query heads");
  const Layout layout = {read_head_range(checks, given.query, 0, heads.heads),
                         read_head_range(checks, given.key, heads.first_key, heads.kv_heads),
                         read_head_range(checks, given.value, heads.first_value, heads.kv_heads)};
  if (!checks.ok()) return {};
  checks.require(layout.key.dim == layout.query.dim, "key does not match query");
  return layout;
}

// The key pass of a packed call writes all of its results into `d_key`. That starts as `d_query`,
// the query pass's result, whose buffer it should share. Gives the buffer for the value's gradient.
inline Array buffer_for_d_value(Checks& checks, const Layout& layout, Array d_query, Array d_key,
                                Array d_value) {
  checks.array("d_query", d_query, layout.is_packed() ? d_key.element_type() : ffi::F32,
               layout.is_packed() ? d_key.element_count() : 0);
  return layout.is_packed() ? d_key : d_value;
}

inline ScoreInputs read_score(Checks& checks, const Arguments& given, int64_t copies,
                              int64_t queries, int heads, int64_t key_tokens) {
  const int64_t query_rows = queries * heads;
  ScoreConstants constants;
  checks.record(given.constants, constants);
  const auto words = [&](const char* name, Array array, int64_t count) {
    return checks.optional_array<uint32_t>(name, array, ffi::U32, count);
  };
  const ffi::DataType type = given.slots.element_type();
  const int64_t slots = given.slots.element_count();
  checks.require(type == ffi::PRED || type == ffi::F32, "the slots are not bool or float32");
  checks.require(slots < std::numeric_limits<uint32_t>::max(), "there are 2^32 slots");
  const int scales = given.scale.element_count() == size_t(copies) ? 1 : heads;
  if (!checks.ok()) return {};
  const ScoreInputs score = {
      constants,
      scales,
      checks.array<float>("scale", given.scale, ffi::F32, copies * scales),
      checks.optional_array<float>("sinks", given.sinks, ffi::F32, copies * heads),
      words("the key codes", given.key_codes, key_tokens),
      words("the query seeds", given.query_seeds, query_rows),
      words("the slot origins", given.slot_origins, slots ? query_rows : 0),
      checks.array("the slots", given.slots, type, slots),
      static_cast<uint32_t>(slots),
      type == ffi::PRED ? SlotType::kBool : SlotType::kFloat32};
  checks.require(!score.slots || score.slot_origins, "the slots have no origins");
  checks.require(!score.query_seeds || score.key_codes, "dropout needs key codes");
  return score;
}

// `is_a_line`: the plan has one axis, which is not dilated.
inline Ranges read_ranges(Checks& checks, const Arguments& given, bool is_a_line,
                          int64_t row_tokens, int64_t column_tokens) {
  const Ranges ranges = {
      checks.optional_array<RowRange>("the ranges", given.ranges, ffi::S32, 4 * row_tokens),
      checks.optional_array<int32_t>("the columns' segments", given.column_segments, ffi::S32,
                                     column_tokens)};
  checks.require(ranges.of_rows || !ranges.column_segments, "segments need ranges");
  checks.require(
      !ranges.of_rows || (is_a_line && !given.rpb.element_count() && !given.slots.element_count()),
      "ranges go with one axis, and with no rpb or slots");
  return ranges;
}

// The slots' gradient, or null if it is not wanted.
inline void* read_slot_gradient(Checks& checks, const Arguments& given, Array d_slots) {
  checks.require(!d_slots.element_count() || given.slots.element_type() != ffi::PRED,
                 "a mask has no gradient");
  return checks.optional_array("d_slots", d_slots, given.slots.element_type(),
                               given.slots.element_count());
}

// An unfused operation's result takes the place of an operand. The products leave empty slots as
// they are, so where there are any, the caller passes filled slots that share the result's buffer.
inline Arguments with_result(Arguments given, Unfused which, Array result) {
  (which == Unfused::kProducts        ? given.slots
   : which == Unfused::kSumForQueries ? given.query
                                      : given.key) = result;
  given.value = given.key;
  return given;
}

inline void check_unfused_slots(Checks& checks, const Arguments& given, ffi::DataType type) {
  checks.require(given.slots.element_count() && given.slots.element_type() == type,
                 "the slots are empty or have the wrong dtype");
}

// Whether the caller has passed filled slots for the products.
inline bool has_filled_slots(Checks& checks, const Arguments& given, Unfused which, Array result) {
  if (which != Unfused::kProducts || !given.slots.element_count()) return false;
  return checks.array("the filled slots", given.slots, result.element_type(),
                      result.element_count());
}

}  // namespace jax_na::attention
