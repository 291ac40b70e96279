// Tells, from a sample of their values, which tensors Winograd's larger tiles would treat badly.
//
// Every output of a tile gets rounding noise from every input under the tile, even from those beyond the kernel's
// reach. That is harmless for a learned layer on dense features.
#pragma once

#include "../prologue.h"
#include "tiles.h"

namespace fastcore::winograd {

constexpr int64_t kScatter = 2654435761;  // a prime, whose multiples spread over any image

// A voxel of a sample's channel, as the layer gets it.
inline float voxel_of(const Batch& batch, const Prologue& prologue, int64_t sample, int64_t channel, int64_t voxel) {
  const float x = *batch.at(sample, channel, voxel);
  if (!prologue.coefficients) return x;
  const float* const own = prologue.coefficients + sample * prologue.sample_pitch + channel;
  const float z = (x - own[kCentre * batch.channels]) * own[kScale * batch.channels] + own[kShift * batch.channels];
  return std::max(z, 0.f) + (prologue.is_relu ? 0 : std::min(z, 0.f) * own[kSlope * batch.channels]);
}

struct Sample {
  static constexpr int64_t kChannels = 16, kEach = 16, kSize = kChannels * kEach;
  float values[kSize];
  double squares = 0, squared_means = 0;  // on average

  explicit Sample(const Batch& batch, const Prologue& prologue = {}) {
    for (int64_t j = 0; j < kChannels; ++j) {  // from all over the batch, and not the same channel of each sample
      const int64_t sample = j * batch.size[0] / kChannels, channel = j * kScatter % batch.channels;
      for (int64_t i = j * kEach; i < (j + 1) * kEach; ++i)
        values[i] = voxel_of(batch, prologue, sample, channel, i * kScatter % batch.voxels());
    }
    for (int64_t i = 0; i < kSize; i += kEach) {
      double mean = 0;
      for (int64_t j = i; j < i + kEach; ++j)
        mean += values[j] / kEach, squares += double(values[j]) * values[j] / kSize;
      squared_means += mean * mean / kChannels;
    }
  }

  // If the weights cancel means of over twice the spread, the error is several times that of a direct sum.
  bool is_centred() const { return squared_means <= 4 * (squares - squared_means); }

  // Around the few values of a sparse image, such as one output's gradient, zeros should stay zeros.
  bool is_dense() const { return std::count(values, values + kSize, 0.f) < kSize * 31 / 32; }

  // A filter that was written by hand, such as the ones that dilate a mask, has few values. Its result is often
  // compared with zero. One that has yet to learn may be all zeros, and then any other output counts as an outlier.
  bool looks_learned() const {
    constexpr int kMostValues = 12;
    float seen[kMostValues];
    int count = 0;
    for (int64_t i = 0; i < kSize && count < kMostValues; ++i)
      if (std::find(seen, seen + count, values[i]) == seen + count) seen[count++] = values[i];
    return count == kMostValues || squares == 0;
  }
};

// For each sample and channel. Each sample has its own, or one's large values would drown another's small ones.
inline std::vector<float> rough_means(const Batch& input, const Prologue& prologue, int threads) {
  const int64_t count = std::min(Sample::kEach, input.voxels());
  int64_t voxels[Sample::kEach];
  for (int64_t i = 0; i < count; ++i) voxels[i] = (i + 1) * kScatter % input.voxels();
  std::vector<float> means(input.size[0] * input.channels);
  parallel_for(input.size[0], 4 * count * means.size(), threads, [&](int64_t sample) {
    for (int64_t c = 0; c < input.channels; ++c) {
      float total = 0;
      for (int64_t i = 0; i < count; ++i) total += voxel_of(input, prologue, sample, c, voxels[i]);
      means[sample * input.channels + c] = total / count;
    }
  });
  return means;
}

// Takes a rough mean out of each of the input's channels, and puts its share of the output into a bias for each sample.
// The padding then holds minus the mean, and a layer without padding would have that in the tiles that overhang the
// image.
struct Centring {
  std::vector<float> means, bias;

  Centring(const Batch& input, const Prologue& prologue, const Batch& weights, const float* given, int threads)
      : means(rough_means(input, prologue, threads)), bias(input.size[0] * weights.size[0]) {
    const int64_t samples = input.size[0], outputs = weights.size[0], taps = weights.voxels();
    std::vector<double> by_channel(means.size());
    for (int64_t n = 0; n < samples; ++n)
      for (int64_t c = 0; c < input.channels; ++c) by_channel[c * samples + n] = means[n * input.channels + c];
    parallel_for(outputs, weights.numel(), threads, [&](int64_t k) {
      std::vector<double> totals(samples, given ? given[k] : 0);
      for (int64_t c = 0; c < input.channels; ++c) {
        float gain = 0;
        for (int64_t tap = 0; tap < taps; ++tap) gain += *weights.at(k, c, tap);
        for (int64_t n = 0; n < samples; ++n) totals[n] += gain * by_channel[c * samples + n];
      }
      for (int64_t n = 0; n < samples; ++n) bias[n * outputs + k] = totals[n];
    });
  }
};

// An output beyond this comes from an outlier, whose rounding noise would show in its neighbours.
inline float largest_output(const Batch& input, const Prologue& prologue, const Batch& weights, int64_t outputs) {
  const double usual = std::sqrt(Sample(input, prologue).squares * Sample(weights).squares * weights.numel() / outputs);
  return std::min(1e4 * usual, 1e38);
}

}  // namespace fastcore::winograd
