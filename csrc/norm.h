// What the norm's driver and its vector loops share. fastcore/_ops/norm/reference.py has the maths.
#pragma once

#include "dtype.h"
#include "isa.h"

namespace fastcore {

// PReLU is leaky, with a slope that is learned. ELU's alpha takes the slope's place. The last four share their loops,
// which are compiled as `smooth`.
enum class NormActivation { none, relu, leaky, elu, silu, gelu, gelu_by_tanh, smooth };

// The norm of x is (x - centre) * scale + shift. The input's gradient is the norm's gradient * scale, plus
// (x - centre) * grad_scale + grad_shift if the statistics came from the input.
enum NormCoefficient { kCentre, kScale, kShift, kSlope, kGradScale, kGradShift, kNormCoefficients };

// Consecutive voxels of one sample: of one channel, or of several if they are interleaved.
struct NormChunk {
  const char* input;
  const char* grad_output;
  const char* shortcut;  // if any: it is added to the norm, or to the input's gradient
  bool adds_last;        // or else to the activation's result
  char* output;          // or the input's gradient
  Dtype dtype;
  int64_t voxels, channels;
  int64_t step, input_step, shortcut_step;  // from one voxel of interleaved channels to the next, in elements
  NormActivation activation;
  bool fixed_statistics;
  const float* coefficients;  // (kNormCoefficients, channels), with rows `coefficient_stride` apart
  int64_t coefficient_stride;
  const char* origin;  // the sample's first voxel, in the chunk's first channel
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
