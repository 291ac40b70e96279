// A convolution's gradients with respect to its weight and bias.
//
// A task sums a run of tiles for a group of input and output channels. The sums have three levels, which keeps their
// rounding errors small: some hundred voxels in registers, a run in float32, and the runs in float64. The shapes alone
// decide the tiles and runs, so the number of threads cannot change a result.
#include <pybind11/stl.h>

#include <memory>

#include "convolution_tiles.h"

namespace fastcore::convolution {
namespace {

// Of a plain convolution. For a transposed one, the caller swaps the input and the output's gradient.
struct WeightGradient {
  const ConvolutionLoops& loops;
  Batch input, upstream, result;
  Axes axes;
  bool along_rows = false;
  int64_t block = 0;  // output channels of one product

  struct Channels {
    int64_t first, count;
  };

  // The sums are (block, input channel and tap, channel), or with vectors along rows (channel, ..., lane).
  int64_t sums_pitch(Channels inputs) const {
    return channel_pitch(inputs.count * result.voxels() * (along_rows ? loops.lanes : 1));
  }

  void add_tile(const Tile& tile, Channels inputs, Channels outputs, float* sums, Scratch& scratch) const {
    const int64_t every = along_rows ? loops.lanes : 1;
    const PaddedInput padded(input, axes, tile, every);
    padded.list(scratch.offsets);
    scratch.starts.clear(), scratch.targets.clear();
    for (int64_t c = 0; c < inputs.count; ++c)
      for (int64_t d = 0; d < axes[1].taps; ++d)
        for (int64_t h = 0; h < axes[2].taps; ++h)
          for (int64_t w = 0; w < axes[3].taps; ++w) {
            scratch.targets.push_back(scratch.starts.size() * (along_rows ? loops.lanes : block));
            scratch.starts.push_back(c * padded.pitch() + padded.tap_offset(d, h, w));
          }
    Product product{};
    product.image = padded.read(loops, inputs.first, inputs.count, scratch);
    product.starts = scratch.starts.data(), product.targets = scratch.targets.data();
    product.count = scratch.starts.size();
    product.sums_pitch = along_rows ? sums_pitch(inputs) : loops.lanes;
    product.lanes = std::min<int64_t>(tile.size[3], loops.lanes);

    Extent size = tile.size;
    size[3] = round_up(size[3], every);
    const ChannelBox box = upstream.box(tile.start, size);
    const int64_t pitch = product.factors_pitch = channel_pitch(volume(size));
    const int64_t steps = scratch.offsets.size(), steps_at_once = even_part(steps, along_rows ? 128 : 256);
    float* const planar = scratch.planar.reserve(block * pitch);
    float* const channels_last = scratch.factors.reserve(block * (steps_at_once + loops.lanes));
    for (int64_t k = 0; k < outputs.count; k += block) {
      const int64_t columns = std::min(block, outputs.count - k);
      for (int64_t j = 0; j < columns; ++j)
        loops.read_box(upstream.channel(outputs.first + k + j), upstream.data + upstream.numel(), box,
                       planar + j * pitch);
      if (!along_rows) std::fill(planar + columns * pitch, planar + block * pitch, 0.f);
      product.sums = sums + k * sums_pitch(inputs);
      for (int64_t step = 0; step < steps; step += steps_at_once) {
        product.offsets = scratch.offsets.data() + step;
        product.steps = std::min(steps_at_once, steps - step);
        product.factors = along_rows ? planar + step * every : channels_last;
        if (!along_rows) loops.to_channels_last(planar + step, pitch, product.steps, channels_last);
        (along_rows ? loops.row_dots[columns - 1] : loops.across_channels)(product);
      }
    }
  }

  void add_run(const Tiling& tiling, int64_t first_tile, int64_t end_tile, Channels inputs, Channels outputs,
               float* gradient, Scratch& scratch) const {
    const int64_t pitch = sums_pitch(inputs), floats = round_up(outputs.count, block) * pitch;
    float* const sums = scratch.sums.reserve(floats);
    std::fill_n(sums, floats, 0.f);
    for (int64_t index = first_tile; index < end_tile; ++index) {
      // Rows' last, partial vectors make a tile of their own, in which the same lanes count at every step.
      Tile whole = tiling[index], rest = whole;
      rest.size[3] = along_rows ? whole.size[3] % loops.lanes : 0;
      rest.start[3] += whole.size[3] -= rest.size[3];
      for (const Tile& tile : {whole, rest})
        if (tile.size[3]) add_tile(tile, inputs, outputs, sums, scratch);
    }
    const int64_t count = inputs.count * result.voxels();
    float* const planar = scratch.planar.reserve(block * pitch);
    for (int64_t k = 0; k < outputs.count; ++k) {
      float* const row = gradient + ((outputs.first + k) * input.channels + inputs.first) * result.voxels();
      if (along_rows) {
        for (int64_t i = 0; i < count; ++i) row[i] = loops.total(sums + k * pitch + i * loops.lanes, loops.lanes);
        continue;
      }
      if (k % block == 0) loops.to_planar(sums + k * pitch, count, planar, pitch);
      std::copy_n(planar + k % block * pitch, count, row);
    }
  }

