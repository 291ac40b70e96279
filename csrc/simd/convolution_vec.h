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
  float lanes[kLanes];
  store(lanes, x);
  int done = 0;
#pragma GCC unroll 4
  for (int part = kLanes / 2; part > 0; part /= 2)
    if (count & part) __builtin_memcpy(to + done, lanes + done, part * sizeof(float)), done += part;
}

}  // namespace
}  // namespace fastcore
