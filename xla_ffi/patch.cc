// Handlers for the patch kernels: check the buffers against the plan, then launch.
#include "attention/patch/plan.h"
#include "attention_cuda.h"
#include "handlers.h"

namespace jax_na::attention::patch {
namespace {

#ifdef JAX_NA_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

struct PatchCall : Call {
  PatchCall(Rows rows, const Arguments& given, Array stencils, int sources = 1) {
    const Plan& plan = schedule.plan;
    if (!checks.record(given.plan, schedule.plan)) return;
    check_plan();
    if (plan.tensor_copies) check_tensor_copies();
    const int64_t batch = plan.batch * given.scale.element_count();
    read_inputs(rows, batch, batch * plan.rows, batch * plan.columns, given);
    const bool is_a_line =
        plan.axis[kAxes - 1].period == plan.columns && plan.axis[kAxes - 1].column_step == 1;
    inputs.ranges = read_ranges(checks, given, is_a_line, batch * plan.rows, batch * plan.columns);
    const int64_t heads = inputs.heads;
    checks.require(heads == plan.heads, "the plan is for another number of heads");
    checks.require(
        per_unit() * std::max(inputs.query.head_units, inputs.value.head_units) <= plan.kernel_dim,
        "a head size exceeds the plan's");
    checks.require(heads * plan.jobs <= std::numeric_limits<int32_t>::max(),
                   "there are 2^31 blocks");
    const int64_t stencil_steps =
        int64_t{plan.stencils} * plan.most_steps * (plan.rpb_size ? sources * rpb_heads() : 1);
    check_extras(rows);
    if (rows == Rows::kQueries) check_chunks();
    read_rpb(given.rpb, plan.rpb_size);
    schedule.words = checks.array<int32_t>("the plan's tables", given.words, ffi::S32, plan.words);
    schedule.stencils = checks.array<float>("the stencil workspace", stencils, ffi::F32,
                                            stencil_steps * kStencilFloatsPerStep);
  }

  void check_plan() {
    int64_t warps = 1, slab_tokens = 1, log_rows = 0;
    for (const AxisPlan& axis : schedule.plan.axis) {
      checks.require(axis.patches >= 1 && axis.patches <= kMaxWarps && axis.slab >= 1 &&
                         axis.slab <= kMaxSlabExtent && axis.log_patch >= 0,
                     "the plan's tiles are out of range");
      if (!checks.ok()) return;
      warps *= axis.patches;
      slab_tokens *= axis.slab;
      log_rows += axis.log_patch;
    }
    const Plan& plan = schedule.plan;
    checks.require(
        plan.cache_bytes >= 0 && plan.cache_bytes % 128 == 0 && plan.cache_bytes < 1 << 20,
        "the plan's cache is out of range");
    checks.require(warps <= kMaxWarps && log_rows == 4 && slab_tokens == plan.slab_tokens &&
                       plan.buffers >= 1 && plan.buffers <= kMaxBuffers && plan.jobs >= 1,
                   "the plan's tiles are inconsistent");
    checks.require(!plan.stencils || (plan.most_slabs <= kMaxListedSlabs &&
                                      plan.most_slabs * warps <= kMaxListedVisits),
                   "the plan has too many slabs for stencils");
  }

  void check_tensor_copies() {
    checks.require(kBuiltForHopper, "this build has no tensor copies");
    for (const AxisPlan& axis : schedule.plan.axis) {
      checks.require(axis.slab <= kMaxCopiedExtent && axis.column_step >= 1 && axis.period >= 1 &&
                         axis.period % axis.column_step == 0,
                     "the plan's slabs do not suit tensor copies");
    }
  }

  void check_extras(Rows rows) {
    const Plan& plan = schedule.plan;
    const bool masks = inputs.score.key_codes && rows == Rows::kQueries;
    const Extras least = !inputs.score.is_linear() || inputs.ranges.column_segments ? Extras::kAll
                         : inputs.score.depend_on_queries()                         ? Extras::kPairs
                         : masks ? Extras::kKeyMask
                                 : Extras::kNone;
    checks.require(plan.extras == least || plan.extras >= std::max(least, Extras::kPairs),
                   "the plan is for other masks");
    checks.require(!plan.is_exact || (plan.is_exact == 1 && inputs.element == Element::kFloat32),
                   "the plan is for another dtype");
  }

  void check_chunks() {
    const Plan& plan = schedule.plan;
    const int64_t count = inputs.additional.count, chunk = plan.additional_chunk;
    checks.require((plan.takes_additional || !count) && chunk >= (count > 0) &&
                       chunk <= std::min<int64_t>(count, 1024) &&
                       plan.additional_chunks == (count ? (count + chunk - 1) / chunk : 0),
                   "the plan is for another number of additional keys");
  }

  // Null if the query pass is not to give the additional keys' gradients.
  uint4* additional_gradients(Array array) {
    if (!array.element_count()) return nullptr;
    const Plan& plan = schedule.plan;
    checks.require(inputs.element != Element::kFloat32 && plan.additional_chunks == 1 &&
                       inputs.additional.count <= kFewAdditionalKeys,
                   "the query pass cannot give these additional keys' gradients");
    int64_t vectors = 2 * inputs.additional.count * rpb_heads() * plan.batch * plan.tiles;
    for (const AxisPlan& axis : plan.axis) vectors *= axis.patches;
    const ffi::DataType type = inputs.element == Element::kFloat16 ? ffi::F16 : ffi::BF16;
    return checks.array<uint4>("d_additional", array, type, vectors * plan.kernel_dim);
  }

