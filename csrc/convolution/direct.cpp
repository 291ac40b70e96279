// Plain and transposed convolutions. Each is also the other's gradient with respect to the input.
//
// A task computes a run of tiles for a group of output channels. It takes the input channels a chunk at a time, so that
// the chunk's weights stay in the L1 cache, and rounding errors grow with the chunk and not with the layer. Only the
// chunks decide the order of a sum, so the tiles and groups may depend on the number of threads.
#include <pybind11/stl.h>

#include "tiles.h"

namespace fastcore::convolution {
namespace {

// The taps that add to one phase of the output.
struct Phase {
  Triple index;
  std::vector<Triple> taps;
};

std::vector<Phase> list_phases(const Axes& axes) {
  const auto& [samples, depth, height, width] = axes;
  std::vector<Phase> phases(depth.phases * height.phases * width.phases);
  for (int64_t i = 0; i < static_cast<int64_t>(phases.size()); ++i)
    phases[i].index = {i / width.phases / height.phases, i / width.phases % height.phases, i % width.phases};
  for (int64_t d = 0; d < depth.taps; ++d)
    for (int64_t h = 0; h < height.taps; ++h)
      for (int64_t w = 0; w < width.taps; ++w)
        phases[(depth.phase[d] * height.phases + height.phase[h]) * width.phases + width.phase[w]].taps.push_back(
            {d, h, w});
  return phases;
}

struct Layer {
  const ConvolutionLoops& loops;
  Batch input, weights, output;
  const float* bias;
  bool transposed;
  Axes axes;
  std::vector<Phase> phases;
  bool along_rows = false;
  int64_t chunk = 0;           // input channels at a time
  int64_t block = 0;           // output channels of one product
  bool keeps_weights = false;  // a task packs its weights for the first tile only

  // Lists a chunk's steps phase by phase: where each reads the image, and which step each weight belongs to.
  void list_steps(const PaddedInput& padded, int64_t channels, Scratch& scratch) const {
    scratch.offsets.resize(channels * weights.voxels()), scratch.slots.resize(scratch.offsets.size());
    int32_t step = 0;
    for (const Phase& phase : phases)
      for (int64_t c = 0; c < channels; ++c)
        for (const auto& [d, h, w] : phase.taps) {
          scratch.offsets[step] = c * padded.pitch() + padded.tap_offset(d, h, w);
          scratch.slots[((c * axes[1].taps + d) * axes[2].taps + h) * axes[3].taps + w] = step++;
        }
  }

  void pack_weights(int64_t first_input, int64_t inputs, int64_t first_output, int outputs, int width,
                    const int32_t* slots, float* packed) const {
    const int64_t taps = weights.voxels(), row = weights.channels * taps;
    if (!transposed)
      loops.pack_weights(weights.data + first_output * row + first_input * taps, row, inputs * taps, slots, outputs,
                         width, packed);
    for (int64_t c = 0; transposed && c < inputs; ++c)
      loops.pack_weights(weights.data + (first_input + c) * row + first_output * taps, taps, taps, slots + c * taps,
                         outputs, width, packed);
  }

  // The sums are (block, voxel, channel), or with vectors along rows (channel, phase of the column, voxel).
  void compute(const Tile& tile, bool is_first, const Tile* next, int64_t first_output, int64_t outputs,
               Scratch& scratch) const {
    const int64_t every = along_rows ? loops.lanes : 1, column_phases = axes[3].phases;
    Extent start, size;
    for (int i = 0; i < 4; ++i) {
      start[i] = tile.start[i] * axes[i].phases;
      size[i] = round_up(tile.size[i], i == 3 ? every : 1) * axes[i].phases;
    }
    const int64_t voxels = volume(size), pitch = channel_pitch(voxels);
    Extent phase_pitch = dense_pitches(size), position_pitch;
    for (int i = 0; i < 4; ++i) {
      phase_pitch[i] = along_rows ? phase_pitch[i] / column_phases : phase_pitch[i] * block;
      position_pitch[i] = phase_pitch[i] * axes[i].phases;
    }
    if (along_rows) position_pitch[3] = 1, phase_pitch[3] = voxels / column_phases;

    const PaddedInput padded(input, axes, tile, every);
    padded.list(scratch.starts);
    list_positions(tile.size, every, position_pitch, scratch.targets);
    float* const sums = scratch.sums.reserve(round_up(outputs, block) * pitch);
    Product product{};
    product.starts = scratch.starts.data(), product.targets = scratch.targets.data();
    product.count = scratch.starts.size();
    product.sums_pitch = along_rows ? pitch : loops.lanes;
    product.prefetch = scratch.lookahead.restart();
    if (next) scratch.lookahead.add(input, PaddedInput(input, axes, *next, every).box(), {0, input.channels});
    scratch.lookahead.add(output, box_of(output, start, size), {first_output, outputs});
    float* packed = scratch.factors.reserve(
        weights.voxels() * (keeps_weights ? input.channels * round_up(outputs, block) : chunk * block));
    for (int64_t c = 0; c < input.channels; c += chunk) {
      const int64_t inputs = std::min(chunk, input.channels - c);
      if (c == 0 || inputs < chunk) list_steps(padded, inputs, scratch);
      product.image = padded.read(loops, c, inputs, scratch);
      product.is_first = c == 0;
      for (int64_t k = 0; k < outputs; k += block) {
        const int columns = std::min(block, outputs - k), width = along_rows ? columns : block;
        if (is_first || !keeps_weights)
          pack_weights(c, inputs, first_output + k, columns, width, scratch.slots.data(), packed);
        product.factors = packed;
        if (keeps_weights) packed += inputs * weights.voxels() * width;
        product.offsets = scratch.offsets.data();
        for (const Phase& phase : phases) {
          product.steps = inputs * phase.taps.size();
          product.sums = sums + k * pitch;
          for (int i = 0; i < 3; ++i) product.sums += phase.index[i] * phase_pitch[i + 1];
          (along_rows ? loops.along_rows[columns - 1] : loops.across_channels[block / loops.lanes / 2])(product);
          product.offsets += product.steps, product.factors += product.steps * width;
        }
      }
    }
    write(sums, box_of(output, start, size), voxels, first_output, outputs, scratch);
  }

