// Convolutions by Winograd's F(m, r) along every axis: what the driver and its vector loops share.
//
// Along an axis, a *tile* of m outputs reads m + r - 1 inputs. Those and the r taps are each turned into values at that
// many *points*, where the convolution is one matrix product over the channels. A 3 x 3 x 3 kernel on a 4 x 4 x 4 tile
// takes 216 multiplications in place of 1728. At the points, a vector holds channels.
//
// With three taps and a stride of 2, the two outer taps are F(2, 2), and the middle one has two points of its own. That
// takes five multiplications in place of six, for a plain layer and for a transposed one. Four taps are F(2, 2) twice.
#pragma once

#include <cstdint>

#include "../pitches.h"
#include "../prologue.h"
#include "loops.h"

namespace fastcore::winograd {

// For each number of points: those that come in pairs of either sign. Zero comes before them if the number is even, and
// infinity comes last. They are near the ones that round least: for six, the usual 1 and 2 have three times the error.
// One point is an axis with one tap.
constexpr int kMostPoints = 7;
constexpr float kPairs[kMostPoints + 1][3] = {
    {}, {}, {}, {}, {1}, {0.375f, 1.25f}, {0.625f, 1.5f}, {0.28125f, 0.84375f, 1.75f}};

// Of the input that a run reads along the width: one group at the most dilation.
constexpr int kMostRowCells = 32 * kMostPoints;
constexpr int kMostCells = kMostPoints * kMostRowCells;  // in one plane of that
constexpr int kTapCells = 512;                           // of the kernels that are transposed at once
constexpr int kFetchedFloats = 64;                       // at each address that a product is given to fetch

// With dilation d, the d interleaved tiles that cover d * m outputs are a *group*.
struct Axis {
  int taps, tile, points, dilation, padding;
  int reads, step;  // the inputs under a tile, and from one tile to the next
};
using Axes = Axis[3];  // depth, height, width

struct Image {
  float* data;
  int64_t channels, size[3];
  Pitches pitch;
  Prologue prologue;
  const float* means;  // then to subtract from each sample's channel and its padding, or null
};

// Consecutive groups of tiles: a part of one row, or several whole rows.
struct Run {
  int64_t sample, origin[3];  // of its first output
  int rows, groups;           // the second in each row
};

// The first voxel of a run along an axis, which may lie in the padding, and how many it has with the same phase.
struct Reach {
  int64_t first, count;
};

static inline Reach reach_of(const Axes& axes, int index, const Run& run, bool is_input) {
  const Axis& axis = axes[index];
  const int64_t tiles = index == 2 ? run.groups : index ? run.rows : 1, origin = run.origin[index];
  if (!is_input) return {origin, tiles * axis.tile};
  return {origin * axis.step / axis.tile - axis.padding, (tiles - 1) * axis.step + axis.reads};
}

// Values at the points, as (point, vector of channels, tile, lane).
struct Points {
  float* data;
  int64_t point_pitch, vector_pitch;
};

// A flipped kernel, with its channels swapped, gives the input's gradient. Either a kernel's taps follow each other, or
// the channels of the tensor's second axis do.
struct Weights {
  float* data;
  int64_t inputs, outputs, input_pitch, output_pitch, tap_pitch;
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
  const float *soon, *next;  // memory that the next products will read, which is fetched meanwhile
  Prefetch* later;           // the same for the next transforms
};

// Kernels half way to the points, as (point along the depth, input channel, tap in the plane, lane). The lanes are
// output channels.
struct Planes {
  float* data;
  int inputs;
};

// `channel` is the first of some vectors of channels. Those that return a bool say whether all results are finite, and
// within any limit.
struct Loops {
  int lanes;

  using ToPoints = void(const Axes&, const Image&, const Run&, int64_t channel, int vectors, Points, float* scratch);
  ToPoints *input_to_points, *upstream_to_points;
  bool (*output_from_points)(const Axes&, const Image&, const Run&, int64_t channel, int vectors, Points,
                             const Epilogue&, float* scratch);

  // For one vector of output channels. Inputs that the weights lack are zero.
  void (*weights_to_planes)(const Axes&, const Weights&, int64_t input, int64_t output, Planes, float* scratch);
  bool (*gradient_from_planes)(const Axes&, const Weights&, int64_t input, int64_t output, Planes, float* scratch);
  // For one point along the depth. The points' `vector_pitch` is that between input channels.
  void (*planes_to_points)(const Axes&, Planes, int depth, Points);
  void (*planes_from_points)(const Axes&, Planes, int depth, Points);

  // Rows are tiles and steps are input channels, in fours. `left` and `sums` are `Points`, and `right` is weights.
  void (*multiply)(const Product&);
  // Rows are input channels and steps are tiles. `left` and `right` are `Points`, and `sums` is (row, vector, lane).
  void (*correlate)(const Product&);
};

const Loops* loops(isa::baseline);
const Loops* loops(isa::avx2);
const Loops* loops(isa::avx512);

}  // namespace fastcore::winograd
