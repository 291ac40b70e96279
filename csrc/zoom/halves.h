// What the linear zoom of float16 channels shares with its vector loop.
#pragma once

#include <cstdint>

#include "../isa.h"

namespace fastcore {

struct Tap {
  int64_t index[2];
  double weight[2];
  int64_t nearest;
};

constexpr int64_t kZoomPadding = 32;  // two of the widest vectors

struct HalfZoom {
  const uint16_t* source;
  int64_t channels, size[3], output_size[3];
  const Tap* taps[3];
  int64_t padded_columns;  // of the output, to a multiple of kZoomPadding
  // The last axis's taps for vectors. A column reads the source at its start, and at the one after.
  const int32_t* starts;
  const float* weights[2];
  const float* errors;  // for each channel, a bound on the error of interpolating in float32
  float largest_error;
  uint16_t* values;  // the output: either these,
  int16_t* labels;   // or the first largest channel
};

// One output value as scipy computes it, rounded to float16.
float exact_value(const HalfZoom& zoom, int64_t channel, int64_t x, int64_t y, int64_t z);

// Writes some rows of the output's plane x. The scratch memory has two rows of the output with all their channels,
// and then a row of the source plus kZoomPadding, all zero.
using HalfZoomLoop = void (*)(const HalfZoom&, int64_t x, int64_t first_row, int64_t end_row, float* scratch);

HalfZoomLoop half_zoom_loop(isa::baseline);
HalfZoomLoop half_zoom_loop(isa::avx2);
HalfZoomLoop half_zoom_loop(isa::avx512);

}  // namespace fastcore
