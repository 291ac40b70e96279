// Weighs one channel of a window's plane, adds it to the sums, and divides those that it finishes.
#include "../blend.h"

#include "tile.h"

namespace fastcore {
namespace {

// MONAI rounds the product before it adds. Hiding the product's origin keeps the compiler from fusing the two.
template <class V>
FASTCORE_INLINE V rounded(V product) {
#if defined(__SSE2__)
  asm("" : "+x"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// Sets sums[i] to term(i) plus what it held, or plus zero if it is new, which turns -0 into 0 as MONAI's sum does.
template <bool is_new, class Term>
FASTCORE_INLINE void add(float* sums, int64_t from, int64_t to, Term term) {
  int64_t i = from;
  for (; i + kLanes <= to; i += kLanes) store(sums + i, (is_new ? Vec{} : load<Vec>(sums + i)) + term(Vec{}, i));
  for (; i < to; ++i) sums[i] = (is_new ? 0.f : sums[i]) + term(0.f, i);
}

template <class Term>
FASTCORE_INLINE void add_row(float* sums, int64_t from, int64_t to, int64_t first_new, Term term) {
  const int64_t split = first_new < from ? from : first_new < to ? first_new : to;
  add<false>(sums, from, split, term);
  add<true>(sums, split, to, term);
}

// MONAI weighs a prediction in place, so the product has the prediction's precision.
void weigh(Dtype dtype, const char* prediction, int64_t stride, const float* weights, int n, float* products) {
  decode(dtype, prediction, stride, n, products);
  for (int i = 0; i < n; ++i) products[i] *= weights[i];
  if (dtype == Dtype::f32) return;
  alignas(64) char narrow[2 * kTile];
  const int whole_vectors = (n + kLanes - 1) / kLanes * kLanes;
  encode(dtype, products, whole_vectors, narrow, 1);
  decode(dtype, narrow, 1, whole_vectors, products);
}

void blend(const WindowPlane& window, int64_t channel) {
  const WindowPlane plane = window;  // a copy, which no store to the sums can alias
  const int64_t item = kItemSize[static_cast<int>(plane.dtype)];
  for (int64_t row = 0; row < plane.rows; ++row) {
    const char* prediction = plane.prediction + (channel * plane.channel_stride + row * plane.row_stride) * item;
    const float* weights = plane.weights + row * plane.columns;
    float* sums = plane.sums + channel * plane.sums_channel_stride + row * plane.sums_row_stride;
    const int64_t first_new = row < plane.first_new_row ? plane.columns : plane.first_new_column;
    if (plane.dtype == Dtype::f32 && plane.column_stride == 1) {
      add_row(sums, 0, plane.columns, first_new, [=](auto type, int64_t i) {
        return rounded(load<decltype(type)>(prediction + i * sizeof(float)) * load<decltype(type)>(weights + i));
      });
    } else {
      alignas(64) float products[kTile];
      for (int64_t start = 0; start < plane.columns; start += kTile) {
        const int n = plane.columns - start < kTile ? plane.columns - start : kTile;
        weigh(plane.dtype, prediction + start * plane.column_stride * item, plane.column_stride, weights + start, n,
              products);
        add_row(sums, start, start + n, first_new,
                [&](auto type, int64_t i) { return load<decltype(type)>(products + (i - start)); });
      }
    }
    if (row < plane.finished_rows) {
      const float* __restrict totals = plane.total_weights + row * plane.finished_columns;
      for (int64_t i = 0; i < plane.finished_columns; ++i) sums[i] /= totals[i];
    }
  }
}

void blend_halves(const Run& sums, const Run& prediction, const Run& weights, int64_t columns) {
  for_each_tile(columns, kTile, [&](int64_t start, int n) {
    Tile sum_tile(sums, start, n), prediction_tile(prediction, start, n), weight_tile(weights, start, n);
    float* sum = sum_tile.read();
    const float *value = prediction_tile.read(), *weight = weight_tile.read();
    for (int i = 0; i < n; i += kLanes)
      store(sum + i, load<Vec>(sum + i) + rounded(load<Vec>(value + i) * load<Vec>(weight + i)));
    sum_tile.write();
  });
}

}  // namespace

BlendLoop blend_loop(isa::FASTCORE_ISA) { return blend; }
HalfBlendLoop half_blend_loop(isa::FASTCORE_ISA) { return blend_halves; }

}  // namespace fastcore
