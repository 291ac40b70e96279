// A float32 batch of 2-D or 3-D images, as the convolutions and the ops that treat each channel alone take it.
#pragma once

#include <array>

#include "pitches.h"
#include "tensor.h"

namespace fastcore {

// Four axes have a depth of one. For weights, `size` starts with their first axis and `channels` is the second.
struct Batch {
  float* data;
  int64_t channels;
  std::array<int64_t, 4> size;  // (sample, depth, height, width)
  Pitches pitch;

  Batch(py::handle handle, const char* name) {
    const Tensor t(handle);
    require((t.ndim == 4 || t.ndim == 5) && t.numel > 0, "expected a batch of 2-D or 3-D images that is not empty");
    data = reinterpret_cast<float*>(t.data), channels = t.shape[1];
    size = {t.shape[0], t.ndim == 5 ? t.shape[2] : 1, t.shape[t.ndim - 2], t.shape[t.ndim - 1]};
    pitch = {size[0] > 1 ? t.strides[0] : t.numel, channels > 1 ? t.strides[1] : voxels(), 1};
    bool fits = t.on_cpu && t.dtype == Dtype::f32 && t.aligned();
    for (int64_t axis = t.ndim - 1, inside = 1; axis > 1; inside *= t.shape[axis--]) {
      if (inside == 1 && t.shape[axis] > 1) pitch.voxel = t.strides[axis];
      fits &= t.shape[axis] == 1 || t.strides[axis] == inside * pitch.voxel;
    }
    if (!fits || (is_interleaved() ? pitch.channel != 1 || pitch.voxel < channels : pitch.channel != voxels()))
      throw py::value_error(std::string(name) + " must be an aligned float32 CPU tensor, contiguous or channels-last");
  }

  bool is_interleaved() const { return pitch.voxel != 1; }
  bool is_contiguous() const { return !is_interleaved() && pitch.sample == channels * voxels(); }
  int64_t voxels() const { return size[1] * size[2] * size[3]; }
  int64_t numel() const { return size[0] * channels * voxels(); }
  float* at(int64_t sample, int64_t channel, int64_t voxel = 0) const {
    return data + sample * pitch.sample + channel * pitch.channel + voxel * pitch.voxel;
  }
  const float* end() const { return at(size[0] - 1, channels - 1, voxels() - 1) + 1; }

  // One of several equal parts of the channels.
  Batch group(int64_t index, int64_t groups) const {
    Batch part = *this;
    part.channels /= groups, part.data = at(0, index * part.channels);
    return part;
  }

  // The same for weights, whose first axis is the one that is split.
  Batch group_of_weights(int64_t index, int64_t groups) const {
    Batch part = *this;
    part.size[0] /= groups, part.data = at(index * part.size[0], 0);
    return part;
  }
};

}  // namespace fastcore
