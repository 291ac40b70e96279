// A tile of several channels as planar fp32 rows, whatever the tensor's dtype and layout.
#pragma once

#include "../slab.h"
#include "tile.h"
#include "transpose.h"

namespace fastcore {
namespace {

// A bump allocator over a slab's scratch memory. A block is one row of floats per channel.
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

// Prefetches a row's tile after next into L2 while the current one is computed. That is a tenth faster than
// prefetching the next one into L1. A prefetch past the end is harmless.
struct Ahead {
  uintptr_t start, step;
  FASTCORE_INLINE void fetch(int i) const { __builtin_prefetch(reinterpret_cast<const char*>(start + i * step), 0, 2); }
};

// It takes two blocks of the arena.
class Block {
 public:
  Block(const Rows& rows, Arena& arena)
      : rows_(rows),
        size_(kItemSize[static_cast<int>(rows.dtype)]),
        packed_(rows.count > 1 && rows.row_stride == 1 && rows.stride == rows.count),
        buffer_pitch_(arena.pitch),
        buffer_(arena.take(rows.count)),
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

  // Stores what `from` has read in this tensor, which has the same dtype and has moved to the same voxels.
  void copy(const Block& from) {
    if (packed_ && from.packed_) return copy_bytes(from.at_, rows_.count * n_ * size_, at_);
    for (int64_t c = 0; c < rows_.count; ++c) {
      char* to = at_ + c * rows_.row_stride * size_;
      if (rows_.stride == 1 && from.rows_.stride == 1) {
        copy_bytes(from.at_ + c * from.rows_.row_stride * size_, n_ * size_, to);
      } else {
        move<true>(to, rows_.stride, n_, from.row(c));
      }
    }
  }

  FASTCORE_INLINE float* row(int64_t c) const { return data_ + c * pitch_; }
  FASTCORE_INLINE int64_t count() const { return rows_.count; }

  // With channels last, each row takes an equal share of that tile.
  FASTCORE_INLINE Ahead ahead(int64_t c) const {
    const int64_t offset = 2 * n_ * rows_.stride + c * (packed_ ? n_ : rows_.row_stride);
    return {reinterpret_cast<uintptr_t>(at_) + offset * size_, uintptr_t((packed_ ? 1 : rows_.stride) * size_)};
  }

 private:
  static FASTCORE_INLINE void copy_bytes(const char* from, int64_t bytes, char* to) {
    const int64_t whole = bytes - bytes % sizeof(Vec);
#pragma GCC unroll 4
    for (int64_t i = 0; i < whole; i += sizeof(Vec)) store(to + i, load<Vec>(from + i));
    for (int64_t i = whole; i < bytes; ++i) to[i] = from[i];
  }

  template <bool writing>
  void convert() {
    const int64_t count = rows_.count;
    if (!packed_ || n_ % kLanes) {
      for (int64_t c = 0; c < count; ++c) move<writing>(at_ + c * rows_.row_stride * size_, rows_.stride, n_, row(c));
      return;
    }
    const bool staged = rows_.dtype != Dtype::f32;
    float* const floats = staged ? staging_ : reinterpret_cast<float*>(at_);
    if (writing) transpose<true>(floats, count, n_, buffer_, buffer_pitch_);
    for (int64_t i = 0, all = count * n_; staged && i < all; i += kTile)
      move<writing>(at_ + i * size_, 1, all - i < kTile ? all - i : kTile, staging_ + i);
    if (!writing) transpose<false>(floats, count, n_, buffer_, buffer_pitch_);
  }

  template <bool writing>
  FASTCORE_INLINE void move(char* items, int64_t stride, int n, float* floats) const {
    writing ? encode(rows_.dtype, floats, n, items, stride) : decode(rows_.dtype, items, stride, n, floats);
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
