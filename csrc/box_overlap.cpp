// Box overlaps: checks the tensors, and splits the table of pairs into tiles.
#include "box_overlap.h"

#include <atomic>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kTileRows = 128, kTileColumns = 8 * kOverlapChunk;

// A (batch, rows, columns) tensor. One with two axes is a single matrix, and one with one axis a single column.
struct MatrixBatch {
  char* data;
  int64_t size, shape[3] = {1, 1, 1}, strides[3] = {0, 0, 1};

  MatrixBatch(const Tensor& t, Dtype dtype) : data(t.data), size(kItemSize[static_cast<int>(dtype)]) {
    require(t.on_cpu && t.ndim >= 1 && t.ndim <= 3 && t.dtype == dtype && t.aligned() &&
                (dtype == Dtype::f32 || dtype == Dtype::f64),
            "expected aligned CPU tensors with one to three axes, all float32 or all float64");
    const int first = t.ndim < 3;
    std::copy_n(t.shape, t.ndim, shape + first), std::copy_n(t.strides, t.ndim, strides + first);
  }

  Matrix at(int64_t b, int64_t row, int64_t rows, int64_t column = 0) const {
    return {data + (b * strides[0] + row * strides[1] + column * strides[2]) * size, rows, strides[1], strides[2]};
  }
};

// Forward, it fills `values_in`. Backward, when `gradient_out` is given, it reads `values_in` as the gradient of the
// output and fills `gradient_out`. Returns the BoxError flags.
int overlap(py::handle first_in, py::handle second_in, int measure, bool paired, py::handle values_in,
            py::handle gradient_out, int threads) {
  const Tensor boxes(first_in), table(values_in);
  const MatrixBatch first(boxes, boxes.dtype), second(Tensor(second_in), boxes.dtype), values(table, boxes.dtype);
  const int64_t batch = first.shape[0], n = first.shape[1], m = second.shape[1], width = first.shape[2];
  require(measure >= 0 && measure <= static_cast<int>(paired ? Measure::area : Measure::giou), "unknown measure");
  require((width == 4 || width == 6) && second.shape[0] == batch && second.shape[2] == width && (!paired || m == n),
          "the two sets of boxes do not fit each other");
  require(values.shape[0] == batch && values.shape[1] == n && values.shape[2] == (paired ? 1 : m),
          "the values do not fit the boxes");
  const bool backward = !gradient_out.is_none();
  const Tensor out = backward ? Tensor(gradient_out) : table;
  require(out.on_cpu && out.dtype == boxes.dtype && out.contiguous() && (!backward || out.same_shape(boxes)),
          "the output must be contiguous, and a gradient like its boxes");
  prepare_output(out);
  const py::gil_scoped_release unlocked;

  // One task adds up a box's whole gradient, so that the order is fixed.
  const int64_t height = paired ? kOverlapChunk : kTileRows, span = paired || backward ? m + 1 : kTileColumns;
  const int64_t down = (n + height - 1) / height, across = std::max<int64_t>(1, (m + span - 1) / span);
  const OverlapLoop loop = dispatch([](auto isa) { return overlap_loop(isa); });
  std::atomic<int> errors{0};
  parallel_for(batch * down * across, table.numel, threads, [&](int64_t task) {
    const int64_t b = task / (down * across), row = task / across % down * height, column = task % across * span;
    const int64_t rows = std::min(height, n - row);
    const int found = loop(
        {first.at(b, row, rows), paired ? second.at(b, row, rows) : second.at(b, column, std::min(span, m - column)),
         values.at(b, row, rows, column), backward ? out.data + (b * n + row) * width * first.size : nullptr,
         static_cast<Measure>(measure), static_cast<int>(width / 2), paired, first.size == 8});
    if (found) errors |= found;
  });
  return errors;
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("box_overlap", overlap); });

}  // namespace fastcore
