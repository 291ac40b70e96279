// A norm with fixed statistics and its activation, which a convolution applies to its output before it writes it.
#pragma once

#include "norm.h"

namespace fastcore {

// The norm of x is x * scale + shift. Each array has a value for each channel, and may be read a vector beyond that.
struct FoldedNorm {
  const float *scale = nullptr, *shift = nullptr, *slope = nullptr;  // null if there is no norm
  NormActivation activation = NormActivation::none;
};

}  // namespace fastcore
