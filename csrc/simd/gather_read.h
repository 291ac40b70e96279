// Reads a plane of the gather's source, of any dtype and strides, as rows of floats.
#pragma once

#include <utility>

#include "../gather.h"
#include "tile.h"
#include "transpose.h"

namespace fastcore {
namespace {

using gather::Plan;

template <int type>
struct TypeTag {
  static constexpr int value = type;
};

// Calls body(TypeTag<type>), so that its loops are compiled for each dtype.
template <class F>
FASTCORE_INLINE auto with_type(int type, F body) {
  using namespace gather;
  switch (type) {
      // clang-format off
    case kF32: return body(TypeTag<kF32>{});
    case kF16: return body(TypeTag<kF16>{});
    case kBf16: return body(TypeTag<kBf16>{});
    case kF64: return body(TypeTag<kF64>{});
    case kU8: return body(TypeTag<kU8>{});
    case kI8: return body(TypeTag<kI8>{});
    case kI16: return body(TypeTag<kI16>{});
    case kI32: return body(TypeTag<kI32>{});
    case kI64: return body(TypeTag<kI64>{});
    case kU16: return body(TypeTag<kU16>{});
    default: return body(TypeTag<kBool>{});
      // clang-format on
  }
}

// A bool source shares the loops of uint8.
constexpr int as_source(int type) { return type == gather::kBool ? gather::kU8 : type; }

FASTCORE_INLINE int smaller(int a, int b) { return a < b ? a : b; }
FASTCORE_INLINE int larger(int a, int b) { return a > b ? a : b; }
FASTCORE_INLINE int whole_vectors(int n) { return (n + kLanes - 1) / kLanes * kLanes; }
FASTCORE_INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

// Hands out parts of a thread's working memory. Each has slack on both sides, which vector loads may touch.
template <int N>
FASTCORE_INLINE bool allocate(const GatherBlock& block, const int64_t (&sizes)[N], float* (&parts)[N]) {
  constexpr int64_t kSlack = 32;
  int64_t starts[N], total = kSlack;
  for (int i = 0; i < N; ++i) starts[i] = total, total += (sizes[i] + 15) / 16 * 16 + kSlack;
  float* const memory = block.scratch(total);
  for (int i = 0; memory && i < N; ++i) parts[i] = memory + starts[i];
  return memory;
}

// Calls body(i) for vectors that cover [0, n), where n >= width. The last may overlap the one before it.
template <int width = kLanes, class F>
FASTCORE_INLINE void cover(int n, F body) {
  for (int i = 0; i < n - width; i += width) body(i);
  body(n - width);
}

template <int type>
FASTCORE_INLINE Vec read_vector(const char* from) {
  using namespace gather;
  if constexpr (type == kF32) return Single::read(from);
  if constexpr (type == kF16) return Half::read(from);
  if constexpr (type == kBf16) return Bfloat::read(from);
  if constexpr (type == kF64) return Wide<double>::read(from);
  if constexpr (type == kU8) return Byte::read(from);
  if constexpr (type == kI8) return Number<int8_t>::read(from);
  if constexpr (type == kI16) return to_floats((Ints)(read_shorts(from) << 16) >> 16);
  if constexpr (type == kU16) return to_floats((Ints)read_shorts(from));
  if constexpr (type == kI32) return to_floats(load<Ints>(from));
  if constexpr (type == kI64) return Long::read(from);
}

FASTCORE_INLINE Vec reversed(Vec v) {
  Vec r;
  for (int i = 0; i < kLanes; ++i) r[i] = v[kLanes - 1 - i];
  return r;
}

template <int a, int b, int c, int d, int... lanes>
FASTCORE_INLINE Vec shuffle_quads(Vec x, Vec y, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
  return in_quads<a, b, c, d>(x, y);
#else
  constexpr int kPicks[] = {a, b, c, d};
  constexpr Ints kFrom = {(lanes / 4 * 4 + kPicks[lanes % 4] % 4 + kPicks[lanes % 4] / 4 * kLanes)...};
  return __builtin_shuffle(x, y, kFrom);
#endif
}

// As in_quads, with a mask that is certain to be a constant. In nested loops, GCC 12 builds that one's at run time.
template <int a, int b, int c, int d>
FASTCORE_INLINE Vec shuffle_quads(Vec x, Vec y) {
  return shuffle_quads<a, b, c, d>(x, y, std::make_integer_sequence<int, kLanes>{});
}

// A crop's rows are too short for the CPU to see them coming.
FASTCORE_INLINE void prefetch(intptr_t first, int64_t bytes) {
  for (intptr_t at = first & ~intptr_t{63}; at < first + bytes; at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(at));
}

struct SourcePlane {
  intptr_t first;              // the address of the first row's first element
  int64_t row_stride, stride;  // in elements
  int rows, n;
};

// The rows and columns of one channel of the window, at `index` along the third axis.
FASTCORE_INLINE SourcePlane source_plane(const GatherBlock& block, int channel, int index, Span rows, Span columns) {
  const Plan& plan = block.plan;
  const int64_t row_stride = plan.stride[block.row_axis];
  const int64_t first = channel * plan.channel_stride + index * plan.stride[1 - block.row_axis] +
                        rows.start * row_stride + columns.start * plan.stride[2];
  return {static_cast<intptr_t>(plan.source + first * kGatherItemSize[plan.type]), row_stride, plan.stride[2],
          rows.count, columns.count};
}

template <int type>
void read_along_rows(SourcePlane p, float* to, int64_t pitch) {
  constexpr int64_t size = kGatherItemSize[type];
  for (int row = 0; row < p.rows; ++row, to += pitch, p.first += p.row_stride * size) {
    const char* from = reinterpret_cast<const char*>(p.first);
    prefetch(p.first + (4 * p.row_stride - (p.stride < 0) * (p.n - 1)) * size, p.n * size);
    if (p.stride == 1)
      cover(p.n, [&](int i) { store(to + i, read_vector<type>(from + i * size)); });
    else
      cover(p.n, [&](int i) { store(to + i, reversed(read_vector<type>(from - (i + kLanes - 1) * size))); });
  }
}

// Four columns at a time, each in the order of its memory.
template <int type>
void read_across_rows(SourcePlane p, float* to, int64_t pitch) {
  constexpr int64_t size = kGatherItemSize[type];
  if (p.row_stride < 0) p.first -= (p.rows - 1) * size, to += (p.rows - 1) * pitch, pitch = -pitch;
  const int64_t step = p.stride * size;
  cover<4>(p.n, [&](int column) {
    const char* from = reinterpret_cast<const char*>(p.first + column * step);
    for (int k = column + 8; k < smaller(column + 12, p.n); ++k) prefetch(p.first + k * step, p.rows * size);
    cover(p.rows, [&](int row) __attribute__((always_inline)) {
      Vec v[4];
      for (int k = 0; k < 4; ++k) v[k] = read_vector<type>(from + k * step + row * size);
      const Vec pairs[] = {shuffle_quads<0, 4, 1, 5>(v[0], v[1]), shuffle_quads<0, 4, 1, 5>(v[2], v[3]),
                           shuffle_quads<2, 6, 3, 7>(v[0], v[1]), shuffle_quads<2, 6, 3, 7>(v[2], v[3])};
      for (int k = 0; k < 4; k += 2) {
        float* const at = to + (row + k) * pitch + column;
        store_quads(at, 4 * pitch, shuffle_quads<0, 1, 4, 5>(pairs[k], pairs[k + 1]));
        store_quads(at + pitch, 4 * pitch, shuffle_quads<2, 3, 6, 7>(pairs[k], pairs[k + 1]));
      }
    });
  });
}

template <int type>
void read_typed_plane(const SourcePlane p, float* __restrict to, int64_t pitch) {
  const int64_t along = __builtin_llabs(p.stride), across = __builtin_llabs(p.row_stride);
  if (along == 1 && p.n >= kLanes) return read_along_rows<type>(p, to, pitch);
  if (across == 1 && p.rows >= kLanes && p.n >= 4) return read_across_rows<type>(p, to, pitch);
  // Strips keep the cache lines of a transposed source until their other rows have been read.
  const int strip = across < along && p.rows > 1 ? 8 : p.n;
  for (int start = 0; start < p.n; start += strip)
    for (int row = 0; row < p.rows; ++row)
      for (int64_t i = start, stop = smaller(start + strip, p.n); i < stop; ++i)
        to[row * pitch + i] = gather::read(p.first, type, row * p.row_stride + i * p.stride);
}

// Writes the first n floats of each row, and nothing else.
void read_plane(int type, const SourcePlane& plane, float* to, int64_t pitch) {
  with_type(type, [&](auto tag) { read_typed_plane<as_source(tag.value)>(plane, to, pitch); });
}

// The distance between rows of n floats in a buffer. A transposing read touches all rows in turn, and they would share
// a few cache sets if they lay a power of two apart.
FASTCORE_INLINE int pitch_for(const GatherBlock& block, int n) {
  const int pitch = whole_vectors(n);
  return pitch + (pitch % 64 == 0 && is_transposed(block.plan, block.row_axis)) * 16;
}

// Zeroes the ends of the rows, where leftovers could be subnormal and so slow down what follows.
FASTCORE_INLINE void clear_margins(float* to, int rows, int n, int64_t pitch) {
  for (int i = n / kLanes * kLanes; i < pitch; i += kLanes)
    for (int row = 0; row < rows; ++row) store(to + row * pitch + i, Vec{});
}

}  // namespace
}  // namespace fastcore
