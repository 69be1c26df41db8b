// The two steps before the rule: the causal convolution and the L2 norm.
#pragma once

#include "common/vectors.h"
#include "delta/packing.h"

namespace jax_na::delta {

constexpr int kWidestFilter = 4;
constexpr int kFilterChannels = 4;  // of a thread

struct Convolution : Packing {
  Element element;
  bool activates;
  int channels, width;
  int batch_of_copy;    // items that share a weight and a bias
  const void* x;        // [batch, length, channels]
  const float* weight;  // [copies, channels, width]
  const float* bias;    // [copies, channels]
  const float* state;   // [batch, sequences, width - 1, channels]
  const int8_t* reach;  // [batch, length]: how many earlier inputs each token sees; null for all
};

struct ConvolutionGradients {
  const void* d_y;
  void* d_x;
  float* d_state;  // holds zeros, which stay for an empty sequence
  float* sums;     // [batch * chunks, width + 1, channels]: for the weight's taps, then the bias
};

cudaError_t launch_convolution(const Convolution&, void* y, cudaStream_t);
cudaError_t launch_convolution_gradients(const Convolution&, const ConvolutionGradients&,
                                         cudaStream_t);

struct Norm {
  Element element;
  uint32_t rows, units;  // of 16 bytes in a row
  float epsilon;
  const uint4* x;
};

// Writes the normalized rows, or, if `d_y` is not null, the gradient of x.
cudaError_t launch_norm(const Norm&, const uint4* d_y, uint4* result, cudaStream_t);

}  // namespace jax_na::delta
