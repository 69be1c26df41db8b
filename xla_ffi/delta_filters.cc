// Handlers for the convolution and the norm: check the buffers against each other, then launch.
#include "cuda_checks.h"
#include "delta/filters.h"
#include "handlers.h"

namespace jax_na::delta {
namespace {

class ConvolutionCall {
 public:
  ConvolutionCall(bool activates, Array x, Array weight, Array bias, Array state, Array offsets,
                  Array reach)
      : x_(x) {
    checks.require(x.dimensions().size() == 3 && weight.dimensions().size() == 3 &&
                       state.dimensions().size() == 4,
                   "x and the weight must have rank 3, and the state rank 4");
    checks.require(x.element_count() && weight.element_count() && state.element_count(),
                   "an array is empty");
    if (!checks.ok()) return;
    const int64_t batch = x.dimensions()[0], length = x.dimensions()[1],
                  channels = x.dimensions()[2];
    const int64_t copies = weight.dimensions()[0], width = weight.dimensions()[2];
    const int64_t sequences = state.dimensions()[1];
    checks.require(width >= 2 && width <= kWidestFilter, "the width is not 2, 3 or 4");
    checks.require(channels % kFilterChannels == 0, "the channels are not a multiple of 4");
    checks.require(batch % copies == 0, "the weight's copies do not divide the batch");
    checks.require(batch * (length + kChunk + sequences) * (channels / 512 + 1) <= INT32_MAX &&
                       channels <= INT32_MAX / 2,
                   "there are 2^31 pieces of work");
    problem.batch = batch, problem.length = length, problem.sequences = sequences;
    problem.offsets =
        checks.optional_array<int>("the offsets", offsets, ffi::S32, batch * (sequences + 1));
    checks.require(problem.offsets || sequences == 1, "the offsets do not fit the states");
    problem.element = VectorType(checks, x).element();
    problem.activates = activates;
    problem.channels = channels, problem.width = width, problem.batch_of_copy = batch / copies;
    problem.x = like_x("x", x);
    problem.weight = checks.array<float>("the weight", weight, ffi::F32, copies * channels * width);
    problem.bias = checks.array<float>("the bias", bias, ffi::F32, copies * channels);
    problem.state = checks.array<float>("the state", state, ffi::F32,
                                        batch * sequences * (width - 1) * channels);
    problem.reach = checks.optional_array<int8_t>("the reach", reach, ffi::S8, batch * length);
  }

  void* like_x(const char* name, Array array) {
    return checks.array(name, array, x_.element_type(), x_.element_count());
  }

  cudaError_t clear(void* array, cudaStream_t stream) const {
    return launch_clearing(problem, array, x_.size_bytes() / 4 / problem.batch / problem.length,
                           stream);
  }

  Checks checks;
  Convolution problem = {};

 private:
  Array x_;
};

ffi::Error convolution(cudaStream_t stream, bool activates, Array x, Array weight, Array bias,
                       Array state, Array offsets, Array reach, Result y) {
  ConvolutionCall call(activates, x, weight, bias, state, offsets, reach);
  void* out = call.like_x("y", *y);
  return launch_if_ok(call.checks, [&] {
    if (auto error = call.clear(out, stream)) return error;
    return launch_convolution(call.problem, out, stream);
  });
}

ffi::Error convolution_gradients(cudaStream_t stream, bool activates, Array x, Array weight,
                                 Array bias, Array state, Array offsets, Array reach, Array d_y,
                                 Result d_x, Result d_state, Result sums) {
  ConvolutionCall call(activates, x, weight, bias, state, offsets, reach);
  const Convolution& problem = call.problem;
  const int64_t sum_rows = int64_t{problem.batch} * problem.chunks() * (problem.width + 1);
  const ConvolutionGradients arrays = {
      call.like_x("d_y", d_y), call.like_x("d_x", *d_x),
      call.checks.array<float>("d_state", *d_state, ffi::F32, state.element_count()),
      call.checks.array<float>("the sums", *sums, ffi::F32, sum_rows * problem.channels)};
  return launch_if_ok(call.checks, [&] {
    if (problem.offsets) {
      if (auto error = cudaMemsetAsync(arrays.d_state, 0, state.size_bytes(), stream)) return error;
    }
    if (auto error = call.clear(arrays.d_x, stream)) return error;
    return launch_convolution_gradients(problem, arrays, stream);
  });
}

// An empty `d_y` asks for the forward pass.
ffi::Error norm(cudaStream_t stream, float epsilon, Array x, Array d_y, Result result) {
  Checks checks;
  const VectorType type(checks, x);
  checks.require(x.dimensions().size() && x.element_count(), "x is a scalar, or empty");
  if (!checks.ok()) return checks.error();
  const int64_t dim = x.dimensions().back(), rows = x.element_count() / dim;
  const Vectors vectors = type.read(checks, "x", x, rows, 1, dim);
  const uint4* gradient =
      d_y.element_count() ? type.read(checks, "d_y", d_y, rows, 1, dim).data : nullptr;
  uint4* to = type.read(checks, "the result", *result, rows, 1, dim).data;
  const Norm problem = {type.element(), static_cast<uint32_t>(rows), vectors.head_units, epsilon,
                        vectors.data};
  return launch_if_ok(checks, [&] { return launch_norm(problem, gradient, to, stream); });
}

auto bind_convolution() {
  return bind_stream()
      .Attr<bool>("activates")
      .Arg<Array>()
      .Arg<Array>()
      .Arg<Array>()
      .Arg<Array>()
      .Arg<Array>()
      .Arg<Array>();
}

XLA_FFI_DEFINE_HANDLER(kConvolution, convolution, bind_convolution().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kConvolutionGradients, convolution_gradients,
                       bind_convolution().Arg<Array>().Ret<Array>().Ret<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kNorm, norm,
                       bind_stream().Attr<float>("epsilon").Arg<Array>().Arg<Array>().Ret<Array>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

std::vector<Handler> filter_handlers() {
  return {{"jax_na_convolution", kConvolution},
          {"jax_na_convolution_gradients", kConvolutionGradients},
          {"jax_na_norm", kNorm}};
}

}  // namespace jax_na::delta
