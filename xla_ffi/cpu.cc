// Handlers for the CPU kernels: check the buffers against the plan, then use XLA's threads.
#include <sys/mman.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <new>

#include "attention/cpu/plan.h"
#include "attention_arguments.h"
#include "checks.h"
#include "handlers.h"

namespace jax_na::attention::cpu {
namespace {

class CpuCall : public Call {
 public:
  CpuCall(Pass which, const Arguments& given) : Call{}, type_(given.query.element_type()) {
    pass = which;
    copies = given.scale.dimensions().size() == 2 ? given.scale.dimensions()[0] : 0;
    checks.require(type_ == ffi::F32 || type_ == ffi::BF16 || type_ == ffi::F16,
                   "query is not float32, bfloat16 or float16");
    checks.require(copies >= 1, "scale is empty, or is not [copies, scales]");
    layout = read_layout(checks, given);
    if (!checks.record(given.plan, plan) || !check_plan()) return;
    query = vectors("query", given.query, queries_, layout.query, type_);
    read_keys(given);
    checks.require(plan.heads >= 1 && row_heads() % plan.heads == 0, "the plan's heads do not fit");
    rpb = checks.optional_array<float>("rpb", given.rpb, ffi::F32, rpb_entries());
    score = read_score(checks, given, copies, queries_, query.heads, keys_);
    const AxisPlan& last = plan.axis[kAxes - 1];
    const int64_t batch = int64_t{copies} * plan.batch;
    const bool is_a_line = queries_ + keys_ == batch * (int64_t{last.rows} + last.columns) &&
                           last.dilation == 1 && 1 << last.log_patch == kLanes;
    ranges = read_ranges(checks, given, is_a_line, batch * last.rows, batch * last.columns);
    read_additional(given);
    read_blocks(given);
    bias = per_pair<const float>("the bias", given.bias, ffi::F32);
    mask = per_pair<const uint8_t>("the mask", given.mask, ffi::PRED);
    keep = per_pair<const uint8_t>("dropout's mask", given.keep, ffi::PRED);
    checks.require(!(bias.data || mask.data || keep.data) ||
                       (is_a_line && !rpb && !score.slots && !additional.count && !pages.table),
                   "an array of pairs goes with one axis, and with no other terms or keys");
    const int64_t of_item = int64_t{last.first_window} + (ranges.of_rows ? 0 : last.rows);
    const int64_t tables = plan.windows_of_item ? batch : 1;
    checks.require(!plan.windows_of_item || plan.windows_of_item == of_item,
                   "the plan's windows do not fit");
    windows = checks.array<Window>("the windows", given.words, ffi::S32, 2 * tables * of_item);
    for (int64_t table = 0; table < tables; ++table) {
      for (int a = 0; a < kAxes - bool(ranges.of_rows) && checks.ok(); ++a)
        check_windows(plan.axis[a], windows + table * of_item + plan.axis[a].first_window);
    }
    if (checks.ok() && ranges.of_rows) check_ranges(batch * last.rows, last.columns);
  }

  int64_t rpb_entries() const { return int64_t{copies} * query.heads * rpb_size(); }
  int64_t query_rows() const { return queries_ * query.heads; }

  Vectors per_query(const char* name, Array array, const HeadRange& heads) {
    return vectors(name, array, queries_, heads, type_);
  }

  Vectors per_key(const char* name, Array array, const HeadRange& heads) {
    return vectors(name, array, keys_, heads, type_);
  }

  // An array [tokens, heads], or null if it is empty.
  float* of_queries(const char* name, Array array) {
    return checks.optional_array<float>(name, array, ffi::F32, query_rows());
  }

  void read_output(Array rounded, Array rest) {
    out = per_query("out", rounded, layout.out());
    if (rest.element_count()) remainder = per_query("the remainder", rest, layout.out());
  }

  // The values in pages may be the first channels of their array.
  void narrow_values(Array result) {
    if (const auto shape = result.dimensions(); shape.size() == 3 && shape[2] >= 1)
      layout.value.dim = value.dim = std::min<int64_t>(value.dim, shape[2]);
  }

