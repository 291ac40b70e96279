// A SIMD vector of boxes, and the IoU and GIoU of two such vectors.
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

  // Loads from arrays that lie `pitch` apart: one per coordinate of the low corner, then the high corner, then the
  // area.
  template <class T>
  static FASTCORE_INLINE Box load_vector(const T* planes, int64_t pitch) {
    Box b;
    for (int k = 0; k < D; ++k) b.low[k] = load<V>(planes + k * pitch), b.high[k] = load<V>(planes + (D + k) * pitch);
    b.area = load<V>(planes + 2 * D * pitch);
    return b;
  }

  // Puts the first box of such arrays in every lane.
  template <class T>
  static FASTCORE_INLINE Box broadcast(const T* planes, int64_t pitch) {
    Box b;
    for (int k = 0; k < D; ++k) b.low[k] = planes[k * pitch] - V{}, b.high[k] = planes[(D + k) * pitch] - V{};
    b.area = planes[2 * D * pitch] - V{};
    return b;
  }
};

// The product of all sides but one.
template <class V, int D>
FASTCORE_INLINE V product_without(const V (&sides)[D], int without) {
  return D == 2 ? sides[1 - without] : sides[(without + 1) % D] * sides[(without + 2) % D];
}

// Keeps a product from being fused into the sum that follows.
template <class V>
FASTCORE_INLINE V prevent_fma(V x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
  return x;
}

// The operations are in MONAI's order, so that they round as MONAI's do and a threshold gives the same verdict.
template <class V, int D>
struct Pair {
  V signed_inner[D], inner[D], outer[D], intersection, union_area, enclosing_area;

  FASTCORE_INLINE Pair(const Box<V, D>& a, const Box<V, D>& b) {
    for (int k = 0; k < D; ++k) {
      signed_inner[k] = smaller(a.high[k], b.high[k]) - larger(a.low[k], b.low[k]);
      inner[k] = larger(signed_inner[k], V{});
      outer[k] = larger(a.high[k], b.high[k]) - smaller(a.low[k], b.low[k]);
    }
    intersection = prevent_fma(product_without(inner, D - 1) * inner[D - 1]),
    enclosing_area = product_without(outer, D - 1) * outer[D - 1];
    union_area = a.area + b.area - intersection;
  }

  FASTCORE_INLINE V iou() const { return intersection / (union_area + kOverlapEpsilon); }
  FASTCORE_INLINE V giou() const {
    const V enclosing = prevent_fma(enclosing_area);
    return iou() - (enclosing - union_area) / (enclosing + kOverlapEpsilon);
  }
};

}  // namespace
}  // namespace fastcore
