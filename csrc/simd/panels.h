// Products of small matrices that lie in the cache, and the copies that put them there.
#pragma once

#include "convolution_vec.h"
#include "transpose.h"

namespace fastcore {
namespace {

constexpr int kPanel = 2 * kLanes;  // the columns that a product keeps in registers

FASTCORE_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
FASTCORE_INLINE int64_t vectors_in(int64_t count) { return (count + kLanes - 1) / kLanes; }

// A matrix whose columns are grouped in panels.
struct Panels {
  float* data;
  int64_t pitch, panel_pitch = kPanel;  // by default, it is plain rows

  // Each panel's rows follow each other, in the order in which a product reads them.
  static Panels packed(float* data, int64_t rows) { return {data, kPanel, rows * kPanel}; }

  FASTCORE_INLINE float* at(int64_t row, int64_t vector = 0) const {
    return data + row * pitch + (vector >> 1) * panel_pitch + (vector & 1) * kLanes;
  }
  Panels from(int64_t row, int64_t vector = 0) const { return {at(row, vector), pitch, panel_pitch}; }
};

// Stands for a table of evenly spaced offsets.
struct Every {
  int64_t step;
  int64_t operator[](int64_t i) const { return i * step; }
};

template <class Offsets>
FASTCORE_INLINE bool is_run(Offsets offsets, int64_t first, int count) {
  int64_t gaps = 0;
  for (int i = 1; i < count; ++i) gaps |= offsets[first + i] - offsets[first] - i;
  return !gaps;
}
FASTCORE_INLINE bool is_run(Every offsets, int64_t, int) { return offsets.step == 1; }

// The quads at every fourth offset.
FASTCORE_INLINE Vec gather_quads(const float* from, const int64_t* offsets) {
#if defined(__AVX512F__)
  Vec v{};
  for (int k = 0; k < 4; ++k) v = _mm512_mask_broadcast_f32x4(v, 15 << 4 * k, load<Quad>(from + offsets[4 * k]));
  return v;
#else
  return load_quads(from + offsets[0], offsets[kLanes - 4] - offsets[0]);
#endif
}

// Copies from[rows[i] + columns[j]] to row i and column j. The last column is repeated to the end of its vector.
template <class Offsets>
void pack(Panels to, const float* from, Offsets rows, int64_t height, Offsets columns, int64_t width) {
  constexpr int kBand = 16, kWidth = 256;  // a transposing copy uses whole cache lines within a band of rows
  for (int64_t left = 0; left < width; left += kWidth) {
    const int vectors = vectors_in(least(kWidth, width - left));
    int64_t offsets[kWidth];
    bool is_whole[kWidth / kLanes];
    for (int j = 0; j < vectors * kLanes; ++j) offsets[j] = columns[least(left + j, width - 1)];
    for (int v = 0; v < vectors; ++v) is_whole[v] = is_run(offsets, v * kLanes, kLanes);
    bool are_all_whole = true;
    for (int v = 0; v < vectors; ++v) are_all_whole &= is_whole[v];
    // Rows that lie far apart come from memory, and may compete for one set of the cache. So few are read at a time.
    const int64_t copied = are_all_whole ? height / 4 * 4 : 0;
    for (int64_t top = 0; top < copied; top += 4)
      for (int v = 0; v < vectors; ++v) {
        const float* const first = from + offsets[v * kLanes];
        float* const out = to.at(top, left / kLanes + v);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          __builtin_prefetch(first + rows[least(top + i + 4, height - 1)]);
          store(out + i * to.pitch, load<Vec>(first + rows[top + i]));
        }
      }
    for (int64_t top = copied; top < height; top += kBand) {
      const int64_t end = least(top + kBand, height);
      bool is_quad[kBand / 4];
      for (int i = 0; i < kBand; i += 4) is_quad[i / 4] = top + i + 4 <= end && is_run(rows, top + i, 4);
      for (int v = 0; v < vectors; ++v) {
        const int64_t* const lanes = offsets + v * kLanes;
        float* out = to.at(top, left / kLanes + v);
        if (is_whole[v]) {
          const float* const first = from + lanes[0];
          for (int64_t i = top; i < end; ++i, out += to.pitch) store(out, load<Vec>(first + rows[i]));
          continue;
        }
        int64_t i = top;
        for (; i < end && is_quad[(i - top) / 4]; i += 4, out += 4 * to.pitch) {
          Vec quads[4];
          for (int k = 0; k < 4; ++k) quads[k] = gather_quads(from + rows[i], lanes + k);
          transpose_quads(quads);
          for (int k = 0; k < 4; ++k) store(out + k * to.pitch, quads[k]);
        }
        for (; i < end; ++i, out += to.pitch)
          for (int j = 0; j < kLanes; ++j) out[j] = from[rows[i] + lanes[j]];
      }
    }
  }
}

// out = left * right, or out += that. Each sum is taken in order, so its bits do not depend on the other sizes.
struct SmallProduct {
  const float* left;
  int64_t left_step;  // between the terms of a sum
  Panels right, out;
  int64_t rows, vectors, terms;
  bool adds;
};

template <int kLeftPitch, int kRows, int kVectors>
FASTCORE_INLINE void multiply_in_registers(const SmallProduct& product, int64_t row, int64_t vector) {
  Vec sums[kRows][kVectors] = {};
  const float *left = product.left + row * kLeftPitch, *right = product.right.at(0, vector);
  const int64_t left_step = kLeftPitch == 1 ? product.left_step : 1, right_step = product.right.pitch;
#pragma GCC unroll 2
  for (int64_t terms = product.terms; terms > 0; --terms, left += left_step, right += right_step) {
    Vec factors[kVectors];
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j) factors[j] = in_register(load<Vec>(right + j * kLanes));
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      const Vec value = splat(left[i * kLeftPitch]);
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) add_product(sums[i][j], value, factors[j]);
    }
  }
  float* out = product.out.at(row, vector);
  const int64_t pitch = product.out.pitch;
  const bool adds = product.adds;
#pragma GCC unroll 12
  for (int i = 0; i < kRows; ++i, out += pitch)
#pragma GCC unroll 2
    for (int j = 0; j < kVectors; ++j)
      store(out + j * kLanes, adds ? sums[i][j] + load<Vec>(out + j * kLanes) : sums[i][j]);
}

// The rows from `row` on, kRows at a time and then fewer, for the vectors from `first` to `end`.
template <int kLeftPitch, int kRows, int kVectors>
void multiply_strips(const SmallProduct& product, int64_t row, int64_t first, int64_t end) {
  // Two strips of four rows keep more sums in flight than one of six and one of two.
  for (; row + kRows <= product.rows && !(kRows == 6 && product.rows - row == 8); row += kRows)
    for (int64_t vector = first; vector < end; vector += kVectors)
      multiply_in_registers<kLeftPitch, kRows, kVectors>(product, row, vector);
  if constexpr (kRows > 1)
    if (row < product.rows)
      multiply_strips<kLeftPitch, kRows % 3 ? kRows / 2 : kRows / 3 * 2, kVectors>(product, row, first, end);
}

// The left factor's pitch is a constant, which spares a register for each row. Unless it is 1, `left_step` must be.
template <int kLeftPitch>
void multiply(const SmallProduct& product) {
  const int64_t paired = product.vectors & ~1;
  if (paired) multiply_strips<kLeftPitch, kSums / 2, 2>(product, 0, 0, paired);
  if (paired < product.vectors) multiply_strips<kLeftPitch, 12, 1>(product, 0, paired, product.vectors);
}

}  // namespace
}  // namespace fastcore
