// Vector helpers of the convolutions' loops.
#pragma once

#include "../convolution/loops.h"
#include "vec.h"

namespace fastcore {
namespace {

// Vectors of sums that a product keeps in registers. The other registers hold its factors.
constexpr int kSums = kLanes == 16 ? 24 : 12;

// Into the L2 cache.
FASTCORE_INLINE void fetch_one(Prefetch& lines) {
  if (lines.next != lines.end) __builtin_prefetch(*lines.next++, 0, 2);
}

// Keeps the compiler from loading a vector again for each of its uses.
FASTCORE_INLINE Vec in_register(Vec x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// sum += a * b. Left to itself, GCC moves sums between registers, runs out of them, and keeps one on the stack.
FASTCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__)
  Vec held = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
#else
  sum += a * b;
#endif
}

// A block of a product's sums, in registers.
template <int kRows, int kVectors>
struct Sums {
  Vec at[kRows][kVectors] = {};

  // Adds one term: a float for each row, times vectors.
  FASTCORE_INLINE void add(const float* left, int64_t left_step, const float* right, int64_t right_step) {
    Vec factors[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) factors[j] = in_register(load<Vec>(right + j * right_step));
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
      const Vec value = splat(left[i * left_step]);
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) add_product(at[i][j], value, factors[j]);
    }
  }

  // Calls visit(row, vector, sum).
  template <class F>
  FASTCORE_INLINE void each(F visit) const {
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) visit(i, j, at[i][j]);
  }
};

// The other lanes are zero, and their memory is not touched.
FASTCORE_INLINE Vec load_where(Ints where, const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)where), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)where);
#else
  Vec x{};
  for (int i = 0; i < kLanes; ++i)
    if (where[i]) x[i] = from[i];
  return x;
#endif
}

// Stores fewer lanes than a vector has. AVX2's masked store is slow on AMD's cores.
FASTCORE_INLINE void store_first(float* to, Vec x, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
#else
  float lanes[kLanes];
  store(lanes, x);
  int done = 0;
#pragma GCC unroll 4
  for (int part = kLanes / 2; part > 0; part /= 2)
    if (count & part) __builtin_memcpy(to + done, lanes + done, part * sizeof(float)), done += part;
#endif
}

}  // namespace
}  // namespace fastcore
