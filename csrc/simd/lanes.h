// Reductions across a vector's lanes, and rows that end inside a vector.
#pragma once

#include "convolution_vec.h"

namespace fastcore {
namespace {

// Combines all the lanes, and leaves the result in each.
template <int kDistance = kLanes / 2, class F>
FASTCORE_INLINE Vec across_lanes(Vec x, F combine) {
#ifdef __clang__
  Vec other;
  for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ kDistance];
#else
  Ints from;
  for (int i = 0; i < kLanes; ++i) from[i] = i ^ kDistance;
  const Vec other = __builtin_shuffle(x, from);
#endif
  if constexpr (kDistance == 1)
    return combine(x, other);
  else
    return across_lanes<kDistance / 2>(combine(x, other), combine);
}

FASTCORE_INLINE Vec sum_of_lanes(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return a + b; });
}

// A vector that lies wholly inside a row, and one of which only the first lanes do.
struct WholeVector {
  FASTCORE_INLINE Vec read(const float* from) const { return load<Vec>(from); }
  FASTCORE_INLINE void write(float* to, Vec x) const { store(to, x); }
  FASTCORE_INLINE Vec padded(Vec x, float) const { return x; }
};
struct PartVector {
  int count;
  FASTCORE_INLINE Vec read(const float* from) const { return load_where(first_lanes(count), from); }
  FASTCORE_INLINE void write(float* to, Vec x) const { store_first(to, x, count); }
  FASTCORE_INLINE Vec padded(Vec x, float value) const { return first_lanes(count) < 0 ? x : splat(value); }
};

// Some neighbouring lanes of a vector, whose first lane would lie at `offset`.
class Span {
 public:
  int64_t offset;

  Span() = default;
  FASTCORE_INLINE Span(int64_t offset, int first, int end) : offset(offset) {
#if defined(__AVX512F__)
    mask_ = (1 << end) - (1 << first);
#else
    first_ = first, end_ = end;
#endif
  }

  // The other lanes are those of `rest`.
  FASTCORE_INLINE Vec read(const float* from, Vec rest = Vec{}) const {
#if defined(__AVX512F__)
    return _mm512_mask_loadu_ps(rest, mask_, from + offset);
#else
    const Ints inside = first_lanes(end_) & ~first_lanes(first_);
    return (Vec)((Ints)load_where(inside, from + offset) | (Ints)unless(inside, rest));
#endif
  }

  FASTCORE_INLINE void write(float* to, Vec x) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to + offset, mask_, x);
#else
    if (!first_) return end_ == kLanes ? store(to + offset, x) : store_first(to + offset, x, end_);
    for (int i = first_; i < end_; ++i) to[offset + i] = x[i];
#endif
  }

 private:
#if defined(__AVX512F__)
  __mmask16 mask_;
#else
  int first_, end_;
#endif
};

// Calls body(i, vector) for the start of each vector in a row.
template <class F>
FASTCORE_INLINE void along_row(int64_t length, F body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, WholeVector{});
  if (i < length) body(i, PartVector{int(length - i)});
}

}  // namespace
}  // namespace fastcore
