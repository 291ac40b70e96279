// Sliding windows: checks the tensors, and gives each thread whole planes of the sums.
//
// A plane of one channel stays in the cache while all windows of a batch are added to it, in their order.
#include "blend.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

using Triple = std::array<int64_t, 3>;
using Starts = std::vector<int64_t>;

// One window along one axis, in the image's coordinates.
struct Span {
  int64_t from, to;
  int64_t first_new;           // the previous window's end
  int64_t finished;            // the next window's start
  const int64_t *first, *end;  // the starts of the windows up to this one that reach `from`

  Span(const Starts& starts, int64_t index, int64_t size, int64_t sums_from, int64_t sums_size) {
    require(index >= 0 && index < static_cast<int64_t>(starts.size()), "a window lies outside the grid");
    from = starts[index], to = from + size;
    require(from >= sums_from && to <= sums_from + sums_size, "a window lies outside the sums");
    first_new = index ? std::clamp(starts[index - 1] + size, from, to) : from;
    finished = index + 1 < static_cast<int64_t>(starts.size()) ? std::clamp(starts[index + 1], from, to) : to;
    end = starts.data() + index + 1;
    first = std::upper_bound(starts.data(), end, from - size);
  }
};

using Window = std::array<Span, 3>;

// Sums the weights of all windows over the voxels that this one finishes in plane x, in MONAI's order.
void sum_weights(const Window& window, int64_t x, const float* weights, const Triple& size, float* totals) {
  const auto& [planes, rows, columns] = window;
  const int64_t pitch = columns.finished - columns.from;
  std::fill_n(totals, (rows.finished - rows.from) * pitch, 0.f);
  for (const int64_t* x0 = planes.first; x0 != planes.end; ++x0) {
    if (x >= *x0 + size[0]) continue;
    for (const int64_t* y0 = rows.first; y0 != rows.end; ++y0)
      for (const int64_t* z0 = columns.first; z0 != columns.end; ++z0) {
        const int64_t count = std::min(columns.finished, *z0 + size[2]) - columns.from;
        for (int64_t y = rows.from; y < std::min(rows.finished, *y0 + size[1]); ++y) {
          const float* from = weights + ((x - *x0) * size[1] + y - *y0) * size[2] + columns.from - *z0;
          float* __restrict to = totals + (y - rows.from) * pitch;
          for (int64_t i = 0; i < count; ++i) to[i] += from[i];
        }
      }
  }
}

