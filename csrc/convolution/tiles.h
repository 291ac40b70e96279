// How a convolution is cut into tiles that fit the cache, and how a tile's input is copied with its padding.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <memory>
#include <new>
#include <vector>

#include "../workspace.h"
#include "groups.h"
#include "loops.h"

namespace fastcore::convolution {

using Triple = std::array<int64_t, 3>;  // (depth, height, width)
using Extent = std::array<int64_t, 4>;  // (sample, depth, height, width)
using Table = std::vector<int32_t>;

constexpr int64_t kLargestKernel = 7;
constexpr int64_t kSlack = 64;  // floats after a buffer, for loops that end on a whole vector

inline int64_t volume(const Extent& size) { return size[0] * size[1] * size[2] * size[3]; }
// The size of the fewest, most equal parts of `whole` that are no larger than `most`.
inline int64_t even_part(int64_t whole, int64_t most) {
  return divide_up(whole, divide_up(whole, std::max<int64_t>(most, 1)));
}
// An odd number of cache lines, so that channels do not compete for the same sets of the cache.
inline int64_t channel_pitch(int64_t floats) { return round_up(floats + 16, 16) | 16; }

inline const ConvolutionLoops& current_loops() {
  return *dispatch([](auto isa) { return convolution_loops(isa); });
}

struct Channels {
  int64_t first, count;
};

inline ChannelBox box_of(const Batch& batch, const Extent& start, const Extent& extent) {
  const Extent& size = batch.size;
  return {{start[0], start[1], start[2], start[3]},
          {extent[0], extent[1], extent[2], extent[3]},
          {size[0], size[1], size[2], size[3]},
          {batch.pitch.sample, size[2] * size[3], size[3], 1}};
}

// Checks a layer's geometry. If it is pointwise, makes each image one long row, which whole vectors cover better.
inline void prepare(Batch& first, Batch& second, const Batch& weights, const Triple& stride, const Triple& padding) {
  require(first.size[0] == second.size[0], "a convolution's input and output must have the same batch size");
  require(!first.is_interleaved() && !second.is_interleaved() && weights.is_contiguous(),
          "the direct convolution takes nothing that is channels-last");
  for (int axis = 0; axis < 3; ++axis)
    require(weights.size[axis + 1] <= kLargestKernel && (stride[axis] == 1 || stride[axis] == 2) &&
                padding[axis] >= 0 && padding[axis] <= kLargestKernel,
            "a convolution's kernel size and padding must be at most 7, and its stride 1 or 2");
  if (weights.voxels() == 1 && stride == Triple{1, 1, 1} && padding == Triple{} && first.size == second.size)
    first.size = second.size = {first.size[0], 1, 1, first.voxels()};
}

// One axis of a convolution, as a sum over a grid: at position q, tap t adds
//   input[q * input_stride + origin + shift[t]]  to  output[q * phases + phase[t]].
// A transposed convolution of stride 2 is thus two plain ones, whose outputs alternate.
struct Axis {
  int64_t taps = 1, input_stride = 1, phases = 1, origin = 0, span = 1;
  std::array<int64_t, kLargestKernel> shift{}, phase{};

  Axis() = default;  // the samples
  Axis(int64_t kernel, int64_t stride, int64_t padding, bool transposed) : taps(kernel) {
    (transposed ? phases : input_stride) = stride;
    for (int64_t t = 0; t < taps; ++t) {
      phase[t] = (t + (phases - 1) * padding) % phases;
      shift[t] = transposed ? (padding + phase[t] - t) / phases : t - padding;
    }
    origin = *std::min_element(shift.begin(), shift.begin() + taps);
    for (int64_t t = 0; t < taps; ++t) shift[t] -= origin, span = std::max(span, shift[t] + 1);
  }
};

using Axes = std::array<Axis, 4>;

inline Axes make_axes(const Batch& weights, const Triple& stride, const Triple& padding, bool transposed) {
  Axes axes;
  for (int i = 0; i < 3; ++i) axes[i + 1] = Axis(weights.size[i + 1], stride[i], padding[i], transposed);
  return axes;
}

// A box of the grid.
struct Tile {
  Extent start, size;
};

struct Tiling {
  Extent grid, size, counts;

  // Tiles of at most about `positions`. Long runs of memory stream best, and a squat box has the smallest halo.
  Tiling(const Extent& whole, int64_t positions, int lanes) : grid(whole) {
    const int64_t widest = std::max<int64_t>(positions / std::min<int64_t>(grid[1] * grid[2], 4), 64);
    size[3] = std::min(grid[3], round_up(even_part(grid[3], widest), lanes));
    const int64_t rows = std::max<int64_t>(positions / size[3], 1);
    const int64_t planes = std::clamp<int64_t>(std::lround(std::sqrt(rows / 2.)), 1, grid[1]);
    size[2] = even_part(grid[2], rows / planes);
    size[1] = even_part(grid[1], rows / size[2]);
    size[0] = even_part(grid[0], rows / (size[1] * size[2]));
    for (int axis = 0; axis < 4; ++axis) counts[axis] = divide_up(grid[axis], size[axis]);
  }

