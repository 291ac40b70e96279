// A slab is what one task of a Dice loss or metric works on: a range of voxels of a prediction and of its labels.
#pragma once

#include "dtype.h"

namespace fastcore {

// How to read labels. fastcore/_ops/labels.py defines it.
struct LabelRule {
  bool indices;
  bool ignoring;
  int64_t ignore_index;
};

// One channel of one sample or all of them, over `length` voxels.
struct Slab {
  Rows values, labels;
  LabelRule rule;
  int64_t classes, length;
  int width;       // voxels per tile, at most
  float* scratch;  // 64-byte aligned, with kScratchBlocks blocks of (classes + 1) * (width + kRowGap) floats
};

constexpr int kScratchBlocks = 10;
constexpr int kRowGap = 16;  // a cache line, so that the rows of a block fall into different cache sets

}  // namespace fastcore
