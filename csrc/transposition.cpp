// Copies a batch of matrices into their transposes: checks and threads.
#include "transposition.h"

#include "tensor.h"
#include "workspace.h"

namespace fastcore::transposition {
namespace {

constexpr int64_t kArea = 128 * kSide;  // of a task's block

void transpose(py::handle matrices, py::handle result, int threads) {
  const Tensor from(matrices);
  require(from.on_cpu && from.dtype == Dtype::f32 && from.aligned() && from.ndim == 3 && from.numel > 0,
          "expected a batch of float32 matrices on the CPU");
  require(from.strides[2] == 1, "each row of the matrices must be contiguous");
  float* const to = floats(result, from.numel, "the transposes");
  const int64_t batch = from.shape[0], rows = from.shape[1], columns = from.shape[2];
  const int64_t step = from.strides[0], pitch = from.strides[1];
  const int64_t height = std::max(kSide, kArea / round_up(columns, kSide)), width = kArea / height;
  const int64_t down = divide_up(rows, height), across = divide_up(columns, width);
  const Loop copy = dispatch([](auto isa) { return loop(isa); });
  const py::gil_scoped_release unlocked;
  parallel_for(batch * across * down, from.numel, threads, [&](int64_t task) {
    const int64_t sample = task / down / across, left = task / down % across * width, top = task % down * height;
    copy({reinterpret_cast<const float*>(from.data) + sample * step + top * pitch + left,
          to + (sample * columns + left) * rows + top, pitch, rows, std::min(height, rows - top),
          std::min(width, columns - left)});
  });
}

const Binding binding([](py::module_& m) { m.def("transpose", transpose); });

}  // namespace
}  // namespace fastcore::transposition
