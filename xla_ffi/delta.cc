// Handlers for the gated delta rule's kernels: check the buffers against each other, then launch.
#include <algorithm>
#include <initializer_list>

#include "cuda_checks.h"
#include "delta/params.h"
#include "handlers.h"

namespace jax_na::delta {
namespace {

// An attribute, which jax_na/_delta/cuda.py writes.
struct Settings {
  int32_t normalizes, shared_bytes, processors, takes_sm90;
  float scale;
};

// The operands that every handler starts with.
enum Operand { kQuery, kKey, kValue, kG, kBeta, kState, kOffsets, kCommonOperands };

class Call {
 public:
  // `is_paged`: the states are a pool, and the last operand has an entry for each sequence.
  Call(ffi::RemainingArgs operands, size_t more, Words words, bool is_paged = false)
      : operands_(operands) {
    checks.require(operands.size() == kCommonOperands + more, "the number of operands is wrong");
    if (!checks.record(words, settings)) return;
    const Array query = operand(kQuery), value = operand(kValue), state = operand(kState);
    checks.require(query.dimensions().size() == 4 && value.dimensions().size() == 4 &&
                       state.dimensions().size() == 5,
                   "query and value must have rank 4, and the state rank 5");
    checks.require(query.element_count() && value.element_count() && state.element_count(),
                   "an array is empty");
    if (!checks.ok()) return;
    type_ = VectorType(checks, query);
    const auto shape = value.dimensions();
    const int64_t key_heads = query.dimensions()[2], key_dim = query.dimensions()[3];
    const int64_t states = state.dimensions()[1];
    const int64_t sequences =
        is_paged ? operand(operands.size() - 1).element_count() / shape[0] : states;
    checks.require(!is_paged || (sequences && shape[1] % sequences == 0),
                   "the sequences do not divide the tokens");
    checks.require(type_.element() != Element::kFloat32, "the kernels take no float32 vectors");
    checks.require(key_dim <= kWidestKey, "the key's size is over 128");
    checks.require(shape[2] % key_heads == 0, "the key heads do not divide the value heads");
    checks.require(shape[0] * (shape[1] + kChunk + sequences + states) * shape[2] *
                           ((std::max(shape[3], key_dim) + 7) / 8) <=
                       INT32_MAX,
                   "there are 2^31 pieces of work");
    if (!checks.ok()) return;
    problem.batch = shape[0], problem.length = shape[1], problem.sequences = sequences;
    problem.element = type_.element(), problem.normalizes = settings.normalizes;
    problem.states = states, problem.key_heads = key_heads, problem.heads = shape[2];
    problem.key_dim = key_dim, problem.value_dim = shape[3];
    problem.shared_bytes = settings.shared_bytes, problem.scale = settings.scale;
    problem.processors = settings.processors;
    problem.query = like_key("query", query);
    problem.key = like_key("key", operand(kKey));
    problem.value = like_value("value", value);
    problem.gates_channels = operand(kG).element_count() > size_t(tokens() * problem.heads);
    problem.g = like_g("g", operand(kG));
    problem.beta = like_beta("beta", operand(kBeta));
    problem.initial = like_state("the state", state);
    problem.offsets = checks.optional_array<int>("the offsets", operand(kOffsets), ffi::S32,
                                                 shape[0] * (sequences + 1));
    checks.require(is_paged ? !problem.offsets : problem.offsets || sequences == 1,
                   "the offsets do not fit the states");
  }

  Array operand(size_t index) const { return *operands_.get<Array>(index); }
  int64_t tokens() const { return int64_t{problem.batch} * problem.length; }

  Vectors like_key(const char* name, Array array) {
    return type_.read(checks, name, array, tokens(), problem.key_heads, problem.key_dim);
  }

  Vectors like_value(const char* name, Array array) {
    return type_.read(checks, name, array, tokens(), problem.heads, problem.value_dim);
  }

  int gates_of_a_head() const { return problem.gates_channels ? problem.key_dim : 1; }

