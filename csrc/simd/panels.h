// Products of small matrices that lie in the cache, and the copies that put them there.
#pragma once

#include "lanes.h"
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
FASTCORE_INLINE bool is_run(Offsets offsets, int64_t first) {
  int64_t gaps = 0;
  for (int i = 1; i < kLanes; ++i) gaps |= offsets[first + i] - offsets[first] - i;
  return !gaps;
}
FASTCORE_INLINE bool is_run(Every offsets, int64_t) { return offsets.step == 1; }

// The vectors along a row whose floats may lie anywhere. Each is one span of memory, or several.
class Scattered {
 public:
  static constexpr int kMostFloats = 256;
  int vectors = 0;

  template <class Offsets>
  Scattered(Offsets offsets, int64_t first, int64_t count) {
    int spans = 0;
    for (int64_t at = first; at < first + count; at += kLanes, ++vectors) {
      const int lanes = least(kLanes, first + count - at);
      starts_[vectors] = spans;
      if ((is_whole_[vectors] = lanes == kLanes && is_run(offsets, at)))
        spans_[spans++] = {offsets[at], 0, kLanes};
      else
        for (int begin = 0, end = 1; begin < lanes; ++end)
          if (end == lanes || offsets[at + end] != offsets[at + end - 1] + 1)
            spans_[spans++] = {offsets[at + begin] - begin, begin, end}, begin = end;
    }
    starts_[vectors] = spans;
  }

  FASTCORE_INLINE bool is_whole(int vector) const { return is_whole_[vector]; }
  FASTCORE_INLINE int64_t offset(int vector) const { return spans_[starts_[vector]].offset; }

  // The same vector of several rows, with zeros beyond their end.
  template <int kRows, class Rows>
  FASTCORE_INLINE void read(int vector, Rows row, Vec (&v)[kRows]) const {
    if (is_whole(vector)) {
      const int64_t at = offset(vector);
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) v[i] = load<Vec>(row(i) + at);
      return;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) v[i] = Vec{};
    for (int k = starts_[vector]; k < starts_[vector + 1]; ++k)
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) v[i] = spans_[k].read(row(i), v[i]);
  }

  template <class Rows, class Values>
  FASTCORE_INLINE void write(int vector, int rows, Rows row, Values value) const {
    for (int k = starts_[vector]; k < starts_[vector + 1]; ++k) {
      const Span span = spans_[k];
      for (int i = 0; i < rows; ++i) span.write(row(i), value(i));
    }
  }

 private:
  Span spans_[kMostFloats];
  int starts_[kMostFloats / kLanes + 1];
  bool is_whole_[kMostFloats / kLanes];
};

// Whether a matrix's memory runs down its columns, rather than along its rows.
template <class Offsets>
FASTCORE_INLINE bool runs_down(Offsets rows, int64_t height, Offsets columns, int64_t width) {
  const auto step = [](Offsets offsets, int64_t count) {
    const int64_t first = count > 1 ? offsets[1] - offsets[0] : 1 << 30;
    return uint64_t(count > 2 && offsets[2] - offsets[1] == 1 ? 1 : first);  // it may start at the end of a run
  };
  return step(rows, height) < step(columns, width);
}

// Rows that lie far apart come from memory, and may compete for one set of the cache. So few are read at a time.
template <int kRows, class Offsets>
FASTCORE_INLINE void copy_rows(Panels to, const float* from, Offsets rows, int64_t top, const Scattered& columns) {
  const float* starts[kRows];
  for (int i = 0; i < kRows; ++i) starts[i] = from + rows[top + i];
  for (int vector = 0; vector < columns.vectors; ++vector) {
    Vec v[kRows];
    columns.read(vector, [&](int i) { return starts[i]; }, v);
    float* const out = to.at(top, vector);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) store(out + i * to.pitch, v[i]);
  }
}

