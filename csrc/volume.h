// Splits a segmentation and its labels into slabs, and runs them on threads.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "parallel.h"
#include "slab.h"
#include "tensor.h"

namespace fastcore {

// A (batch, channel, voxel) tensor with any strides.
struct Volume {
  char* data;
  Dtype dtype;
  int64_t batch, channels, voxels;
  int64_t batch_stride, channel_stride, voxel_stride;

  explicit Volume(const Tensor& t) : data(t.data), dtype(t.dtype) {
    require(t.on_cpu && t.ndim == 3 && t.dtype != Dtype::other, "expected a real (batch, channel, voxel) CPU tensor");
    require(t.numel > 0, "expected a tensor with no empty axis");
    batch = t.shape[0], channels = t.shape[1], voxels = t.shape[2];
    batch_stride = t.strides[0], channel_stride = t.strides[1], voxel_stride = t.strides[2];
  }

  bool interleaved() const { return channels > 1 && voxel_stride > channel_stride; }

  // Up to `count` channels from c on.
  Rows at(int64_t b, int64_t c, int64_t voxel, int64_t count) const {
    const int64_t offset = b * batch_stride + c * channel_stride + voxel * voxel_stride;
    return {data + offset * kItemSize[static_cast<int>(dtype)], dtype, std::min(count, channels - c), channel_stride,
            voxel_stride};
  }
};

inline LabelRule label_rule(bool indices, py::handle ignore_index) {
  return {indices, !ignore_index.is_none(), ignore_index.is_none() ? 0 : ignore_index.cast<int64_t>()};
}

// The split depends on the tensors alone, so that results have the same bits on any number of threads.
struct Slabs {
  Volume values, labels;
  LabelRule rule;
  int64_t classes;
  int64_t together;  // channels per slab
  int64_t length;    // voxels per slab
  int64_t chunks;    // slabs along the voxels
  int width = 512;

  struct Place {
    int64_t b, c, voxel, chunk;
  };

  // `coupled` says that a voxel's channels depend on each other.
  Slabs(const Volume& values, const Volume& labels, LabelRule rule, int64_t classes, bool coupled)
      : values(values), labels(labels), rule(rule), classes(classes) {
    require(labels.batch == values.batch && labels.voxels == values.voxels &&
                labels.channels == (rule.indices ? 1 : classes),
            "the labels do not fit the prediction's shape");
    require(classes > 0 && classes < 1 << 24, "the number of classes must be exact in float32");
    const bool all = coupled || rule.indices || rule.ignoring || values.interleaved() || labels.interleaved();
    together = all ? classes : 1;
    length = together > 4 ? 4096 : 16384;
    chunks = (values.voxels + length - 1) / length;
    while (width > 16 && width * together > kBlockFloats) width /= 2;
  }

  template <class F>
  void for_each(int threads, F body) const {
    const int64_t groups = classes / together;
    const size_t floats = kScratchBlocks * (together + 1) * (width + kRowGap) + 16;
    std::atomic<bool> starved = false;
    parallel_for(values.batch * groups * chunks, values.batch * classes * values.voxels, threads, [&](int64_t task) {
      float* memory = scratch(floats);
      if (!memory) return void(starved = true);
      const int64_t row = task / chunks, chunk = task % chunks;
      const Place at{row / groups, row % groups, chunk * length, chunk};
      body(Slab{values.at(at.b, at.c, at.voxel, together), labels.at(at.b, at.c, at.voxel, together), rule, together,
                std::min(length, values.voxels - at.voxel), width, memory},
           at);
    });
    if (starved) throw std::bad_alloc();
  }

 private:
  // A tile of all channels. Logits, exponentials and gradient, and the next tile's, then fit a 512 kB L2.
  static constexpr int64_t kBlockFloats = 16384;

  // This thread's working memory, or null: an exception must not leave an OpenMP loop.
  static float* scratch(size_t floats) {
    // It is not cleared: with millions of classes, that would commit gigabytes that no loop touches.
    thread_local std::unique_ptr<float[]> memory;
    thread_local size_t size = 0;
    if (size < floats) {
      memory.reset(new (std::nothrow) float[floats]);
      size = memory ? floats : 0;
    }
    return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.get()) + 63) & ~uintptr_t{63});
  }
};

}  // namespace fastcore
