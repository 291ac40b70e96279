// Vectors of floats as wide as the instruction set being compiled, and their maths.
//
// Everything in simd/ has internal linkage and calls no inline library function. The linker keeps one copy of
// each shared inline function, and an AVX copy would crash a CPU that lacks AVX.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTCORE_INLINE inline __attribute__((always_inline))

namespace fastcore {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T>
struct Lanes {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
// One register of any type.
template <class T>
struct Register {
  typedef T type __attribute__((vector_size(kLanes * 4)));
};
using Vec = Lanes<float>::type;
using Ints = Lanes<int32_t>::type;
using Bits = Lanes<uint32_t>::type;

template <class V>
FASTCORE_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FASTCORE_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

FASTCORE_INLINE Vec splat(float x) { return x - Vec{}; }
FASTCORE_INLINE Bits sign_bit(Vec x) { return (Bits)x & 0x80000000u; }
FASTCORE_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// Both give b if either is NaN. With a constant, GCC turns the plain form into a comparison and a blend.
#if defined(__AVX2__) && !defined(__AVX512F__)
FASTCORE_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FASTCORE_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
FASTCORE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FASTCORE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

FASTCORE_INLINE Vec only(Ints where, Vec x) { return (Vec)((Ints)x & where); }
FASTCORE_INLINE Vec unless(Ints where, Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_andnot_ps((Vec)where, x);  // GCC makes the plain form a blend
#else
  return only(~where, x);
#endif
}

FASTCORE_INLINE Vec sign(Vec x) { return only(x > 0.f, splat(1.f)) - only(x < 0.f, splat(1.f)); }

// The lanes that hold one of the first n elements of a vector.
FASTCORE_INLINE Ints first_lanes(int n) {
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane < n;
}

FASTCORE_INLINE bool any(Ints where) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)where);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)where);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)where);
#else
  return where[0] | where[1] | where[2] | where[3];
#endif
}

FASTCORE_INLINE double sum(Vec x) {
  double total = 0;
  for (int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

FASTCORE_INLINE double sqrt(double x) { return __builtin_sqrt(x); }

FASTCORE_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// Adding 1.5 * 2^23 to a float below 2^22 rounds it to an integer, ties to even, and leaves that in the low bits.
constexpr float kRounder = 12582912.f;

FASTCORE_INLINE Ints nearest_integer(Vec x) { return (Ints)(x + kRounder) - (Ints)splat(kRounder); }

// Replaces each a >= 0 by e^-a, to 4e-7 relative. That is zero from 88 on, and NaN stays NaN.
//
// One exponential is a chain of dependent steps, too long for the CPU to overlap with the next, so it takes several.
template <int N>
FASTCORE_INLINE void exp_neg(Vec (&a)[N]) {
  constexpr float kRound = kRounder + 127.f;  // leaves the integer k in the low bits with the exponent's bias
  Vec shifted[N], r[N];
  for (int j = 0; j < N; ++j) a[j] = min(splat(88.f), a[j]), shifted[j] = a[j] * -1.44269504f + kRound;
  for (int j = 0; j < N; ++j) {
    const Vec k = shifted[j] - kRound;
#if defined(__FMA__) || defined(__aarch64__)
    r[j] = k * -0.693147181f - a[j];
#else
    r[j] = (k * -0.693359375f - a[j]) + k * 2.12194440e-4f;  // ln 2 in two parts keeps r exact
#endif
  }
  // A minimax fit of e^r on |r| <= ln(2) / 2.
  for (int j = 0; j < N; ++j) a[j] = r[j] * 0.00833332088f + 0.0418751112f;
  for (int j = 0; j < N; ++j) a[j] = a[j] * r[j] + 0.16666935f;
  for (int j = 0; j < N; ++j) a[j] = a[j] * r[j] + 0.499993769f;
  for (int j = 0; j < N; ++j) a[j] = a[j] * r[j] + 0.999999947f;
  for (int j = 0; j < N; ++j) a[j] = a[j] * r[j] + 1.f;
  for (int j = 0; j < N; ++j) a[j] *= (Vec)((Bits)shifted[j] << 23);
}

FASTCORE_INLINE Vec exp_neg(Vec a) {
  Vec one[] = {a};
  exp_neg(one);
  return one[0];
}

// log(1 + u) for u in [0, 1], to 2e-7 relative however small u is: a minimax fit of log(1 + u) / u.
FASTCORE_INLINE Vec log1p_unit(Vec u) {
  const Vec u2 = u * u, u4 = u2 * u2;
  const Vec low = (0.99999997f - u * 0.499994931f) + u2 * (0.333190968f - u * 0.248429818f);
  const Vec high = (0.191060051f - u * 0.136632423f) + u2 * (0.0782259104f - u * 0.0295052133f);
  return u * (low + u4 * (high + u4 * 0.00523268791f));
}

// log(1 + u) for finite u >= 0. NaN stays NaN.
FASTCORE_INLINE Vec log1p(Vec u) {
  const Bits v = (Bits)(u + 1.f);
  const Vec exponent = __builtin_convertvector((Ints)(v >> 23) - 127, Vec);
  const Vec fraction = (Vec)((v & 0x007fffffu) | 0x3f800000u) - 1.f;
  const Ints large = u + 1.f >= 2.f;
  return only(large, exponent * 0.693147181f) + log1p_unit(large < 0 ? fraction : u);
}

// While it lives, subnormal floats count as zero. Intel cores take over 100 cycles for each one.
struct FlushSubnormals {
#if defined(__SSE2__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

}  // namespace
}  // namespace fastcore
