// Moves short runs of any dtype and stride to and from fp32 buffers in L1, so that each op needs one loop.
#pragma once

#include "../dtype.h"
#include "vec.h"

namespace fastcore {
namespace {

// 64 vectors: a product of that many factors in [1, 2] fits fp32, and a sum of that many loses under 4e-6.
constexpr int kTile = 64 * kLanes;

using Shorts = Lanes<uint16_t>::type;

// A codec converts one vector's worth of stored items.
template <class T>
struct Number {
  using Item = T;
  static FASTCORE_INLINE Vec read(const char* from) {
    Ints wide;
    for (int i = 0; i < kLanes; ++i) wide[i] = load<T>(from + i * sizeof(T));
    return __builtin_convertvector(wide, Vec);
  }
};

template <class T>
struct Wide {
  using Item = T;
  static FASTCORE_INLINE Vec read(const char* from) {
    Vec v;
    for (int i = 0; i < kLanes; ++i) v[i] = static_cast<float>(load<T>(from + i * sizeof(T)));
    return v;
  }
};

// Before AVX-512 no instruction converts 64-bit integers, but labels fit in their low halves.
struct Long {
  using Item = int64_t;
  static FASTCORE_INLINE Vec read(const char* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256 a = load<__m256>(from), b = load<__m256>(from + 32);
    const Ints low = (Ints)_mm256_shuffle_ps(a, b, 0x88), high = (Ints)_mm256_shuffle_ps(a, b, 0xdd);
    if (!any(high != low >> 31))
      return __builtin_convertvector((Ints)_mm256_permute4x64_epi64((__m256i)low, 0xd8), Vec);
#endif
    return Wide<int64_t>::read(from);
  }
};

struct Single {
  using Item = float;
  static FASTCORE_INLINE Vec read(const char* from) { return load<Vec>(from); }
  static FASTCORE_INLINE void write(char* to, Vec v) { store(to, v); }
};

FASTCORE_INLINE Bits read_shorts(const char* from) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));  // GCC splits the generic form in two
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Shorts>(from), Bits);
#endif
}

FASTCORE_INLINE void write_high_halves(char* to, Bits v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  store(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0x08)));
#else
  store(to, __builtin_convertvector(v >> 16, Shorts));
#endif
}

struct Byte {
  using Item = uint8_t;
  static FASTCORE_INLINE Vec read(const char* from) {
#if defined(__AVX512F__)
    return __builtin_convertvector((Ints)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from)), Vec);
#elif defined(__AVX2__)
    return __builtin_convertvector((Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))), Vec);
#else
    return Number<uint8_t>::read(from);
#endif
  }
  // Each lane must be from 0 to 255.
  static FASTCORE_INLINE void write(char* to, Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    store(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
    store(to, __builtin_convertvector(v, Lanes<uint8_t>::type));
#endif
  }
};

struct Bfloat {
  using Item = uint16_t;
  static FASTCORE_INLINE Vec read(const char* from) { return (Vec)(read_shorts(from) << 16); }
  static FASTCORE_INLINE void write(char* to, Vec v) {
    const Bits nearest_even = (Bits)v + 0x7fffu + (((Bits)v >> 16) & 1u);
    write_high_halves(to, v == v ? nearest_even : Bits{} + 0x7fc00000u);
  }
};

