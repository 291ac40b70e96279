// Zooms one axis with a linear or a cubic spline, in float64. The values at the ends continue for ever.
//
// A block of lines is held side by side, so that the recursive filter and the taps run on vectors along any axis.
#include "taps.h"

namespace fastcore {
namespace {

constexpr int kLines = 16;
constexpr int64_t kBlocksPerTask = 16;
constexpr int64_t kMargin = 2;                    // how far the taps reach beyond each end
constexpr double kPole = -0.2679491924311227065;  // the root of 3, less 2

using Block = double[kLines];

// Turns samples into the coefficients of the cubic B-spline through them, all but for a factor of -6 kPole.
void prefilter(Block* values, int64_t n) {
  Block settled;  // what the forward pass tends to beyond the end
  for (int j = 0; j < kLines; ++j) settled[j] = values[n - 1][j] / (1 - kPole), values[0][j] /= 1 - kPole;
  for (int64_t i = 1; i < n; ++i)
    for (int j = 0; j < kLines; ++j) values[i][j] += kPole * values[i - 1][j];
  for (int j = 0; j < kLines; ++j)
    values[n - 1][j] = settled[j] / (1 - kPole) + (values[n - 1][j] - settled[j]) / (1 - kPole * kPole);
  for (int64_t i = n - 2; i >= 0; --i)
    for (int j = 0; j < kLines; ++j) values[i][j] += kPole * values[i + 1][j];
}

struct SplineTap {
  int64_t start;
  double weight[4];

  SplineTap(double coordinate, bool is_cubic) : start(std::floor(coordinate) - 1 + kMargin) {
    const double t = coordinate - std::floor(coordinate), s = 1 - t;
    const double cubic[] = {s * s * s, 4 - 3 * t * t * (2 - t), 4 - 3 * s * s * (2 - s), t * t * t};
    const double linear[] = {0, s, t, 0};
    for (int i = 0; i < 4; ++i) weight[i] = is_cubic ? -kPole * cubic[i] : linear[i];
  }
};

template <class From, class To>
void zoom_lines(const Tensor& source, const std::vector<SplineTap>& taps, bool is_cubic, const Tensor& output,
                int threads) {
  const int64_t size = source.shape[1], count = taps.size(), inner = source.shape[2], lines = source.shape[0] * inner;
  const int64_t lines_per_task = kLines * kBlocksPerTask, padded = size + 2 * kMargin;
  const py::gil_scoped_release unlocked;
  const auto zoom_block = [&](int64_t first, Block* values) {
    const From* from[kLines];
    To* to[kLines];
    for (int j = 0; j < kLines; ++j) {
      const int64_t line = std::min(first + j, lines - 1), outer = line / inner;
      from[j] = reinterpret_cast<const From*>(source.data) + outer * size * inner + line % inner;
      to[j] = reinterpret_cast<To*>(output.data) + outer * count * inner + line % inner;
    }
    const bool is_run = first % inner + kLines <= inner;  // the lines lie side by side in memory too
    for (int64_t i = 0; i < padded; ++i) {
      const int64_t at = std::clamp<int64_t>(i - kMargin, 0, size - 1) * inner;
      if (is_run)
        std::copy_n(from[0] + at, kLines, values[i]);
      else
        for (int j = 0; j < kLines; ++j) values[i][j] = from[j][at];
    }
    if (is_cubic) prefilter(values, padded);
    for (int64_t i = 0; i < count; ++i) {
      const Block* near = values + taps[i].start;
      const double* weight = taps[i].weight;
      Block sums;
      for (int j = 0; j < kLines; ++j)
        sums[j] = weight[0] * near[0][j] + weight[1] * near[1][j] + weight[2] * near[2][j] + weight[3] * near[3][j];
      if (is_run)
        std::copy_n(sums, kLines, to[0] + i * inner);
      else
        for (int j = 0; j < kLines; ++j) to[j][i * inner] = sums[j];
    }
  };
  parallel_with_scratch<double>((lines + lines_per_task - 1) / lines_per_task, source.numel + output.numel, threads,
                                padded * kLines, [&](int64_t task, double* scratch) {
                                  const int64_t end = std::min((task + 1) * lines_per_task, lines);
                                  for (int64_t first = task * lines_per_task; first < end; first += kLines)
                                    zoom_block(first, reinterpret_cast<Block*>(scratch));
                                });
}

// Both tensors are (outer, the axis, inner).
void zoom_axis(py::handle source_in, py::handle coordinates, bool is_cubic, py::handle output_in, int threads) {
  const Tensor source(source_in), output(output_in);
  for (const Tensor& each : {source, output}) {
    require_volume(each, 3);
    require(each.dtype == Dtype::f32 || each.dtype == Dtype::f64, "expected float32 or float64 tensors");
  }
  require(source.shape[0] == output.shape[0] && source.shape[2] == output.shape[2], "only the middle axis may differ");
  const double* at = coordinates_of(coordinates, source.shape[1], output.shape[1]);
  std::vector<SplineTap> taps;
  for (int64_t i = 0; i < output.shape[1]; ++i) taps.emplace_back(at[i], is_cubic);
  prepare_output(output);
  const auto from_single = output.dtype == Dtype::f32 ? zoom_lines<float, float> : zoom_lines<float, double>;
  const auto from_double = output.dtype == Dtype::f32 ? zoom_lines<double, float> : zoom_lines<double, double>;
  (source.dtype == Dtype::f32 ? from_single : from_double)(source, taps, is_cubic, output, threads);
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("zoom_axis", zoom_axis); });

}  // namespace fastcore
