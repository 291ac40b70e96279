// What grid sampling's driver and its vector loops share. fastcore/_ops/grid_sample.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore::grid_sample {

constexpr int kBlock = 512;  // points

// One sample's coordinates, or their gradient. Its axes are in the image's order.
struct Coordinates {
  float* data;
  int64_t axis_stride, stride;
};

// Up to kBlock consecutive points of one sample.
struct Block {
  int axes, sizes[3];
  bool is_displacement, clamps, aligns_corners;
  int64_t channels, voxels, points;
  const float* image;  // (channel, voxel)
  Coordinates grid;
  int64_t first;
  int count;
};

// A range along the image's first axis, without `end`.
struct Planes {
  int first, end;
};

// `output` and `upstream` are the sample's, as (channel, point). False means that a value is not finite.
struct Loops {
  bool (*sample)(const Block&, float* output);
  // Also finds the planes that the block reads. Without `of_grid.data`, it does only that.
  bool (*grid_gradient)(const Block&, const float* upstream, Coordinates of_grid, Planes* read);
  void (*add_image_gradient)(const Block&, const float* upstream, float* of_image, Planes owned);
};

Loops loops(isa::baseline, int axes);
Loops loops(isa::avx2, int axes);
Loops loops(isa::avx512, int axes);

}  // namespace fastcore::grid_sample
