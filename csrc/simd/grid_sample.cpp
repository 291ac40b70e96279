// Linear grid sampling and its gradients, a vector of points at a time.
//
// A point's cell is moved to lie inside the image, and a corner that the point should not read gets a weight of zero.
// So no read needs a mask. That is wrong for infinities and NaN, which the loops report.
#include "../grid_sample.h"

#include "lanes.h"

namespace fastcore::grid_sample {
namespace {

// Each point's position along one axis, in voxels. The rest of the last vector is zero.
//
// The gradient jumps at each voxel, and a displacement that starts near zero sits on that jump. So positions are
// computed in the steps of MONAI and torch, which puts each in the same cell as theirs.
void locate(const Block& b, int axis, float* __restrict to) {
  const float* const from = b.grid.data + axis * b.grid.axis_stride + b.first * b.grid.stride;
  const int size = b.sizes[axis], count = b.count;
  store(to + (count - 1) / kLanes * kLanes, Vec{});
  if (b.grid.stride == 1)
    __builtin_memcpy(to, from, count * sizeof(float));
  else
    for (int i = 0; i < count; ++i) to[i] = from[i * b.grid.stride];
  if (b.is_displacement) {
    int inner = 1;
    for (int later = axis + 1; later < b.axes; ++later) inner *= b.sizes[later];
    // The voxel's index counts up along a row of the last axis, and is constant for `inner` points on any other.
    const int period = inner == 1 ? size : inner, step = inner == 1;
    for (int i = 0; i < count;) {
      const int at = int(b.first) + i, index = at / inner % size, left = period - at % period;
      const int run = left < count - i ? left : count - i;
      for (int j = 0; j < run; ++j) to[i + j] += float(index + step * j);
      i += run;
    }
  }
  for (int i = 0; i < count; i += kLanes) {
    Vec x = load<Vec>(to + i);
    if (b.is_displacement) x = x * 2.f / float(size - 1) - 1.f;
    x += 1.f;
    store(to + i, b.aligns_corners ? x * 0.5f * float(size - 1) : (in_register(x * float(size)) - 1.f) * 0.5f);
  }
}

// Along one axis: the first of a cell's two voxels, their weights, and the weights' derivatives.
struct Taps {
  Ints first;
  Vec weights[2], slopes[2];

  Taps() = default;
  FASTCORE_INLINE Taps(Vec x, int size, bool clamps) {
    const Vec last = splat(float(size - 1));
    const Vec slope = clamps ? only((x > 0.f) & (x < last), splat(1.f)) : splat(1.f);
    x = clamps ? min(max(x, Vec{}), last) : min(max(x, splat(-2.f)), last + 2.f);  // NaN becomes the lower bound
    const Vec whole = __builtin_convertvector(__builtin_convertvector(x, Ints), Vec);
    const Vec floor = whole - only(whole > x, splat(1.f)), start = min(max(floor, Vec{}), last - 1.f);
    const Vec low = floor + 1.f - x, high = x - floor;
    const Ints is_before = floor == -1.f, is_inside = floor == start, is_after = floor == last;
    first = __builtin_convertvector(start, Ints);
    weights[0] = only(is_inside, low) + only(is_before, high), weights[1] = only(is_inside, high) + only(is_after, low);
    slopes[0] = only(is_before, slope) - only(is_inside, slope);
    slopes[1] = only(is_inside, slope) - only(is_after, slope);
  }
};

// Reads the two neighbours at each offset with one load, which is faster than two gathers.
FASTCORE_INLINE void read_pairs(const float* from, const int32_t* offsets, Vec& left, Vec& right) {
  Register<double>::type a{}, b{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) {
    const int lane = i / 2 * 4 + i % 2;  // so that the shuffles stay within 128 bits
    a[i] = load<double>(from + offsets[lane]), b[i] = load<double>(from + offsets[lane + 2]);
  }
  Ints even{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) even[i] = i / 4 * 4 + i % 2 * 2 + (i & 2 ? kLanes : 0);
#ifdef __clang__
  for (int i = 0; i < kLanes; ++i) {
    const Vec both = (Vec)(i & 2 ? b : a);
    left[i] = both[even[i] % kLanes], right[i] = both[even[i] % kLanes + 1];
  }
#else
  left = __builtin_shuffle((Vec)a, (Vec)b, even), right = __builtin_shuffle((Vec)a, (Vec)b, even + 1);
#endif
}

// The cells of a vector of points. The lowest bit of a corner's number is its side along the last axis.
template <int kAxes>
struct Cells {
  static constexpr int kCorners = 1 << kAxes;
  Taps taps[kAxes];
  int32_t offsets[kLanes];
  int64_t rows[kCorners / 2];  // from a cell's first corner to each pair of corners

