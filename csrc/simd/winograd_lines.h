// Winograd's transforms, along one axis and in a plane. They leave out a factor for each point, which the products
// apply.
#pragma once

#include "../convolution/winograd.h"
#include "vec.h"

namespace fastcore::winograd {
namespace {

// A transform's `apply` takes `kFrom` vectors to `kTo`. The next tile reads the last `kShared` of them too.
template <int kInputs, int kOutputs, int kCarried = 0>
struct Sizes {
  static constexpr int kFrom = kInputs, kTo = kOutputs, kShared = kCarried;
};

constexpr int first_of(int points, int pair) { return 2 * pair + (points % 2 == 0); }  // after zero, if that is a point

// The inputs under a tile, to the points: row p holds the polynomial that is zero at every other point.
template <int kTile, int kPoints>
struct Interpolate : Sizes<kPoints, kPoints, kPoints - kTile> {
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    constexpr float kNear = kPairs[6][0], kFar = kPairs[6][1], kNear2 = kNear * kNear, kFar2 = kFar * kFar;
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
#pragma GCC unroll 3
      for (int pair = 0; pair < kPoints / 2; ++pair) {
        Vec v[kPoints];  // the compiler shares what the pairs have in common, and drops what is unused
#pragma GCC unroll 7
        for (int i = 0; i < kPoints; ++i) v[i] = x[i];
#pragma GCC unroll 3
        for (int other = kPoints / 2 - 1; other >= 0; --other)
#pragma GCC unroll 7
          for (int i = 0; i + 2 < kPoints; ++i)
            if (other != pair) v[i] = v[i + 2] - kPairs[kPoints][other] * kPairs[kPoints][other] * v[i];
        const float point = kPairs[kPoints][pair];
        y[2 * pair] = v[1] + point * v[0], y[2 * pair + 1] = v[1] - point * v[0];
        if (!pair) y[kPoints - 1] = v[2] - point * point * v[0];
      }
    }
  }
};

// The values at the points of a polynomial whose coefficients are a kernel's taps, or a tile of the output's gradient.
template <int kTerms, int kPoints>
struct Evaluate : Sizes<kTerms, kPoints> {
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0], y[kPoints - 1] = x[kTerms - 1];
    if constexpr (kPoints > 1)
#pragma GCC unroll 3
      for (int pair = 0; pair < (kPoints - 1) / 2; ++pair) {
        const float point = kPairs[kPoints][pair], square = point * point;
        Vec even = x[0], odd = x[1];
        if constexpr (kTerms == 5) even += square * (x[2] + square * x[4]);
        if constexpr (kTerms == 3 || kTerms == 4) even += square * x[2];
        if constexpr (kTerms > 3) odd += square * x[3];
        y[first_of(kPoints, pair)] = even + point * odd, y[first_of(kPoints, pair) + 1] = even - point * odd;
      }
  }
};

// The transpose of `Evaluate`, which gives a tile of outputs, or the taps' gradient.
template <int kTerms, int kPoints>
struct Combine : Sizes<kPoints, kTerms> {
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0];
    if constexpr (kPoints > 1) y[kTerms - 1] = x[kPoints - 1];
#pragma GCC unroll 3
    for (int pair = 0; pair < (kPoints - 1) / 2; ++pair) {
      const int first = first_of(kPoints, pair);
      const Vec sides[] = {x[first] + x[first + 1], x[first] - x[first + 1]};
      float power = 1;
#pragma GCC unroll 5
      for (int i = 0; i < kTerms; ++i, power *= kPairs[kPoints][pair])
        y[i] = pair || (i == 0 && first) || i == kTerms - 1 ? y[i] + power * sides[i % 2] : power * sides[i % 2];
    }
  }
};

// What each tensor takes along an axis.
template <int kTaps, int kTile>
struct Unstrided {
  static constexpr int kPoints = kTile + kTaps - 1;
  using Input = Interpolate<kTile, kPoints>;
  using Upstream = Evaluate<kTile, kPoints>;
  using Output = Combine<kTile, kPoints>;
  using Weights = Evaluate<kTaps, kPoints>;
  using Gradient = Combine<kTaps, kPoints>;
};

// A stride of 2, with three taps.
struct Halving {
  struct Input : Sizes<5, 5, 1> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] - x[2], y[1] = x[2], y[2] = x[4] - x[2], y[3] = x[1], y[4] = x[3];
    }
  };
  struct Upstream : Sizes<2, 5> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = y[3] = x[0], y[1] = x[0] + x[1], y[2] = y[4] = x[1];
    }
  };
  struct Output : Sizes<5, 2> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) { y[0] = x[0] + x[1] + x[3], y[1] = x[1] + x[2] + x[4]; }
  };
  struct Weights : Sizes<3, 5> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0], y[1] = x[0] + x[2], y[2] = x[2], y[3] = y[4] = x[1];
    }
  };
  struct Gradient : Sizes<5, 3> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] + x[1], y[1] = x[3] + x[4], y[2] = x[1] + x[2];
    }
  };
};

// The same, transposed. Its weight's gradient is that of the plain layer, with the images swapped.
struct Doubling : Halving {
  struct Input : Sizes<3, 5, 1> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] - x[1], y[1] = y[4] = x[1], y[2] = x[2] - x[1], y[3] = x[0];
    }
  };
  struct Output : Sizes<5, 4> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[3], y[1] = x[0] + x[1], y[2] = x[4], y[3] = x[1] + x[2];
    }
  };
};

