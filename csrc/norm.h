// What the norm's driver and its vector loops share. fastcore/_ops/norm/reference.py has the maths.
#pragma once

#include "dtype.h"
#include "isa.h"
#include "prologue.h"

namespace fastcore {

// PReLU is leaky, with a slope that is learned. ELU's alpha takes the slope's place. The four from ELU on share their
// loops, which are compiled as `smooth`, and the two after them theirs, as `hard`.
enum class NormActivation { none, relu, leaky, elu, silu, gelu, gelu_by_tanh, relu6, hardswish, smooth, hard };

// Rows of one tensor. The pitch is in elements.
struct NormRows {
  char* data;
  int64_t pitch;
};

// Rows of equal length. They are voxels of one channel, in one sample each. Or, if the channels are interleaved, each
// row is a voxel.
struct NormChunk {
  NormRows input, grad_output;
  NormRows shortcut;  // if any: it is added to the norm, or to the input's gradient
  NormRows output;    // or the input's gradient
  NormRows gate;      // if any: a ReLU's output, which tells where a sum with a shortcut was negative
  NormRows parked;    // if any: the sums' pass leaves the norm's gradient there, for the next pass
  int64_t rows, length;
  bool is_interleaved;
  bool adds_last;  // whether the shortcut is added to the activation's result
  Dtype dtype;
  NormActivation activation;
  bool fixed_statistics;
  const float* coefficients;  // (kNormCoefficients, channels), with rows `coefficient_stride` apart
  int64_t coefficient_stride;
  const char* origin;  // each channel's first value, among those that share their statistics
  double* sums;        // output: (channels, 3)
};

struct NormLoops {
  void (*moments)(const NormChunk&);  // the origin, and the sums of x - origin and of its square
  void (*normalize)(const NormChunk&);
  void (*gradient_sums)(const NormChunk&);  // of the norm's gradient, of that * (x - centre), and the slope's gradient
  void (*input_gradient)(const NormChunk&);
};

NormLoops norm_loops(isa::baseline);
NormLoops norm_loops(isa::avx2);
NormLoops norm_loops(isa::avx512);

}  // namespace fastcore
