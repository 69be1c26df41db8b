// Handlers for the CPU kernels: check the buffers against the plan, then use XLA's threads.
#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <new>

#include "checks.h"
#include "handlers.h"
#include "neighborhood/cpu/plan.h"
#include "neighborhood_arguments.h"

namespace jax_na::neighborhood {
namespace {

class CpuCall : public cpu::Call {
 public:
  CpuCall(cpu::Pass which, const Operands& given) : cpu::Call{}, type_(given.query.element_type()) {
    pass = which;
    is_bfloat16 = type_ == ffi::BF16;
    copies = static_cast<int>(given.scale.element_count());
    checks.require(is_bfloat16 || type_ == ffi::F32, "query is not float32 or bfloat16");
    checks.require(copies >= 1, "scale is empty");
    const HeadSizes sizes = read_head_sizes(checks, given.query, given.key, given.value);
    if (!checks.record(given.plan, plan) || !check_plan()) return;
    query = vectors("query", given.query, queries_, sizes.heads, sizes.dim);
    key = vectors("key", given.key, keys_, sizes.kv_heads, sizes.dim);
    value = vectors("value", given.value, keys_, sizes.kv_heads, sizes.value_dim);
    checks.require(plan.heads >= 1 && row_heads() % plan.heads == 0, "the plan's heads do not fit");
    scale = checks.array<float>("scale", given.scale, ffi::F32, copies);
    table = checks.optional_array<float>("table", given.table, ffi::F32, table_entries());
    pairs = read_pairs(checks, given, query_rows(), keys_);
    checks.require(pairs.slot_type != SlotType::kElement, "the slots are not bool or float32");
    const cpu::AxisPlan& last = plan.axis[cpu::kAxes - 1];
    windows = checks.array<cpu::Window>("the windows", given.words, ffi::S32,
                                        2 * (int64_t{last.first_window} + last.rows));
    if (checks.ok()) check_windows();
  }

  int64_t table_entries() const { return int64_t{copies} * query.heads * table_size(); }
  int64_t query_rows() const { return queries_ * query.heads; }

  cpu::Vectors per_query(const char* name, Array array, const cpu::Vectors& like) {
    return vectors(name, array, queries_, query.heads, like.dim);
  }

  cpu::Vectors per_key(const char* name, Array array, const cpu::Vectors& like) {
    return vectors(name, array, keys_, like.heads, like.dim);
  }

  void read_statistics(Array array) {
    statistics =
        checks.array<cpu::QueryStatistics>("statistics", array, ffi::F32, 2 * query_rows());
  }

  Checks checks{alignof(float)};

 private:
  bool check_plan() {
    int64_t rows = int64_t{copies} * plan.batch, columns = rows, window_count = 0, log_lanes = 0;
    for (const cpu::AxisPlan& axis : plan.axis) {
      checks.require(axis.dilation >= 1 && axis.dilation <= std::min(axis.rows, axis.columns) &&
                         axis.log_patch >= 0 && axis.first_window == window_count &&
                         axis.table_size >= 1,
                     "the plan's axes are out of range");
      rows *= axis.rows;
      columns *= axis.columns;
      window_count += axis.rows;
      log_lanes += axis.log_patch;
    }
    checks.require(log_lanes == 4 && plan.batch >= 1 && plan.jobs >= 1, "the plan is inconsistent");
    queries_ = pass == cpu::Pass::kKeyGradient ? columns : rows;
    keys_ = pass == cpu::Pass::kKeyGradient ? rows : columns;
    return checks.ok();
  }

  void check_windows() {
    for (const cpu::AxisPlan& axis : plan.axis) {
      const cpu::Window* own = windows + axis.first_window;
      bool right = true;
      for (int row = 0; row < axis.rows; ++row) {
        const cpu::Window before = own[row < axis.dilation ? row : row - axis.dilation];
        const auto position = [&](int64_t member) {
          return member * axis.dilation + row % axis.dilation;
        };
        right &= before.start <= own[row].start && own[row].start <= own[row].end &&
                 before.end <= own[row].end && position(own[row].start) >= -axis.columns &&
                 position(own[row].end - int64_t{1}) < 2 * int64_t{axis.columns};
      }
      checks.require(right, "a window is out of order or outside the grid");
    }
  }

  cpu::Vectors vectors(const char* name, Array array, int64_t tokens, int heads, int dim) {
    return {checks.array(name, array, type_, tokens * heads * dim), heads, dim};
  }

