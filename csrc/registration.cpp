// Local cross-correlation and the roughness of a field, each with its gradient: checks and threads.
#include "registration.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "tensor.h"
#include "workspace.h"

namespace fastcore::registration {
namespace {

constexpr int64_t kVoxelsPerTask = 1 << 16, kPlanesPerTask = 16;  // of roughness, whose tasks overlap by their margins

struct Images {
  Shape shape;
  int64_t channels, count, voxels, numel;  // `count` is of all the samples' channels

  explicit Images(py::handle handle) {
    const Tensor t(handle);
    require((t.ndim == 4 || t.ndim == 5) && t.numel, "the input must be a batch of 2D or 3D images");
    shape = {t.shape[2], t.ndim == 4 ? 1 : t.shape[3], t.shape[t.ndim - 1], t.ndim == 4};
    channels = t.shape[1], count = t.shape[0] * channels, numel = t.numel, voxels = numel / count;
  }

  float* optional(py::handle tensor, int64_t times, const char* name) const {
    return optional_floats(tensor, times * numel, name);
  }
};

// The sum of the windows' scores, times `scale`. `slopes` is working memory for the gradient: six floats a voxel.
double correlation(py::handle moving_in, py::handle fixed_in, py::handle taps_in, double volume, double smooth_nr,
                   double smooth_dr, double scale, py::handle slopes_in, py::handle gradient_out, int threads) {
  const Images images(moving_in);
  const int64_t length = Tensor(taps_in).numel, planes = images.shape.planes, tasks = images.count * planes;
  const float* const given = floats(taps_in, length, "the kernel");
  std::vector<double> taps(given, given + length), sums(tasks);
  const float* const moving = floats(moving_in, images.numel, "the prediction");
  const float* const fixed = floats(fixed_in, images.numel, "the target");
  float* const gradient = images.optional(gradient_out, 1, "the gradient");
  double* const slopes = reinterpret_cast<double*>(images.optional(slopes_in, 6, "the working memory"));
  require(length % 2, "the kernel's length must be odd");
  require(!gradient == !slopes && reinterpret_cast<uintptr_t>(slopes) % 8 == 0, "a gradient needs working memory");
  const Correlation all{images.shape, moving, fixed, taps.data(), length / 2, volume, smooth_nr, smooth_dr, slopes};
  const Loops loop = dispatch([](auto isa) { return loops(isa); });
  const py::gil_scoped_release unlocked;
  const auto for_each_plane = [&](auto body) {
    const int64_t size = 2 * kPaddedPlanes * all.padded();
    parallel_with_memory(tasks, size, threads, [&](int64_t task, float* memory, int64_t previous) {
      if (previous < 0) std::memset(memory, 0, size * sizeof(float));
      const int64_t at = task / planes * images.voxels;
      Correlation one = all;
      one.moving += at, one.fixed += at, one.slopes += slopes ? 3 * at : 0;
      body(task, one, at, reinterpret_cast<double*>(memory));
    });
  };
  for_each_plane([&](int64_t task, const Correlation& one, int64_t, double* memory) {
    sums[task] = loop.correlate(one, task % planes, memory);
  });
  if (gradient) {
    std::reverse(taps.begin(), taps.end());
    for_each_plane([&](int64_t task, const Correlation& one, int64_t at, double* memory) {
      loop.correlation_gradient(one, task % planes, memory, scale, gradient + at);
    });
  }
  return scale * std::accumulate(sums.begin(), sums.end(), 0.0);
}

double roughness(py::handle field_in, py::handle taps_in, py::handle weights_in, int64_t margin,
                 py::handle gradient_out, int threads) {
  const Images images(field_in);
  const Shape shape = images.shape;
  const int64_t stencils = Tensor(taps_in).numel / (4 * kTaps), row_margin = shape.is_2d ? 0 : margin;
  const Tap* const taps = reinterpret_cast<const Tap*>(floats(taps_in, stencils * 4 * kTaps, "the stencils"));
  const float* const weights = floats(weights_in, images.channels * stencils, "the weights");
  const float* const field = floats(field_in, images.numel, "the field");
  float* const gradient = images.optional(gradient_out, 1, "the gradient");
  require(margin >= 0 && std::min(shape.planes, shape.width) > 2 * margin, "the field is smaller than its margins");
  for (const Tap* tap = taps; tap < taps + stencils * kTaps; ++tap)
    require(std::abs(tap->plane) <= margin && std::abs(tap->row) <= row_margin && std::abs(tap->column) <= margin,
            "a stencil reaches beyond the margin");
  const int64_t step = std::max(kPlanesPerTask, kVoxelsPerTask / (shape.rows * shape.width));
  const int64_t parts = divide_up(shape.planes, step);
  std::vector<double> sums(images.count * parts);
  const Loops loop = dispatch([](auto isa) { return loops(isa); });
  const py::gil_scoped_release unlocked;
  parallel_with_memory(images.count * parts, shape.width, threads, [&](int64_t task, float* row, int64_t) {
    const int64_t image = task / parts, at = image * images.voxels, first = task % parts * step;
    const float* const own = weights + image % images.channels * stencils;
    const Roughness one{shape, margin, stencils, taps, own, field + at, gradient ? gradient + at : nullptr};
    sums[task] = loop.roughness(one, first, std::min(first + step, shape.planes), row);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

const Binding binding([](py::module_& m) {
  m.def("local_correlation", correlation);
  m.def("roughness", roughness);
});

}  // namespace
}  // namespace fastcore::registration