struct Half {
  using Item = uint16_t;
#if defined(__AVX512F__)
  static FASTCORE_INLINE Vec read(const char* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
  static FASTCORE_INLINE void write(char* to, Vec v) { store(to, _mm512_maskz_cvtps_ph(0xffff, v, 0)); }
#elif defined(__F16C__)
  static FASTCORE_INLINE Vec read(const char* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
  static FASTCORE_INLINE void write(char* to, Vec v) { store(to, _mm256_cvtps_ph(v, 0)); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static FASTCORE_INLINE Vec read(const char* from) {
    const Bits h = read_shorts(from), size = h & 0x7fffu;
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    const Bits finite = size < 0x0400u ? subnormal : (size << 13) + kRebias;
    return (Vec)((size < 0x7c00u ? finite : (size << 13) | 0x7f800000u) | (h & 0x8000u) << 16);
  }
  static FASTCORE_INLINE void write(char* to, Vec v) {
    const Vec a = abs(v);
    // Floats in [0.5, 1) are 2^-24 apart, as fp16's subnormals are, so the addition does their rounding.
    const Bits subnormal = (Bits)(a + 0.5f) - 0x3f000000u;
    const Bits normal = ((Bits)a - kRebias + 0xfffu + (((Bits)a >> 13) & 1u)) >> 13;
    const Bits special = a == a ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
    const Bits size = a < 0x1p-14f ? subnormal : a < 65536.f ? normal : special;
    store(to, __builtin_convertvector(size | sign_bit(v) >> 16, Shorts));
  }
#endif
};

FASTCORE_INLINE char* address(const Run& run, int64_t index) {
  return run.data + index * run.stride * kItemSize[static_cast<int>(run.dtype)];
}

template <class Codec>
void decode(const char* from, int64_t stride, int n, float* to) {
  using Item = typename Codec::Item;
  constexpr int64_t size = sizeof(Item);
  alignas(64) Item packed[kTile];
  if (stride != 1 || n % kLanes) {
    for (int i = 0; i < n; ++i) packed[i] = load<Item>(from + i * stride * size);
    for (int i = n; i % kLanes; ++i) packed[i] = 0;
    from = reinterpret_cast<const char*>(packed);
  }
#pragma GCC unroll 4
  for (int i = 0; i < n; i += kLanes) store(to + i, Codec::read(from + i * size));
}

template <class Codec>
void encode(const float* from, int n, char* to, int64_t stride) {
  using Item = typename Codec::Item;
  constexpr int64_t size = sizeof(Item);
  alignas(64) Item packed[kTile];
  const bool direct = stride == 1 && n % kLanes == 0;
  char* out = direct ? to : reinterpret_cast<char*>(packed);
#pragma GCC unroll 4
  for (int i = 0; i < n; i += kLanes) Codec::write(out + i * size, load<Vec>(from + i));
  if (!direct)
    for (int i = 0; i < n; ++i) store(to + i * stride * size, packed[i]);
}

// Reads up to kTile elements. Zeros fill the last vector.
FASTCORE_INLINE void decode(Dtype dtype, const char* from, int64_t stride, int n, float* to) {
  // In the order of Dtype.
  static constexpr decltype(&decode<Single>) kDecoders[] = {
      decode<Single>, decode<Half>,           decode<Bfloat>,          decode<Wide<double>>,
      decode<Byte>,   decode<Number<int8_t>>, decode<Number<int16_t>>, decode<Number<int32_t>>,
      decode<Long>};
  kDecoders[static_cast<int>(dtype)](from, stride, n, to);
}

// Writes up to kTile elements as fp32, fp16 or bf16.
FASTCORE_INLINE void encode(Dtype dtype, const float* from, int n, char* to, int64_t stride) {
  (dtype == Dtype::f32 ? encode<Single> : dtype == Dtype::f16 ? encode<Half> : encode<Bfloat>)(from, n, to, stride);
}

// Up to kTile elements of a run as whole vectors of fp32: the run's own memory where that is possible.
class Tile {
 public:
  FASTCORE_INLINE Tile(const Run& run, int64_t start, int n) : run_(run), at_(address(run, start)), n_(n) {
    const bool in_place = run.dtype == Dtype::f32 && run.stride == 1 && n % kLanes == 0;
    data_ = in_place ? reinterpret_cast<float*>(at_) : buffer_;
  }

  FASTCORE_INLINE float* read() {
    if (data_ == buffer_) decode(run_.dtype, at_, run_.stride, n_, buffer_);
    return data_;
  }

  // Stores what read() returned in the run, which must be fp32, fp16 or bf16.
  FASTCORE_INLINE void write() {
    if (data_ == buffer_) encode(run_.dtype, buffer_, n_, at_, run_.stride);
  }

 private:
  alignas(64) float buffer_[kTile];
  const Run& run_;
  char* at_;
  float* data_;
  int n_;
};

// Calls body(start, n) over [0, length) in tiles. Only the last can hold a partial vector, and it holds no more.
template <class F>
FASTCORE_INLINE void for_each_tile(int64_t length, int width, F body) {
  for (int64_t start = 0; start < length;) {
    const int64_t left = length - start;
    const int n = left >= width ? width : left >= kLanes ? left - left % kLanes : left;
    body(start, n);
    start += n;
  }
}

}  // namespace
}  // namespace fastcore