  FASTCORE_INLINE Cells(const Block& b, const float (*positions)[kBlock], int i) {
    Ints offset{};
#pragma GCC unroll 3
    for (int axis = 0; axis < kAxes; ++axis) {
      taps[axis] = Taps(load<Vec>(positions[axis] + i), b.sizes[axis], b.clamps);
      offset = offset * b.sizes[axis] + taps[axis].first;
    }
    store(offsets, offset);
    for (int row = 0; row < kCorners / 2; ++row) rows[row] = (row / 2 * b.sizes[1] + row % 2) * b.sizes[kAxes - 1];
  }

  FASTCORE_INLINE void read(const float* channel, Vec* corners) const {
#pragma GCC unroll 4
    for (int row = 0; row < kCorners / 2; ++row)
      read_pairs(channel + rows[row], offsets, corners[2 * row], corners[2 * row + 1]);
  }

  // The interpolated value, or its derivative along an axis.
  template <int kAxis = 0>
  FASTCORE_INLINE Vec blend(const Vec* corners, int derived = -1) const {
    if constexpr (kAxis == kAxes) {
      return *corners;
    } else {
      const Vec* const factors = kAxis == derived ? taps[kAxis].slopes : taps[kAxis].weights;
      return factors[0] * blend<kAxis + 1>(corners, derived) +
             factors[1] * blend<kAxis + 1>(corners + (kCorners >> (kAxis + 1)), derived);
    }
  }
};

// Calls body(a vector's first point, how to read and write it, its cells). False if a position is not finite.
template <int kAxes, class F>
FASTCORE_INLINE bool for_each_vector(const Block& b, F body) {
  alignas(64) float positions[kAxes][kBlock];
  for (int axis = 0; axis < kAxes; ++axis) locate(b, axis, positions[axis]);
  Vec zero{};
  along_row(b.count, [&](int64_t i, auto vector) __attribute__((always_inline)) {
    for (int axis = 0; axis < kAxes; ++axis) zero += load<Vec>(positions[axis] + i) * 0.f;
    body(b.first + i, vector, Cells<kAxes>(b, positions, int(i)));
  });
  return !any(zero != 0.f);
}

FASTCORE_INLINE int lanes_at(const Block& b, int64_t at) {
  return b.points - at < kLanes ? int(b.points - at) : kLanes;
}

template <int kAxes>
bool sample(const Block& block, float* output) {
  const Block b = block;  // a copy, which no store can alias
  Vec zero{};
  const auto body = [&](int64_t at, auto vector, const Cells<kAxes>& cells) __attribute__((always_inline)) {
    for (int64_t c = 0; c < b.channels; ++c) {
      Vec corners[1 << kAxes];
      cells.read(b.image + c * b.voxels, corners);
      const Vec value = cells.blend(corners);
      zero += value * 0.f, vector.write(output + c * b.points + at, value);
    }
  };
  return for_each_vector<kAxes>(b, body) && !any(zero != 0.f);
}

template <int kAxes>
bool grid_gradient(const Block& block, const float* upstream, Coordinates of_grid, Planes* read) {
  const Block b = block;
  Vec zero{};
  Ints low = Ints{} + b.sizes[0], high{};
  const auto body = [&](int64_t at, auto vector, const Cells<kAxes>& cells) __attribute__((always_inline)) {
    const Ints plane = cells.taps[0].first;
    low = plane < low ? plane : low, high = plane > high ? plane : high;
    Vec sums[1 << kAxes] = {}, corners[1 << kAxes];
    for (int64_t c = 0; c < b.channels; ++c) {
      const Vec factor = vector.read(upstream + c * b.points + at);
      zero += factor * 0.f;
      if (!of_grid.data) continue;
      cells.read(b.image + c * b.voxels, corners);
#pragma GCC unroll 8
      for (int corner = 0; corner < 1 << kAxes; ++corner) sums[corner] += factor * corners[corner];
    }
    if (!of_grid.data) return;
#pragma GCC unroll 3
    for (int axis = 0; axis < kAxes; ++axis) {
      const float scale = b.is_displacement ? 1.f : float(b.sizes[axis] - b.aligns_corners) / 2;
      const Vec gradient = cells.blend(sums, axis) * scale;
      float* const to = of_grid.data + axis * of_grid.axis_stride + at * of_grid.stride;
      if (of_grid.stride == 1)
        vector.write(to, gradient);
      else
        for (int lane = 0; lane < lanes_at(b, at); ++lane) to[lane * of_grid.stride] = gradient[lane];
    }
  };
  for_each_vector<kAxes>(b, body);
  *read = {b.sizes[0], 0};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (low[lane] < read->first) read->first = low[lane];
    if (high[lane] + 2 > read->end) read->end = high[lane] + 2;
  }
  return !any(zero != 0.f);
}

template <int kAxes>
void add_image_gradient(const Block& block, const float* upstream, float* of_image, Planes owned) {
  const Block b = block;
  constexpr int kInPlane = 1 << (kAxes - 1);
  const auto body = [&](int64_t at, auto vector, const Cells<kAxes>& cells) __attribute__((always_inline)) {
    for (int side = 0; side < 2; ++side) {
      const Ints plane = cells.taps[0].first + side;
      const Ints is_owned = (plane >= owned.first) & (plane < owned.end) & first_lanes(lanes_at(b, at));
      if (!any(is_owned)) continue;
      const bool is_all_owned = !any(~is_owned);
      Vec weights[kInPlane];
      for (int corner = 0; corner < kInPlane; ++corner) {
        weights[corner] = cells.taps[0].weights[side] * cells.taps[kAxes - 1].weights[corner % 2];
        if constexpr (kAxes == 3) weights[corner] *= cells.taps[1].weights[corner / 2];
      }
      for (int64_t c = 0; c < b.channels; ++c) {
        const Vec factor = vector.read(upstream + c * b.points + at);
        float* const sums = of_image + c * b.voxels + cells.rows[side * kInPlane / 2];
        // Corner by corner, so that no addition waits for that of the point before it.
        for (int corner = 0; corner < kInPlane; ++corner) {
          float* const to = sums + cells.rows[corner / 2] + corner % 2;
          alignas(64) float terms[kLanes];
          store(terms, factor * weights[corner]);
          asm("" : "+m"(terms));  // or one branch might fuse the product with its addition, and round otherwise
          if (is_all_owned) {
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane) to[cells.offsets[lane]] += terms[lane];
          } else {
            for (int lane = 0; lane < kLanes; ++lane)
              if (is_owned[lane]) to[cells.offsets[lane]] += terms[lane];
          }
        }
      }
    }
  };
  for_each_vector<kAxes>(b, body);
}

}  // namespace

Loops loops(isa::FASTCORE_ISA, int axes) {
  if (axes == 2) return {sample<2>, grid_gradient<2>, add_image_gradient<2>};
  return {sample<3>, grid_gradient<3>, add_image_gradient<3>};
}

}  // namespace fastcore::grid_sample