  void read_bias_gradient(Array array) {
    if (!array.element_count() || !checks.ok()) return;
    d_bias = per_pair<float>("d_bias", array, ffi::F32);
    if (!checks.ok()) return;
    checks.require(bias.data, "d_bias needs a bias");
    checks.require(plan.batch % d_bias.run == 0 && (d_bias.head_step || plan.heads == key.heads),
                   "several jobs would add to one entry of d_bias");
    std::fill_n(d_bias.data, array.element_count(), 0.f);
  }

  void read_lists(Array array) {
    const auto shape = array.dimensions();
    checks.require(
        shape.size() == 3 && type_ == ffi::F32 && !pages.table && !layout.is_packed() &&
            plan.heads == 1 && score.slot_type == SlotType::kFloat32,
        "lists have rank 3, and go with separate float32 arrays and one head for each job");
    if (!checks.ok()) return;
    const int64_t batch = int64_t{copies} * plan.batch, queries = queries_ / batch;
    checks.require(shape[2] >= 1 && shape[2] < 1 << 30, "a list is empty or too long");
    const int64_t entries = (shape[0] == 1 ? queries : queries_) * shape[2];
    lists = {checks.array<int32_t>("the lists", array, ffi::S32, entries), shape[0] == 1,
             int(queries), int(keys_ / batch), int(shape[2])};
  }

  void read_statistics(Array array) {
    statistics = checks.array<QueryStatistics>("statistics", array, ffi::F32, 3 * query_rows());
  }

  Checks checks;
  Layout layout = {};

 private:
  bool check_plan() {
    int64_t rows = int64_t{copies} * plan.batch, columns = rows, window_count = 0, log_lanes = 0;
    for (const AxisPlan& axis : plan.axis) {
      checks.require(axis.dilation >= 1 && axis.dilation <= std::min(axis.rows, axis.columns) &&
                         axis.log_patch >= 0 && axis.first_window == window_count &&
                         axis.rpb_size >= 1,
                     "the plan's axes are out of range");
      rows *= axis.rows;
      columns *= axis.columns;
      window_count += axis.rows;
      log_lanes += axis.log_patch;
    }
    checks.require(log_lanes == 4 && plan.batch >= 1 && plan.jobs >= 1, "the plan is inconsistent");
    queries_ = pass == Pass::kKeyGradient ? columns : rows;
    keys_ = pass == Pass::kKeyGradient ? rows : columns;
    return checks.ok();
  }

  void read_keys(const Arguments& given) {
    const int64_t entries = given.page_table.element_count();
    const int64_t tokens = entries ? given.key.dimensions()[0] : keys_;
    const ffi::DataType type = entries ? given.key.element_type() : type_;
    key = vectors("key", given.key, tokens, layout.key, type);
    value = vectors("value", given.value, tokens, layout.value, type);
    if (!entries) return;
    const int64_t size = keys_ / entries;
    checks.require(
        pass == Pass::kForward && !given.slots.element_count() && !given.key_codes.element_count(),
        "pages go with a forward pass that has no masks");
    checks.require(size * entries == keys_ && keys_ < int64_t{1} << 31 && tokens % size == 0,
                   "the page table does not fit the keys");
    if (!checks.ok()) return;
    pages = {checks.array<int32_t>("the page table", given.page_table, ffi::S32, entries),
             int(size), int(std::min<int64_t>(tokens / size, std::numeric_limits<int>::max()))};
  }

  void read_additional(const Arguments& given) {
    if (!given.additional_key.element_count() || !checks.ok()) return;
    const int64_t batch = int64_t{copies} * plan.batch;
    const int64_t count = given.additional_key.element_count() / batch / key.heads / key.dim;
    checks.require(pass != Pass::kKeyGradient && count < 1 << 30,
                   "the key pass takes no additional keys, and no pass takes 2^30");
    const auto read = [&](const char* name, Array array, int dim) {
      return vectors(name, array, batch * count, {0, key.heads, key.heads, dim}, type_);
    };
    additional = {read("the additional keys", given.additional_key, key.dim),
                  read("the additional values", given.additional_value, value.dim),
                  checks.optional_array<uint32_t>("the additional keys' codes",
                                                  given.additional_codes, ffi::U32, batch * count),
                  int(count)};
    checks.require(!score.query_seeds || additional.codes, "dropout needs key codes");
  }

