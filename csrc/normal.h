// What the driver of NumPy's legacy normal deviates and its vector loops share.
#pragma once

#include <cstdint>

#include "isa.h"
#include "twister.h"

namespace fastcore {

// A point within the unit circle. Marsaglia's polar method makes two deviates from it.
struct Point {
  double x, y;
};

// Keeps the compiler from fusing the product that gave this value into a later sum, which NumPy does not do.
static inline double rounded(double value) {
#if defined(__SSE2__)
  asm("" : "+x"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

static inline double squared_radius(Point p) { return rounded(p.x * p.x) + rounded(p.y * p.y); }

// What a point's coordinates are multiplied by, with the same operations as NumPy's legacy_gauss.
static inline double polar_factor(Point p) {
  const double r2 = squared_radius(p);
  return __builtin_sqrt(-2.0 * __builtin_log(r2) / r2);
}

static inline float scaled_deviate(double deviate, double mean, double deviation) {
  return mean + rounded(deviation * deviate);
}

struct NormalLoops {
  // Draws the next n points, and not a word more.
  void (*draw_points)(Twister& twister, Point* points, int64_t n);
  // Writes two deviates for each point, that of y first.
  void (*write_deviates)(const Point* points, int64_t n, double mean, double deviation, float* out);
};

NormalLoops normal_loops(isa::baseline);
NormalLoops normal_loops(isa::avx2);
NormalLoops normal_loops(isa::avx512);

}  // namespace fastcore
