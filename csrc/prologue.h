// A norm and its activation, which a convolution applies to its input as it reads it.
#pragma once

#include <cstdint>

namespace fastcore {

// The norm of x is (x - centre) * scale + shift, and the activation multiplies a negative one by the slope. The input's
// gradient is the norm's gradient * scale, plus (x - centre) * grad_scale + grad_shift if the statistics came from the
// input.
enum NormCoefficient { kCentre, kScale, kShift, kSlope, kGradScale, kGradShift, kNormCoefficients };

struct Prologue {
  const float* coefficients = nullptr;  // the first four, as (sample, coefficient, channel). Null if there is no norm
  int64_t channels = 0, sample_pitch = 0;
  bool is_relu = false;  // which makes minus infinity zero, where a slope of zero makes it NaN
};

}  // namespace fastcore
