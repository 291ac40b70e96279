// Between channels-last floats and planar rows, a vector of voxels at a time.
#pragma once

#include "vec.h"

namespace fastcore {
namespace {

typedef float Quad __attribute__((vector_size(16)));

// In each group of four lanes, those four of x's (0 to 3) and y's (4 to 7).
template <int... picks>
FASTCORE_INLINE Vec in_quads(Vec x, Vec y) {
  constexpr int kPicks[] = {picks...};
  Ints from;
  for (int i = 0; i < kLanes; ++i) from[i] = i / 4 * 4 + kPicks[i % 4] % 4 + kPicks[i % 4] / 4 * kLanes;
#ifdef __clang__
  Vec picked;
  for (int i = 0; i < kLanes; ++i) picked[i] = from[i] < kLanes ? x[from[i]] : y[from[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(x, y, from);
#endif
}

// Transposes the 4 x 4 floats in each group of four lanes.
FASTCORE_INLINE void transpose_quads(Vec (&v)[4]) {
  const Vec ab = in_quads<0, 4, 1, 5>(v[0], v[1]), cd = in_quads<0, 4, 1, 5>(v[2], v[3]);
  const Vec ab2 = in_quads<2, 6, 3, 7>(v[0], v[1]), cd2 = in_quads<2, 6, 3, 7>(v[2], v[3]);
  v[0] = in_quads<0, 1, 4, 5>(ab, cd), v[1] = in_quads<2, 3, 6, 7>(ab, cd);
  v[2] = in_quads<0, 1, 4, 5>(ab2, cd2), v[3] = in_quads<2, 3, 6, 7>(ab2, cd2);
}

// Transposes a square of floats.
FASTCORE_INLINE void transpose_square(Vec (&v)[kLanes]) {
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    Vec four[] = {v[i], v[i + 1], v[i + 2], v[i + 3]};
    transpose_quads(four);
    v[i] = four[0], v[i + 1] = four[1], v[i + 2] = four[2], v[i + 3] = four[3];
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
#if defined(__AVX512F__)
    const auto even = [](Vec x, Vec y) { return _mm512_maskz_shuffle_f32x4(0xffff, x, y, 0x88); };
    const auto odd = [](Vec x, Vec y) { return _mm512_maskz_shuffle_f32x4(0xffff, x, y, 0xdd); };
    const Vec a = even(v[i], v[i + 4]), b = odd(v[i], v[i + 4]);
    const Vec c = even(v[i + 8], v[i + 12]), d = odd(v[i + 8], v[i + 12]);
    v[i] = even(a, c), v[i + 4] = even(b, d), v[i + 8] = odd(a, c), v[i + 12] = odd(b, d);
#elif defined(__AVX2__)
    const Vec low = _mm256_permute2f128_ps(v[i], v[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(v[i], v[i + 4], 0x31), v[i] = low;
#endif
  }
}

// A vector whose quads lie `pitch` apart. Loads and stores place them, which spares the shuffle units.
FASTCORE_INLINE Vec load_quads(const float* from, [[maybe_unused]] int64_t pitch) {
#if defined(__AVX512F__)
  Vec v{};
  for (int k = 0; k < 4; ++k) v = _mm512_mask_broadcast_f32x4(v, 15 << 4 * k, load<Quad>(from + k * pitch));
  return v;
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(from + pitch, from);
#else
  return load<Vec>(from);
#endif
}

FASTCORE_INLINE void store_quads(float* to, [[maybe_unused]] int64_t pitch, Vec v) {
#if defined(__AVX512F__)
  store(to, load<Quad>(&v)), store(to + pitch, _mm512_maskz_extractf32x4_ps(0xff, v, 1));
  store(to + 2 * pitch, _mm512_maskz_extractf32x4_ps(0xff, v, 2));
  store(to + 3 * pitch, _mm512_maskz_extractf32x4_ps(0xff, v, 3));
#elif defined(__AVX2__)
  _mm256_storeu2_m128(to + pitch, to, v);
#else
  store(to, v);
#endif
}

// With a constant count, the compiler moves whole vectors and shuffles them.
template <bool writing, int count>
void transpose_few(float* __restrict packed, float* __restrict first, float* __restrict second, float* __restrict third,
                   int n) {
  for (int64_t i = 0; i < n; ++i) {
    float* const rows[] = {first, second, third};
    for (int c = 0; c < count; ++c) writing ? packed[i * count + c] = rows[c][i] : rows[c][i] = packed[i * count + c];
  }
}

// Fills `packed` if writing, and otherwise the rows. n is a multiple of kLanes, and count is at least 2.
template <bool writing>
void transpose(float* packed, int64_t count, int n, float* planar, int64_t pitch) {
  if (count == 2) return transpose_few<writing, 2>(packed, planar, planar + pitch, nullptr, n);
  if (count == 3) return transpose_few<writing, 3>(packed, planar, planar + pitch, planar + 2 * pitch, n);
  for (int i = 0; i < n; i += kLanes) {
    for (int64_t next = 0; next < count; next += 4) {
      const int64_t c = next + 4 <= count ? next : count - 4;
      float *const voxels = packed + i * count + c, *const rows = planar + c * pitch + i;
      Vec v[4];
      for (int k = 0; k < 4; ++k)
        v[k] = writing ? load<Vec>(rows + k * pitch) : load_quads(voxels + k * count, 4 * count);
      transpose_quads(v);
      for (int k = 0; k < 4; ++k)
        writing ? store_quads(voxels + k * count, 4 * count, v[k]) : store(rows + k * pitch, v[k]);
    }
  }
}

}  // namespace
}  // namespace fastcore
