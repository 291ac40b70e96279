// What the overlap driver and its vector loops share. fastcore/_ops/box_overlap/reference.py defines the maths.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

enum class Measure { iou, giou, area };
enum BoxFault { kInverted = 1, kNotFinite = 2 };

constexpr float kOverlapEpsilon = 1.1920928955078125e-7f;  // MONAI adds it to each denominator
constexpr int64_t kOverlapChunk = 512;                     // boxes that a loop holds at a time, one plane per number

// A matrix of floats or doubles. Strides are in elements.
struct Matrix {
  char* data;
  int64_t rows, row_stride, stride;
};

struct Overlap {
  Matrix first, second;  // boxes by their corners. `first` has at most kOverlapChunk
  Matrix values;         // a row for each of `first`, and a column for each of `second` unless paired
  char* gradient;        // if set, `values` is the incoming gradient, and this gets that of `first`, in dense rows
  Measure measure;
  int axes;
  bool paired, doubles;
};

// Returns the BoxFaults that it met.
using OverlapLoop = int (*)(const Overlap&);

OverlapLoop overlap_loop(isa::baseline);
OverlapLoop overlap_loop(isa::avx2);
OverlapLoop overlap_loop(isa::avx512);

}  // namespace fastcore
