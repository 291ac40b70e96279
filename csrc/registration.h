// What the registration losses' driver and vector loops share. fastcore/_ops/registration.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore::registration {

// Of one channel. A 2D image has one row in each plane.
struct Shape {
  int64_t planes, rows, width;
  bool is_2d;
};

struct Correlation {
  Shape shape;
  const float *moving, *fixed;
  const double* taps;
  int64_t radius;
  double volume, smooth_nr, smooth_dr;
  double* slopes;  // of each window's score, by the three sums that `moving` enters: (sum, voxel). May be null

  // The doubles of one plane with the zeros around it. Two rows share the zeros between them.
  constexpr __attribute__((always_inline)) int64_t pitch() const { return shape.width + radius; }
  constexpr __attribute__((always_inline)) int64_t margin() const {
    return (shape.is_2d ? 0 : radius * pitch()) + radius;
  }
  constexpr __attribute__((always_inline)) int64_t padded() const { return shape.rows * pitch() + 2 * margin(); }
};
constexpr int kPaddedPlanes = 6;  // that a thread needs, zeroed before their first use

constexpr int kTaps = 4;
struct Tap {
  float plane, row, column, factor;  // its offset from the voxel. A factor of 0 marks an unused tap
};

struct Roughness {
  Shape shape;
  int64_t margin, stencils;
  const Tap* taps;       // (stencil, kTaps)
  const float* weights;  // of each stencil's squares
  const float* field;
  float* gradient;  // may be null
};

struct Loops {
  double (*correlate)(const Correlation&, int64_t plane, double* memory);
  // For this one, the taps are reversed.
  void (*correlation_gradient)(const Correlation&, int64_t plane, double* memory, double scale, float* gradient);
  double (*roughness)(const Roughness&, int64_t first_plane, int64_t end_plane, float* row);
};

Loops loops(isa::baseline);
Loops loops(isa::avx2);
Loops loops(isa::avx512);

}  // namespace fastcore::registration
