// Box conversion: reads the plan, checks a tensor or a NumPy array, and splits the rows.
#include "box_convert.h"

#include <pybind11/numpy.h>

#include <atomic>
#include <limits>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kChunk = 4096;  // rows

// Reads one field of a plan: a tuple of `width` numbers, or None for `fallback`. It uses CPython's API, because
// pybind11's casts would take longer than converting 100 boxes.
template <class T>
bool read(PyObject* field, int width, T* to, T fallback) {
  const bool given = field != Py_None;
  require(!given || (PyTuple_Check(field) && PyTuple_GET_SIZE(field) == width), "expected a number for each column");
  for (int c = 0; c < width; ++c) {
    if (!given) {
      to[c] = fallback;
    } else if constexpr (std::is_same_v<T, int>) {
      const long column = PyLong_AsLong(PyTuple_GET_ITEM(field, c));
      require(column >= fallback && column < width, "a plan names a column that it does not have");
      to[c] = column;
    } else {
      to[c] = PyFloat_AsDouble(PyTuple_GET_ITEM(field, c));
    }
  }
  return given;
}

// Plan in fastcore/_ops/box_convert/spec.py.
BoxPlan read_plan(py::handle fields) {
  require(PyTuple_Check(fields.ptr()) && PyTuple_GET_SIZE(fields.ptr()) == 10, "expected a Plan");
  auto next = [&, i = 0]() mutable { return PyTuple_GET_ITEM(fields.ptr(), i++); };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  BoxPlan p{};
  PyObject* first = next();
  p.width = PyTuple_Check(first) ? PyTuple_GET_SIZE(first) : 0;
  require(p.width == 4 || p.width == 6, "a plan has 4 or 6 columns");
  read(first, p.width, p.first, 0), read(next(), p.width, p.second, -1);
  read(next(), p.width, p.first_weight, 1.), read(next(), p.width, p.second_weight, 0.);
  p.has_extras = read(next(), p.width, p.high_corner, 0);
  for (int c = 0; c < p.width && !p.has_extras; ++c) p.high_corner[c] = c;
  const std::pair<double*, double> rest[] = {
      {p.low, -kInfinity}, {p.high, kInfinity}, {p.divisor, 1}, {p.factor, 1}, {p.offset, -0.0}};
  for (const auto& [to, fallback] : rest) p.has_extras |= read(next(), p.width, to, fallback);
  if (PyErr_Occurred()) throw py::error_already_set();
  return p;
}

// Caches the last plan, since plans are immutable and callers tend to repeat one. The GIL guards the cache, and the
// reference that it holds keeps the plan's address from being reused.
BoxPlan cached_plan(py::handle fields) {
  static PyObject* last = nullptr;
  static BoxPlan plan;
  if (fields.ptr() == last) return plan;
  const BoxPlan fresh = read_plan(fields);
  plan = fresh;
  Py_XSETREF(last, fields.inc_ref().ptr());
  return fresh;
}

// Views the leading axes as one, and returns false if they have no single stride. `unit` is the stride of adjacent
// elements.
template <class Int>
bool flatten_leading_axes(int ndim, const Int* shape, const Int* strides, int64_t unit, BoxRows& rows) {
  rows.count = 1, rows.row_stride = rows.columns = shape[ndim - 1], rows.stride = strides[ndim - 1] / unit;
  for (int i = ndim - 2; i >= 0; rows.count *= shape[i--]) {
    if (shape[i] > 1 && rows.count == 1) rows.row_stride = strides[i] / unit;
    if (shape[i] > 1 && rows.count > 0 && strides[i] != rows.row_stride * rows.count * unit) return false;
  }
  return strides[ndim - 1] % unit == 0;
}

// `threads` is a Python function. It is called only for large input, since the call takes longer than a small
// conversion.
bool run(const BoxRows& rows, const BoxPlan& plan, char* out, py::handle threads) {
  const ConvertLoop loop = dispatch([](auto isa) { return convert_loop(isa); });
  if (rows.count <= kChunk) return loop(rows, plan, out);
  const int thread_count = threads().cast<int>();
  const int64_t size = rows.doubles ? 8 : 4;
  const py::gil_scoped_release unlocked;
  std::atomic<bool> inverted{false};
  parallel_for((rows.count + kChunk - 1) / kChunk, rows.count * rows.columns / 4, thread_count, [&](int64_t task) {
    BoxRows part = rows;
    part.data += task * kChunk * rows.row_stride * size, part.count = std::min(kChunk, rows.count - task * kChunk);
    if (loop(part, plan, out + task * kChunk * rows.columns * size)) inverted = true;
  });
  return inverted;
}

// Returns whether a box is inverted, or None if the caller must make the boxes contiguous first.
py::object convert(py::handle boxes, py::handle fields, py::handle output, py::handle threads) {
  const BoxPlan plan = cached_plan(fields);
  const Tensor in(boxes), out(output);
  require(in.on_cpu && (in.dtype == Dtype::f32 || in.dtype == Dtype::f64) && in.ndim > 0 &&
              in.shape[in.ndim - 1] >= plan.width,
          "boxes must be a float32 or float64 CPU tensor with the plan's columns");
  require(out.on_cpu && out.dtype == in.dtype && out.same_shape(in) && out.contiguous(),
          "the output must be contiguous, and like the boxes");
  BoxRows rows{in.data, in.dtype == Dtype::f64};
  if (!in.aligned() || !flatten_leading_axes(in.ndim, in.shape, in.strides, 1, rows)) return py::none();
  prepare_output(out);
  return py::bool_(run(rows, plan, out.data, threads));
}

// Returns a new NumPy array, or None for input that the loop cannot read without a copy.
py::object convert_array(py::handle boxes, py::handle fields, py::handle threads) {
  const auto& numpy = py::detail::npy_api::get();
  if (Py_TYPE(boxes.ptr()) != numpy.PyArray_Type_) return py::none();
  const BoxPlan plan = cached_plan(fields);
  const auto* in = py::detail::array_proxy(boxes.ptr());
  const auto type = py::reinterpret_borrow<py::dtype>(in->descr);
  BoxRows rows{in->data, type.num() == numpy.NPY_DOUBLE_};
  const bool readable = (rows.doubles || type.num() == numpy.NPY_FLOAT_) && type.byteorder() == '=' &&
                        in->flags & numpy.NPY_ARRAY_ALIGNED_ && in->nd > 0 && in->dimensions[in->nd - 1] >= plan.width;
  if (!readable || !flatten_leading_axes(in->nd, in->dimensions, in->strides, rows.doubles ? 8 : 4, rows))
    return py::none();
  const auto out = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, type.inc_ref().ptr(), in->nd, in->dimensions, nullptr, nullptr, 0, nullptr));
  if (!out) throw py::error_already_set();
  run(rows, plan, py::detail::array_proxy(out.ptr())->data, threads);
  return out;
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("box_convert", convert);
  m.def("box_convert_array", convert_array);
});

}  // namespace fastcore
