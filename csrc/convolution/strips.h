// What the Winograd convolutions' driver and their vector loops share. strips.cpp has the method.
#pragma once

#include <cstdint>

#include "loops.h"

namespace fastcore {

// The rows of an image that one strip reads or writes, in (depth, height) order, for a few channels.
struct StripRows {
  float* rows[16];  // in the first channel. Null outside the image
  int64_t channel_pitch;
  int channels, length;
};

// Transformed values, as (point, channel, position).
struct Points {
  float* data;
  int64_t point_pitch, channel_pitch;
};

// At one point, a convolution of three taps along the positions.
struct RowProduct {
  const float* image;  // (input channel, position)
  float* sums;         // (output channel, position)
  int64_t pitch;       // between the channels of either
  int inputs, outputs;
  const int32_t* starts;  // the first position of each vector
  int count;
  const float* weights;  // (vector of output channels, input channel, tap, lane)
  int64_t weights_pitch;
  Prefetch* prefetch;
  bool is_first;  // the sums are set, and not added to
};

struct StripLoops {
  // Writes whole vectors, with zeros beyond the rows' length.
  void (*transform_input)(const StripRows&, const Points&);
  // From (tap, lane) to (point, tap along the row, lane).
  void (*transform_weights)(const float* taps, float* points, int64_t point_pitch);
  void (*multiply)(const RowProduct&);
  // Returns whether all that it wrote is finite. `bias` may be null.
  bool (*restore_output)(const Points&, const float* bias, const StripRows&);

  // To (point, position, channel), for a vector of channels. `scratch` holds four such rows of whole vectors.
  void (*transform_upstream)(const StripRows&, float* scratch, float* points, int64_t point_pitch);
  // From (point, input channel, tap along the row, channel) to (input channel, tap, channel), for a vector of
  // channels. Returns whether all that it wrote is finite.
  bool (*restore_gradient)(const float* points, int64_t point_pitch, int inputs, float* taps);
};

// For kernels that are three planes deep, or one.
const StripLoops* strip_loops(isa::baseline, bool is_deep);
const StripLoops* strip_loops(isa::avx2, bool is_deep);
const StripLoops* strip_loops(isa::avx512, bool is_deep);

}  // namespace fastcore
