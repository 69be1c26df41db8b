// Handlers for the box kernels: check the buffers against the plan, then launch.
#include "attention/box/plan.h"
#include "attention_cuda.h"
#include "handlers.h"

namespace jax_na::attention::box {
namespace {

struct BoxCall : Call {
  BoxCall(Rows rows, const Arguments& given) {
    if (!checks.record(given.plan, schedule.plan)) return;
    int64_t row_tokens = schedule.plan.batch, column_tokens = row_tokens, window_count = 0;
    int64_t tile_rows = 1, box_columns = 1, pieces = 1, last_group = 0;
    bool has_seam = false;
    for (const AxisPlan& axis : schedule.plan.axis) {
      checks.require(axis.rows >= 1 && axis.columns >= 1 && axis.first_window == window_count &&
                         std::min(axis.tile, axis.box) >= 1 &&
                         std::max(axis.tile, axis.box) <= kTileRows,
                     "the plan's axes are out of range");
      if (!checks.ok()) return;
      checks.require(axis.dilation >= 1 && axis.dilation <= std::min(axis.rows, axis.columns),
                     "the plan's dilation is out of range");
      if (!checks.ok()) return;
      const int extra_rows = axis.rows % axis.dilation,
                extra_columns = axis.columns % axis.dilation;
      checks.require(extra_rows == extra_columns || !extra_rows || !extra_columns,
                     "the plan's dilation groups have more than two sizes");
      checks.require(axis.piece == axis.box || (box_columns == 1 && 2ll * axis.piece == axis.box),
                     "the plan's copies are not whole or half boxes");
      last_group = last_group * std::max(axis.rows, axis.columns) + axis.dilation - 1;
      row_tokens *= axis.rows;
      column_tokens *= axis.columns;
      window_count += axis.rows;
      tile_rows *= axis.tile;
      box_columns *= axis.box;
      pieces += axis.box != axis.piece;
      has_seam |= axis.period <= axis.columns;
    }
    checks.require(pieces == schedule.plan.pieces, "the plan's pieces do not make a box");
    const int64_t spare_rows = kTileRows - tile_rows;
    const int64_t spare_columns = (rows == Rows::kKeys ? kQueriesInBox : kKeysInBox) - box_columns;
    const bool may_spare = !has_seam && pieces == 1 && !schedule.plan.rpb.size;
    checks.require(spare_rows >= 0 &&
                       (spare_rows < kTileRows / 2 || given.ranges.element_count()) &&
                       spare_columns >= 0 && (may_spare || spare_rows + spare_columns == 0),
                   "the plan's tiles have the wrong size");
    read_inputs(rows, schedule.plan.batch, row_tokens, column_tokens, given);
    const AxisPlan& last = schedule.plan.axis[kAxes - 1];
    const bool is_a_line = row_tokens == int64_t{schedule.plan.batch} * last.rows &&
                           column_tokens == int64_t{schedule.plan.batch} * last.columns &&
                           tile_rows == last.tile && box_columns == last.box && last.dilation == 1;
    schedule.ranges = read_ranges(checks, given, is_a_line && may_spare, row_tokens, column_tokens);
    if (schedule.ranges.of_rows) window_count -= last.rows;
    const int row_heads = rows == Rows::kKeys ? inputs.kv_heads : inputs.heads;
    checks.require(
        schedule.plan.heads_together >= 1 && row_heads % schedule.plan.heads_together == 0,
        "the plan is for another number of heads");
    checks.require(inputs.element != Element::kFloat32 && !inputs.score.depend_on_queries(),
                   "the box kernels take no float32, slots or dropout");
    checks.require(inputs.score.is_linear() || inputs.element == Element::kBfloat16,
                   "the box kernels take a score that is not linear in bfloat16 alone");
    checks.require(int64_t{schedule.plan.batch_of_copy} * inputs.copies == schedule.plan.batch,
                   "the plan is for another number of scales");
    const uint32_t dim = 8 * inputs.query.head_units;
    checks.require((dim == 32 || dim == 64 || dim == 128) && 8 * inputs.value.head_units == dim,
                   "the head sizes differ, or are not 32, 64 or 128");
    schedule.windows = checks.array<int2>("the windows", given.words, ffi::S32, 2 * window_count);
    checks.require((last_group + 1) * dim * layout.query.all <= std::numeric_limits<int32_t>::max(),
                   "the dilation groups lie too far apart");
    read_rpb(given.rpb, schedule.plan.rpb.size);
    if (inputs.rpb) check_rpb_plan(schedule.plan.rpb);
  }

