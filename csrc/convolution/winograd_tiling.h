// Cuts an image into Winograd's tiles, and shares the work among threads.
#pragma once

#include <pybind11/stl.h>

#include "tiles.h"
#include "winograd.h"

namespace fastcore::winograd {

using convolution::count_groups;
using convolution::even_part;
using convolution::for_each_group;
using convolution::Triple;

inline Image image_of(const Batch& batch, const Prologue& prologue = {}, const float* means = nullptr) {
  return {batch.data, batch.channels, {batch.size[1], batch.size[2], batch.size[3]}, batch.pitch, prologue, means};
}

inline Weights weights_of(const Batch& kernel, bool is_flipped) {
  const auto [first, second, tap] = kernel.pitch;
  return is_flipped ? Weights{kernel.data, kernel.size[0], kernel.channels, first, second, tap, true}
                    : Weights{kernel.data, kernel.channels, kernel.size[0], second, first, tap, false};
}

// Consecutive points do not compete for the same sets of the cache.
inline int64_t point_pitch(int64_t floats) { return round_up(floats, 32) + 16; }

using Options = std::array<Triple, 3>;  // the tile, the dilation and the stride

// Lists the memory that the products fetch, so that the transforms after them need not wait for it.
class Upcoming {
 public:
  Prefetch prefetch{starts_, starts_};

  void clear() { prefetch = {starts_, starts_}; }

  void add(const float* first, int64_t length, int64_t rows, int64_t pitch) {
    if (length == pitch) length *= rows, rows = 1;
    const float** next = starts_ + (prefetch.end - starts_);
    for (const int64_t each = divide_up(length, kFetchedFloats); rows > 0; --rows, first += pitch)
      for (int64_t i = 0; i < each && next != starts_ + kMost; ++i) *next++ = first + i * kFetchedFloats;
    prefetch.end = next;
  }

  void add(const Weights& weights, int64_t taps, int64_t input, int64_t inputs, int64_t output, int64_t outputs) {
    inputs = std::min(inputs, weights.inputs - input), outputs = std::min(outputs, weights.outputs - output);
    const float* const first = weights.data + input * weights.input_pitch + output * weights.output_pitch;
    if (weights.is_flipped) std::swap(inputs, outputs);
    if (weights.tap_pitch == 1)
      add(first, inputs * taps, outputs, weights.is_flipped ? weights.input_pitch : weights.output_pitch);
    else
      add(first, inputs, outputs * taps, weights.tap_pitch);
  }

 private:
  static constexpr int64_t kMost = 4096;
  const float* starts_[kMost];
};

// Groups of tiles are numbered along (sample, depth, height, width).
class Tiling {
 public:
  const Loops& loops = *dispatch([](auto isa) { return winograd::loops(isa); });
  Axes axes;
  int64_t points = 1, plane_points, taps = 1, groups, tiles_per_group;
  std::vector<float> scales{1.f};  // what the transforms leave out, for each point

  Tiling(const Batch& input, const Batch& output, const Batch& weights, const Options& options, bool is_transposed) {
    const auto& [tile, dilation, stride] = options;
    const bool are_free =
        stride[1] == 1 && std::none_of(&tile[1], &tile[1] + 2, [](int64_t m) { return m == 3 || m == 5; });
    require(stride[1] == stride[2] && (are_free || (weights.size[2] == weights.size[3] && tile[1] == tile[2])),
            "the height and the width must have the same stride, and with that or a tile of 3 or 5 the same kernel and "
            "tile");
    require(weights.pitch.sample == weights.channels * weights.voxels() &&
                (!weights.is_interleaved() || weights.pitch.voxel == weights.channels),
            "the weight must be contiguous or channels-last");
    require(input.size[0] == output.size[0], "a convolution's input and output must have the same batch size");
    std::vector<double> factors{1};
    for (int i = 0; i < 3; ++i) {
      const int64_t r = weights.size[i + 1], d = dilation[i];
      axes[i] = stride[i] == 1 ? unstrided(input.size[i + 1], output.size[i + 1], r, tile[i], d)
                               : strided(input.size[i + 1], output.size[i + 1], r, is_transposed);
      require(stride[i] == 1 || (stride[i] == 2 && (r == 3 || r == 4) && d == 1), "no such stride");
      const int64_t m = axes[i].tile;
      const int64_t size = output.size[i + 1], whole = size / (m * d);
      counts_[i] = i == 2 ? divide_up(size, m * d) : whole * d + std::min(d, size - whole * m * d);
      points *= axes[i].points, taps *= r;
      factors = with_axis(factors, axes[i].points, stride[i] > 1);
    }
    plane_points = points / axes[0].points;
    scales.assign(factors.begin(), factors.end());
    groups = output.size[0] * counts_[0] * counts_[1] * counts_[2], tiles_per_group = dilation[2];
    // A run's plane of cells should fit in the L1 cache.
    const auto pitch = [&](int i) { return std::max(axes[i].tile, axes[i].step); };
    const auto halo = [&](int i) { return axes[i].reads - axes[i].step; };
    most_groups_ = even_part(counts_[2], std::max<int64_t>((kCachedRowCells / dilation[2] - halo(2)) / pitch(2), 1));
    const int64_t width = (most_groups_ * pitch(2) + halo(2)) * dilation[2];
    if (most_groups_ == counts_[2] && dilation[1] == 1)
      most_rows_ = std::clamp<int64_t>((kCachedCells / width - halo(1)) / pitch(1), 1, counts_[1]);
    cells_ = (most_rows_ * pitch(1) + halo(1)) * (width + loops.lanes) + 2 * loops.lanes;  // in whole spans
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
      const int64_t x = at % counts_[2], row = at / counts_[2], y = row % counts_[1], slab = row / counts_[1];
      const int64_t count = std::min({end - at, counts_[2] - x, most_groups_});
      const int64_t rows = count < counts_[2] ? 1 : std::min({(end - at) / count, counts_[1] - y, most_rows_});
      const Run run{slab / counts_[0],
                    {origin(0, slab % counts_[0]), origin(1, y), x * axes[2].tile * tiles_per_group},
                    int(rows),
                    int(count)};
      visit(run, (at - first) * tiles_per_group);
      at += rows * count;
    }
  }