  void run(int threads) {
    const int64_t kImagePerTile = 32768, kTasks = 64, kPartialFloats = 1 << 20;
    const int64_t taps = result.voxels(), weights = result.numel();
    along_rows = prefers_rows(upstream.size[3], upstream.channels, loops.lanes, 0.8);
    block = along_rows ? even_part(upstream.channels, kMostColumns) : 2 * loops.lanes;
    const int64_t output_group = round_up(even_part(upstream.channels, along_rows ? 16 : 64), block);
    const int64_t input_group = even_part(input.channels, std::min<int64_t>((along_rows ? 256 : 512) / taps, 64));
    const int64_t output_groups = ceil_div(upstream.channels, output_group);
    const int64_t groups = output_groups * ceil_div(input.channels, input_group);
    const int64_t inputs_per_position = axes[1].input_stride * axes[2].input_stride * axes[3].input_stride;
    const int64_t positions = std::clamp<int64_t>(kImagePerTile / (input_group * inputs_per_position), 256, 2048);
    const Tiling tiling(upstream.size, positions, loops.lanes);
    const int64_t runs = std::min({tiling.count(), ceil_div(kTasks, groups), ceil_div(kPartialFloats, weights)});

    const std::unique_ptr<float[]> partial(runs > 1 ? new float[runs * weights] : nullptr);
    run_tasks(runs * groups, 1. * volume(upstream.size) * weights, threads, [&](int64_t task, Scratch& scratch) {
      const int64_t run = task / groups, c = task % groups / output_groups * input_group;
      const int64_t k = task % output_groups * output_group;
      add_run(tiling, tiling.count() * run / runs, tiling.count() * (run + 1) / runs,
              {c, std::min(input_group, input.channels - c)}, {k, std::min(output_group, upstream.channels - k)},
              partial ? partial.get() + run * weights : result.data, scratch);
    });
    constexpr int64_t kPiece = 1024;
    parallel_for(partial ? ceil_div(weights, kPiece) : 0, runs * weights, threads, [&](int64_t piece) {
      const int64_t first = piece * kPiece, count = std::min(kPiece, weights - first);
      double totals[kPiece] = {};
      for (int64_t run = 0; run < runs; ++run)
        for (int64_t i = 0; i < count; ++i) totals[i] += partial[run * weights + first + i];
      std::copy_n(totals, count, result.data + first);
    });
  }
};

const ConvolutionLoops& current_loops() {
  return *dispatch([](auto isa) { return convolution_loops(isa); });
}

void weight_gradient(py::handle input_in, py::handle upstream_in, py::handle result_in, Triple stride, Triple padding,
                     int threads) {
  Batch input(input_in, "the input"), upstream(upstream_in, "the output's gradient");
  const Batch result(result_in, "the weight's gradient");
  require(result.size[0] == upstream.channels && result.channels == input.channels,
          "a convolution's weight must match the channels of its input and output");
  prepare(input, upstream, result, stride, padding);
  const py::gil_scoped_release unlocked;
  WeightGradient{current_loops(), input, upstream, result, make_axes(result, stride, padding, false)}.run(threads);
}

void bias_gradient(py::handle upstream_in, py::handle result_in, int threads) {
  const Batch upstream(upstream_in, "the output's gradient");
  float* const result = floats(result_in, upstream.channels, "the bias's gradient");
  const py::gil_scoped_release unlocked;
  const ConvolutionLoops& loops = current_loops();
  std::vector<double> totals(upstream.size[0] * upstream.channels);
  parallel_for(totals.size(), upstream.numel(), threads,
               [&](int64_t i) { totals[i] = loops.total(upstream.channel(i), upstream.voxels()); });
  for (int64_t i = totals.size() - 1; i >= upstream.channels; --i) totals[i - upstream.channels] += totals[i];
  std::copy_n(totals.begin(), upstream.channels, result);
}

const Binding binding([](py::module_& m) {
  m.def("convolution_weight_gradient", weight_gradient);
  m.def("convolution_bias_gradient", bias_gradient);
});

}  // namespace
}  // namespace fastcore::convolution