  int64_t count() const { return volume(counts); }

  Tile operator[](int64_t index) const {
    Tile tile;
    for (int axis = 3; axis >= 0; index /= counts[axis--]) {
      tile.start[axis] = index % counts[axis] * size[axis];
      tile.size[axis] = std::min(size[axis], grid[axis] - tile.start[axis]);
    }
    return tile;
  }
};

// Working memory that starts on a cache line.
class Buffer {
 public:
  float* reserve(int64_t floats) {
    if (static_cast<int64_t>(memory_.size()) < floats + 2 * kSlack) memory_.assign(floats + 2 * kSlack, 0.f);
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.data()), 64));
  }

 private:
  std::vector<float> memory_;
};

// Lists the memory that a product should fetch while it computes.
class Lookahead {
 public:
  Prefetch* restart() { return &(prefetch_ = {lines_, lines_}); }

  void add(const float* row, int64_t length) {
    const int64_t used = prefetch_.end - lines_, count = std::min(divide_up(length, 16), kMostLines - used);
    for (int64_t i = 0; i < count; ++i) lines_[used + i] = row + 16 * i;
    prefetch_.end += count;
  }

  void add(const Batch& batch, const ChannelBox& box, Channels channels) {
    if (batch.numel() < kCachedFloats) return;
    Extent from, to;
    for (int i = 0; i < 4; ++i)
      from[i] = std::max<int64_t>(box.start[i], 0), to[i] = std::min(box.start[i] + box.size[i], box.limit[i]);
    const int64_t joined = to[3] - from[3] == box.limit[3] ? to[2] - from[2] : 1;  // whole rows follow each other
    for (int64_t c = channels.first; from[3] < to[3] && c < channels.first + channels.count; ++c)
      for (int64_t n = from[0]; n < to[0]; ++n)
        for (int64_t d = from[1]; d < to[1]; ++d)
          for (int64_t h = from[2]; h < to[2]; h += joined)
            add(batch.at(0, c) + n * box.stride[0] + d * box.stride[1] + h * box.stride[2] + from[3],
                joined * (to[3] - from[3]));
  }

 private:
  static constexpr int64_t kMostLines = 6144, kCachedFloats = 1 << 18;
  std::vector<const float*> memory_ = std::vector<const float*>(kMostLines);
  const float** lines_ = memory_.data();
  Prefetch prefetch_{};
};

// Each thread keeps its own, of a few megabytes, so that no call pays for fresh pages.
struct Scratch {
  Buffer image, factors, sums, planar;
  Table starts, targets, offsets, slots;
  Lookahead lookahead;
};

// Where each position of a dense box lies, for every `every`-th along the rows, given the distances along each axis.
inline void list_positions(const Extent& size, int64_t every, const Extent& pitch, Table& table) {
  table.resize(size[0] * size[1] * size[2] * divide_up(size[3], every));
  int32_t* next = table.data();
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d)
      for (int64_t h = 0; h < size[2]; ++h)
        for (int64_t w = 0; w < size[3]; w += every)
          *next++ = n * pitch[0] + d * pitch[1] + h * pitch[2] + w * pitch[3];
}

inline Extent dense_pitches(const Extent& size) { return {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1}; }

// The padded copy of the input that a tile reads.
//
// Vectors along a row of stride 2 need neighbours side by side, so then a channel's even columns precede its odd ones.
class PaddedInput {
 public:
  // A position is `every` neighbours along a row: one, or a vector.
  PaddedInput(const Batch& input, const Axes& axes, const Tile& tile, int64_t every)
      : input_(input), axes_(axes), tile_(tile), every_(every), is_split_(every > 1 && axes[3].input_stride == 2) {
    Extent start, size;
    for (int i = 0; i < 4; ++i) {
      start[i] = tile.start[i] * axes[i].input_stride + axes[i].origin;
      size[i] = (round_up(tile.size[i], i == 3 ? every : 1) - 1) * axes[i].input_stride + axes[i].span;
    }
    if (is_split_) size[3] = round_up(size[3], 2);
    box_ = box_of(input, start, size);
    if (is_split_) size[3] /= 2;
    pitches_ = dense_pitches(size);
    floats_ = volume(size);
    part_pitch_ = channel_pitch(floats_);
  }

  const ChannelBox& box() const { return box_; }
  int64_t pitch() const { return part_pitch_ << is_split_; }  // between channels

  // From a position to what one tap reads, with the taps counted in the weights' order.
  int64_t tap_offset(int64_t d, int64_t h, int64_t w) const {
    const int64_t column = axes_[3].shift[w];
    return axes_[1].shift[d] * pitches_[1] + axes_[2].shift[h] * pitches_[2] +
           (is_split_ ? column % 2 * part_pitch_ + column / 2 : column);
  }

