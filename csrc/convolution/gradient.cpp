// A convolution's gradients with respect to its weight and bias.
//
// A task sums a run of tiles for a group of input and output channels. The sums have three levels, which keeps their
// rounding errors small: about a hundred voxels in registers, a run in float32, and the runs in float64. The shapes
// alone decide the tiles and runs, so the number of threads cannot change a result.
#include <pybind11/stl.h>

#include "tiles.h"

namespace fastcore::convolution {
namespace {

// Of a plain convolution. For a transposed one, the caller swaps the input and the output's gradient.
struct WeightGradient {
  const ConvolutionLoops& loops;
  Batch input, upstream, result;
  Axes axes;
  bool along_rows = false;
  int64_t block = 0;  // output channels of one product

  // The sums are (block, input channel and tap, channel), or with vectors along rows (channel, ..., lane).
  int64_t sums_pitch(Channels inputs) const {
    return channel_pitch(inputs.count * result.voxels() * (along_rows ? loops.lanes : 1));
  }

  void add_tile(const Tile& tile, Channels inputs, Channels outputs, float* sums, Prefetch* prefetch,
                Scratch& scratch) const {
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
    product.prefetch = prefetch;
    product.image = padded.read(loops, inputs.first, inputs.count, scratch);
    product.starts = scratch.starts.data(), product.targets = scratch.targets.data();
    product.count = scratch.starts.size();
    product.sums_pitch = along_rows ? sums_pitch(inputs) : loops.lanes;
    product.lanes = std::min<int64_t>(tile.size[3], loops.lanes);

    Extent size = tile.size;
    size[3] = round_up(size[3], every);
    const ChannelBox box = box_of(upstream, tile.start, size);
    const int64_t pitch = product.factors_pitch = channel_pitch(volume(size));
    const int64_t steps = scratch.offsets.size(), steps_at_once = even_part(steps, 128);
    float* const planar = scratch.planar.reserve(block * pitch);
    float* const channels_last = scratch.factors.reserve(block * (steps_at_once + loops.lanes));
    for (int64_t k = 0; k < outputs.count; k += block) {
      const int64_t columns = std::min(block, outputs.count - k);
      for (int64_t j = 0; j < columns; ++j)
        loops.read_box(upstream.at(0, outputs.first + k + j), upstream.end(), box, planar + j * pitch);
      if (!along_rows) std::fill(planar + columns * pitch, planar + block * pitch, 0.f);
      product.sums = sums + k * sums_pitch(inputs);
      for (int64_t step = 0; step < steps; step += steps_at_once) {
        product.offsets = scratch.offsets.data() + step;
        product.steps = std::min(steps_at_once, steps - step);
        product.factors = along_rows ? planar + step * every : channels_last;
        if (!along_rows) loops.to_channels_last(planar + step, pitch, block, product.steps, channels_last);
        (along_rows ? loops.row_dots[columns - 1] : loops.across_channels[block / loops.lanes / 2])(product);
      }
    }
  }

  void add_run(const Tiling& tiling, int64_t first_tile, int64_t end_tile, Channels inputs, Channels outputs,
               float* gradient, Scratch& scratch) const {
    const int64_t pitch = sums_pitch(inputs), floats = round_up(outputs.count, block) * pitch;
    float* const sums = scratch.sums.reserve(floats);
    std::fill_n(sums, floats, 0.f);
    for (int64_t index = first_tile; index < end_tile; ++index) {
      Prefetch* const prefetch = scratch.lookahead.restart();
      if (index + 1 < end_tile) {
        const Tile next = tiling[index + 1];
        scratch.lookahead.add(input, PaddedInput(input, axes, next, 1).box(), inputs);
        scratch.lookahead.add(upstream, box_of(upstream, next.start, next.size), outputs);
      }
      // Rows' last, partial vectors make a tile of their own, in which the same lanes count at every step.
      Tile whole = tiling[index], rest = whole;
      rest.size[3] = along_rows ? whole.size[3] % loops.lanes : 0;
      rest.start[3] += whole.size[3] -= rest.size[3];
      for (const Tile& tile : {whole, rest})
        if (tile.size[3]) add_tile(tile, inputs, outputs, sums, prefetch, scratch);
    }
    const int64_t count = inputs.count * result.voxels();
    float* const planar = scratch.planar.reserve(block * pitch);
    for (int64_t k = 0; k < outputs.count; ++k) {
      float* const row = gradient + ((outputs.first + k) * input.channels + inputs.first) * result.voxels();
      if (along_rows) {
        for (int64_t i = 0; i < count; ++i) row[i] = loops.total(sums + k * pitch + i * loops.lanes, loops.lanes);
        continue;
      }
      if (k % block == 0) loops.to_planar(sums + k * pitch, block, count, planar, pitch);
      std::copy_n(planar + k % block * pitch, count, row);
    }
  }