  void read_blocks(const Arguments& given) {
    const auto shape = given.listed_blocks.dimensions();
    if (!given.listed_blocks.element_count() || !checks.ok()) return;
    const auto* first =
        checks.array<int32_t>("the first positions", given.first_positions, ffi::S32, 2 * kAxes);
    checks.require(shape.size() == 4, "the listed blocks must have rank 4");
    if (!checks.ok()) return;
    const bool by_keys = pass == Pass::kKeyGradient;
    std::copy_n(first + kAxes * by_keys, kAxes, blocks.first_row);
    std::copy_n(first + kAxes * !by_keys, kAxes, blocks.first_column);
    blocks.listed = broadcast<const uint8_t>("the listed blocks", given.listed_blocks, ffi::U8,
                                             shape[2], shape[3]);
    for (const bool of_row : {true, false}) {
      int64_t last = 0;
      for (int a = kAxes - 1; a >= 0; --a) {
        const AxisPlan& axis = plan.axis[a];
        const int32_t start = (of_row ? blocks.first_row : blocks.first_column)[a];
        checks.require(axis.block >= 1 && axis.dilation == 1 && start >= 0 && start < 1 << 30,
                       "the blocks do not fit the plan");
        if (checks.ok()) last += block_term(a, (of_row ? axis.rows : axis.columns) - 1, of_row);
      }
      checks.require(last < shape[2 + (of_row == by_keys)], "a token lies past the last block");
    }
  }

  void check_windows(const AxisPlan& axis, const Window* own) {
    bool right = true;
    for (int row = 0; row < axis.rows; ++row) {
      const Window before = own[row < axis.dilation ? row : row - axis.dilation];
      const auto position = [&](int64_t member) {
        return member * axis.dilation + row % axis.dilation;
      };
      right &= before.start <= own[row].start && own[row].start <= own[row].end &&
               before.end <= own[row].end && position(own[row].start) >= -axis.columns &&
               position(own[row].end - int64_t{1}) < 2 * int64_t{axis.columns};
    }
    checks.require(right, "a window is out of order or outside the grid");
  }

  void check_ranges(int64_t rows, int columns) {
    const auto fits = [&](const RowRange& range) {
      return range.start >= 0 && range.end >= 0 && range.end <= columns;
    };
    checks.require(std::all_of(ranges.of_rows, ranges.of_rows + rows, fits),
                   "a range leaves the columns");
  }

  template <typename Entry>
  PairArray<Entry> per_pair(const char* name, Array array, ffi::DataType type) {
    const int64_t batch = int64_t{copies} * plan.batch;
    return broadcast<Entry>(name, array, type, queries_ / batch, keys_ / batch);
  }

  template <typename Entry>
  PairArray<Entry> broadcast(const char* name, Array array, ffi::DataType type, int64_t queries,
                             int64_t keys) {
    if (!array.element_count() || !checks.ok()) return {};
    const auto shape = array.dimensions();
    const int64_t batch = int64_t{copies} * plan.batch;
    const int64_t whole[] = {batch, query.heads, queries, keys};
    int64_t steps[4] = {}, size = 1;
    bool fits = shape.size() == 4 && batch % shape[0] == 0;
    for (int a = 3; a >= 0 && fits; size *= shape[a--]) {
      fits = a == 0 || shape[a] == 1 || shape[a] == whole[a];
      steps[a] = shape[a] > 1 ? size : 0;
    }
    checks.require(fits, "an array of pairs does not broadcast to [batch, heads, queries, keys]");
    Entry* data = checks.array<Entry>(name, array, type, size);
    if (!data) return {};
    return {data, batch / shape[0], steps[0], steps[1], steps[2], steps[3]};
  }

