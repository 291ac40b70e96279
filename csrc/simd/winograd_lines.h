// Winograd's transforms along one axis. They leave out a factor for each point, which the products apply.
#pragma once

#include "../convolution/winograd.h"
#include "vec.h"

namespace fastcore::winograd {
namespace {

// The inputs under a tile, to the points: row p holds the polynomial that is zero at every other point.
template <int, int kPoints>
struct Interpolate {
  static constexpr int kFrom = kPoints, kTo = kPoints;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    constexpr float kNear2 = kNear * kNear, kFar2 = kFar * kFar;
    if constexpr (kPoints == 6) {
      const Vec near_even = x[4] - kFar2 * x[2], near_odd = x[3] - kFar2 * x[1];
      const Vec far_even = x[4] - kNear2 * x[2], far_odd = x[3] - kNear2 * x[1];
      y[0] = near_even - kNear2 * (x[2] - kFar2 * x[0]), y[5] = (x[5] - kFar2 * x[3]) - kNear2 * near_odd;
      y[1] = near_even + kNear * near_odd, y[2] = near_even - kNear * near_odd;
      y[3] = far_even + kFar * far_odd, y[4] = far_even - kFar * far_odd;
    } else if constexpr (kPoints == 4) {
      y[0] = x[2] - x[0], y[1] = x[2] + x[1], y[2] = x[2] - x[1], y[3] = x[3] - x[1];
    } else {
      y[0] = x[0];
    }
  }
};

constexpr float point_of(int points, int pair) { return points == 4 ? 1.f : pair ? kFar : kNear; }

// The values at the points of a polynomial whose coefficients are a kernel's taps, or a tile of the output's gradient.
template <int kTerms, int kPoints>
struct Evaluate {
  static constexpr int kFrom = kTerms, kTo = kPoints;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0], y[kPoints - 1] = x[kTerms - 1];
    if constexpr (kPoints > 1)
#pragma GCC unroll 2
      for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
        const float point = point_of(kPoints, pair), square = point * point;
        Vec even = x[0], odd = x[1];
        if constexpr (kTerms == 5) even += square * (x[2] + square * x[4]);
        if constexpr (kTerms == 3 || kTerms == 4) even += square * x[2];
        if constexpr (kTerms > 3) odd += square * x[3];
        y[2 * pair + 1] = even + point * odd, y[2 * pair + 2] = even - point * odd;
      }
  }
};

// The transpose of `Evaluate`, which gives a tile of outputs, or the taps' gradient.
template <int kTerms, int kPoints>
struct Combine {
  static constexpr int kFrom = kPoints, kTo = kTerms;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0];
    if constexpr (kPoints > 1) y[kTerms - 1] = x[kPoints - 1];
#pragma GCC unroll 2
    for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
      const Vec sides[] = {x[2 * pair + 1] + x[2 * pair + 2], x[2 * pair + 1] - x[2 * pair + 2]};
      float power = 1;
#pragma GCC unroll 5
      for (int i = 0; i < kTerms; ++i, power *= point_of(kPoints, pair))
        y[i] = pair || i == 0 || i == kTerms - 1 ? y[i] + power * sides[i % 2] : power * sides[i % 2];
    }
  }
};

// `count` stretches of `vectors` vectors each. A line's elements lie `pitch` apart, and the stretches `step` apart.
template <class Float>
struct Lines {
  Float* data;
  int64_t pitch, step;
};

// `from` and `to` may be the same memory.
template <class Transform>
struct TransformLines {
  static void run(Lines<const float> from, Lines<float> to, int count, int vectors) {
    for (; count > 0; --count, from.data += from.step, to.data += to.step) {
      const float* source = from.data;
      float* target = to.data;
      for (int left = vectors; left > 0; --left, source += kLanes, target += kLanes) {
        Vec x[Transform::kFrom], y[Transform::kTo];
#pragma GCC unroll 6
        for (int i = 0; i < Transform::kFrom; ++i) x[i] = load<Vec>(source + i * from.pitch);
        Transform::apply(x, y);
#pragma GCC unroll 6
        for (int i = 0; i < Transform::kTo; ++i) store(target + i * to.pitch, y[i]);
      }
    }
  }
};

// The loop's instance for one size of transform.
template <template <class> class Loop, template <int, int> class Kind>
auto with_transform(int terms, int points) {
  if (points == 1) return Loop<Kind<1, 1>>::run;
  if (points == 4) return terms == 2 ? Loop<Kind<2, 4>>::run : Loop<Kind<3, 4>>::run;
  if (terms < 4) return terms == 2 ? Loop<Kind<2, 6>>::run : Loop<Kind<3, 6>>::run;
  return terms == 4 ? Loop<Kind<4, 6>>::run : Loop<Kind<5, 6>>::run;
}

using LineTransform = void (*)(Lines<const float>, Lines<float>, int count, int vectors);

template <template <int, int> class Kind>
LineTransform line_transform(int terms, int points) {
  return with_transform<TransformLines, Kind>(terms, points);
}

}  // namespace
}  // namespace fastcore::winograd