  float* like_g(const char* name, Array array) {
    return checks.array<float>(name, array, ffi::F32, tokens() * problem.heads * gates_of_a_head());
  }

  float* like_beta(const char* name, Array array) {
    return checks.array<float>(name, array, ffi::F32, tokens() * problem.heads);
  }

  // With as many columns as the value has channels, unless `columns` says otherwise.
  float* like_state(const char* name, Array array, int columns = 0) {
    const int64_t rows = int64_t{problem.batch} * problem.states * problem.heads * problem.key_dim;
    return checks.array<float>(name, array, ffi::F32,
                               rows * (columns ? columns : problem.value_dim));
  }

  Outputs outputs(Array out, Array final) {
    return {like_value("out", out), like_state("the final state", final)};
  }

  Family family() {
#ifdef JAX_NA_WITH_SM90
    if (settings.takes_sm90) return sm90::family();
#endif
    checks.require(!settings.takes_sm90, "this build has no kernels for Hopper");
    return sm80::family();
  }

  // Any channel terms follow the others in their workspace.
  ChunkTerms* terms(Array workspace) {
    const int more = problem.gates_channels ? channel_terms_bytes(problem.kernel_key_dim()) : 0;
    void* bytes = for_chunks<char>("the terms", workspace, sizeof(ChunkTerms) + more);
    auto* first = static_cast<ChunkTerms*>(bytes);
    if (first && more)
      problem.channel_terms = first + int64_t{problem.batch} * problem.chunks() * problem.heads;
    return first;
  }

  // A workspace with `count` records for each chunk and head.
  template <typename Record>
  Record* for_chunks(const char* name, Array array, int64_t count = 1) {
    const int64_t records = int64_t{problem.batch} * problem.chunks() * problem.heads * count;
    return checks.array<Record>(name, array, ffi::U8, records * sizeof(Record));
  }

  cudaError_t clear(std::initializer_list<Vectors> arrays, cudaStream_t stream) const {
    for (const Vectors& array : arrays) {
      if (auto error = launch_clearing(problem, array.data, 4ll * array.token_units, stream))
        return error;
    }
    return cudaSuccess;
  }

  Checks checks;
  Settings settings = {};
  Problem problem = {};

 private:
  ffi::RemainingArgs operands_;
  VectorType type_;
};

ffi::Error find_terms(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                      Result result) {
  Call call(operands, 0, settings);
  if (!call.checks.ok()) return call.checks.error();
  ChunkTerms* terms = call.terms(*result);
  return launch_if_ok(call.checks, [&] { return launch_terms(call.problem, terms, stream); });
}

// The operands that follow the common ones in the next three handlers.
enum { kTerms = kCommonOperands, kDOut, kDFinal };

ffi::Error forward(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                   Result final) {
  Call call(operands, 1, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Outputs outputs = call.outputs(*out, *final);
  const ChunkTerms* terms = call.terms(call.operand(kTerms));
  const Family family = call.family();
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({outputs.out}, stream)) return error;
    return family.forward(call.problem, terms, outputs, stream);
  });
}

// In a forward pass, d_out and `c` are empty.
ffi::Error maps(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result a,
                Result b, Result c) {
  Call call(operands, 2, settings);
  if (!call.checks.ok()) return call.checks.error();
  Maps arrays = {call.like_state("A", *a, call.problem.key_dim), call.like_state("B", *b)};
  if (c->element_count()) {
    arrays.d_out = call.like_value("d_out", call.operand(kDOut));
    arrays.c = call.like_state("C", *c);
  }
  const ChunkTerms* terms = call.terms(call.operand(kTerms));
  const Family family = call.family();
  return launch_if_ok(call.checks,
                      [&] { return family.maps(call.problem, terms, arrays, stream); });
}