  // These numbers address shared memory.
  void check_rpb_plan(const RpbPlan& plan) {
    const auto [least_warp, most_warp] =
        std::minmax_element(std::begin(plan.warp_shift), std::end(plan.warp_shift));
    const auto [least_run, most_run] =
        std::minmax_element(std::begin(plan.run_shift), std::end(plan.run_shift));
    bool fits = std::min(*least_warp, *least_run) >= 0 &&
                int64_t{*most_warp} + *most_run + 4 < plan.shifts && plan.shifts <= kMaxShifts;
    for (const auto& blocks : plan.blocks) {
      for (const uint8_t block : blocks) fits &= block <= kNoBlock;
    }
    checks.require(fits, "the plan's shifts are out of range");
  }

  Schedule schedule = {};
};

ffi::Error forward(cudaStream_t stream, const Arguments& given, Result out, Result lse,
                   Result remainder) {
  BoxCall call(Rows::kQueries, given);
  const ForwardArrays arrays = call.forward_arrays(*out, *lse, *remainder);
  return call.launch(launch_forward, stream, call.schedule, arrays);
}

ffi::Error tangent(cudaStream_t stream, const Arguments& given, Array query, Array key, Array value,
                   Array rpb, Array additional_key, Array additional_value, Array out,
                   Array remainder, Array lse, Result t_out, Result t_lse) {
  BoxCall call(Rows::kQueries, given);
  const TangentArrays arrays =
      call.tangent_arrays({query, key, value, rpb, additional_key, additional_value, out, remainder,
                           lse, *t_out, *t_lse});
  return call.launch(launch_tangent, stream, call.schedule, arrays);
}

ffi::Error query_gradient(cudaStream_t stream, const Arguments& given, Array out, Array remainder,
                          Array lse, Array d_out, Array d_lse, Result d_query, Result statistics,
                          Result summaries, Result d_slots) {
  BoxCall call(Rows::kQueries, given);
  const QueryGradientArrays arrays = call.query_gradient_arrays(
      given, {out, remainder, lse, d_out, d_lse, *d_query, *statistics, *summaries, *d_slots});
  return call.launch(launch_query_gradient, stream, call.schedule, arrays);
}

ffi::Error key_gradient(cudaStream_t stream, const Arguments& given, Array d_out, Array statistics,
                        Array d_query, Result d_key, Result d_value, Result d_rpb,
                        Result counters) {
  BoxCall call(Rows::kKeys, given);
  const KeyGradientArrays arrays =
      call.key_gradient_arrays(d_out, statistics, d_query, *d_key, *d_value, stream);
  const RpbGradientArrays rpb_arrays = call.rpb_gradient_arrays(
      *d_rpb, *counters, d_rpb->element_count() ? call.schedule.plan.rpb.size : 0);
  return call.launch(launch_key_gradient, stream, call.schedule, arrays, rpb_arrays);
}

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_box_forward", kCudaHandler<forward>},
          {"jax_na_box_tangent", kCudaHandler<tangent>},
          {"jax_na_box_query_gradient", kCudaHandler<query_gradient>},
          {"jax_na_box_key_gradient", kCudaHandler<key_gradient>}};
}

}  // namespace jax_na::attention::box
