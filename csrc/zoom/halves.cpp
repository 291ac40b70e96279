// The linear zoom of float16 channels, and its argmax, with scipy's results to the last bit.
//
// The vector loop works in float32, one axis at a time. Only where its error could change a result does it ask for
// the exact value.
#include <pybind11/stl.h>

#include <cstring>

#include "taps.h"

namespace fastcore {
namespace {

constexpr int64_t kRowsPerTask = 128;
constexpr uint16_t kInfinity = 0x7c00;
constexpr float kRelativeError = 0x1p-20f;  // three roundings on each of three axes come to 9 * 2^-24

double power_of_two(int exponent) {
  const uint64_t bits = static_cast<uint64_t>(exponent + 1023) << 52;
  double power;
  std::memcpy(&power, &bits, sizeof power);
  return power;
}

double from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, digits = (bits & 1023) | (exponent ? 1024 : 0);
  return (bits >> 15 ? -digits : digits) * power_of_two(std::max(exponent, 1) - 25);
}

// Going through float32 would round twice.
double rounded_to_half(double value) {
  uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const int exponent = std::max(static_cast<int>(bits >> 52 & 2047) - 1023, -14);
  const double rounder = 1.5 * power_of_two(exponent + 42);  // its last place is that of a float16 of this size
  return (value + rounder) - rounder;
}

// Fills `output`, which is float16 for values or int16 for labels. False if the source is not finite where it is read.
bool zoom_halves(py::handle source_in, const std::array<py::handle, 3>& coordinates, py::handle output_in,
                 int threads) {
  const Tensor source(source_in), output(output_in);
  const bool is_argmax = output.dtype == Dtype::i16;
  require_volume(source, 4), require_volume(output, is_argmax ? 3 : 4);
  const int64_t channels = source.shape[0];
  require(source.dtype == Dtype::f16 &&
              (is_argmax ? channels <= 1 << 15 : output.dtype == Dtype::f16 && output.shape[0] == channels),
          "expected float16 channels, and either as many for the output or int16 labels that can name them");
  const auto taps = taps_of(source, coordinates, output);
  HalfZoom zoom{reinterpret_cast<const uint16_t*>(source.data), channels};
  for (int axis = 0; axis < 3; ++axis) {
    zoom.size[axis] = source.shape[axis + 1];
    zoom.output_size[axis] = taps[axis].size();
    zoom.taps[axis] = taps[axis].data();
  }
  zoom.values = is_argmax ? nullptr : reinterpret_cast<uint16_t*>(output.data);
  zoom.labels = is_argmax ? reinterpret_cast<int16_t*>(output.data) : nullptr;
  prepare_output(output);
  const py::gil_scoped_release unlocked;

  const int64_t plane = zoom.size[1] * zoom.size[2], first = taps[0].front().index[0] * plane;
  const int64_t end = (taps[0].back().index[1] + 1) * plane;
  std::vector<float> errors(channels);
  std::atomic<bool> is_finite = true;
  parallel_for(channels, channels * (end - first), threads, [&](int64_t channel) {
    const uint16_t* values = zoom.source + channel * zoom.size[0] * plane;
    int16_t largest = 0;
    for (int64_t i = first; i < end; ++i) largest = std::max<int16_t>(largest, values[i] & 0x7fff);
    if (largest >= kInfinity) is_finite = false;
    errors[channel] = from_half(largest) * kRelativeError;
  });
  if (!is_finite) return false;
  zoom.errors = errors.data(), zoom.largest_error = *std::max_element(errors.begin(), errors.end());

  const auto [planes, rows, columns] = zoom.output_size;
  zoom.padded_columns = (columns + kZoomPadding - 1) / kZoomPadding * kZoomPadding;
  std::vector<int32_t> starts;
  std::vector<float> weights[2];
  for (int64_t column = 0; column < zoom.padded_columns; ++column) {
    const Tap& tap = taps[2][std::min(column, columns - 1)];
    const bool is_single = tap.index[0] == tap.index[1];
    starts.push_back(tap.index[0]);
    weights[0].push_back(is_single ? 1 : tap.weight[0]);
    weights[1].push_back(is_single ? 0 : tap.weight[1]);
  }
  zoom.starts = starts.data(), zoom.weights[0] = weights[0].data(), zoom.weights[1] = weights[1].data();

  const HalfZoomLoop loop = dispatch([](auto isa) { return half_zoom_loop(isa); });
  const int64_t scratch_size = 2 * channels * zoom.padded_columns + zoom.size[2] + kZoomPadding;
  const int64_t blocks = (rows + kRowsPerTask - 1) / kRowsPerTask;
  parallel_with_scratch<float>(
      planes * blocks, channels * planes * rows * columns, threads, scratch_size, [&](int64_t task, float* scratch) {
        const int64_t row = task % blocks * kRowsPerTask;
        loop(zoom, task / blocks, row, std::min(row + kRowsPerTask, zoom.output_size[1]), scratch);
      });
  return true;
}

}  // namespace

float exact_value(const HalfZoom& zoom, int64_t channel, int64_t x, int64_t y, int64_t z) {
  const Tap &plane = zoom.taps[0][x], &row = zoom.taps[1][y], &column = zoom.taps[2][z];
  double sum = 0;
  for (int corner = 0; corner < 8; ++corner) {
    const int64_t line =
        (channel * zoom.size[0] + plane.index[corner >> 2]) * zoom.size[1] + row.index[corner >> 1 & 1];
    sum += weighted(from_half(zoom.source[line * zoom.size[2] + column.index[corner & 1]]), plane, row, column, corner);
  }
  return rounded_to_half(sum);
}

const Binding binding([](py::module_& m) { m.def("zoom_halves", zoom_halves); });

}  // namespace fastcore