  // Takes some vectors of channels of those groups to the points.
  void to_points(Loops::ToPoints transform, const Image& image, int64_t first, int64_t end, int64_t channel,
                 int64_t vectors, const Points& to, float* scratch) const {
    each_run(first, end, [&](const Run& run, int64_t tile) {
      transform(axes, image, run, channel, vectors, {to.data + tile * loops.lanes, to.point_pitch, to.vector_pitch},
                scratch);
    });
  }

  // Lists what those groups read or write of some channels, but for the rows that the groups above them have read.
  void list(Upcoming& upcoming, const Image& image, bool is_input, int64_t first, int64_t end, int64_t channel,
            int64_t channels) const {
    const int64_t height = image.size[1], width = image.size[2];
    const Pitches pitch = image.pitch;
    channels = std::min(channels, image.channels - channel);
    each_run(first, std::min(end, groups), [&](const Run& run, int64_t) {
      int64_t from[3], to[3];
      for (int i = 0; i < 3; ++i) {
        const Reach reach = reach_of(axes, i, run, is_input);
        from[i] = reach.first, to[i] = std::min(from[i] + reach.count * axes[i].dilation, image.size[i]);
        if (i == 1 && is_input && run.origin[1] && axes[1].dilation == 1) from[1] += axes[1].reads - axes[1].step;
        while (from[i] < 0) from[i] += i == 2 ? 1 : axes[i].dilation;
      }
      const int64_t rows = divide_up(to[1] - from[1], axes[1].dilation), length = to[2] - from[2];
      const bool is_joined = length == width && axes[1].dilation == 1;
      for (int64_t z = from[0]; z < to[0] && length > 0; z += axes[0].dilation)
        for (int64_t y = from[1]; y < to[1]; y += is_joined ? rows : axes[1].dilation) {
          const float* const start = image.data + run.sample * pitch.sample + channel * pitch.channel +
                                     ((z * height + y) * width + from[2]) * pitch.voxel;
          const int64_t voxels = is_joined ? rows * width : length;
          pitch.voxel == 1 ? upcoming.add(start, voxels, channels, pitch.channel)
                           : upcoming.add(start, channels, voxels, pitch.voxel);
        }
    });
  }

  // The floats that any of the loops needs for itself.
  int64_t scratch() const {
    return round_up(std::max((axes[0].points + 1) * cells_, kTapCells + 2 * int64_t{loops.lanes}) * loops.lanes, 16);
  }

  // The floats of `Planes`.
  int64_t planes(int64_t inputs) const { return axes[0].points * inputs * axes[1].taps * axes[2].taps * loops.lanes; }

 private:
  static constexpr int64_t kCachedRowCells = 104, kCachedCells = 512;
  int64_t counts_[3], most_groups_, most_rows_ = 1, cells_;

  static Axis unstrided(int64_t inputs, int64_t outputs, int64_t r, int64_t m, int64_t d) {
    const int64_t grown = outputs - inputs + (r - 1) * d;  // twice the padding
    require((r == 1 && m == 1) || (r == 3 && m >= 2 && m <= 5) || (r > 3 && r < 6 && m == 7 - r),
            "no such Winograd tile");
    require(d >= 1 && d <= 32 && grown >= 0 && grown % 2 == 0 && grown <= 2 * (r - 1) * d,
            "no such padding or dilation");
    return {int(r), int(m), int(m + r - 1), int(d), int(grown / 2), int(m + r - 1), int(m)};
  }

  // The padding is 1, from which a transposed layer's first output starts on its first input, or with four taps before.
  static Axis strided(int64_t inputs, int64_t outputs, int r, bool is_transposed) {
    require(is_transposed ? inputs == (outputs + 4 - r) / 2 : outputs == (inputs + 4 - r) / 2, "no such padding");
    return is_transposed ? Axis{r, 4, r + 2, 1, r - 3, r, 2} : Axis{r, 2, r + 2, 1, 1, r + 2, 4};
  }

  int64_t origin(int axis, int64_t index) const {
    const int64_t d = axes[axis].dilation;
    return index / d * d * axes[axis].tile + index % d;
  }

  // At each point, the value of the polynomial that is zero at the others.
  static std::vector<double> divisors(int points) {
    std::vector<double> finite(points % 2 == 0), values(points, 1);
    for (int pair = 0; pair < (points - 1) / 2; ++pair)
      finite.insert(finite.end(), {kPairs[points][pair], -kPairs[points][pair]});
    for (int i = 0; i < points - 1; ++i)
      for (int j = 0; j < points - 1; ++j) values[i] *= i == j ? 1 : finite[i] - finite[j];
    return values;
  }

  static std::vector<double> with_axis(const std::vector<double>& outer, int points, bool is_strided) {
    const auto along = is_strided ? std::vector<double>(points, 1) : divisors(points);
    std::vector<double> factors;
    for (const double factor : outer)
      for (const double divisor : along) factors.push_back(factor / divisor);
    return factors;
  }
};

}  // namespace fastcore::winograd