ffi::Error backward(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                    ffi::RemainingRets results) {
  Call call(operands, 3, settings);
  call.checks.require(results.size() == 10, "the number of results is wrong");
  if (!call.checks.ok()) return call.checks.error();
  const Problem& problem = call.problem;
  const auto result = [&](size_t index) -> Array { return **results.get<Array>(index); };
  const Array d_final = call.operand(kDFinal);
  const Gradients gradients = {
      call.like_value("d_out", call.operand(kDOut)),
      d_final.element_count() ? call.like_state("d_final", d_final) : nullptr,
      call.like_key("d_query", result(kQuery)),
      call.like_key("d_key", result(kKey)),
      call.like_value("d_value", result(kValue)),
      call.like_g("d_g", result(kG)),
      call.like_beta("d_beta", result(kBeta)),
      call.like_state("d_initial", result(kState))};
  const ChunkTerms* terms = call.terms(call.operand(kTerms));
  const Family family = call.family();
  const auto tiles = [&](size_t index, int columns) {
    const int64_t count = int64_t{problem.value_slabs()} * (kValueSlab / 16) * (columns / 16);
    return call.for_chunks<StoredTile>("the history", result(index), count);
  };
  const History history = {tiles(6, problem.kernel_key_dim()), tiles(7, kChunk),
                           tiles(8, problem.kernel_key_dim()), tiles(9, kChunk)};
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({gradients.d_query, gradients.d_key, gradients.d_value}, stream))
      return error;
    const int64_t gates = int64_t{problem.heads} * call.gates_of_a_head();
    if (auto error = launch_clearing(problem, gradients.d_g, gates, stream)) return error;
    if (auto error = launch_clearing(problem, gradients.d_beta, problem.heads, stream))
      return error;
    if (auto error = family.backward_scans(problem, terms, {history, gradients}, stream))
      return error;
    return family.chunk_gradients(problem, terms, {history, gradients}, stream);
  });
}

ffi::Error recurrence(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                      Result final) {
  Call call(operands, 0, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Outputs outputs = call.outputs(*out, *final);
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({outputs.out}, stream)) return error;
    return launch_recurrence(call.problem, {}, outputs, stream);
  });
}

ffi::Error step(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                Result pool, Result copies, Result is_copied) {
  Call call(operands, 2, settings, true);
  if (!call.checks.ok()) return call.checks.error();
  const Problem& problem = call.problem;
  const int64_t sequences = int64_t{problem.batch} * problem.sequences;
  const int64_t copied = copies->element_count() ? sequences : 0;
  const Paging paging = {
      call.checks.array<int>("the slots", call.operand(kCommonOperands), ffi::S32, call.tokens()),
      call.checks.array<int>("the initial slots", call.operand(kCommonOperands + 1), ffi::S32,
                             sequences),
      call.checks.array<float>("the copies", *copies, ffi::F32,
                               copied * problem.heads * problem.key_dim * problem.value_dim),
      call.checks.array<int>("the copies' flags", *is_copied, ffi::S32, copied)};
  const Outputs outputs = call.outputs(*out, *pool);
  return launch_if_ok(call.checks, [&] {
    if (auto error = copy_unless_aliased(*pool, call.operand(kState), stream)) return error;
    if (auto error = launch_state_copies(problem, paging, stream)) return error;
    return launch_recurrence(problem, paging, outputs, stream);
  });
}

auto bind_call() { return bind_stream().Attr<Words>("settings").RemainingArgs(); }

XLA_FFI_DEFINE_HANDLER(kFindTerms, find_terms, bind_call().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kForward, forward, bind_call().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kMaps, maps, bind_call().Ret<Array>().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, backward, bind_call().RemainingRets(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRecurrence, recurrence, bind_call().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kStep, step, bind_call().Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_delta_terms", kFindTerms},
          {"jax_na_delta_forward", kForward},
          {"jax_na_delta_maps", kMaps},
          {"jax_na_delta_backward", kBackward},
          {"jax_na_delta_recurrence", kRecurrence},
          {"jax_na_delta_step", kStep}};
}

}  // namespace jax_na::delta