void add_windows(py::handle sums_in, Triple origin, py::handle predictions_in, py::handle weights_in,
                 const std::array<Starts, 3>& starts, const std::vector<Triple>& indices, int threads) {
  const Tensor sums(sums_in), predictions(predictions_in);
  require(sums.on_cpu && sums.dtype == Dtype::f32 && sums.ndim == 4 && sums.contiguous() && sums.aligned(),
          "the sums must be a contiguous float32 CPU tensor of shape (channels, x, y, z)");
  require(predictions.on_cpu && predictions.dtype <= Dtype::bf16 && predictions.ndim == 5 &&
              predictions.shape[0] == static_cast<int64_t>(indices.size()) && predictions.shape[1] == sums.shape[0],
          "the predictions must be a float32, float16 or bfloat16 CPU tensor of shape (windows, channels, x, y, z)");
  if (!predictions.numel) return;
  if (indices[0] == Triple{}) prepare_output(sums);
  const Triple size{predictions.shape[2], predictions.shape[3], predictions.shape[4]};
  const float* weights = floats(weights_in, size[0] * size[1] * size[2], "the weights");
  constexpr int64_t kFar = int64_t{1} << 60;  // no sum of coordinates below this overflows
  for (int axis = 0; axis < 3; ++axis)
    require(!starts[axis].empty() && std::is_sorted(starts[axis].begin(), starts[axis].end()) &&
                starts[axis].front() >= 0 && starts[axis].back() < kFar && origin[axis] >= 0 && origin[axis] < kFar,
            "the windows' starts must ascend, and neither they nor the origin may be negative");

  std::vector<Window> windows;
  int64_t first_plane = kFar, end_plane = 0, most_totals = 0;
  for (const Triple& index : indices) {
    const auto span = [&](int axis) {
      return Span(starts[axis], index[axis], size[axis], origin[axis], sums.shape[axis + 1]);
    };
    const auto& [planes, rows, columns] = windows.emplace_back(Window{span(0), span(1), span(2)});
    first_plane = std::min(first_plane, planes.from), end_plane = std::max(end_plane, planes.to);
    most_totals += (rows.finished - rows.from) * (columns.finished - columns.from);
  }
  const int64_t channels = sums.shape[0], sums_rows = sums.shape[2], sums_columns = sums.shape[3];
  const int64_t item = kItemSize[static_cast<int>(predictions.dtype)];
  std::array<int64_t, 5> strides;
  std::copy_n(predictions.strides, 5, strides.begin());
  const py::gil_scoped_release unlocked;

  const auto plane_of = [&](size_t n, int64_t x, float* totals) {
    const auto& [planes, rows, columns] = windows[n];
    const int64_t sums_row = (x - origin[0]) * sums_rows + rows.from - origin[1];
    return WindowPlane{predictions.data + (n * strides[0] + (x - planes.from) * strides[2]) * item,
                       predictions.dtype,
                       strides[1],
                       strides[3],
                       strides[4],
                       weights + (x - planes.from) * size[1] * size[2],
                       reinterpret_cast<float*>(sums.data) + sums_row * sums_columns + columns.from - origin[2],
                       sums.numel / channels,
                       sums_columns,
                       size[1],
                       size[2],
                       (x < planes.first_new ? rows.to : rows.first_new) - rows.from,
                       columns.first_new - columns.from,
                       x < planes.finished ? rows.finished - rows.from : 0,
                       columns.finished - columns.from,
                       totals};
  };
  const BlendLoop loop = dispatch([](auto isa) { return blend_loop(isa); });
  std::atomic<bool> out_of_memory = false;
  parallel_for(end_plane - first_plane, predictions.numel, threads, [&](int64_t task) {
    thread_local std::vector<float> totals;
    thread_local std::vector<WindowPlane> parts;
    try {  // an exception must not leave an OpenMP loop
      totals.resize(std::max<size_t>(totals.size(), most_totals));
      parts.reserve(windows.size());
    } catch (const std::bad_alloc&) {
      return void(out_of_memory = true);
    }
    parts.clear();
    const int64_t x = first_plane + task;
    float* next_totals = totals.data();
    for (size_t n = 0; n < windows.size(); ++n) {
      const Span& planes = windows[n][0];
      if (x < planes.from || x >= planes.to) continue;
      const WindowPlane& part = parts.emplace_back(plane_of(n, x, next_totals));
      if (part.finished_rows) sum_weights(windows[n], x, weights, size, next_totals);
      next_totals += part.finished_rows * part.finished_columns;
    }
    for (int64_t channel = 0; channel < channels; ++channel)
      for (const WindowPlane& part : parts) loop(part, channel);
  });
  if (out_of_memory) throw std::bad_alloc();
}

// `sums` is the window's part of the image, and like the prediction is (channels, x, y, z) with any strides.
void add_half_window(py::handle sums_in, py::handle prediction_in, py::handle weights_in, int threads) {
  const Tensor sums(sums_in), prediction(prediction_in);
  require(sums.on_cpu && prediction.on_cpu && sums.dtype == Dtype::f16 && prediction.dtype == Dtype::f32 &&
              sums.ndim == 4 && sums.same_shape(prediction),
          "expected float16 sums and a float32 prediction on the CPU, both of one shape (channels, x, y, z)");
  if (!sums.numel) return;
  const int64_t planes = sums.shape[1], rows = sums.shape[2], columns = sums.shape[3];
  float* weights = floats(weights_in, planes * rows * columns, "the weights");
  std::array<int64_t, 4> to, from;
  std::copy_n(sums.strides, 4, to.begin());
  std::copy_n(prediction.strides, 4, from.begin());
  const int64_t channels = sums.shape[0];
  const py::gil_scoped_release unlocked;
  const HalfBlendLoop loop = dispatch([](auto isa) { return half_blend_loop(isa); });
  parallel_for(planes * channels, sums.numel, threads, [&](int64_t task) {
    const int64_t x = task / channels, channel = task % channels;
    for (int64_t y = 0; y < rows; ++y)
      loop({sums.data + 2 * (channel * to[0] + x * to[1] + y * to[2]), Dtype::f16, to[3]},
           {prediction.data + 4 * (channel * from[0] + x * from[1] + y * from[2]), Dtype::f32, from[3]},
           {reinterpret_cast<char*>(weights + (x * rows + y) * columns), Dtype::f32, 1}, columns);
  });
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("add_windows", add_windows);
  m.def("add_half_window", add_half_window);
});

}  // namespace fastcore
