// Handlers for the patch kernels: check the buffers against the plan, then launch.
#include "handlers.h"
#include "neighborhood/patch/plan.h"
#include "neighborhood_call.h"

namespace jax_na::neighborhood {
namespace {

struct PatchCall : Call {
  PatchCall(Rows rows, const Operands& given, Array patterns) {
    const patch::Plan& plan = schedule.plan;
    if (!checks.record(given.plan, schedule.plan)) return;
    check_plan();
    const int64_t batch = plan.batch * given.scale.element_count();
    read_inputs(rows, batch * plan.rows, batch * plan.columns, given);
    const int64_t heads = inputs.heads;
    checks.require(heads == plan.heads, "the plan is for another number of heads");
    checks.require(
        per_unit() * std::max(inputs.query.head_units, inputs.value.head_units) <= plan.kernel_dim,
        "a head size exceeds the plan's");
    checks.require(heads * plan.jobs <= std::numeric_limits<int32_t>::max(),
                   "there are 2^31 blocks");
    const int64_t pattern_steps =
        int64_t{plan.patterns} * plan.most_steps * (plan.table_size ? table_heads() : 1);
    check_extras(rows);
    read_table(given.table, plan.table_size);
    schedule.words = checks.array<int32_t>("the plan's tables", given.words, ffi::S32, plan.words);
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
    checks.require(
        plan.cache_bytes >= 0 && plan.cache_bytes % 128 == 0 && plan.cache_bytes < 1 << 20,
        "the plan's cache is out of range");
    checks.require(warps <= patch::kMaxWarps && log_rows == 4 && slab_tokens == plan.slab_tokens &&
                       (plan.buffers == 1 || plan.buffers == 2) && plan.jobs >= 1,
                   "the plan's tiles are inconsistent");
    checks.require(!plan.patterns || (plan.most_slabs <= patch::kMaxListedSlabs &&
                                      plan.most_slabs * warps <= patch::kMaxListedVisits),
                   "the plan has too many slabs for patterns");
  }

  void check_extras(Rows rows) {
    const patch::Plan& plan = schedule.plan;
    const bool masks = inputs.pairs.key_codes && rows == Rows::kQueries;
    const auto least = masks ? patch::Extras::kKeyMask : patch::Extras::kNone;
    checks.require(plan.extras == patch::Extras::kAll ||
                       (plan.extras == least && !inputs.pairs.depend_on_queries()),
                   "the plan is for other masks");
    checks.require(!plan.is_exact || (plan.is_exact == 1 && inputs.element == Element::kFloat32),
                   "the plan is for another dtype");
  }

  patch::Schedule schedule = {};
};

ffi::Error forward(cudaStream_t stream, const Operands& given, Result patterns, Result out,
                   Result lse) {
  PatchCall call(Rows::kQueries, given, *patterns);
  const ForwardArrays arrays = call.forward_arrays(*out, *lse);
  return call.launch(patch::launch_forward, stream, call.schedule, arrays);
}

ffi::Error query_gradient(cudaStream_t stream, const Operands& given, Result patterns, Array out,
                          Array lse, Array d_out, Array d_lse, Result d_query, Result statistics,
                          Result d_slots, Result d_table, Result counters, Result partial_d_query) {
  PatchCall call(Rows::kQueries, given, *patterns);
  const QueryGradientArrays arrays =
      call.query_gradient_arrays(given, out, lse, d_out, d_lse, *d_query, *statistics, *d_slots);
  // The kernels write the visible slots alone. An error here is reported with the launch's.
  if (arrays.d_slots) cudaMemsetAsync(arrays.d_slots, 0, d_slots->size_bytes(), stream);
  const patch::Plan& plan = call.schedule.plan;
  if (!plan.summed_steps)
    return call.launch(patch::launch_query_gradient, stream, call.schedule, arrays);

  Checks& checks = call.checks;
  checks.require(plan.table_size >= 1 && plan.most_steps <= plan.summed_steps,
                 "the plan cannot give the table's gradient");
  TableGradientArrays table_arrays =
      call.table_gradient_arrays(*d_table, *counters, plan.table_size);
  table_arrays.partial_d_query =
      checks.array<float>("partial d_query", *partial_d_query, ffi::F32,
                          plan.most_slabs > 1 ? call.query_rows() * plan.kernel_dim : 0);
  return call.launch(patch::launch_query_and_table_gradient, stream, call.schedule, arrays,
                     table_arrays);
}

ffi::Error key_gradient(cudaStream_t stream, const Operands& given, Result patterns, Array d_out,
                        Array statistics, Result d_key, Result d_value) {
  PatchCall call(Rows::kKeys, given, *patterns);
  const KeyGradientArrays arrays = call.key_gradient_arrays(d_out, statistics, *d_key, *d_value);
  return call.launch(patch::launch_key_gradient, stream, call.schedule, arrays);
}

ffi::Error part(cudaStream_t stream, const Operands& operands, Result patterns, int32_t number,
                Result result) {
  const Part which{number};
  const Operands given = with_result(operands, which, *result);
  PatchCall call(which == Part::kSumForKeys ? Rows::kKeys : Rows::kQueries, given, *patterns);
  check_part(call.checks, given, which, given.query.element_type());
  const bool filled = has_filled_slots(call.checks, operands, which, *result);
  return launch_if_ok(call.checks, [&] {
    if (auto error = filled ? copy_unless_aliased(*result, operands.slots, stream) : cudaSuccess)
      return error;
    return patch::launch_part(call.schedule, call.inputs, which, stream);
  });
}

auto bind_call() {
  return bind_cuda_inputs().Ret<Array>();  // patterns
}

XLA_FFI_DEFINE_HANDLER(kForward, Unpacked<forward>::call, bind_forward(bind_call()),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kQueryGradient, Unpacked<query_gradient>::call,
                       bind_query_gradient(bind_call())
                           .Ret<Array>()   // d_table
                           .Ret<Array>()   // counters
                           .Ret<Array>(),  // partial_d_query
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kPart, Unpacked<part>::call, bind_call().Attr<int32_t>("part").Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kKeyGradient, Unpacked<key_gradient>::call, bind_key_gradient(bind_call()),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> patch_handlers() {
  return {{"jax_na_patch_forward", kForward},
          {"jax_na_patch_query_gradient", kQueryGradient},
          {"jax_na_patch_key_gradient", kKeyGradient},
          {"jax_na_patch_part", kPart}};
}

}  // namespace jax_na::neighborhood
