// What the gather's driver and its vector loops share.
#pragma once

#include <cstdint>

#include "../kernels/_gather.h"
#include "isa.h"

namespace fastcore {

constexpr int64_t kGatherItemSize[] = {4, 2, 2, 8, 1, 1, 2, 4, 8, 1, 2};  // by gather::Type
constexpr int kNumbersSlack = 16;  // floats after the last of the numbers, which a vector load may touch

// What becomes of the output voxels.
enum class GatherGoal { store, statistics, nonzero_statistics, bounding_box, labels };

struct Moments {
  double count = 0, low = __builtin_inf(), high = -__builtin_inf(), sum = 0;
  double squares = 0;  // of the deviations from the mean
};

// Chan's formula. It keeps the sum and not the mean, so that an infinite value leaves the mean infinite.
static inline void merge(Moments& total, const Moments& part) {
  if (!part.count) return;
  const double gap = total.count ? part.sum / part.count - total.sum / total.count : 0;
  total.squares += part.squares + gap * gap * (total.count * part.count / (total.count + part.count));
  total.count += part.count, total.sum += part.sum;
  if (part.low < total.low || part.low != part.low) total.low = part.low;
  if (part.high > total.high || part.high != part.high) total.high = part.high;
}

struct VoxelBox {
  int start[3] = {INT32_MAX, INT32_MAX, INT32_MAX}, stop[3] = {0, 0, 0};
};

static inline void extend(VoxelBox& box, int axis, int start, int stop) {
  if (start < box.start[axis]) box.start[axis] = start;
  if (stop > box.stop[axis]) box.stop[axis] = stop;
}

using gather::AxisTaps;

struct Span {
  int start, count;
};

// The part of the window that some output indices read.
static inline Span source_span(const AxisTaps& taps, Span out) {
  if (!taps.indices) return out;
  int low = INT32_MAX, high = -1;
  for (int64_t i = out.start * taps.count; i < (out.start + out.count) * taps.count; ++i) {
    if (taps.weights && taps.weights[i] == 0) continue;
    if (taps.indices[i] < low) low = taps.indices[i];
    if (taps.indices[i] > high) high = taps.indices[i];
  }
  return high < 0 ? Span{0, 1} : Span{low, high - low + 1};
}

// Whether the source's memory runs across the output's rows, as it does in Fortran order, and not along them.
static inline bool is_transposed(const gather::Plan& plan, int row_axis) {
  return plan.window[row_axis] > 1 && __builtin_llabs(plan.stride[row_axis]) < __builtin_llabs(plan.stride[2]);
}

// A block of one plan's output, in all channels. Its shape affects the speed, but no voxel's value.
//
// It is made a plane at a time. A plane's rows run along axis 2 and follow each other along `row_axis`, 0 or 1.
struct GatherBlock {
  const gather::Plan& plan;
  const gather::Instruction* instructions;
  const float* numbers;
  Span span[3];
  int row_axis;
  GatherGoal goal;
  Moments* moments;  // for each channel
  VoxelBox* box;
  float* (*scratch)(int64_t floats);  // this thread's working memory, aligned to 64 bytes; null if there is none
};

using GatherLoop = void (*)(const GatherBlock&);

GatherLoop gather_loop(isa::baseline);
GatherLoop gather_loop(isa::avx2);
GatherLoop gather_loop(isa::avx512);

}  // namespace fastcore
