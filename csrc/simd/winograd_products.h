// The matrix products at Winograd's points. Each multiplies a float of the left factor by vectors of the right one.
#pragma once

#include "../convolution/winograd.h"
#include "convolution_vec.h"

namespace fastcore::winograd {
namespace {

constexpr int kRows = kSums / 2, kLine = 16;  // floats in a cache line

// Into the L2 cache.
FASTCORE_INLINE void fetch_some(Prefetch& later) {
  if (later.next == later.end) return;
  const float* const first = *later.next++;
  for (int i = 0; i < kFetchedFloats; i += kLine) __builtin_prefetch(first + i, 0, 2);
}

template <int kCount, int kVectors>
FASTCORE_INLINE void finish(const Sums<kCount, kVectors>& sums, const Product& product, float* to, int64_t row_step,
                            int64_t vector_step) {
  const Vec scale = splat(product.scale);
  const auto at = [&](int i, int j) { return to + i * row_step + j * vector_step; };
  if (product.is_first)
    sums.each([&](int i, int j, Vec sum) { store(at(i, j), scale * sum); });
  else
    sums.each([&](int i, int j, Vec sum) { store(at(i, j), scale * sum + load<Vec>(at(i, j))); });
}

// The rows from `first` on, kCount at a time, and then the rest.
template <int kCount, int kVectors>
void multiply_rows(const Product& product, int first, const float* soon, const float* next) {
  for (; first + kCount <= product.rows; first += kCount) {
    Sums<kCount, kVectors> sums;
    const float *left = product.left + first * kLanes, *right = product.right;
    Prefetch later = *product.later;
    for (int step = 4; step <= product.steps; step += 4, right += 4 * kVectors * kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums.add(left + i, kLanes, right + i * kVectors * kLanes, kLanes);
      left += step % kLanes ? 4 : product.left_pitch - (kLanes - 4);
      for (int i = 0; i < kLanes / 4; ++i) __builtin_prefetch(soon), soon += kLine;
      __builtin_prefetch(next), next += kLine;
      fetch_some(later);
    }
    product.later->next = later.next;
    finish(sums, product, product.sums + first * kLanes, kLanes, product.sums_pitch);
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
    const auto add_step = [&]() __attribute__((always_inline)) {
      sums.add(left, 1, right, product.right_pitch), left += kLanes, right += kLanes;
    };
    int steps = product.steps;
    Prefetch later = *product.later;
    for (; steps >= 4; steps -= 4) fetch_some(later), add_step(), add_step(), add_step(), add_step();
    for (; steps > 0; --steps) add_step();
    product.later->next = later.next;
    finish(sums, product, product.sums + row * product.sums_pitch + first_vector * kLanes, product.sums_pitch, kLanes);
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
