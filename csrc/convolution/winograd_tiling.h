// Cuts an image into Winograd's tiles, and shares the work among threads.
#pragma once

#include <pybind11/stl.h>

#include "tiles.h"
#include "winograd.h"

namespace fastcore::winograd {

using convolution::Batch;
using convolution::ceil_div;
using convolution::even_part;
using convolution::round_up;
using convolution::Triple;

inline Image image_of(const Batch& batch, const float* means = nullptr) {
  return {batch.data, batch.channels, {batch.size[1], batch.size[2], batch.size[3]}, means};
}

// Consecutive points do not compete for the same sets of the cache.
inline int64_t point_pitch(int64_t floats) { return round_up(floats, 32) + 16; }

// Groups of tiles are numbered along (sample, depth, height, width).
class Tiling {
 public:
  const Loops& loops = *dispatch([](auto isa) { return winograd::loops(isa); });
  Axes axes;
  int64_t points = 1, taps = 1, groups, tiles_per_group;
  std::vector<float> scales{1.f};  // what the transforms leave out, for each point

  Tiling(const Batch& input, const Batch& output, const Batch& weights, const Triple& tile, const Triple& dilation) {
    require(input.size[0] == output.size[0], "a convolution's input and output must have the same batch size");
    std::vector<double> factors{1};
    for (int i = 0; i < 3; ++i) {
      const int64_t r = weights.size[i + 1], m = tile[i], d = dilation[i];
      const int64_t grown = output.size[i + 1] - input.size[i + 1] + (r - 1) * d;  // twice the padding
      require((r == 1 && m == 1) || (r == 3 && (m == 2 || m == 4)) || (r == 5 && m == 2), "no such Winograd tile");
      require(d >= 1 && d <= 32 && grown >= 0 && grown % 2 == 0 && grown <= 2 * (r - 1) * d,
              "no such padding or dilation");
      axes[i] = {int(r), int(m), int(m + r - 1), int(d), int(grown / 2)};
      const int64_t size = output.size[i + 1], whole = size / (m * d);
      counts_[i] = i == 2 ? ceil_div(size, m * d) : whole * d + std::min(d, size - whole * m * d);
      points *= axes[i].points, taps *= r;
      factors = with_axis(factors, axes[i].points);
    }
    scales.assign(factors.begin(), factors.end());
    groups = output.size[0] * counts_[0] * counts_[1] * counts_[2], tiles_per_group = dilation[2];
    most_groups_ = even_part(counts_[2], std::max<int64_t>((kMostRowFloats - 4) / (tile[2] * dilation[2]), 1));
  }

  int64_t tiles() const { return groups * tiles_per_group; }

  // About that many tiles, in groups. Whole rows if it can be, since each run reads some inputs twice.
  int64_t block_of(int64_t tiles) const {
    const int64_t wanted = std::max<int64_t>(tiles / tiles_per_group, 1), row = counts_[2];
    if (wanted * 3 < row * 2) return even_part(row, wanted);
    return std::min(groups, (wanted + row / 2) / row * row);
  }

  // Calls visit(run, index of its first tile among these) for the groups from `first` to `end`.
  template <class F>
  void each_run(int64_t first, int64_t end, F visit) const {
    for (int64_t at = first; at < end;) {
      const int64_t x = at % counts_[2], row = at / counts_[2],
                    count = std::min({end - at, counts_[2] - x, most_groups_});
      const Run run{
          row / counts_[1] / counts_[0],
          {origin(0, row / counts_[1] % counts_[0]), origin(1, row % counts_[1]), x * axes[2].tile * tiles_per_group},
          int(count)};
      visit(run, (at - first) * tiles_per_group);
      at += count;
    }
  }

  // Takes some vectors of channels of those groups to the points.
  template <class Transform>
  void to_points(Transform transform, const Image& image, int64_t first, int64_t end, int64_t channel, int64_t vectors,
                 const Points& to, float* scratch) const {
    each_run(first, end, [&](const Run& run, int64_t tile) {
      for (int64_t i = 0; i < vectors; ++i)
        transform(axes, image, run, channel + i * loops.lanes, to.data + i * to.vector_pitch + tile * loops.lanes,
                  to.point_pitch, scratch);
    });
  }

  // The floats that any of the loops needs for itself.
  int64_t scratch() const {
    const int64_t row = round_up((most_groups_ * axes[2].tile + 4) * tiles_per_group, loops.lanes);
    const auto [depth, height, width] = axes;
    const int64_t per_tile = depth.tile * (height.tile * width.points + height.points) + width.tile;
    const int64_t for_input = 37 * row + 128, for_weights = 400 * 8;
    const int64_t for_output = per_tile * most_groups_ * tiles_per_group + loops.lanes;
    return round_up(std::max({for_input, for_output, for_weights}) * loops.lanes, 16);
  }

 private:
  int64_t counts_[3], most_groups_;

  int64_t origin(int axis, int64_t index) const {
    const int64_t d = axes[axis].dilation;
    return index / d * d * axes[axis].tile + index % d;
  }

  static std::vector<double> with_axis(const std::vector<double>& outer, int points) {
    const double a = kNear * kNear, b = kFar * kFar, near = 2 * a * (a - b), far = 2 * b * (b - a);
    using Divisors = std::vector<double>;
    std::vector<double> factors;
    for (const double factor : outer)
      for (const double divisor : points == 6   ? Divisors{a * b, near, near, far, far, 1}
                                  : points == 4 ? Divisors{-1, 2, 2, 1}
                                                : Divisors{1})
        factors.push_back(factor / divisor);
    return factors;
  }
};

// Memory from Python's `allocate(floats)`, whose pool spares it page faults: a shared part, and one for each thread.
class Workspace {
 public:
  float* shared;

  Workspace(const py::function& allocate, int64_t shared_floats, int64_t own_floats, int64_t most_tasks, int threads)
      : own_floats_(round_up(own_floats, 16)),
        threads_(std::max(threads, 1)),
        parts_(std::min<int64_t>(threads_, most_tasks)) {
    const int64_t count = round_up(shared_floats, 16) + parts_ * own_floats_;
    tensor_ = allocate(count);
    shared = floats(tensor_, count, "the workspace"), own_ = shared + round_up(shared_floats, 16);
    prepare_output(Tensor(tensor_));
  }

  // Calls body(task, the thread's memory) for each task, until one returns false. Returns whether none did.
  template <class F>
  bool run(int64_t tasks, F body) const {
    std::atomic<int64_t> next{0}, parts{0};
    std::atomic<bool> is_sound{true};
    const int64_t grain = std::max<int64_t>(1, tasks / (16 * threads_));  // neighbours share their input
    const auto work = [&] {
      const int64_t part = parts++;
      for (int64_t first; part < parts_ && (first = next.fetch_add(grain)) < tasks;)
        for (int64_t i = first; i < std::min(first + grain, tasks) && is_sound; ++i)
          if (!body(i, own_ + part * own_floats_)) is_sound = false;
    };
    parts_ > 1 && tasks > 1 ? on_each_thread(threads_, work) : work();
    return is_sound;
  }

 private:
  py::object tensor_;
  float* own_;
  int64_t own_floats_;
  int threads_;
  int64_t parts_;
};

}  // namespace fastcore::winograd
