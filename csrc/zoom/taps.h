// Where each output voxel reads along one axis, and scipy's linear weights. fastcore/_ops/zoom/ defines the op.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <new>
#include <vector>

#include "../parallel.h"
#include "../tensor.h"
#include "halves.h"

namespace fastcore {

// The coordinates for an axis of `size` source voxels, once checked.
inline const double* coordinates_of(py::handle coordinates_in, int64_t size, int64_t count) {
  const Tensor tensor(coordinates_in);
  require(tensor.on_cpu && tensor.dtype == Dtype::f64 && tensor.ndim == 1 && tensor.numel == count &&
              tensor.contiguous() && tensor.aligned(),
          "expected a contiguous float64 CPU tensor with a coordinate for each output voxel");
  const double* at = reinterpret_cast<const double*>(tensor.data);
  require(size < 1 << 30 && std::is_sorted(at, at + count) &&
              std::all_of(
                  at, at + count, [=](double x) { return x >= -0.5 && x <= size - 0.5; }),
          "the coordinates must ascend, and lie within the source");
  return at;
}

inline void require_volume(const Tensor& tensor, int ndim) {
  require(tensor.on_cpu && tensor.ndim == ndim && tensor.numel && tensor.contiguous() && tensor.aligned(),
          "expected a contiguous CPU tensor with three spatial axes, none of them empty");
}

// The taps of the last three axes.
inline std::array<std::vector<Tap>, 3> taps_of(const Tensor& source, const std::array<py::handle, 3>& coordinates,
                                               const Tensor& output) {
  std::array<std::vector<Tap>, 3> taps;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = source.shape[source.ndim - 3 + axis], count = output.shape[output.ndim - 3 + axis];
    const double* at = coordinates_of(coordinates[axis], size, count);
    const auto inside = [=](double index) { return std::clamp<int64_t>(index, 0, size - 1); };
    for (int64_t i = 0; i < count; ++i) {
      const double low = std::floor(at[i]), weight = 1 - (at[i] - low);
      taps[axis].push_back(
          {{inside(low), inside(low + (weight < 1))}, {weight, 1 - weight}, inside(std::floor(at[i] + 0.5))});
    }
  }
  return taps;
}

// One corner's share of a voxel, rounded as scipy rounds it, so that ties stay ties.
inline double weighted(double value, const Tap& x, const Tap& y, const Tap& z, int corner) {
  const volatile double term = value * x.weight[corner >> 2] * y.weight[corner >> 1 & 1] * z.weight[corner & 1];
  return term;  // volatile, or the compiler might fuse the last product with the caller's sum
}

// `parallel_for`, with `count` zeros for each task to work in.
template <class T, class F>
void parallel_with_scratch(int64_t tasks, int64_t elements, int threads, int64_t count, F body) {
  std::atomic<bool> out_of_memory = false;
  parallel_for(tasks, elements, threads, [&](int64_t task) {
    try {  // an exception must not leave an OpenMP loop
      std::vector<T> scratch(count + 64 / sizeof(T));
      body(task, scratch.data() + (-reinterpret_cast<uintptr_t>(scratch.data()) % 64) / sizeof(T));
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace fastcore
