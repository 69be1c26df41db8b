// Handlers for the gated delta rule's kernels: check the buffers against each other, then launch.
#include <initializer_list>

#include "cuda_checks.h"
#include "delta/params.h"
#include "handlers.h"

namespace jax_na::delta {
namespace {

// An attribute, which jax_na/_delta/cuda.py writes.
struct Settings {
  int32_t normalizes, shared_bytes;
  float scale;
};

// The operands that every handler starts with.
enum Operand { kQuery, kKey, kValue, kG, kBeta, kState, kOffsets, kCommonOperands };

class Call {
 public:
  // `is_paged`: each token is a sequence, and the states are a pool.
  Call(ffi::RemainingArgs operands, size_t more, Words words, bool is_paged = false)
      : operands_(operands) {
    Settings settings;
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
    const int64_t states = state.dimensions()[1], sequences = is_paged ? shape[1] : states;
    checks.require(type_.element() != Element::kFloat32, "the kernels take no float32 vectors");
    checks.require(key_dim <= kWidestKey, "the key's size is over 128");
    checks.require(shape[2] % key_heads == 0, "the key heads do not divide the value heads");
    checks.require(
        shape[0] * (shape[1] + kChunk + sequences + states) * shape[2] * ((shape[3] + 15) / 16) <=
            INT32_MAX,
        "there are 2^31 pieces of work");
    if (!checks.ok()) return;
    problem.batch = shape[0], problem.length = shape[1], problem.sequences = sequences;
    problem.element = type_.element(), problem.normalizes = settings.normalizes;
    problem.states = states, problem.key_heads = key_heads, problem.heads = shape[2];
    problem.key_dim = key_dim, problem.value_dim = shape[3];
    problem.shared_bytes = settings.shared_bytes, problem.scale = settings.scale;
    problem.query = like_key("query", query);
    problem.key = like_key("key", operand(kKey));
    problem.value = like_value("value", value);
    problem.g = like_gate("g", operand(kG));
    problem.beta = like_gate("beta", operand(kBeta));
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

  float* like_gate(const char* name, Array array) {
    return checks.array<float>(name, array, ffi::F32, tokens() * problem.heads);
  }

  float* like_state(const char* name, Array array) {
    const int64_t states = int64_t{problem.batch} * problem.states * problem.heads;
    return checks.array<float>(name, array, ffi::F32, states * problem.key_dim * problem.value_dim);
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
  Problem problem = {};

 private:
  ffi::RemainingArgs operands_;
  VectorType type_;
};

ffi::Error forward(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                   Result final, Result workspace) {
  Call call(operands, 0, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Vectors outputs = call.like_value("out", *out);
  float* states = call.like_state("the final state", *final);
  auto* terms = call.for_chunks<ChunkTerms>("the terms", *workspace);
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({outputs}, stream)) return error;
    if (auto error = launch_terms(call.problem, terms, stream)) return error;
    return launch_forward_scan(call.problem, terms, outputs, states, stream);
  });
}

ffi::Error backward(cudaStream_t stream, Words settings, ffi::RemainingArgs operands,
                    ffi::RemainingRets results) {
  Call call(operands, 2, settings);
  call.checks.require(results.size() == 11, "the number of results is wrong");
  if (!call.checks.ok()) return call.checks.error();
  const Problem& problem = call.problem;
  const auto result = [&](size_t index) -> Array { return **results.get<Array>(index); };
  const Array d_final = call.operand(kCommonOperands + 1);
  const Gradients gradients = {
      call.like_value("d_out", call.operand(kCommonOperands)),
      d_final.element_count() ? call.like_state("d_final", d_final) : nullptr,
      call.like_key("d_query", result(kQuery)),
      call.like_key("d_key", result(kKey)),
      call.like_value("d_value", result(kValue)),
      call.like_gate("d_g", result(kG)),
      call.like_gate("d_beta", result(kBeta)),
      call.like_state("d_initial", result(kState))};
  auto* terms = call.for_chunks<ChunkTerms>("the terms", result(6));
  const auto tiles = [&](size_t index, int columns) {
    const int64_t count = int64_t{problem.value_slabs()} * (kValueSlab / 16) * (columns / 16);
    return call.for_chunks<StoredTile>("the history", result(index), count);
  };
  const History history = {tiles(7, problem.kernel_key_dim()), tiles(8, kChunk),
                           tiles(9, problem.kernel_key_dim()), tiles(10, kChunk)};
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({gradients.d_query, gradients.d_key, gradients.d_value}, stream))
      return error;
    for (float* gate : {gradients.d_g, gradients.d_beta}) {
      if (auto error = launch_clearing(problem, gate, problem.heads, stream)) return error;
    }
    if (auto error = launch_terms(problem, terms, stream)) return error;
    if (auto error = launch_backward_scans(problem, terms, history, gradients, stream))
      return error;
    return launch_chunk_gradients(problem, terms, history, gradients, stream);
  });
}

ffi::Error recurrence(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                      Result final) {
  Call call(operands, 0, settings);
  if (!call.checks.ok()) return call.checks.error();
  const Vectors outputs = call.like_value("out", *out);
  float* states = call.like_state("the final state", *final);
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear({outputs}, stream)) return error;
    return launch_recurrence(call.problem, {}, outputs, states, stream);
  });
}

ffi::Error step(cudaStream_t stream, Words settings, ffi::RemainingArgs operands, Result out,
                Result pool) {
  Call call(operands, 2, settings, true);
  if (!call.checks.ok()) return call.checks.error();
  const Paging paging = {
      call.checks.array<int>("the slots", call.operand(kCommonOperands), ffi::S32, call.tokens()),
      call.checks.array<bool>("has_initial_state", call.operand(kCommonOperands + 1), ffi::PRED,
                              call.tokens())};
  const Vectors outputs = call.like_value("out", *out);
  float* states = call.like_state("the new pool", *pool);
  return launch_if_ok(call.checks, [&] {
    if (auto error = copy_unless_aliased(*pool, call.operand(kState), stream)) return error;
    return launch_recurrence(call.problem, paging, outputs, states, stream);
  });
}

auto bind_call() { return bind_stream().Attr<Words>("settings").RemainingArgs(); }

XLA_FFI_DEFINE_HANDLER(kForward, forward, bind_call().Ret<Array>().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, backward, bind_call().RemainingRets(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kRecurrence, recurrence, bind_call().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kStep, step, bind_call().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> handlers() {
  return {{"jax_na_delta_forward", kForward},
          {"jax_na_delta_backward", kBackward},
          {"jax_na_delta_recurrence", kRecurrence},
          {"jax_na_delta_step", kStep}};
}

}  // namespace jax_na::delta