  Vectors vectors(const char* name, Array array, int64_t tokens, const HeadRange& heads,
                  ffi::DataType type) {
    constexpr ffi::DataType kStored[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::F8E4M3FN};
    const auto* stored = std::find(std::begin(kStored), std::end(kStored), type);
    checks.require(stored != std::end(kStored), "the kernels cannot read the pages' dtype");
    const int pitch = heads.all * heads.dim;
    char* data = checks.array<char>(name, array, type, tokens * pitch);
    if (data) data += int64_t{heads.first} * heads.dim * ffi::ByteWidth(type);
    return {data, Stored(stored - kStored), heads.count, heads.dim, pitch, heads.dim};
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

// For a result that Python has aliased to an operand, which XLA does not always honour.
void copy_unless_aliased(const Array& result, const Array& operand) {
  if (result.untyped_data() != operand.untyped_data())
    std::memcpy(result.untyped_data(), operand.untyped_data(), result.size_bytes());
}

// What the threads of one call share. The last to finish completes it.
struct Team {
  Call call;
  Worker* worker;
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
    if (call.d_rpb) add_up_rpb_gradient(call);
    done.SetAvailable();
  }
};

ffi::Future run(const CpuCall& call, ffi::ThreadPool& pool) {
  const auto team = std::make_shared<Team>();
  ffi::Future future(team->done);
  if (!call.checks.ok()) {
    team->done.SetError(call.checks.error());
    return future;
  }
  team->call = call;
  team->worker = worker_for(std::min(call.plan.instructions, widest_instructions()));
  const int64_t threads = std::clamp<int64_t>(pool.num_threads(), 1, call.job_count());
  team->working = threads;
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([team] { team->work(); });
  team->work();
  return future;
}

ffi::Future forward(ffi::ThreadPool pool, const Arguments& given, Result out, Result lse,
                    Result lse_remainder, Result remainder) {
  CpuCall call(Pass::kForward, given);
  ask_for_huge_pages(*out);
  if (call.pages.table) call.narrow_values(*out);
  call.read_output(*out, *remainder);
  call.lse = call.of_queries("lse", *lse);
  call.lse_remainder = call.of_queries("the lse's remainder", *lse_remainder);
  return run(call, pool);
}

ffi::Future query_gradient(ffi::ThreadPool pool, const Arguments& given, Array out, Array lse,
                           Array lse_remainder, Array remainder, Array d_out, Array d_lse,
                           Result d_query, Result statistics, Result summaries, Result d_slots,
                           Result d_rpb, Result partial_d_rpb) {
  CpuCall call(Pass::kQueryGradient, given);
  Checks& checks = call.checks;
  call.read_output(out, remainder);
  call.d_out = call.per_query("d_out", d_out, call.layout.out());
  ask_for_huge_pages(*d_query);
  call.d_query = call.per_query("d_query", *d_query, call.layout.query);
  call.lse = checks.array<float>("lse", lse, ffi::F32, call.query_rows());
  call.lse_remainder = call.of_queries("the lse's remainder", lse_remainder);
  call.d_lse = call.of_queries("d_lse", d_lse);
  call.read_statistics(*statistics);
  call.summaries = checks.optional_array<RowSummary>("the summaries", *summaries, ffi::S32,
                                                     4 * call.query_rows());
  checks.require(!call.summaries || !call.additional.count, "a summary names no additional key");
  call.d_slots = static_cast<float*>(read_slot_gradient(checks, given, *d_slots));
  if (call.d_slots) std::fill_n(call.d_slots, call.score.slot_count, 0.f);
  call.d_rpb = checks.optional_array<float>("d_rpb", *d_rpb, ffi::F32, call.rpb_entries());
  call.partial_d_rpb = checks.array<float>("partial d_rpb", *partial_d_rpb, ffi::F32,
                                           call.d_rpb ? call.rpb_entries() * call.plan.jobs : 0);
  return run(call, pool);
}

ffi::Future key_gradient(ffi::ThreadPool pool, const Arguments& given, Array d_out,
                         Array statistics, Array d_query, Result d_key, Result d_value,
                         Result d_bias) {
  CpuCall call(Pass::kKeyGradient, given);
  call.d_out = call.per_query("d_out", d_out, call.layout.out());
  ask_for_huge_pages(*d_key);
  ask_for_huge_pages(*d_value);
  call.d_key = call.per_key("d_key", *d_key, call.layout.key);
  const Array for_d_value = buffer_for_d_value(call.checks, call.layout, d_query, *d_key, *d_value);
  call.d_value = call.per_key("d_value", for_d_value, call.layout.value);
  call.read_statistics(statistics);
  call.read_bias_gradient(*d_bias);
  if (call.checks.ok() && call.layout.is_packed()) copy_unless_aliased(*d_key, d_query);
  return run(call, pool);
}

ffi::Future lists_forward(ffi::ThreadPool pool, const Arguments& given, Array neighbors, Result out,
                          Result lse, Result lse_remainder) {
  CpuCall call(Pass::kForward, given);
  call.read_lists(neighbors);
  ask_for_huge_pages(*out);
  call.out = call.per_query("out", *out, call.layout.out());
  call.lse = call.of_queries("lse", *lse);
  call.lse_remainder = call.of_queries("the lse's remainder", *lse_remainder);
  return run(call, pool);
}

ffi::Future lists_backward(ffi::ThreadPool pool, const Arguments& given, Array neighbors,
                           Array d_out, Array d_lse, Result d_query, Result d_key, Result d_value,
                           Result d_slots) {
  CpuCall call(Pass::kKeyGradient, given);
  call.read_lists(neighbors);
  call.checks.require(call.plan.jobs == call.plan.batch, "several jobs would add to one key");
  call.d_out = call.per_query("d_out", d_out, call.layout.out());
  call.d_lse = call.of_queries("d_lse", d_lse);
  call.d_query = call.per_query("d_query", *d_query, call.layout.query);
  call.d_key = call.per_key("d_key", *d_key, call.layout.key);
  call.d_value = call.per_key("d_value", *d_value, call.layout.value);
  call.d_slots = static_cast<float*>(read_slot_gradient(call.checks, given, *d_slots));
  for (const Array& sums : {*d_query, *d_key, *d_value, *d_slots}) {
    ask_for_huge_pages(sums);
    if (sums.size_bytes()) std::memset(sums.untyped_data(), 0, sums.size_bytes());
  }
  return run(call, pool);
}

template <Unfused kWhich>
ffi::Future unfused(ffi::ThreadPool pool, const Arguments& operands, Result result) {
  const Arguments given = with_result(operands, kWhich, *result);
  CpuCall call(kWhich == Unfused::kSumForKeys ? Pass::kKeyGradient : Pass::kForward, given);
  check_unfused_slots(call.checks, given, ffi::F32);
  if (has_filled_slots(call.checks, operands, kWhich, *result))
    copy_unless_aliased(*result, operands.slots);
  call.unfused = kWhich;
  call.d_slots = static_cast<float*>(call.score.slots);
  return run(call, pool);
}

template <auto kFunction>
constexpr XLA_FFI_Handler* kHandler = Bound<ffi::ThreadPool, kFunction>::handler;

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_cpu_forward", kHandler<forward>},
          {"jax_na_cpu_query_gradient", kHandler<query_gradient>},
          {"jax_na_cpu_key_gradient", kHandler<key_gradient>},
          {"jax_na_cpu_lists_forward", kHandler<lists_forward>},
          {"jax_na_cpu_lists_backward", kHandler<lists_backward>},
          {"jax_na_cpu_products", kHandler<unfused<Unfused::kProducts>>},
          {"jax_na_cpu_sum_for_queries", kHandler<unfused<Unfused::kSumForQueries>>},
          {"jax_na_cpu_sum_for_keys", kHandler<unfused<Unfused::kSumForKeys>>}};
}

}  // namespace jax_na::attention::cpu
