// Handlers for the patch kernels: check the buffers against the plan, then launch.
#include "handlers.h"
#include "neighborhood/patch/plan.h"
#include "neighborhood_call.h"

namespace jax_na::neighborhood {
namespace {

struct PatchCall : Call {
  PatchCall(Rows rows, Array query, Array key, Array value, Array scale, Array words,
            Words plan_words, Array table, Array patterns) {
    const patch::Plan& plan = schedule.plan;
    if (!checks.record(plan_words, schedule.plan)) return;
    check_plan();
    const int64_t batch = plan.batch * scale.element_count();
    read_inputs(rows, batch * plan.rows, batch * plan.columns, query, key, value, scale);
    const int64_t heads = inputs.heads;
    checks.require(heads == plan.heads, "the plan is for another number of heads");
    checks.require(
        8 * int64_t{std::max(inputs.query.head_units, inputs.value.head_units)} <= plan.kernel_dim,
        "a head size exceeds the plan's");
    checks.require(heads * plan.jobs <= std::numeric_limits<int32_t>::max(),
                   "there are 2^31 blocks");
    const int64_t pattern_steps =
        int64_t{plan.patterns} * plan.most_steps * (plan.table_size ? table_heads() : 1);
    read_table(table, plan.table_size);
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

  patch::Schedule schedule = {};
};

ffi::Error forward(cudaStream_t stream, Array query, Array key, Array value, Array scale,
                   Array words, Words plan, Array table, Result patterns, Result out, Result lse) {
  PatchCall call(Rows::kQueries, query, key, value, scale, words, plan, table, *patterns);
  const ForwardArrays arrays = call.forward_arrays(*out, *lse);
  return call.launch(patch::launch_forward, stream, call.schedule, arrays);
}

ffi::Error query_gradient(cudaStream_t stream, Array query, Array key, Array value, Array scale,
                          Array words, Words plan_words, Array table, Result patterns, Array out,
                          Array lse, Array d_out, Array d_lse, Result d_query, Result statistics,
                          Result d_table, Result counters, Result partial_d_query) {
  PatchCall call(Rows::kQueries, query, key, value, scale, words, plan_words, table, *patterns);
  const QueryGradientArrays arrays =
      call.query_gradient_arrays(out, lse, d_out, d_lse, *d_query, *statistics);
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

ffi::Error key_gradient(cudaStream_t stream, Array query, Array key, Array value, Array scale,
                        Array words, Words plan, Array table, Result patterns, Array d_out,
                        Array statistics, Result d_key, Result d_value) {
  PatchCall call(Rows::kKeys, query, key, value, scale, words, plan, table, *patterns);
  const KeyGradientArrays arrays = call.key_gradient_arrays(d_out, statistics, *d_key, *d_value);
  return call.launch(patch::launch_key_gradient, stream, call.schedule, arrays);
}

auto bind_call() {
  return bind_cuda_inputs().Ret<Array>();  // patterns
}

XLA_FFI_DEFINE_HANDLER(kForward, forward, bind_forward(bind_call()),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kQueryGradient, query_gradient,
                       bind_query_gradient(bind_call())
                           .Ret<Array>()   // d_table
                           .Ret<Array>()   // counters
                           .Ret<Array>(),  // partial_d_query
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kKeyGradient, key_gradient, bind_key_gradient(bind_call()),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> patch_handlers() {
  return {{"jax_na_patch_forward", kForward},
          {"jax_na_patch_query_gradient", kQueryGradient},
          {"jax_na_patch_key_gradient", kKeyGradient}};
}

}  // namespace jax_na::neighborhood
