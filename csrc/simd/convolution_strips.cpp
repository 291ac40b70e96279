// The transforms and the product of Winograd's F(2, 3), along depth and height.
#include "../convolution/strips.h"
#include "convolution_vec.h"
#include "transpose.h"

namespace fastcore {
namespace {

// Each transform along one axis. With * for the elementwise product, two outputs are
// Output(Input(four inputs) * Weights(three taps)), and the taps' gradient is Gradient(Input(...) * Upstream(...)).
struct Input {
  static constexpr int kFrom = 4, kTo = 4;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0] - x[2], y[1] = x[1] + x[2], y[2] = x[2] - x[1], y[3] = x[3] - x[1];
  }
};
struct Weights {
  static constexpr int kFrom = 3, kTo = 4;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0], y[1] = (x[0] + x[2] + x[1]) * 0.5f, y[2] = (x[0] + x[2] - x[1]) * 0.5f, y[3] = x[2];
  }
};
struct Output {
  static constexpr int kFrom = 4, kTo = 2;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) { y[0] = x[0] + x[2] + x[1], y[1] = x[3] - x[2] + x[1]; }
};
struct Upstream {
  static constexpr int kFrom = 2, kTo = 4;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = x[0], y[1] = x[0] + x[1], y[2] = x[0] - x[1], y[3] = x[1];
  }
};
struct Gradient {
  static constexpr int kFrom = 4, kTo = 3;
  static FASTCORE_INLINE void apply(const Vec* x, Vec* y) {
    y[0] = (x[1] + x[2]) * 0.5f + x[0], y[1] = (x[1] - x[2]) * 0.5f, y[2] = (x[1] + x[2]) * 0.5f + x[3];
  }
};

// Transforms get(i) into put(i, value), along the height and perhaps the depth. i counts in (depth, height) order.
template <class Along, bool kDeep, class Get, class Put>
FASTCORE_INLINE void transform(Get get, Put put) {
  constexpr int kFrom = Along::kFrom, kTo = Along::kTo;
  Vec planes[kFrom][kTo], x[kFrom], y[kTo];
#pragma GCC unroll 4
  for (int d = 0; d < (kDeep ? kFrom : 1); ++d) {
#pragma GCC unroll 4
    for (int h = 0; h < kFrom; ++h) x[h] = get(d * kFrom + h);
    Along::apply(x, planes[d]);
  }
#pragma GCC unroll 4
  for (int h = 0; h < kTo; ++h)
    if constexpr (kDeep) {
#pragma GCC unroll 4
      for (int d = 0; d < kFrom; ++d) x[d] = planes[d][h];
      Along::apply(x, y);
#pragma GCC unroll 4
      for (int d = 0; d < kTo; ++d) put(d * kTo + h, y[d]);
    } else {
      put(h, planes[0][h]);
    }
}

// Reads a strip's rows a vector at a time, with zeros outside the image.
template <int kRows>
struct RowReader {
  const float* rows[kRows];
  Ints masks[2][kRows];  // for whole vectors, and for the last
  int last;

  explicit RowReader(const StripRows& strip) : last((strip.length - 1) / kLanes * kLanes) {
    const float* inside = nullptr;
    for (int i = 0; i < kRows; ++i) inside = strip.rows[i] ? strip.rows[i] : inside;
    for (int i = 0; i < kRows; ++i) {
      rows[i] = strip.rows[i] ? strip.rows[i] : inside;
      masks[0][i] = first_lanes(strip.rows[i] ? kLanes : 0);
      masks[1][i] = masks[0][i] & first_lanes(strip.length - last);
    }
  }

  FASTCORE_INLINE Vec read(int row, int64_t channel_offset, int w) const {
    return load_where(masks[w == last][row], rows[row] + (channel_offset + w));
  }
};

template <bool kDeep>
void transform_input(const StripRows& strip, const Points& given) {
  const RowReader<kDeep ? 16 : 4> reader(strip);
  const Points points = given;
  for (int c = 0; c < strip.channels; ++c) {
    const int64_t offset = c * strip.channel_pitch;
    for (int w = 0; w <= reader.last; w += kLanes) {
      float* const to = points.data + c * points.channel_pitch + w;
      transform<Input, kDeep>([&](int i) { return reader.read(i, offset, w); },
                              [&](int i, Vec x) { store(to + i * points.point_pitch, x); });
    }
  }
}

template <bool kDeep>
void transform_weights(const float* taps, float* points, int64_t point_pitch) {
  for (int w = 0; w < 3; ++w)
    transform<Weights, kDeep>([&](int i) { return load<Vec>(taps + (i * 3 + w) * kLanes); },
                              [&](int i, Vec x) { store(points + i * point_pitch + w * kLanes, x); });
}

template <int kVectors, int kColumns>
void multiply_block(const RowProduct& product, const int32_t* starts, const float* weights, float* to) {
  const int64_t pitch = product.pitch;
  const float* image[kVectors];
  Vec sums[kVectors][kColumns];
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) image[i] = product.image + starts[i];
#pragma GCC unroll 24
  for (int k = 0; k < kVectors * kColumns; ++k) sums[k / kColumns][k % kColumns] = Vec{};
  Prefetch prefetch = *product.prefetch;
  for (int c = product.inputs; c > 0; --c, weights += 3 * kLanes) {
    fetch_one(prefetch);
#pragma GCC unroll 3
    for (int tap = 0; tap < 3; ++tap) {
      Vec row[kVectors];
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) row[i] = in_register(load<Vec>(image[i] + tap));
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        const Vec weight = in_register(splat(weights[tap * kLanes + j]));
#pragma GCC unroll 4
        for (int i = 0; i < kVectors; ++i) sums[i][j] += row[i] * weight;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) image[i] += pitch;
  }
  product.prefetch->next = prefetch.next;
  const bool is_first = product.is_first;
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) {
    float* const first = to + starts[i];
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j)
      store(first + j * pitch, is_first ? sums[i][j] : sums[i][j] + load<Vec>(first + j * pitch));
  }
}

