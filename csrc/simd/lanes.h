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

// Calls body(i, vector) for the start of each vector in a row.
template <class F>
FASTCORE_INLINE void along_row(int64_t length, F body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, WholeVector{});
  if (i < length) body(i, PartVector{int(length - i)});
}

}  // namespace
}  // namespace fastcore