// Copies from[rows[i] + columns[j]] to row i and column j. The rest of the last vector is zero, or repeats a column.
template <class Offsets>
void pack(Panels to, const float* from, Offsets rows, int64_t height, Offsets columns, int64_t width) {
  constexpr int kMost = Scattered::kMostFloats;
  if (!runs_down(rows, height, columns, width)) {
    for (int64_t left = 0, top; left < width; left += kMost) {
      const Scattered row(columns, left, least(kMost, width - left));
      for (top = 0; top + 4 <= height; top += 4) copy_rows<4>(to.from(0, left / kLanes), from, rows, top, row);
      for (; top < height; ++top) copy_rows<1>(to.from(0, left / kLanes), from, rows, top, row);
    }
    return;
  }
  for (int64_t top = 0; top < height; top += kMost) {
    const Scattered column(rows, top, least(kMost, height - top));
    for (int64_t left = 0; left < width; left += kLanes) {
      const float* starts[kLanes];
      for (int j = 0; j < kLanes; ++j) starts[j] = from + columns[least(left + j, width - 1)];
      float* out = to.at(top, left / kLanes);
      for (int vector = 0; vector < column.vectors; ++vector) {
        Vec v[kLanes];
        column.read(vector, [&](int j) { return starts[j]; }, v);
        transpose_square(v);
        const int64_t count = height - top - vector * kLanes;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i, out += to.pitch)
          if (i < count) store(out, v[i]);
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

// How a product gets on with memory. This one leaves its result where it is, and fetches nothing.
struct InCache {
  template <class F>
  FASTCORE_INLINE void fetch(int64_t&, F) const {}
  template <int kRows, int kVectors>
  FASTCORE_INLINE bool write(const Sums<kRows, kVectors>&, int64_t, int64_t) const {
    return false;
  }
  FASTCORE_INLINE void written(Panels, int, int, int64_t, int64_t) const {}
};

template <int kLeftPitch, int kRows, int kVectors, class Traffic>
FASTCORE_INLINE void multiply_in_registers(const SmallProduct& product, int64_t row, int64_t vector, Traffic& traffic) {
  Sums<kRows, kVectors> sums;
  const float *left = product.left + row * kLeftPitch, *right = product.right.at(0, vector);
  const int64_t left_step = kLeftPitch == 1 ? product.left_step : 1, right_step = product.right.pitch;
  const auto add_term = [&]() __attribute__((always_inline)) {
    sums.add(left, kLeftPitch, right, kLanes), left += left_step, right += right_step;
  };
  int64_t terms = product.terms;
  traffic.fetch(terms, add_term);
#pragma GCC unroll 2
  for (; terms > 0; --terms) add_term();
  const Panels out = product.out.from(row, vector);
  if (product.adds)
    sums.each([&](int i, int j, Vec sum) { sums.at[i][j] = sum + load<Vec>(out.data + i * out.pitch + j * kLanes); });
  if (traffic.write(sums, row, vector)) return;
  sums.each([&](int i, int j, Vec sum) { store(out.data + i * out.pitch + j * kLanes, sum); });
  traffic.written(out, kRows, kVectors, row, vector);
}

// The rows from `row` on, kRows at a time and then fewer, for the vectors from `first` to `end`.
template <int kLeftPitch, int kRows, int kVectors, class Traffic>
__attribute__((noinline)) void multiply_strips(const SmallProduct& product, int64_t row, int64_t first, int64_t end,
                                               Traffic& traffic) {
  // Two strips of four rows keep more sums in flight than one of six and one of two.
  for (; row + kRows <= product.rows && !(kRows == 6 && product.rows - row == 8); row += kRows)
    for (int64_t vector = first; vector < end; vector += kVectors)
      multiply_in_registers<kLeftPitch, kRows, kVectors>(product, row, vector, traffic);
  if constexpr (kRows > 1)
    if (row < product.rows)
      multiply_strips<kLeftPitch, kRows % 3 ? kRows / 2 : kRows / 3 * 2, kVectors>(product, row, first, end, traffic);
}

// The left factor's pitch is a constant, which spares a register for each row. Unless it is 1, `left_step` must be.
template <int kLeftPitch, class Traffic = InCache>
void multiply(const SmallProduct& product, Traffic traffic = {}) {
  const int64_t paired = product.vectors & ~1;
  if (paired) multiply_strips<kLeftPitch, kSums / 2, 2>(product, 0, 0, paired, traffic);
  if (paired < product.vectors) multiply_strips<kLeftPitch, 12, 1>(product, 0, paired, product.vectors, traffic);
}

}  // namespace
}  // namespace fastcore
