// Applies a norm and its activation to vectors, with the arithmetic of norm.cpp.
#pragma once

#include "../prologue.h"
#include "convolution_vec.h"

namespace fastcore {
namespace {

class Normalizing {
 public:
  // For one channel in all lanes.
  FASTCORE_INLINE Normalizing(const Prologue& prologue, int64_t sample, int64_t channel)
      : Normalizing(prologue, sample, [&](const float* row) { return splat(row[channel]); }, 0) {}

  // For a channel in each lane, from that one on.
  FASTCORE_INLINE static Normalizing across(const Prologue& prologue, int64_t sample, int64_t channel) {
    const Ints exists = first_lanes(prologue.channels - channel < kLanes ? prologue.channels - channel : kLanes);
    return {prologue, sample, [&](const float* row) { return load_where(exists, row + channel); }, 0};
  }

  FASTCORE_INLINE Vec operator()(Vec x) const {
    const Vec z = (x - at_[kCentre]) * at_[kScale] + at_[kShift];
    return z <= 0.f ? only(leaks_, z * at_[kSlope]) : z;
  }

 private:
  template <class F>
  FASTCORE_INLINE Normalizing(const Prologue& prologue, int64_t sample, F read, int)
      : leaks_(Ints{} - !prologue.is_relu) {
    for (int i = 0; i <= kSlope; ++i)
      at_[i] = read(prologue.coefficients + sample * prologue.sample_pitch + i * prologue.channels);
  }

  Vec at_[kSlope + 1];
  Ints leaks_;
};

}  // namespace
}  // namespace fastcore
