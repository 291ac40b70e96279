// Depthwise convolutions, plain and transposed, and their weight's gradient.
//
// Rows are padded with zeros, and a zero times a weight or a gradient that is not finite is NaN. Each function returns
// false where that can happen, and the caller computes the result another way.
#include <pybind11/stl.h>

#include <cmath>

#include "../folded_norm_argument.h"
#include "walk.h"

namespace fastcore::channelwise {
namespace {

constexpr int64_t kGradientTasks = 128;  // fixed, since the tiles decide the order of the sums

// How a row is convolved. A transposed convolution is a plain one for each remainder of the output by the stride.
struct Along {
  std::vector<Phase> phases;
  int64_t before = 0, after = 0;  // the zeros that they read

  Along(int64_t inputs, int64_t outputs, int64_t kernel, int stride, int padding, bool transposed) {
    require(kernel <= kMostTaps && (stride == 1 || stride == 2) && padding >= 0 && padding < kernel,
            "the kernel, stride or padding is too large");
    const int taps = kernel;
    if (!transposed) phases.push_back({0, 1, outputs, -padding, stride, taps, 0, 1});
    for (int first = 0; transposed && first < stride; ++first) {
      const int lowest = (first + padding) % stride, count = (taps - lowest + stride - 1) / stride;
      const int highest = lowest + (count - 1) * stride;
      phases.push_back({first, stride, (outputs - first + stride - 1) / stride, (first + padding - highest) / stride, 1,
                        count, highest, -stride});
    }
    for (const Phase& phase : phases) {
      before = std::max(before, -phase.start);
      after = std::max(after, phase.start + (phase.count - 1) * phase.stride + phase.taps - inputs);
    }
  }
};

void check_weight(const Images& weight, const Images& input, const Axis& depth, const Axis& height) {
  require(weight.batch == input.channels && weight.channels == 1 && weight.is_contiguous(),
          "the weight must be contiguous, with one kernel for each channel");
  for (const auto& [axis, taps] : {std::pair{&depth, weight.depth}, {&height, weight.height}})
    for (const Entry& entry : axis->entries)
      require(entry.factor >= 0 && entry.factor <= taps - 1, "the axes must fit the weight");
}

bool is_finite(const Images& weight) {
  int found = 0;  // with no early exit, the loop runs on vectors
  for (int64_t i = 0; i < weight.numel(); ++i) found |= !std::isfinite(weight.data[i]);
  return !found;
}

// The stride and the padding are those along a row.
bool convolve(py::handle input_in, py::handle weight_in, py::handle bias_in, py::handle output_in, const Axis& depth,
              const Axis& height, int stride, int padding, bool transposed, py::handle norm_in, int threads) {
  const Images input(input_in, "the input"), weight(weight_in, "the weight"), output(output_in, "the output");
  const float* const bias = optional_floats(bias_in, input.channels, "the bias");
  check_weight(weight, input, depth, height);
  if (!is_finite(weight)) return false;
  const FoldedNormArgument folded(norm_in, input.channels, bias);
  const Along along(input.width, output.width, weight.width, stride, padding, transposed);
  const Walk walk(input, output, depth, height, kTasksPerThread * threads, along.before, along.after);
  const py::gil_scoped_release unlocked;
  const int64_t taps = weight.voxels();
  walk.for_each_tile(taps + 1, 1 + taps / 8, threads, [&](const Tile& tile, auto box, float* plane, float* weights) {
    float* const biases = weights + taps * walk.lanes;
    walk.loops.to_lanes(weight.data + tile.channel * taps, {0, taps, 1}, tile.channels, taps, weights);
    for (int c = 0; c < walk.lanes; ++c)
      biases[c] = bias && !folded.norm.scale && c < tile.channels ? bias[tile.channel + c] : 0;
    const auto convolve_row = [&](const Row& row) {
      for (const Phase& phase : along.phases) walk.loops.convolve(row, phase, weights, biases);
    };
    for (int64_t z = tile.z; z < tile.z_end; ++z) {
      walk.for_each_row(tile, box, z, plane, convolve_row, weight.height, weight.width);
      if (folded.norm.scale) walk.loops.normalize(folded.norm, tile.channel, plane, walk.voxels(tile));
      walk.write(tile, z, plane);
    }
  });
  return true;
}

// Of a plain convolution. The sums are float32 within a row, a plane and a tile in turn, and float64 across tiles.
bool weight_gradient(py::handle input_in, py::handle upstream_in, py::handle result_in, const Axis& depth,
                     const Axis& height, int stride, int padding, int threads) {
  const Images input(input_in, "the input"), upstream(upstream_in, "the output's gradient");
  const Images result(result_in, "the weight's gradient");
  check_weight(result, input, depth, height);
  const Along along(input.width, upstream.width, result.width, stride, padding, false);
  const Walk walk(input, upstream, depth, height, kGradientTasks, along.before, along.after);
  const py::gil_scoped_release unlocked;
  const int64_t taps = result.voxels(), lanes = walk.lanes, size = taps * lanes;
  const std::unique_ptr<float[]> of_tiles(new float[walk.tasks() * size]);
  walk.for_each_tile(taps, 1 + taps / 8, threads, [&](const Tile& tile, auto box, float* plane, float* sums) {
    float* const totals = &of_tiles[tile.task * size];
    const auto add_row = [&](const Row& row) { walk.loops.add_weight_gradient(row, along.phases[0], sums); };
    std::fill_n(totals, size, 0.f);
    for (int64_t z = tile.z; z < tile.z_end; ++z) {
      walk.loops.to_lanes(walk.start(tile, z), upstream.pitch, tile.channels, walk.voxels(tile), plane);
      std::fill_n(sums, size, 0.f);
      walk.for_each_row(tile, box, z, plane, add_row, result.height, result.width);
      for (int64_t i = 0; i < size; ++i) totals[i] += sums[i];
    }
  });
  const int64_t tiles = walk.tiles();
  parallel_for(walk.groups(), walk.tasks() * size, threads, [&](int64_t group) {
    std::vector<double> totals(size);
    for (int64_t task = group * tiles; task < (group + 1) * tiles; ++task)
      for (int64_t i = 0; i < size; ++i) totals[i] += of_tiles[task * size + i];
    for (int64_t c = 0; c < std::min(lanes, input.channels - group * lanes); ++c)
      for (int64_t t = 0; t < taps; ++t) result.data[(group * lanes + c) * taps + t] = totals[t * lanes + c];
  });
  return is_finite(result);
}

const Binding binding([](py::module_& m) {
  py::class_<Axis>(m, "Axis").def(py::init<int32_t, int32_t, std::vector<std::tuple<int32_t, int32_t, float>>>());
  m.def("depthwise_convolve", convolve);
  m.def("depthwise_weight_gradient", weight_gradient);
});

}  // namespace
}  // namespace fastcore::channelwise
