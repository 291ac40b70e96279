// Convolutions of stride 1 by Winograd's F(m, r) along every axis: what the driver and its vector loops share.
//
// Along an axis, a *tile* of m outputs reads m + r - 1 inputs. Those and the r taps are each turned into values at that
// many *points*, where the convolution is one matrix product over the channels. A 3 x 3 x 3 kernel on a 4 x 4 x 4 tile
// takes 216 multiplications in place of 1728. Images are planar, and at the points a vector holds channels.
#pragma once

#include <cstdint>

#include "../isa.h"

namespace fastcore::winograd {

// Six points are 0, +-3/4, +-3/2 and infinity: the usual 0, +-1, +-2 have three times the error. Four are 0, +-1 and
// infinity. One point is an axis with one tap.
constexpr float kNear = 0.75f, kFar = 1.5f;

constexpr int kMostRowFloats = 128;  // of the input that a run reads, with dilation 1
constexpr int kWeightChannels = 4;   // whose weights are transformed at once

// With dilation d, the d interleaved tiles that cover d * m outputs are a *group*.
struct Axis {
  int taps, tile, points, dilation, padding;
};
using Axes = Axis[3];  // depth, height, width

struct Image {
  float* data;
  int64_t channels, size[3];
  const float* means;  // to subtract from each sample's channel and its padding, or null
};

// Consecutive groups of tiles along the width.
struct Run {
  int64_t sample, origin[3];  // of its first output
  int groups;
};

// Values at the points, as (point, vector of channels, tile, lane).
struct Points {
  float* data;
  int64_t point_pitch, vector_pitch;
};

// A kernel's taps are contiguous. A flipped kernel, with its channels swapped, gives the input's gradient.
struct Weights {
  float* data;
  int64_t inputs, outputs, input_pitch, output_pitch;
  bool is_flipped;
};

// What happens to each output before it is stored.
struct Epilogue {
  const float* bias;       // for each channel, or null
  float limit;             // on an output's magnitude
  int64_t bias_pitch = 0;  // between samples
};

// At one point, sums (+)= scale * left * right.
struct Product {
  const float *left, *right;
  float* sums;
  int64_t left_pitch, right_pitch, sums_pitch;
  int rows, steps, vectors;
  float scale;
  bool is_first;             // the sums are set, and not added to
  const float *soon, *next;  // memory that later products will read, which is fetched meanwhile
};

// `channel` is the first of a vector of channels. Those that return a bool say whether all results are finite, and
// within any limit.
struct Loops {
  int lanes, rows;  // `rows` tiles fill the registers

  void (*input_to_points)(const Axes&, const Image&, const Run&, int64_t channel, float* points, int64_t point_pitch,
                          float* scratch);
  void (*upstream_to_points)(const Axes&, const Image&, const Run&, int64_t channel, float* points, int64_t point_pitch,
                             float* scratch);
  bool (*output_from_points)(const Axes&, const Image&, const Run&, int64_t channel, const float* points,
                             int64_t point_pitch, const Epilogue&, float* scratch);

  // For `kWeightChannels` input channels and one or two vectors of outputs, as (point, input, vector, lane).
  void (*weights_to_points)(const Axes&, const Weights&, int64_t input, int64_t output, int vectors, float* points,
                            int64_t point_pitch, float* scratch);
  // For one input channel, from (point, vector, lane).
  bool (*gradient_from_points)(const Axes&, const Weights&, int64_t input, int64_t output, int vectors,
                               const float* points, int64_t point_pitch, float* scratch);

  // Rows are tiles and steps are input channels, in fours. `left` and `sums` are `Points`, and `right` is weights.
  void (*multiply)(const Product&);
  // Rows are input channels and steps are tiles. `left` and `right` are `Points`, and `sums` is (row, vector, lane).
  void (*correlate)(const Product&);
};

const Loops* loops(isa::baseline);
const Loops* loops(isa::avx2);
const Loops* loops(isa::avx512);

}  // namespace fastcore::winograd
