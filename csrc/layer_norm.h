// What layer norm's driver and its vector loops share. fastcore/_ops/layer_norm.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore::layer_norm {

struct Rows {
  int64_t count, width;
  const float *input, *weight;
  float *mean, *scale;  // of each row. The scale is the reciprocal of its standard deviation
};

struct Loops {
  void (*forward)(const Rows&, const float* bias, float eps, float* output);
  // `sums` gets these rows' share of the weight's gradient, and `pitch` floats later, of the bias's.
  void (*backward)(const Rows&, const float* upstream, float* of_input, float* sums, int64_t pitch);
};

Loops loops(isa::baseline);
Loops loops(isa::avx2);
Loops loops(isa::avx512);

}  // namespace fastcore::layer_norm
