// A tile of several channels as planar fp32 rows, whatever the tensor's dtype and layout.
#pragma once

#include "../slab.h"
#include "tile.h"

namespace fastcore {
namespace {

// Deals out a slab's scratch memory, a block at a time.
class Arena {
 public:
  explicit Arena(const Slab& slab)
      : width(slab.width < kTile ? slab.width : kTile), pitch(width + kRowGap), next_(slab.scratch) {}

  float* take(int64_t rows) {
    float* block = next_;
    next_ += rows * pitch;
    return block;
  }

  // N zeroed vectors for each class. They take up to two blocks.
  template <int N>
  auto zeros(int64_t classes) {
    auto* vectors = reinterpret_cast<Vec(*)[N]>(take((N * kLanes * classes + pitch - 1) / pitch));
    __builtin_memset(vectors, 0, classes * sizeof *vectors);
    return vectors;
  }

  const int width, pitch;

 private:
  float* next_;
};

typedef float Quad __attribute__((vector_size(16)));

// Transposes 4 x 4 floats. Rows are stored in order, so they may overlap.
FASTCORE_INLINE void transpose(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  const Quad a = load<Quad>(from), b = load<Quad>(from + from_pitch);
  const Quad c = load<Quad>(from + 2 * from_pitch), d = load<Quad>(from + 3 * from_pitch);
#ifdef __clang__
#define FASTCORE_PICK(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
  typedef int32_t Places __attribute__((vector_size(16)));
#define FASTCORE_PICK(x, y, ...) __builtin_shuffle(x, y, Places{__VA_ARGS__})
#endif
  const Quad ab = FASTCORE_PICK(a, b, 0, 4, 1, 5), cd = FASTCORE_PICK(c, d, 0, 4, 1, 5);
  const Quad ab2 = FASTCORE_PICK(a, b, 2, 6, 3, 7), cd2 = FASTCORE_PICK(c, d, 2, 6, 3, 7);
  store(to, FASTCORE_PICK(ab, cd, 0, 1, 4, 5));
  store(to + to_pitch, FASTCORE_PICK(ab, cd, 2, 3, 6, 7));
  store(to + 2 * to_pitch, FASTCORE_PICK(ab2, cd2, 0, 1, 4, 5));
  store(to + 3 * to_pitch, FASTCORE_PICK(ab2, cd2, 2, 3, 6, 7));
#undef FASTCORE_PICK
}

// Where a row's next tile lies, to fetch it while this one is computed. A prefetch past the end is harmless.
struct Ahead {
  uintptr_t start, step;
  FASTCORE_INLINE void fetch(int i) const { __builtin_prefetch(reinterpret_cast<const char*>(start + i * step)); }
};

// It takes two blocks of the arena.
class Block {
 public:
  Block(const Rows& rows, Arena& arena)
      : rows_(rows),
        size_(kItemSize[static_cast<int>(rows.dtype)]),
        packed_(rows.count > 1 && rows.row_stride == 1 && rows.stride == rows.count),
        buffer_pitch_(arena.pitch),
        buffer_(arena.take(rows.count < 4 && packed_ ? 4 : rows.count)),
        staging_(arena.take(packed_ ? rows.count : 0)) {}

  // Moves to n voxels from `start` on. The rows are the tensor's own memory where that is possible.
  FASTCORE_INLINE void seek(int64_t start, int n) {
    at_ = rows_.data + start * rows_.stride * size_, n_ = n;
    const bool in_place = rows_.dtype == Dtype::f32 && rows_.stride == 1 && n % kLanes == 0;
    data_ = in_place ? reinterpret_cast<float*>(at_) : buffer_;
    pitch_ = in_place ? rows_.row_stride : buffer_pitch_;
  }

  // Seeks, and fills the rows. Zeros fill the last vector.
  FASTCORE_INLINE void read(int64_t start, int n) {
    seek(start, n);
    if (data_ == buffer_) convert<false>();
  }

  // Stores the rows in the tensor, which must be fp32, fp16 or bf16.
  FASTCORE_INLINE void write() {
    if (data_ == buffer_) convert<true>();
  }

  FASTCORE_INLINE float* row(int64_t c) const { return data_ + c * pitch_; }
  FASTCORE_INLINE int64_t count() const { return rows_.count; }

  // With channels last, each row takes an equal share of the next tile.
  FASTCORE_INLINE Ahead ahead(int64_t c) const {
    const int64_t offset = n_ * rows_.stride + c * (packed_ ? n_ : rows_.row_stride);
    return {reinterpret_cast<uintptr_t>(at_) + offset * size_, uintptr_t((packed_ ? 1 : rows_.stride) * size_)};
  }

 private:
  template <bool writing>
  void convert() {
    const int64_t count = rows_.count;
    if (!packed_ || n_ % kLanes) {
      for (int64_t c = 0; c < count; ++c) move<writing>(at_ + c * rows_.row_stride * size_, rows_.stride, n_, row(c));
      return;
    }
    const bool staged = rows_.dtype != Dtype::f32;
    if (writing) shuffle<true>(staged ? staging_ : reinterpret_cast<float*>(at_));
    for (int64_t i = 0, all = count * n_; staged && i < all; i += kTile)
      move<writing>(at_ + i * size_, 1, all - i < kTile ? all - i : kTile, staging_ + i);
    if (!writing) shuffle<false>(staged ? staging_ : reinterpret_cast<float*>(at_));
  }

  template <bool writing>
  FASTCORE_INLINE void move(char* items, int64_t stride, int n, float* floats) const {
    writing ? encode(rows_.dtype, floats, n, items, stride) : decode(rows_.dtype, items, stride, n, floats);
  }

  // Between channels-last floats and the rows.
  template <bool writing>
  FASTCORE_INLINE void shuffle(float* packed) const {
    const int64_t count = rows_.count, pitch = buffer_pitch_;
    float* const planar = buffer_;
    // Under four channels, a voxel's quad reaches into the next voxel, so the last voxels go one at a time.
    const int n = n_, whole = count < 4 ? n - 4 : n;
    for (int64_t next = 0; next < count; next += 4) {
      const int64_t c = next + 4 <= count ? next : count < 4 ? 0 : count - 4;
      for (int i = 0; i < whole; i += 4)
        writing ? transpose(planar + c * pitch + i, pitch, packed + i * count + c, count)
                : transpose(packed + i * count + c, count, planar + c * pitch + i, pitch);
    }
    for (int i = whole; i < n; ++i)
      for (int64_t c = 0; c < count; ++c)
        writing ? packed[i * count + c] = planar[c * pitch + i] : planar[c * pitch + i] = packed[i * count + c];
  }

  const Rows rows_;
  const int64_t size_;
  const bool packed_;  // channels last, without gaps
  const int64_t buffer_pitch_;
  float *const buffer_, *const staging_;
  char* at_;
  float* data_;
  int64_t pitch_;
  int n_;
};

}  // namespace
}  // namespace fastcore