  template <typename Launcher, typename... Arrays>
  ffi::Error run(Launcher* plain, Launcher* with_tensor_copies, cudaStream_t stream,
                 const Arrays&... arrays) const {
    return launch(schedule.plan.tensor_copies ? with_tensor_copies : plain, stream, schedule,
                  arrays...);
  }

  Schedule schedule = {};
};

ffi::Error forward(cudaStream_t stream, const Arguments& given, Result stencils, Result out,
                   Result lse, Result remainder) {
  PatchCall call(Rows::kQueries, given, *stencils);
  const ForwardArrays arrays = call.forward_arrays(*out, *lse, *remainder);
  return call.run(launch_forward<false>, launch_forward<kBuiltForHopper>, stream, arrays);
}

ffi::Error tangent(cudaStream_t stream, const Arguments& given, Result stencils, Array query,
                   Array key, Array value, Array rpb, Array additional_key, Array additional_value,
                   Array out, Array remainder, Array lse, Result t_out, Result t_lse) {
  PatchCall call(Rows::kQueries, given, *stencils, 2);
  const TangentArrays arrays =
      call.tangent_arrays({query, key, value, rpb, additional_key, additional_value, out, remainder,
                           lse, *t_out, *t_lse});
  return call.run(launch_tangent<false>, launch_tangent<kBuiltForHopper>, stream, arrays);
}

ffi::Error query_gradient(cudaStream_t stream, const Arguments& given, Result stencils, Array out,
                          Array remainder, Array lse, Array d_out, Array d_lse, Result d_query,
                          Result statistics, Result summaries, Result d_slots, Result d_rpb,
                          Result counters, Result partial_d_query, Result d_additional) {
  PatchCall call(Rows::kQueries, given, *stencils);
  const Plan& plan = call.schedule.plan;
  const int element_bytes = ffi::ByteWidth(out.element_type());
  QueryGradientArrays arrays = call.query_gradient_arrays(
      given, {out, remainder, lse, d_out, d_lse, *d_query, *statistics, *summaries, *d_slots},
      takes_mean_keys(element_bytes, plan.kernel_dim) ? plan.kernel_dim : 0);
  arrays.d_additional = call.additional_gradients(*d_additional);
  // The kernels write the visible slots alone. An error here is reported with the launch's.
  if (arrays.d_slots) cudaMemsetAsync(arrays.d_slots, 0, d_slots->size_bytes(), stream);
  if (!plan.summed_steps)
    return call.run(launch_query_gradient<false>, launch_query_gradient<kBuiltForHopper>, stream,
                    arrays);

  Checks& checks = call.checks;
  checks.require(plan.rpb_size >= 1 && plan.most_steps <= plan.summed_steps,
                 "the plan cannot give the rpb's gradient");
  RpbGradientArrays rpb_arrays = call.rpb_gradient_arrays(*d_rpb, *counters, plan.rpb_size);
  rpb_arrays.partial_d_query = checks.array<float>(
      "partial d_query", *partial_d_query, ffi::F32,
      plan.most_slabs > 1 ? call.query_rows() * parked_words(element_bytes, plan.kernel_dim) : 0);
  return call.run(launch_query_and_rpb_gradient<false>,
                  launch_query_and_rpb_gradient<kBuiltForHopper>, stream, arrays, rpb_arrays);
}

ffi::Error key_gradient(cudaStream_t stream, const Arguments& given, Result stencils, Array d_out,
                        Array statistics, Array d_query, Result d_key, Result d_value) {
  PatchCall call(Rows::kKeys, given, *stencils);
  const KeyGradientArrays arrays =
      call.key_gradient_arrays(d_out, statistics, d_query, *d_key, *d_value, stream);
  return call.run(launch_key_gradient<false>, launch_key_gradient<kBuiltForHopper>, stream, arrays);
}

template <Unfused kWhich>
ffi::Error unfused(cudaStream_t stream, const Arguments& operands, Result stencils, Result result) {
  const Arguments given = with_result(operands, kWhich, *result);
  PatchCall call(kWhich == Unfused::kSumForKeys ? Rows::kKeys : Rows::kQueries, given, *stencils);
  check_unfused_slots(call.checks, given, given.query.element_type());
  const bool filled = has_filled_slots(call.checks, operands, kWhich, *result);
  return launch_if_ok(call.checks, [&] {
    if (auto error = filled ? copy_unless_aliased(*result, operands.slots, stream) : cudaSuccess)
      return error;
    return launch_unfused(call.schedule, call.inputs, kWhich, stream);
  });
}

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_patch_forward", kCudaHandler<forward>},
          {"jax_na_patch_tangent", kCudaHandler<tangent>},
          {"jax_na_patch_query_gradient", kCudaHandler<query_gradient>},
          {"jax_na_patch_key_gradient", kCudaHandler<key_gradient>},
          {"jax_na_patch_products", kCudaHandler<unfused<Unfused::kProducts>>},
          {"jax_na_patch_sum_for_queries", kCudaHandler<unfused<Unfused::kSumForQueries>>},
          {"jax_na_patch_sum_for_keys", kCudaHandler<unfused<Unfused::kSumForKeys>>}};
}

}  // namespace jax_na::attention::patch