  void list(Table& positions) const {
    Extent pitch = pitches_;
    for (int i = 0; i < 4 - is_split_; ++i) pitch[i] *= axes_[i].input_stride;
    list_positions(tile_.size, every_, pitch, positions);
  }

  const float* read(const ConvolutionLoops& loops, int64_t first_channel, int64_t channels, Scratch& scratch) const {
    float* const image = scratch.image.reserve(channels * pitch());
    float* const mixed = is_split_ ? scratch.planar.reserve(pitch()) : nullptr;
    for (int64_t c = 0; c < channels; ++c) {
      float* const copy = image + c * pitch();
      loops.read_box(input_.at(0, first_channel + c), input_.end(), box_, is_split_ ? mixed : copy);
      if (is_split_) loops.deinterleave(mixed, floats_, copy, copy + part_pitch_);
    }
    return image;
  }

 private:
  const Batch& input_;
  const Axes& axes_;
  Tile tile_;
  int64_t every_;
  bool is_split_;
  ChannelBox box_;
  Extent pitches_;
  int64_t floats_, part_pitch_;
};

// How many output channels a product across channels takes at once.
inline int64_t channel_block(const ConvolutionLoops& loops, int64_t channels) {
  const int64_t pair = 2 * loops.lanes;
  if (channels <= loops.lanes) return loops.lanes;
  return loops.most_columns == 8 && divide_up(channels, pair) % 2 == 0 ? 2 * pair : pair;
}

// Whether vectors along rows of `width`, which run at `relative_speed` when full, beat vectors across `channels`.
inline bool prefers_rows(const ConvolutionLoops& loops, int64_t width, int64_t channels, double relative_speed) {
  const int64_t block = channel_block(loops, channels);
  const double speed_across = block == loops.lanes ? 0.53 : 1.;  // a single vector needs a load for each product
  return relative_speed * width / round_up(width, loops.lanes) > speed_across * channels / round_up(channels, block);
}

inline Scratch& thread_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

// Calls body(task, scratch) on the threads. `work` counts multiplications.
template <class F>
void run_tasks(int64_t tasks, double work, int threads, F body) {
  std::atomic<bool> out_of_memory = false;
  parallel_for(tasks, static_cast<int64_t>(std::min(work / 16, 1e15)), threads, [&](int64_t task) {
    try {  // an exception must not leave an OpenMP loop
      body(task, thread_scratch());
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

// Splits a weight's gradient into groups of channels, and its sum over `positions` into runs, which it adds in float64.
// body(run, runs, inputs, outputs, gradient, scratch) writes one run's sums to a tensor of the weight's shape.
template <class F>
void sum_runs(const Batch& result, int64_t input_group, int64_t output_group, int64_t most_runs, int64_t positions,
              int threads, F body) {
  constexpr int64_t kTasks = 64, kPartialFloats = 1 << 20, kPiece = 1024;
  const int64_t weights = result.numel(), inputs = result.channels, outputs = result.size[0];
  const int64_t output_groups = divide_up(outputs, output_group),
                groups = output_groups * divide_up(inputs, input_group);
  int64_t runs = std::min({most_runs, divide_up(kTasks, groups), divide_up(kPartialFloats, weights)});
  if (runs > 1 && runs * groups % 2) --runs;  // an even number of tasks shares out better
  const Workspace space(runs > 1 ? runs * weights : 0);
  float* const partial = space.data();
  run_tasks(runs * groups, 1. * positions * weights, threads, [&](int64_t task, Scratch& scratch) {
    const int64_t run = task / groups, c = task % groups / output_groups * input_group;
    const int64_t k = task % output_groups * output_group;
    body(run, runs, Channels{c, std::min(input_group, inputs - c)}, Channels{k, std::min(output_group, outputs - k)},
         partial ? partial + run * weights : result.data, scratch);
  });
  parallel_for(partial ? divide_up(weights, kPiece) : 0, runs * weights, threads, [&](int64_t piece) {
    const int64_t first = piece * kPiece, count = std::min(kPiece, weights - first);
    double totals[kPiece] = {};
    for (int64_t run = 0; run < runs; ++run)
      for (int64_t i = 0; i < count; ++i) totals[i] += partial[run * weights + first + i];
    std::copy_n(totals, count, result.data + first);
  });
}

// In strips.cpp. They return false if the layer does not suit them, or if the result is not finite.
bool convolve_by_strips(const Batch& input, const Batch& weights, const float* bias, const Batch& output,
                        const Triple& stride, Triple padding, bool transposed, int threads);
bool weight_gradient_by_strips(const Batch& input, const Batch& upstream, const Batch& result, const Triple& stride,
                               const Triple& padding, int threads);

}  // namespace fastcore::convolution