  void write(float* sums, const ChannelBox& box, int64_t voxels, int64_t first_output, int64_t outputs,
             Scratch& scratch) const {
    const int64_t pitch = channel_pitch(voxels);
    float* const planar = scratch.planar.reserve(block * pitch);
    for (int64_t k = 0; k < outputs; ++k) {
      const float* values = sums + k * pitch;
      if (!along_rows) {
        if (k % block == 0) loops.to_planar(sums + k * pitch, block, voxels, planar, pitch);
        values = planar + k % block * pitch;
      } else if (axes[3].phases == 2) {
        loops.interleave(values, values + voxels / 2, voxels / 2, planar);
        values = planar;
      }
      loops.write_box(values, bias ? bias[first_output + k] : 0.f, box, output.at(0, first_output + k));
    }
  }

  void run(int threads) {
    const int64_t kStepsPerChunk = 128, kSumsPerTile = 32768, kImagePerTile = 32768, kKeptWeights = 131072;
    Extent grid;
    int64_t inputs_per_position = 1;
    for (int i = 0; i < 4; ++i)
      grid[i] = divide_up(output.size[i], axes[i].phases), inputs_per_position *= axes[i].input_stride;
    const int64_t phase_count = phases.size();
    along_rows = prefers_rows(loops, grid[3], output.channels, 0.97);
    block = along_rows ? even_part(output.channels, loops.most_columns) : channel_block(loops, output.channels);
    chunk = even_part(input.channels, std::min<int64_t>(kStepsPerChunk * phase_count / weights.voxels(), 64));

    int64_t group = round_up(even_part(output.channels, std::max<int64_t>(16, 64 / phase_count)), block);
    int64_t positions = std::min(kSumsPerTile / (group * phase_count), kImagePerTile / (chunk * inputs_per_position));
    positions = std::clamp<int64_t>(positions, 128, 4096);
    Tiling tiling(grid, positions, loops.lanes);
    const auto tasks = [&] { return tiling.count() * divide_up(output.channels, group); };
    while (tasks() < 4 * threads && tasks() % threads) {
      if (group >= 32 && group > block && positions <= 512)
        group = round_up(group / 2, block);
      else if (positions > 128)
        tiling = Tiling(grid, positions /= 2, loops.lanes);
      else
        break;
    }
    const int64_t groups = divide_up(output.channels, group);
    const int64_t runs = std::min(tiling.count(), threads * divide_up(8, groups));
    keeps_weights = runs < tiling.count() && input.channels * group * weights.voxels() <= kKeptWeights;
    run_tasks(runs * groups, 1. * volume(grid) * weights.numel(), threads, [&](int64_t task, Scratch& scratch) {
      const int64_t k = task % groups * group, run = task / groups;
      const int64_t first = tiling.count() * run / runs, end = tiling.count() * (run + 1) / runs;
      for (int64_t i = first; i < end; ++i) {
        const Tile next = tiling[i + 1];
        compute(tiling[i], i == first, i + 1 < end ? &next : nullptr, k, std::min(group, output.channels - k), scratch);
      }
    });
  }
};

void convolve(py::handle input_in, py::handle weights_in, py::handle bias_in, py::handle output_in, Triple stride,
              Triple padding, bool transposed, int threads) {
  Batch input(input_in, "the input"), output(output_in, "the output");
  const Batch weights(weights_in, "the weight");
  const int64_t groups = transposed ? count_groups(output, input, weights) : count_groups(input, output, weights);
  const float* biases = optional_floats(bias_in, output.channels, "the bias");
  prepare(input, output, weights, stride, padding);
  const py::gil_scoped_release unlocked;
  const Axes axes = make_axes(weights, stride, padding, transposed);
  for_each_group(groups, std::max(threads, 1), [&](int64_t group, int team) {
    const Batch from = input.group(group, groups), to = output.group(group, groups);
    const Batch by = weights.group_of_weights(group, groups);
    const float* const bias = biases ? biases + group * to.channels : nullptr;
    if (!convolve_by_strips(from, by, bias, to, stride, padding, transposed, team))
      Layer{current_loops(), from, by, to, bias, transposed, axes, list_phases(axes)}.run(team);
    return true;
  });
}

const Binding binding([](py::module_& m) { m.def("convolve", convolve); });

}  // namespace
}  // namespace fastcore::convolution
