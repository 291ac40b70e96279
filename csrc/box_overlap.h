// The types shared by csrc/box_overlap.cpp and its SIMD loops. fastcore/_ops/box_overlap/reference.py has the maths.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

enum class Measure { iou, giou, area };
enum BoxError { kInverted = 1, kNotFinite = 2 };

constexpr float kOverlapEpsilon = 1.1920928955078125e-7f;  // MONAI adds it to each denominator
constexpr int64_t kOverlapChunk = 512;                     // boxes that a loop holds at a time

// A matrix of floats or doubles. Strides are in elements.
struct Matrix {
  char* data;
  int64_t rows, row_stride, stride;
};

struct OverlapTask {
  Matrix first, second;  // boxes by their corners. `first` has at most kOverlapChunk
  Matrix values;         // a row for each of `first`, and a column for each of `second` unless paired
  char* gradient;        // if set, receives the gradient of `first` in contiguous rows; `values` is then grad_output
  Measure measure;
  int axes;
  bool paired, doubles;
};

// Returns the BoxError flags of the boxes that it read.
using OverlapLoop = int (*)(const OverlapTask&);

OverlapLoop overlap_loop(isa::baseline);
OverlapLoop overlap_loop(isa::avx2);
OverlapLoop overlap_loop(isa::avx512);

}  // namespace fastcore
