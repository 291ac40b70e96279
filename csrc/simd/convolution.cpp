// The convolutions' register-blocked products, and the copies that feed them.
#include "../convolution/loops.h"
#include "convolution_vec.h"
#include "transpose.h"

namespace fastcore {
namespace {

enum class Kind { across_channels, three_taps, along_rows, row_dots };

// Computes kRows rows from `first` on. Any beyond the product's count repeat the first, and are not stored.
template <Kind kind, int kRows, int kColumns>
FASTCORE_INLINE void multiply_block(const Product& product, int first) {
  constexpr int kFactorsPerStep = kind == Kind::row_dots ? kLanes : kColumns * (kind == Kind::along_rows ? 1 : kLanes);
  constexpr bool kReadsVoxels = kind == Kind::across_channels || kind == Kind::three_taps;
  const int64_t pitch = kind == Kind::row_dots ? product.factors_pitch : kLanes;
  const int rows = product.count - first;
  const float* image[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    image[i] = product.image + product.starts[first + (i < rows ? i : 0)];
    asm("" : "+r"(image[i]));  // or the compiler adds the start and the offset anew at every step
  }
  Vec sums[kRows][kColumns];
#pragma GCC unroll 24
  for (int k = 0; k < kRows * kColumns; ++k) sums[k / kColumns][k % kColumns] = Vec{};
  const float* factors = product.factors;
  const auto step = [&](int64_t offset) __attribute__((always_inline)) {
    const auto left = [&](int i) { return kReadsVoxels ? splat(image[i][offset]) : load<Vec>(image[i] + offset); };
    const auto right = [&](int j) {
      if (kind == Kind::along_rows) return splat(factors[j]);
      return load<Vec>(factors + (kind == Kind::three_taps ? offset - j : j) * pitch);
    };
    // The shorter side stays in registers, and the longer one passes through the last.
    constexpr bool kHoldsRows = kRows < kColumns;
    constexpr int kHeld = kHoldsRows ? kRows : kColumns, kPassed = kRows + kColumns - kHeld;
    Vec held[kHeld];
#pragma GCC unroll 4
    for (int h = 0; h < kHeld; ++h) held[h] = in_register(kHoldsRows ? left(h) : right(h));
#pragma GCC unroll 8
    for (int p = 0; p < kPassed; ++p) {
      const Vec passed = in_register(kHoldsRows ? right(p) : left(p));
#pragma GCC unroll 4
      for (int h = 0; h < kHeld; ++h) add_product(kHoldsRows ? sums[h][p] : sums[p][h], held[h], passed);
    }
    if (kind != Kind::three_taps) factors += kFactorsPerStep;
  };
  const int32_t *next = product.offsets, *const end = next + product.steps;
  Prefetch prefetch = *product.prefetch;
  if (product.steps % 2) step(*next++);
  for (; next != end; next += 2) step(next[0]), fetch_one(prefetch), step(next[1]);
  product.prefetch->next = prefetch.next;

  const int64_t sums_pitch = product.sums_pitch;
  const bool is_first = product.is_first;
  const Ints counted = first_lanes(product.lanes);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    if (i == kRows - 1 && i >= rows) break;
    float* const target = product.sums + product.targets[first + i];
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
      float* const to = target + j * sums_pitch;
      const Vec part = kind == Kind::row_dots ? only(counted, sums[i][j]) : sums[i][j];
      store(to, is_first ? part : part + load<Vec>(to));
    }
  }
}

// The last rows take a smaller block, of which at most one row is spare.
template <Kind kind, int kRows, int kColumns>
void multiply_from(const Product& product, int first) {
  for (; first < product.count && product.count - first >= kRows - 1; first += kRows)
    multiply_block<kind, kRows, kColumns>(product, first);
  if constexpr (kRows > 2)
    if (first < product.count) multiply_from<kind, kRows - 2, kColumns>(product, first);
}

// Each row needs a general register for its address, so there are at most eight.
template <Kind kind, int kColumns>
void multiply(const Product& product) {
  if constexpr (kColumns <= kSums / 3)
    multiply_from<kind, (kSums < 8 * kColumns ? kSums / kColumns : 8), kColumns>(product, 0);
}

FASTCORE_INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return x < low ? low : x > high ? high : x; }

FASTCORE_INLINE void clear(float* from, float* to) {
  for (; from < to; from += kLanes) store(from, in_register(Vec{}));  // rows are too short to pay for a call of memset
}

void read_box(const float* channel, const float* end, const ChannelBox& given, float* dense) {
  const ChannelBox box = given;
  int64_t from[4], to[4];
  for (int axis = 0; axis < 4; ++axis) {
    from[axis] = clamp(-box.start[axis], 0, box.size[axis]);
    to[axis] = clamp(box.limit[axis] - box.start[axis], from[axis], box.size[axis]);
  }
  const int64_t length = to[3] - from[3];
  float* written = dense;  // a row's last vector spills over, and is overwritten by what follows
  for (int64_t n = from[0]; length && n < to[0]; ++n)
    for (int64_t d = from[1]; d < to[1]; ++d)
      for (int64_t h = from[2]; h < to[2]; ++h) {
        const float* row = channel + (box.start[0] + n) * box.stride[0] + (box.start[1] + d) * box.stride[1] +
                           (box.start[2] + h) * box.stride[2] + (box.start[3] + from[3]);
        float* copy = dense + ((n * box.size[1] + d) * box.size[2] + h) * box.size[3] + from[3];
        clear(written, copy);
        if (end - row >= length + kLanes)
          for (int64_t i = 0; i < length; i += kLanes) store(copy + i, in_register(load<Vec>(row + i)));
        else
          __builtin_memcpy(copy, row, length * sizeof(float));
        written = copy + length;
      }
  clear(written, dense + box.size[0] * box.size[1] * box.size[2] * box.size[3]);
}

