// A vector of boxes, and the measures of two.
#pragma once

#include "../box_overlap.h"
#include "vec.h"

namespace fastcore {
namespace {

template <class V>
FASTCORE_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
FASTCORE_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}
FASTCORE_INLINE Vec larger(Vec a, Vec b) { return max(a, b); }
FASTCORE_INLINE Vec smaller(Vec a, Vec b) { return min(a, b); }

template <class V, int D>
struct Box {
  V low[D], high[D], area;

  // From planes that lie `pitch` apart: the low corner, the high corner and the area.
  template <class T>
  static FASTCORE_INLINE Box each(const T* planes, int64_t pitch) {
    Box b;
    for (int k = 0; k < D; ++k) b.low[k] = load<V>(planes + k * pitch), b.high[k] = load<V>(planes + (D + k) * pitch);
    b.area = load<V>(planes + 2 * D * pitch);
    return b;
  }

  // The first box of such planes in every lane.
  template <class T>
  static FASTCORE_INLINE Box one(const T* planes, int64_t pitch) {
    Box b;
    for (int k = 0; k < D; ++k) b.low[k] = planes[k * pitch] - V{}, b.high[k] = planes[(D + k) * pitch] - V{};
    b.area = planes[2 * D * pitch] - V{};
    return b;
  }
};

// The product of all sides but one.
template <class V, int D>
FASTCORE_INLINE V face(const V (&sides)[D], int without) {
  return D == 2 ? sides[1 - without] : sides[(without + 1) % D] * sides[(without + 2) % D];
}

// Keeps a product from being fused into the sum that follows.
template <class V>
FASTCORE_INLINE V rounded(V x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}

// The operations come in MONAI's order, so that a threshold falls as it does there.
template <class V, int D>
struct Pair {
  V gap[D], inner[D], outer[D], shared, joined, hull;

  FASTCORE_INLINE Pair(const Box<V, D>& a, const Box<V, D>& b) {
    for (int k = 0; k < D; ++k) {
      gap[k] = smaller(a.high[k], b.high[k]) - larger(a.low[k], b.low[k]);
      inner[k] = larger(gap[k], V{});
      outer[k] = larger(a.high[k], b.high[k]) - smaller(a.low[k], b.low[k]);
    }
    shared = rounded(face(inner, D - 1) * inner[D - 1]), hull = face(outer, D - 1) * outer[D - 1];
    joined = a.area + b.area - shared;
  }

  FASTCORE_INLINE V iou() const { return shared / (joined + kOverlapEpsilon); }
  FASTCORE_INLINE V giou() const {
    const V around = rounded(hull);
    return iou() - (around - joined) / (around + kOverlapEpsilon);
  }
};

}  // namespace
}  // namespace fastcore