  ffi::DataType type_;
  int64_t queries_ = 0, keys_ = 0;
};

// XLA gives a large result fresh pages, and faulting them in one by one can take as long as the
// kernel. NumPy gives the same advice for its own arrays.
void ask_for_huge_pages([[maybe_unused]] const Array& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t begin = (first + kPage - 1) / kPage * kPage;
  const uintptr_t end = (first + result.size_bytes()) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// What the threads of one call share. The last to finish completes it.
struct Team {
  cpu::Call call;
  cpu::Worker* worker;
  std::atomic<int64_t> next_job{0}, working{0};
  std::atomic<bool> out_of_memory{false};
  ffi::Promise done;

  void work() {
    try {
      worker(call, next_job);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
    if (--working) return;
    if (out_of_memory) {
      return done.SetError({ffi::ErrorCode::kResourceExhausted, "jax_na: out of memory"});
    }
    if (call.d_table) cpu::add_up_table_gradient(call);
    done.SetAvailable();
  }
};

// `instructions` is the widest set to use, if the processor has it.
ffi::Future run(const CpuCall& call, int32_t instructions, ffi::ThreadPool& pool) {
  const auto team = std::make_shared<Team>();
  ffi::Future future(team->done);
  if (!call.checks.ok()) {
    team->done.SetError(call.checks.error());
    return future;
  }
  team->call = call;
  team->worker =
      cpu::worker_for(std::min(cpu::Instructions{instructions}, cpu::widest_instructions()));
  const int64_t threads = std::clamp<int64_t>(pool.num_threads(), 1, call.job_count());
  team->working = threads;
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([team] { team->work(); });
  team->work();
  return future;
}

ffi::Future forward(ffi::ThreadPool pool, const Operands& given, int32_t instructions, Result out,
                    Result lse) {
  CpuCall call(cpu::Pass::kForward, given);
  ask_for_huge_pages(*out);
  call.out = call.per_query("out", *out, call.value);
  call.lse = call.checks.optional_array<float>("lse", *lse, ffi::F32, call.query_rows());
  return run(call, instructions, pool);
}

ffi::Future query_gradient(ffi::ThreadPool pool, const Operands& given, int32_t instructions,
                           Array out, Array lse, Array d_out, Array d_lse, Result d_query,
                           Result statistics, Result d_slots, Result d_table,
                           Result partial_d_table) {
  CpuCall call(cpu::Pass::kQueryGradient, given);
  Checks& checks = call.checks;
  call.out = call.per_query("out", out, call.value);
  call.d_out = call.per_query("d_out", d_out, call.value);
  ask_for_huge_pages(*d_query);
  call.d_query = call.per_query("d_query", *d_query, call.query);
  call.lse = checks.array<float>("lse", lse, ffi::F32, call.query_rows());
  call.d_lse = checks.optional_array<float>("d_lse", d_lse, ffi::F32, call.query_rows());
  call.read_statistics(*statistics);
  call.d_slots = static_cast<float*>(read_slot_gradient(checks, given, *d_slots));
  if (call.d_slots) std::fill_n(call.d_slots, call.pairs.slot_count, 0.f);
  call.d_table = checks.optional_array<float>("d_table", *d_table, ffi::F32, call.table_entries());
  call.partial_d_table =
      checks.array<float>("partial d_table", *partial_d_table, ffi::F32,
                          call.d_table ? call.table_entries() * call.plan.jobs : 0);
  return run(call, instructions, pool);
}

ffi::Future key_gradient(ffi::ThreadPool pool, const Operands& given, int32_t instructions,
                         Array d_out, Array statistics, Result d_key, Result d_value) {
  CpuCall call(cpu::Pass::kKeyGradient, given);
  call.d_out = call.per_query("d_out", d_out, call.value);
  ask_for_huge_pages(*d_key);
  ask_for_huge_pages(*d_value);
  call.d_key = call.per_key("d_key", *d_key, call.key);
  call.d_value = call.per_key("d_value", *d_value, call.value);
  call.read_statistics(statistics);
  return run(call, instructions, pool);
}

ffi::Future part(ffi::ThreadPool pool, const Operands& operands, int32_t instructions,
                 int32_t number, Result result) {
  const Part which{number};
  const Operands given = with_result(operands, which, *result);
  CpuCall call(which == Part::kSumForKeys ? cpu::Pass::kKeyGradient : cpu::Pass::kForward, given);
  check_part(call.checks, given, which, ffi::F32);
  if (has_filled_slots(call.checks, operands, which, *result))
    std::memmove(result->untyped_data(), operands.slots.untyped_data(), result->size_bytes());
  call.part = which;
  call.d_slots = static_cast<float*>(call.pairs.slots);
  return run(call, instructions, pool);
}

auto bind_call() {
  return bind_inputs(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()).Attr<int32_t>("instructions");
}

XLA_FFI_DEFINE_HANDLER(kForward, Unpacked<forward>::call, bind_forward(bind_call()));

XLA_FFI_DEFINE_HANDLER(kQueryGradient, Unpacked<query_gradient>::call,
                       bind_query_gradient(bind_call())
                           .Ret<Array>()    // d_table
                           .Ret<Array>());  // partial_d_table

XLA_FFI_DEFINE_HANDLER(kKeyGradient, Unpacked<key_gradient>::call, bind_key_gradient(bind_call()));

XLA_FFI_DEFINE_HANDLER(kPart, Unpacked<part>::call, bind_call().Attr<int32_t>("part").Ret<Array>());

}  // namespace

std::vector<Handler> cpu_handlers() {
  return {{"jax_na_cpu_forward", kForward},
          {"jax_na_cpu_query_gradient", kQueryGradient},
          {"jax_na_cpu_key_gradient", kKeyGradient},
          {"jax_na_cpu_part", kPart}};
}

}  // namespace jax_na::neighborhood