// With four taps, the even ones are F(2, 2) and so are the odd ones.
struct HalvingByFour {
  struct Input : Sizes<6, 6, 2> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] - x[2], y[1] = x[2], y[2] = x[4] - x[2], y[3] = x[1] - x[3], y[4] = x[3], y[5] = x[5] - x[3];
    }
  };
  struct Upstream : Sizes<2, 6> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = y[3] = x[0], y[1] = y[4] = x[0] + x[1], y[2] = y[5] = x[1];
    }
  };
  struct Output : Sizes<6, 2> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = (x[1] + x[4]) + (x[0] + x[3]), y[1] = (x[1] + x[4]) + (x[2] + x[5]);
    }
  };
  struct Weights : Sizes<4, 6> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0], y[1] = x[0] + x[2], y[2] = x[2], y[3] = x[1], y[4] = x[1] + x[3], y[5] = x[3];
    }
  };
  struct Gradient : Sizes<6, 4> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] + x[1], y[1] = x[3] + x[4], y[2] = x[1] + x[2], y[3] = x[4] + x[5];
    }
  };
};

struct DoublingByFour : HalvingByFour {
  struct Input : Sizes<4, 6, 2> {
    static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
      y[0] = x[0] - x[1], y[1] = x[1], y[2] = x[2] - x[1], y[3] = x[1] - x[2], y[4] = x[2], y[5] = x[3] - x[2];
    }
  };
  using Output = Gradient;
};

template <class Method>
using OfInput = typename Method::Input;
template <class Method>
using OfUpstream = typename Method::Upstream;
template <class Method>
using OfOutput = typename Method::Output;
template <class Method>
using OfWeights = typename Method::Weights;
template <class Method>
using OfGradient = typename Method::Gradient;

// These call body(transform). The first is for an axis whose method is free of the others'.
template <template <class> class Kind, class F>
auto along_any(const Axis& axis, F body) {
  if (axis.taps == 1) return body(Kind<Unstrided<1, 1>>{});
  if (axis.taps == 5) return body(Kind<Unstrided<5, 2>>{});
  return axis.tile == 2 ? body(Kind<Unstrided<3, 2>>{}) : body(Kind<Unstrided<3, 4>>{});
}

// For a stride of 2, or a tile of three or five. The height and the width then share their method.
template <template <class> class Kind, class F>
auto along_both(const Axis& axis, F body) {
  if (axis.tile == 5) return body(Kind<Unstrided<3, 5>>{});
  if (axis.tile == 3) return axis.taps == 4 ? body(Kind<Unstrided<4, 3>>{}) : body(Kind<Unstrided<3, 3>>{});
  if (axis.taps == 4) return axis.step > axis.tile ? body(Kind<HalvingByFour>{}) : body(Kind<DoublingByFour>{});
  return axis.step > axis.tile ? body(Kind<Halving>{}) : body(Kind<Doubling>{});
}

bool is_free(const Axis& axis) { return axis.step == axis.tile && axis.tile != 3 && axis.tile != 5; }

template <template <class> class Kind, class F>
auto along(const Axis& axis, F body) {
  return is_free(axis) ? along_any<Kind>(axis, body) : along_both<Kind>(axis, body);
}

// Left to itself, GCC keeps dozens of addresses on the stack.
template <class Float>
FASTCORE_INLINE void advance(Float*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// Transforms one line of vectors.
template <class Transform>
FASTCORE_INLINE void transform_line(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  Vec x[Transform::kFrom], y[Transform::kTo];
#pragma GCC unroll 7
  for (int i = 0; i < Transform::kFrom; ++i) x[i] = load<Vec>(from + i * from_pitch);
  Transform::apply(x, y);
#pragma GCC unroll 7
  for (int i = 0; i < Transform::kTo; ++i) store(to + i * to_pitch, y[i]);
}

// Small grids of vectors: the distances between their rows, between their columns, and from one to the next.
struct Grids {
  float* data;
  int64_t row, column, step;
};

template <class Height, class Width>
void transform_grids(Grids from, Grids to, int count) {
  Vec columns[Width::kFrom][Height::kTo];
  const auto read = [&](int column) __attribute__((always_inline)) {
    Vec x[Height::kFrom];
    const float* source = from.data + column * from.column;
#pragma GCC unroll 7
    for (int i = 0; i < Height::kFrom; ++i) x[i] = load<Vec>(source), advance(source, from.row);
    Height::apply(x, columns[column]);
  };
#pragma GCC unroll 4
  for (int j = 0; j < Width::kShared; ++j) read(j);
  for (; count > 0; --count, from.data += from.step) {
#pragma GCC unroll 7
    for (int j = Width::kShared; j < Width::kFrom; ++j) read(j);
    float* row = to.data;
#pragma GCC unroll 7
    for (int i = 0; i < Height::kTo; ++i, advance(row, to.row)) {
      Vec x[Width::kFrom], y[Width::kTo];
#pragma GCC unroll 7
      for (int j = 0; j < Width::kFrom; ++j) x[j] = columns[j][i];
      Width::apply(x, y);
#pragma GCC unroll 7
      for (int j = 0; j < Width::kTo; ++j) store(row + j * to.column, y[j]);
#pragma GCC unroll 4
      for (int j = 0; j < Width::kShared; ++j) columns[j][i] = x[Width::kFrom - Width::kShared + j];
    }
    to.data += to.step;
  }
}

// Along the height and the width.
using PlaneTransform = void(Grids from, Grids to, int count);

template <template <class> class Kind>
PlaneTransform* in_plane(const Axes& axes) {
  if (!is_free(axes[1]))
    return along_both<Kind>(axes[1], [](auto both) { return &transform_grids<decltype(both), decltype(both)>; });
  return along_any<Kind>(axes[1], [&](auto height) {
    return along_any<Kind>(axes[2], [](auto width) { return &transform_grids<decltype(height), decltype(width)>; });
  });
}

}  // namespace
}  // namespace fastcore::winograd