  void run(int threads) {
    const int64_t kImagePerTile = 32768;
    const int64_t taps = result.voxels();
    along_rows = prefers_rows(loops, upstream.size[3], upstream.channels, 0.65);
    block = along_rows ? even_part(upstream.channels, kMostDotColumns) : channel_block(loops, upstream.channels);
    const int64_t output_group = round_up(even_part(upstream.channels, along_rows ? 16 : 64), block);
    const int64_t input_group = even_part(input.channels, std::min<int64_t>((along_rows ? 256 : 512) / taps, 64));
    const int64_t inputs_per_position = axes[1].input_stride * axes[2].input_stride * axes[3].input_stride;
    const int64_t positions = std::clamp<int64_t>(kImagePerTile / (input_group * inputs_per_position),
                                                  volume(upstream.size) <= 512 ? 512 : 256, 2048);
    const Tiling tiling(upstream.size, positions, loops.lanes);
    sum_runs(result, input_group, output_group, tiling.count(), volume(upstream.size), threads,
             [&](int64_t run, int64_t runs, Channels inputs, Channels outputs, float* gradient, Scratch& scratch) {
               add_run(tiling, tiling.count() * run / runs, tiling.count() * (run + 1) / runs, inputs, outputs,
                       gradient, scratch);
             });
  }
};

void weight_gradient(py::handle input_in, py::handle upstream_in, py::handle result_in, Triple stride, Triple padding,
                     int threads) {
  Batch input(input_in, "the input"), upstream(upstream_in, "the output's gradient");
  const Batch result(result_in, "the weight's gradient");
  const int64_t groups = count_groups(input, upstream, result);
  prepare(input, upstream, result, stride, padding);
  const py::gil_scoped_release unlocked;
  for_each_group(groups, std::max(threads, 1), [&](int64_t group, int team) {
    const Batch image = input.group(group, groups), grid = upstream.group(group, groups);
    const Batch gradient = result.group_of_weights(group, groups);
    if (!weight_gradient_by_strips(image, grid, gradient, stride, padding, team))
      WeightGradient{current_loops(), image, grid, gradient, make_axes(result, stride, padding, false)}.run(team);
    return true;
  });
}

// A piece is one sample's channel or, if the channels are interleaved, some of its voxels in all of them.
void bias_gradient(py::handle upstream_in, py::handle result_in, int threads) {
  constexpr int64_t kPieceVoxels = 1024;
  const Batch upstream(upstream_in, "the output's gradient");
  const int64_t channels = upstream.channels, voxels = upstream.voxels();
  float* const result = floats(result_in, channels, "the bias's gradient");
  const py::gil_scoped_release unlocked;
  const ConvolutionLoops& loops = current_loops();
  const int64_t splits = upstream.is_interleaved() ? divide_up(voxels, kPieceVoxels) : 1;
  std::vector<double> totals(upstream.size[0] * splits * channels);
  if (upstream.is_interleaved())
    parallel_for(upstream.size[0] * splits, upstream.numel(), threads, [&](int64_t piece) {
      const int64_t first = piece % splits * kPieceVoxels;
      for (int64_t voxel = first; voxel < std::min(first + kPieceVoxels, voxels); ++voxel) {
        const float* const values = upstream.at(piece / splits, 0, voxel);
        for (int64_t c = 0; c < channels; ++c) totals[piece * channels + c] += values[c];
      }
    });
  else
    parallel_for(totals.size(), upstream.numel(), threads,
                 [&](int64_t i) { totals[i] = loops.total(upstream.at(i / channels, i % channels), voxels); });
  for (int64_t i = totals.size() - 1; i >= channels; --i) totals[i - channels] += totals[i];
  std::copy_n(totals.begin(), channels, result);
}

const Binding binding([](py::module_& m) {
  m.def("convolution_weight_gradient", weight_gradient);
  m.def("convolution_bias_gradient", bias_gradient);
});

}  // namespace
}  // namespace fastcore::convolution