void write_box(const float* dense, float bias, const ChannelBox& given, float* channel) {
  const ChannelBox box = given;
  int64_t to[4];
  for (int axis = 0; axis < 4; ++axis) to[axis] = clamp(box.limit[axis] - box.start[axis], 0, box.size[axis]);
  const bool whole_rows = box.size[3] == box.limit[3] && box.start[3] == 0;
  const int64_t rows = whole_rows ? 1 : to[2], length = whole_rows ? to[2] * to[3] : to[3];
  for (int64_t n = 0; n < to[0]; ++n)
    for (int64_t d = 0; d < to[1]; ++d)
      for (int64_t h = 0; h < rows; ++h) {
        float* row = channel + (box.start[0] + n) * box.stride[0] + (box.start[1] + d) * box.stride[1] +
                     (box.start[2] + h) * box.stride[2] + box.start[3];
        const float* copy = dense + ((n * box.size[1] + d) * box.size[2] + h) * box.size[3];
        if (length < kLanes) {
          for (int64_t i = 0; i < length; ++i) row[i] = copy[i] + bias;
          continue;
        }
        for (int64_t i = 0; i < length - kLanes; i += kLanes) store(row + i, load<Vec>(copy + i) + bias);
        store(row + length - kLanes, load<Vec>(copy + length - kLanes) + bias);
      }
}

FASTCORE_INLINE int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

void deinterleave(const float* __restrict mixed, int64_t count, float* __restrict even, float* __restrict odd) {
  for (int64_t i = 0; i < whole_vectors(count); ++i) even[i] = mixed[2 * i], odd[i] = mixed[2 * i + 1];
}

void interleave(const float* __restrict even, const float* __restrict odd, int64_t count, float* __restrict mixed) {
  for (int64_t i = 0; i < whole_vectors(count); ++i) mixed[2 * i] = even[i], mixed[2 * i + 1] = odd[i];
}

void to_planar(float* channels_last, int channels, int count, float* planar, int64_t pitch) {
  transpose<false>(channels_last, channels, whole_vectors(count), planar, pitch);
}

void to_channels_last(float* planar, int64_t pitch, int channels, int count, float* channels_last) {
  transpose<true>(channels_last, channels, whole_vectors(count), planar, pitch);
}

void pack_weights(const float* weights, int64_t pitch, int count, const int32_t* slots, int columns, int width,
                  float* packed) {
  int done = 0;
  for (; count >= 4 && done + kLanes <= columns; done += kLanes)
    for (int next = 0; next < count; next += 4) {
      const int i = next + 4 <= count ? next : count - 4;
      Vec v[4];
      for (int k = 0; k < 4; ++k) v[k] = load_quads(weights + (done + k) * pitch + i, 4 * pitch);
      transpose_quads(v);
      for (int k = 0; k < 4; ++k) store(packed + slots[i + k] * width + done, v[k]);
    }
  for (int j = done; j < width; ++j)
    for (int i = 0; i < count; ++i) packed[slots[i] * width + j] = j < columns ? weights[j * pitch + i] : 0.f;
}

double total(const float* values, int64_t count) {
  constexpr int kBlock = 16 * kLanes;
  double result = 0;
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock) {
    Vec parts[4] = {};
    for (int k = 0; k < 16; ++k) parts[k % 4] += load<Vec>(values + i + k * kLanes);
    result += sum((parts[0] + parts[1]) + (parts[2] + parts[3]));
  }
  for (; i < count; ++i) result += values[i];
  return result;
}

constexpr ConvolutionLoops kLoops{
    kLanes,
    kSums / 3,
    {multiply<Kind::across_channels, 1>, multiply<Kind::across_channels, 2>, multiply<Kind::across_channels, 4>},
    multiply<Kind::three_taps, 3>,
    {multiply<Kind::along_rows, 1>, multiply<Kind::along_rows, 2>, multiply<Kind::along_rows, 3>,
     multiply<Kind::along_rows, 4>, multiply<Kind::along_rows, 5>, multiply<Kind::along_rows, 6>,
     multiply<Kind::along_rows, 7>, multiply<Kind::along_rows, 8>},
    {multiply<Kind::row_dots, 1>, multiply<Kind::row_dots, 2>, multiply<Kind::row_dots, 3>,
     multiply<Kind::row_dots, 4>},
    read_box,
    write_box,
    deinterleave,
    interleave,
    to_planar,
    to_channels_last,
    pack_weights,
    total};

}  // namespace

const ConvolutionLoops* convolution_loops(isa::FASTCORE_ISA) { return &kLoops; }

}  // namespace fastcore
