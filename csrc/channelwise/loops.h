// What the ops that treat each channel alone share with their vector loops.
//
// Here a vector holds one voxel of several channels, so it is full whatever the image's width, stride or window is.
// Every pointer to floats is to such vectors, unless it is called an image.
#pragma once

#include <cstdint>

#include "../folded_norm.h"
#include "../isa.h"
#include "../pitches.h"

namespace fastcore::channelwise {

constexpr int kMostTaps = 7;    // of a convolution, along a row
constexpr int kOvershoot = 16;  // `convolve` may read and write this many vectors past the end of a row

// A voxel along one axis that an output reads.
struct Entry {
  int32_t index;
  float factor;  // for a convolution, the number of the tap
};

// A row of the input that a row of the output reads.
struct Source {
  const float* row;
  int32_t first;  // the index in the image of its first voxel
  int32_t tap;    // the index in the kernel of its first tap
  float factor;
};

struct Row {
  const Source* sources;
  int64_t count;
  float* output;  // or, for the weight's gradient, the output's gradient
};

// Output `first + step * i`, for each i below `count`, is the sum over t below `taps` of
// input `start + stride * i + t` times weight `first_tap + tap_step * t`.
struct Phase {
  int64_t first, step, count, start;
  int stride, taps, first_tap, tap_step;
};

// Output i reads the entries from starts[i] up to starts[i + 1].
struct Columns {
  const int32_t* starts;
  const Entry* entries;
  int64_t inputs, outputs;
};

struct Loops {
  int lanes;
  void (*to_lanes)(const float* image, Pitches, int channels, int64_t voxels, float* vectors);
  void (*from_lanes)(const float* vectors, int64_t voxels, int channels, float* image, Pitches);
  void (*pad_rows)(float* vectors, int64_t rows, int64_t before, int64_t width, int64_t after);  // with zeros, in place
  void (*convolve)(const Row&, const Phase&, const float* weights, const float* bias);
  void (*normalize)(const FoldedNorm&, int64_t channel, float* vectors, int64_t voxels);  // in place
  void (*add_weight_gradient)(const Row&, const Phase&, float* sums);
  void (*resample)(const Row&, const Columns&, float* spare_row);
  void (*maximum)(const Row&, const Columns&, float* indices);  // which are int32, or null
};

Loops channelwise_loops(isa::baseline);
Loops channelwise_loops(isa::avx2);
Loops channelwise_loops(isa::avx512);

}  // namespace fastcore::channelwise
