// What the sliding windows' driver and its vector loop share. fastcore/_ops/blend.py defines the op.
#pragma once

#include "dtype.h"
#include "isa.h"

namespace fastcore {

// The rows of one window that lie in one plane of the sums. Pointers are at channel 0, and strides are in elements.
struct WindowPlane {
  const char* prediction;
  Dtype dtype;
  int64_t channel_stride, row_stride, column_stride;
  const float* weights;  // (rows, columns)
  float* sums;
  int64_t sums_channel_stride, sums_row_stride;
  int64_t rows, columns;
  int64_t first_new_row, first_new_column;  // from this corner on, no earlier window has written to the sums
  int64_t finished_rows, finished_columns;  // up to this corner, no later window will
  float* total_weights;                     // (finished_rows, finished_columns)
};

using BlendLoop = void (*)(const WindowPlane&, int64_t channel);

BlendLoop blend_loop(isa::baseline);
BlendLoop blend_loop(isa::avx2);
BlendLoop blend_loop(isa::avx512);

// Adds a row of a float32 prediction, times its weights, to float16 sums.
using HalfBlendLoop = void (*)(const Run& sums, const Run& prediction, const Run& weights, int64_t columns);

HalfBlendLoop half_blend_loop(isa::baseline);
HalfBlendLoop half_blend_loop(isa::avx2);
HalfBlendLoop half_blend_loop(isa::avx512);

}  // namespace fastcore
