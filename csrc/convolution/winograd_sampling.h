// Tells, from a sample of their values, which tensors Winograd's six points would treat badly.
//
// Every output of a tile gets rounding noise from every input under the tile, even from those beyond the kernel's
// reach. That is harmless for a learned layer on dense features.
#pragma once

#include "tiles.h"

namespace fastcore::winograd {

struct Sample {
  static constexpr int64_t kChannels = 16, kEach = 16, kSize = kChannels * kEach;
  float values[kSize];
  double squares = 0, squared_means = 0;  // on average

  explicit Sample(const convolution::Batch& batch) {
    const int64_t channels = batch.size[0] * batch.channels;
    for (int64_t i = 0; i < kSize; ++i)
      values[i] = batch.channel(i / kEach * channels / kChannels)[i * 2654435761 % batch.voxels()];
    for (int64_t i = 0; i < kSize; i += kEach) {
      double mean = 0;
      for (int64_t j = i; j < i + kEach; ++j)
        mean += values[j] / kEach, squares += double(values[j]) * values[j] / kSize;
      squared_means += mean * mean / kChannels;
    }
  }

  // If the weights cancel means of over twice the spread, the error is several times that of a direct sum. And around
  // the few values of a sparse image, such as one output's gradient, zeros should stay zeros.
  bool is_dense_and_centred() const {
    return squared_means <= 4 * (squares - squared_means) && std::count(values, values + kSize, 0.f) < kSize * 31 / 32;
  }

  // A filter that was written by hand, such as the ones that dilate a mask, has few values. Its result is often
  // compared with zero.
  bool looks_learned() const {
    constexpr int kMostValues = 12;
    float seen[kMostValues];
    int count = 0;
    for (int64_t i = 0; i < kSize && count < kMostValues; ++i)
      if (std::find(seen, seen + count, values[i]) == seen + count) seen[count++] = values[i];
    return count == kMostValues;
  }
};

// An output beyond this comes from an outlier, whose rounding noise would show in its neighbours.
inline float largest_output(const convolution::Batch& input, const convolution::Batch& weights) {
  const double usual = std::sqrt(Sample(input).squares * Sample(weights).squares * input.channels * weights.voxels());
  return std::min(1e4 * usual, 1e38);
}

}  // namespace fastcore::winograd
