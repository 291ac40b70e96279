// Local cross-correlation a plane at a time, and a field's roughness a row at a time.
//
// The correlation is in doubles: a window's variance is the difference of two large sums, and in floats a flat region
// would give only their rounding.
#include "../registration.h"

#include "lanes.h"

namespace fastcore::registration {
namespace {

using Doubles = Register<double>::type;
constexpr int kDoubles = kLanes / 2;
typedef float HalfVec __attribute__((vector_size(kDoubles * sizeof(float))));

FASTCORE_INLINE double widened(const float* from, double) { return *from; }
FASTCORE_INLINE Doubles widened(const float* from, Doubles) {
  Doubles wide{};
#pragma GCC unroll 8
  for (int i = 0; i < kDoubles; ++i) wide[i] = from[i];
  return wide;
}
FASTCORE_INLINE void narrow(float* to, double x) { *to = float(x); }
FASTCORE_INLINE void narrow(float* to, Doubles x) { store(to, __builtin_convertvector(x, HalfVec)); }
FASTCORE_INLINE void add_to(Doubles& total, double x) { total[0] += x; }
FASTCORE_INLINE void add_to(Doubles& total, Doubles x) { total += x; }

// Calls body(offset in a plane, offset in a padded one, zero) for each vector of a plane, and each voxel left over.
template <class F>
FASTCORE_INLINE void across_plane(const Correlation& c, F body) {
  for (int64_t row = 0; row < c.shape.rows; ++row) {
    const int64_t at = row * c.shape.width, padded = c.margin() + row * c.pitch();
    int64_t i = 0;
    for (; i + kDoubles <= c.shape.width; i += kDoubles) body(at + i, padded + i, Doubles{});
    for (; i < c.shape.width; ++i) body(at + i, padded + i, 0.0);
  }
}

void filter(const double* taps, int64_t radius, int64_t stride, const double* from, double* to, int64_t length) {
  constexpr int kAtOnce = 8;
  int64_t i = 0;
  for (; i + kAtOnce * kDoubles <= length; i += kAtOnce * kDoubles) {
    Doubles sums[kAtOnce] = {};
    for (int64_t k = -radius; k <= radius; ++k)
#pragma GCC unroll 8
      for (int j = 0; j < kAtOnce; ++j)
        sums[j] += taps[radius + k] * load<Doubles>(from + i + k * stride + j * kDoubles);
#pragma GCC unroll 8
    for (int j = 0; j < kAtOnce; ++j) store(to + i + j * kDoubles, sums[j]);
  }
  for (; i < length; ++i) {
    double total = 0;
    for (int64_t k = -radius; k <= radius; ++k) total += taps[radius + k] * from[i + k * stride];
    to[i] = total;
  }
}

// Fills the first kFields padded planes with the windows' sums. add(sums, tap, voxel) adds one voxel's terms.
template <int kFields, class F>
FASTCORE_INLINE void sum_windows(const Correlation& c, int64_t plane, double* memory, F add) {
  const int64_t size = c.shape.rows * c.shape.width, first = plane < c.radius ? 0 : plane - c.radius;
  const int64_t last = plane + c.radius < c.shape.planes ? plane + c.radius : c.shape.planes - 1;
  across_plane(c, [&](int64_t at, int64_t padded, auto zero) __attribute__((always_inline)) {
    decltype(zero) sums[kFields] = {};
    for (int64_t z = first; z <= last; ++z) add(sums, c.taps[z - plane + c.radius], z * size + at);
#pragma GCC unroll 5
    for (int field = 0; field < kFields; ++field) store(memory + field * c.padded() + padded, sums[field]);
  });
  const double one = 1;
  double* const between = memory + (kPaddedPlanes - 1) * c.padded() + c.margin();
  for (int field = 0; field < kFields; ++field) {
    double* const sums = memory + field * c.padded() + c.margin();
    const int64_t length = c.shape.rows * c.pitch();
    filter(c.shape.is_2d ? &one : c.taps, c.shape.is_2d ? 0 : c.radius, c.pitch(), sums, between, length);
    filter(c.taps, c.radius, 1, between, sums, length);
    for (int64_t row = 0; row < c.shape.rows; ++row)
      __builtin_memset(sums + row * c.pitch() + c.shape.width, 0, c.radius * sizeof(double));
  }
}

double correlate(const Correlation& given, int64_t plane, double* memory) {
  const Correlation c = given;  // a copy, which no store can alias
  sum_windows<5>(c, plane, memory, [&](auto* sums, double tap, int64_t at) __attribute__((always_inline)) {
    const auto p = widened(c.moving + at, *sums), t = widened(c.fixed + at, *sums), tap_p = tap * p, tap_t = tap * t;
    sums[0] += tap_p, sums[1] += tap_t, sums[2] += tap_p * p, sums[3] += tap_t * t, sums[4] += tap_p * t;
  });
  const int64_t size = c.shape.rows * c.shape.width, voxels = c.shape.planes * size;
  const double per_volume = 1 / c.volume;
  Doubles scores{};
  across_plane(c, [&](int64_t at, int64_t padded, auto zero) __attribute__((always_inline)) {
    using V = decltype(zero);
    const auto window = [&](int field) { return load<V>(memory + field * c.padded() + padded); };
    const V p = window(0), t = window(1), p_mean = p * per_volume, t_mean = t * per_volume, least = zero + c.smooth_dr;
    const V cross = window(4) - p_mean * t, p_spread = window(2) - p_mean * p, t_spread = window(3) - t_mean * t;
    const V p_variance = p_spread < least ? least : p_spread, t_variance = t_spread < least ? least : t_spread;
    const V inverse = 1.0 / (p_variance * t_variance), score = (cross * cross + c.smooth_nr) * inverse;
    add_to(scores, score);
    if (!c.slopes) return;
    const V by_cross = 2.0 * cross * inverse, by_square = p_spread < least ? zero : -2.0 * score * inverse * t_variance;
    double* const to = c.slopes + plane * size + at;
    store(to, -by_cross * t_mean - by_square * p_mean), store(to + voxels, by_cross), store(to + 2 * voxels, by_square);
  });
  double total = 0;
  for (int i = 0; i < kDoubles; ++i) total += scores[i];
  return total;
}

void correlation_gradient(const Correlation& given, int64_t plane, double* memory, double scale, float* gradient) {
  const Correlation c = given;
  const int64_t size = c.shape.rows * c.shape.width, voxels = c.shape.planes * size;
  sum_windows<3>(c, plane, memory, [&](auto* sums, double tap, int64_t at) __attribute__((always_inline)) {
#pragma GCC unroll 3
    for (int field = 0; field < 3; ++field) sums[field] += tap * load<decltype(+*sums)>(c.slopes + field * voxels + at);
  });
  across_plane(c, [&](int64_t at, int64_t padded, auto zero) __attribute__((always_inline)) {
    const auto window = [&](int field) { return load<decltype(zero)>(memory + field * c.padded() + padded); };
    const auto p = widened(c.moving + plane * size + at, zero), t = widened(c.fixed + plane * size + at, zero);
    narrow(gradient + plane * size + at, scale * (window(0) + t * window(1) + p * window(2)));
  });
}

// Gives the sum and the gradient of these planes alone, for which it also applies the stencils in the planes next to
// them.
double roughness(const Roughness& r, int64_t first, int64_t end, float* row) {
  const Shape shape = r.shape;
  const int64_t size = shape.rows * shape.width, length = shape.width - 2 * r.margin;
  const int64_t row_margin = shape.is_2d ? 0 : r.margin, reach = r.gradient ? r.margin : 0;
  if (r.gradient) __builtin_memset(r.gradient + first * size, 0, (end - first) * size * sizeof(float));
  double total = 0;
  for (int64_t z = first - reach; z < end + reach; ++z) {
    if (z < r.margin || z >= shape.planes - r.margin) continue;
    for (int64_t y = row_margin; y < shape.rows - row_margin; ++y) {
      Vec weighted{};
      for (int64_t stencil = 0; stencil < r.stencils; ++stencil) {
        const Tap* const taps = r.taps + stencil * kTaps;
        int64_t starts[kTaps];
        float factors[kTaps];
        for (int k = 0; k < kTaps; ++k) {
          const int64_t plane = z + int(taps[k].plane), line = y + int(taps[k].row);
          starts[k] = plane * size + line * shape.width + r.margin + int(taps[k].column), factors[k] = taps[k].factor;
        }
        Vec squares{};
        along_row(length, [&, field = r.field](int64_t i, auto vector) {
          Vec difference{};
#pragma GCC unroll 4
          for (int k = 0; k < kTaps; ++k)
            if (factors[k]) difference += factors[k] * vector.read(field + starts[k] + i);
          squares += difference * difference, store(row + i, difference);
        });
        weighted += r.weights[stencil] * squares;
        for (int k = 0; k < kTaps && r.gradient; ++k) {
          if (!factors[k] || starts[k] < first * size || starts[k] >= end * size) continue;
          float* const to = r.gradient + starts[k];
          const float factor = 2 * r.weights[stencil] * factors[k];
          along_row(length, [&](int64_t i, auto vector) {
            vector.write(to + i, vector.read(to + i) + factor * load<Vec>(row + i));
          });
        }
      }
      if (z >= first && z < end) total += sum(weighted);
    }
  }
  return total;
}

}  // namespace

Loops loops(isa::FASTCORE_ISA) { return {correlate, correlation_gradient, roughness}; }

}  // namespace fastcore::registration
