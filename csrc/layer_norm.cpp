// Layer norm over the last axis: checks and threads.
#include "layer_norm.h"

#include <vector>

#include "tensor.h"
#include "workspace.h"

namespace fastcore::layer_norm {
namespace {

constexpr int64_t kRowsPerTask = 128;

struct Problem {
  Rows all;
  int64_t numel, tasks;
  const Loops loop = dispatch([](auto isa) { return loops(isa); });

  Problem(py::handle input, py::handle weight, py::handle mean, py::handle scale) {
    const int64_t count = Tensor(mean).numel, width = Tensor(weight).numel;
    numel = count * width, tasks = divide_up(count, kRowsPerTask);
    all = {count,
           width,
           floats(input, numel, "the input"),
           floats(weight, width, "the weight"),
           floats(mean, count, "the mean"),
           floats(scale, count, "the scale")};
  }

  // Calls body(task, its rows, their offset).
  template <class F>
  void for_each(int threads, F body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks, numel, threads, [&](int64_t task) {
      const int64_t first = task * kRowsPerTask, count = std::min(kRowsPerTask, all.count - first),
                    at = first * all.width;
      body(task, Rows{count, all.width, all.input + at, all.weight, all.mean + first, all.scale + first}, at);
    });
  }
};

void forward(py::handle input, py::handle weight, py::handle mean, py::handle scale, py::handle bias_in, float eps,
             py::handle output, int threads) {
  const Problem p(input, weight, mean, scale);
  const float* const bias = floats(bias_in, p.all.width, "the bias");
  float* const out = floats(output, p.numel, "the output");
  p.for_each(threads, [&](int64_t, const Rows& rows, int64_t at) { p.loop.forward(rows, bias, eps, out + at); });
}

void backward(py::handle input, py::handle weight, py::handle mean, py::handle scale, py::handle upstream_in,
              py::handle input_out, py::handle weight_out, py::handle bias_out, int threads) {
  const Problem p(input, weight, mean, scale);
  const int64_t width = p.all.width, pitch = round_up(width, 16);
  const float* const upstream = floats(upstream_in, p.numel, "the output's gradient");
  float* const of_input = floats(input_out, p.numel, "the input's gradient");
  float* const of_weight = floats(weight_out, width, "the weight's gradient");
  float* const of_bias = floats(bias_out, width, "the bias's gradient");
  const Workspace sums(p.tasks * 2 * pitch);
  p.for_each(threads, [&](int64_t task, const Rows& rows, int64_t at) {
    p.loop.backward(rows, upstream + at, of_input + at, sums.data() + task * 2 * pitch, pitch);
  });
  std::vector<double> totals(2 * pitch);
  for (int64_t task = 0; task < p.tasks; ++task)
    for (int64_t i = 0; i < 2 * pitch; ++i) totals[i] += sums.data()[task * 2 * pitch + i];
  std::copy_n(totals.data(), width, of_weight), std::copy_n(totals.data() + pitch, width, of_bias);
}

const Binding binding([](py::module_& m) {
  m.def("layer_norm", forward);
  m.def("layer_norm_gradients", backward);
});

}  // namespace
}  // namespace fastcore::layer_norm