template <int kVectors, int kColumns = kSums / 3>
FASTCORE_INLINE void multiply_columns(int columns, const RowProduct& product, const int32_t* starts,
                                      const float* weights, float* to) {
  if (columns == kColumns) return multiply_block<kVectors, kColumns>(product, starts, weights, to);
  if constexpr (kColumns > 1) multiply_columns<kVectors, kColumns - 1>(columns, product, starts, weights, to);
}

// A vector of weights is split evenly between two blocks, if one cannot hold it.
template <int kVectors>
void multiply_vectors(const RowProduct& product, const int32_t* starts) {
  for (int k = 0, columns; k < product.outputs; k += columns) {
    const int end = k / kLanes * kLanes + kLanes, left = (end < product.outputs ? end : product.outputs) - k;
    columns = left > kSums / 3 ? (left + 1) / 2 : left;
    multiply_columns<kVectors>(columns, product, starts,
                               product.weights + k / kLanes * product.weights_pitch + k % kLanes,
                               product.sums + k * product.pitch);
  }
}

void multiply(const RowProduct& product) {
  const int32_t* starts = product.starts;
  int left = product.count;
  for (; left > 4 || left == 3; left -= 3, starts += 3) multiply_vectors<3>(product, starts);
  for (; left > 1; left -= 2, starts += 2) multiply_vectors<2>(product, starts);
  if (left) multiply_vectors<1>(product, starts);
}

// x - x is zero unless x is infinite or NaN.
FASTCORE_INLINE Ints is_not_finite(Vec x) { return x - x != 0.f; }

template <bool kDeep>
bool restore_output(const Points& given, const float* bias, const StripRows& strip) {
  const Points points = given;
  float* const rows[] = {strip.rows[0], strip.rows[1], kDeep ? strip.rows[2] : nullptr,
                         kDeep ? strip.rows[3] : nullptr};
  const int length = strip.length;
  Ints spoilt{};
  for (int c = 0; c < strip.channels; ++c) {
    const Vec shift = splat(bias ? bias[c] : 0.f);
    for (int next = 0; next < length; next += kLanes) {
      const int w = next + kLanes <= length || !next ? next : length - kLanes;  // the last vector overlaps
      const float* const from = points.data + c * points.channel_pitch + w;
      const int64_t offset = c * strip.channel_pitch + w;
      transform<Output, kDeep>([&](int i) { return load<Vec>(from + i * points.point_pitch); },
                               [&](int i, Vec x) {
                                 if (!rows[i]) return;
                                 x += shift, spoilt |= is_not_finite(x);
                                 length >= kLanes ? store(rows[i] + offset, x)
                                                  : store_first(rows[i] + offset, x, length);
                               });
    }
  }
  return !any(spoilt & first_lanes(length));
}

template <bool kDeep>
void transform_upstream(const StripRows& strip, float* scratch, float* points, int64_t point_pitch) {
  constexpr int kRows = kDeep ? 4 : 2, kWidth = kLanes;
  const RowReader<kRows> reader(strip);
  const int64_t row_pitch = (reader.last + kLanes) * kWidth, channel_pitch = strip.channel_pitch;
  const int channels = strip.channels;
  for (int c = 0; c < kWidth; c += 4)
    for (int row = 0; row < kRows; ++row)
      for (int w = 0; w <= reader.last; w += kLanes) {
        Vec v[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) v[k] = c + k < channels ? reader.read(row, (c + k) * channel_pitch, w) : Vec{};
        transpose_quads(v);
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) store_quads(scratch + row * row_pitch + (w + k) * kWidth + c, 4 * kWidth, v[k]);
      }
  for (int at = 0, end = strip.length * kWidth; at < end; at += kLanes)
    transform<Upstream, kDeep>([&](int i) { return load<Vec>(scratch + i * row_pitch + at); },
                               [&](int i, Vec x) { store(points + i * point_pitch + at, x); });
}

template <bool kDeep>
bool restore_gradient(const float* points, int64_t point_pitch, int inputs, float* taps) {
  constexpr int kRow = 3 * kLanes;
  Ints spoilt{};
  for (int c = 0; c < inputs; ++c, points += kRow, taps += (kDeep ? 9 : 3) * kRow)
    for (int at = 0; at < kRow; at += kLanes)
      transform<Gradient, kDeep>([&](int i) { return load<Vec>(points + i * point_pitch + at); },
                                 [&](int i, Vec x) { store(taps + i * kRow + at, x), spoilt |= is_not_finite(x); });
  return !any(spoilt);
}

template <bool kDeep>
constexpr StripLoops kLoops{transform_input<kDeep>, transform_weights<kDeep>,  multiply,
                            restore_output<kDeep>,  transform_upstream<kDeep>, restore_gradient<kDeep>};

}  // namespace

const StripLoops* strip_loops(isa::FASTCORE_ISA, bool is_deep) { return is_deep ? &kLoops<true> : &kLoops<false>; }

}  // namespace fastcore
