// The matrix products at Winograd's points. Each multiplies a float of the left factor by vectors of the right one.
#pragma once

#include "../convolution/winograd.h"
#include "convolution_vec.h"

namespace fastcore::winograd {
namespace {

constexpr int kRows = kSums / 2, kLine = 16;  // floats in a cache line

template <int kCount, int kVectors>
struct Sums {
  Vec at[kCount][kVectors] = {};

  FASTCORE_INLINE void add(const float* left, int64_t left_step, const float* right, int64_t right_step) {
    Vec factors[kVectors];
#pragma GCC unroll 3
    for (int j = 0; j < kVectors; ++j) factors[j] = in_register(load<Vec>(right + j * right_step));
#pragma GCC unroll 12
    for (int i = 0; i < kCount; ++i) {
      const Vec value = splat(left[i * left_step]);
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j) add_product(at[i][j], value, factors[j]);
    }
  }

  FASTCORE_INLINE void finish(const Product& product, float* sums, int64_t row_step, int64_t vector_step) {
    const Vec scale = splat(product.scale);
    const auto each = [&](auto result) {
#pragma GCC unroll 3
      for (int j = 0; j < kVectors; ++j)
#pragma GCC unroll 12
        for (int i = 0; i < kCount; ++i) {
          float* const to = sums + i * row_step + j * vector_step;
          store(to, result(at[i][j], to));
        }
    };
    if (product.is_first)
      each([&](Vec sum, const float*) { return scale * sum; });
    else
      each([&](Vec sum, const float* before) { return scale * sum + load<Vec>(before); });
  }
};

// The rows from `first` on, kCount at a time, and then the rest.
template <int kCount, int kVectors>
void multiply_rows(const Product& product, int first, const float* soon, const float* next) {
  for (; first + kCount <= product.rows; first += kCount) {
    Sums<kCount, kVectors> sums;
    const float *left = product.left + first * kLanes, *right = product.right;
    for (int step = 4; step <= product.steps; step += 4, right += 4 * kVectors * kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums.add(left + i, kLanes, right + i * kVectors * kLanes, kLanes);
      left += step % kLanes ? 4 : product.left_pitch - (kLanes - 4);
      for (int i = 0; i < kLanes / 4; ++i) __builtin_prefetch(soon), soon += kLine;
      __builtin_prefetch(next), next += kLine;
    }
    sums.finish(product, product.sums + first * kLanes, kLanes, product.sums_pitch);
  }
  if constexpr (kCount > 1)
    if (first < product.rows) multiply_rows<kCount - 1, kVectors>(product, first, soon, next);
}

void multiply(const Product& product) {
  (product.vectors == 2 ? multiply_rows<kRows, 2> : multiply_rows<kRows, 1>)(product, 0, product.soon, product.next);
}

template <int kVectors>
void correlate_vectors(const Product& product, int first_vector, const float*& soon, const float*& next) {
  constexpr int kCount = kLanes / 2;
  for (int row = 0; row < product.rows; row += kCount) {
    Sums<kCount, kVectors> sums;
    const float* left = product.left + row / kLanes * product.left_pitch + row % kLanes;
    const float* right = product.right + first_vector * product.right_pitch;
    for (int i = 0; i < kCount * kVectors * kLanes / kLine; ++i) __builtin_prefetch(soon), soon += kLine;
    for (int i = 0; i < 8; ++i) __builtin_prefetch(next), next += kLine;
#pragma GCC unroll 2
    for (int step = 0; step < product.steps; ++step, left += kLanes, right += kLanes)
      sums.add(left, 1, right, product.right_pitch);
    sums.finish(product, product.sums + row * product.sums_pitch + first_vector * kLanes, product.sums_pitch, kLanes);
  }
}

void correlate(const Product& product) {
  const float *soon = product.soon, *next = product.next;
  for (int done = 0; done < product.vectors;) {
    const int left = product.vectors - done, vectors = left == 1 ? 1 : left == 2 || left == 4 ? 2 : 3;
    (vectors == 1   ? correlate_vectors<1>
     : vectors == 2 ? correlate_vectors<2>
                    : correlate_vectors<3>)(product, done, soon, next);
    done += vectors;
  }
}

}  // namespace
}  // namespace fastcore::winograd
