// What the convolutions' drivers and their vector loops share. fastcore/_ops/convolution/ defines the op.
#pragma once

#include <cstdint>

#include "../isa.h"

namespace fastcore {

// Cache lines that will be needed soon. The products fetch one every few dozen cycles, which hides the wait for memory.
struct Prefetch {
  const float* const* next;
  const float* const* end;
};

// A matrix product whose left factor is looked up in a padded copy of the image, which spares an im2col:
//   sums[targets[i] + j * sums_pitch] += image[starts[i] + offsets[step]] * factors[step * ... + j * ...]
// over all steps, for each i below `count` and each of a few columns j. Every sum is a vector.
struct Product {
  const float* image;
  const int32_t *starts, *targets;
  int count;
  const int32_t* offsets;
  int steps;
  const float* factors;
  int64_t factors_pitch;  // between columns, for `row_dots` only
  float* sums;
  int64_t sums_pitch;
  Prefetch* prefetch;
  bool is_first;  // the sums are set, and not added to
  int lanes;      // for `row_dots` only: the lanes from this one on lie beyond the row, and add nothing
};

// A box in one channel of a batch, along (sample, depth, height, width). It may reach outside the batch.
struct ChannelBox {
  int64_t start[4], size[4];
  int64_t limit[4], stride[4];  // the batch's
};

constexpr int kMostColumns = 8, kMostDotColumns = 4;

struct ConvolutionLoops {
  int lanes;
  int most_columns;  // that the registers hold

  // A voxel of the image times one, two or (if `most_columns` is 8) four vectors of channels. The factors are
  // (step, channel). Indexed by vectors / 2.
  void (*across_channels[3])(const Product&);
  // A voxel of the image times the vectors at its offset and the two before. The factors are (offset, lanes).
  void (*three_taps)(const Product&);
  // A vector of the image's row times a weight per column. The factors are (step, column). Indexed by columns - 1.
  void (*along_rows[kMostColumns])(const Product&);
  // A vector of the image's row times a vector per column. The factors are (column, step, lanes).
  void (*row_dots[kMostDotColumns])(const Product&);

  // Copies a box to `dense`, with zeros outside the batch, which ends at `end`. May write a vector too many.
  void (*read_box)(const float* channel, const float* end, const ChannelBox&, float* dense);
  // Copies `dense` plus a bias to the part of the box that lies inside the batch.
  void (*write_box)(const float* dense, float bias, const ChannelBox&, float* channel);

  // These four round `count` up to whole vectors.
  void (*deinterleave)(const float* mixed, int64_t count, float* even, float* odd);
  void (*interleave)(const float* even, const float* odd, int64_t count, float* mixed);
  void (*to_planar)(float* channels_last, int channels, int count, float* planar, int64_t pitch);
  void (*to_channels_last)(float* planar, int64_t pitch, int channels, int count, float* channels_last);

  // packed[slots[i] * width + j] = weights[j * pitch + i], for i below `count`; zero from j = `columns` to `width`.
  void (*pack_weights)(const float* weights, int64_t pitch, int count, const int32_t* slots, int columns, int width,
                       float* packed);

  double (*total)(const float* values, int64_t count);
};

const ConvolutionLoops* convolution_loops(isa::baseline);
const ConvolutionLoops* convolution_loops(isa::avx2);
const ConvolutionLoops* convolution_loops(isa::avx512);

}  // namespace fastcore
