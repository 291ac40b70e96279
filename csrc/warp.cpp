// Samples a volume at float64 coordinates, by ITK's rules. fastcore/_ops/warp.py defines the op.
#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int kRun = 128;  // voxels of a row that are located together, and then read for each channel

struct Warp {
  const double *rows, *basis, *fill;
  int64_t terms, length, voxels;  // of the basis, of an output row, and of an output channel
  int64_t size[4], stride[4];     // the source's
  double tie;
};

// Where the voxels of a run read.
struct Places {
  double weight[3][kRun];  // of the upper neighbour
  int offset[kRun];        // of the lower or the nearest one
  int step[3][kRun];       // from the lower to the upper one
  double depth[kRun];      // how far within the volume's edge. Negative outside
};

// False if a voxel has a tie. The loops have no branches, so that they are vectorised.
template <bool kLinear>
bool locate(const Warp& w, int64_t row, int64_t start, int count, Places& places) {
  double x[kRun], margin[kRun];
  std::fill_n(places.offset, count, 0);
  std::fill_n(places.depth, count, 1.);
  std::fill_n(margin, count, 1.);
  for (int axis = 0; axis < 3; ++axis) {
    const double *factors = w.rows + (row * 3 + axis) * w.terms, last = w.size[axis + 1] - 1;
    const int stride = w.stride[axis + 1];
    std::fill_n(x, count, 0.);
    for (int64_t term = 0; term < w.terms; ++term)
      for (int i = 0; i < count; ++i) x[i] += factors[term] * w.basis[term * w.length + start + i];
    for (int i = 0; i < count; ++i) {
      const double depth = std::min(x[i], last - x[i]) + 0.5, within = std::min(last, std::max(0., x[i]));
      const int index = static_cast<int>(kLinear ? within : within + 0.5);
      places.depth[i] = std::min(depth, places.depth[i]);
      places.offset[i] += index * stride;
      if constexpr (kLinear) {
        places.weight[axis][i] = within - index;
        places.step[axis][i] = index < static_cast<int>(last) ? stride : 0;
      } else {
        margin[i] = std::min(margin[i], 0.5 - std::abs(within - index));
      }
    }
  }
  bool is_clear = true;
  for (int i = 0; i < count; ++i)
    is_clear &= (places.depth[i] < -w.tie) | (std::min(places.depth[i], margin[i]) > w.tie);
  return is_clear;
}

template <class In>
double blended(const In* corner, const Places& places, int i) {
  const auto mix = [&](int axis, double low, double high) { return low + (high - low) * places.weight[axis][i]; };
  const auto line = [&](const In* at) { return mix(2, at[0], at[places.step[2][i]]); };
  const auto plane = [&](const In* at) { return mix(1, line(at), line(at + places.step[1][i])); };
  return mix(0, plane(corner), plane(corner + places.step[0][i]));
}

template <bool kLinear, class In, class Out>
bool sample_row(const Warp& w, int64_t row, const In* source, Out* out) {
  Places places;
  for (int64_t start = 0; start < w.length; start += kRun) {
    const int count = std::min<int64_t>(kRun, w.length - start);
    if (!locate<kLinear>(w, row, start, count, places)) return false;
    for (int64_t channel = 0; channel < w.size[0]; ++channel) {
      const In* from = source + channel * w.stride[0];
      Out *to = out + channel * w.voxels + row * w.length + start, fill = w.fill[channel];
      for (int i = 0; i < count; ++i) {
        const In* at = from + places.offset[i];
        to[i] = places.depth[i] < 0 ? fill : kLinear ? static_cast<Out>(blended(at, places, i)) : static_cast<Out>(*at);
      }
      if constexpr (std::is_floating_point_v<In>) {
        int is_finite = 1;
        for (int i = 0; i < count; ++i) is_finite &= std::abs(to[i]) <= std::numeric_limits<Out>::max();
        if (!is_finite) return false;
      }
    }
  }
  return true;
}

template <class In>
bool sample(const Warp& w, const Tensor& source, bool is_linear, const Tensor& out, int threads) {
  const auto run = [&](auto* to) {
    const auto* from = reinterpret_cast<const In*>(source.data);
    std::atomic<bool> is_clear{true};
    parallel_for(w.voxels / w.length, w.voxels * 8, threads, [&](int64_t row) {
      if (is_clear && !(is_linear ? sample_row<true>(w, row, from, to) : sample_row<false>(w, row, from, to)))
        is_clear = false;
    });
    return is_clear.load();
  };
  return out.dtype == Dtype::f32 ? run(reinterpret_cast<float*>(out.data)) : run(reinterpret_cast<In*>(out.data));
}

const double* doubles(const Tensor& tensor) {
  require(tensor.on_cpu && tensor.dtype == Dtype::f64 && tensor.aligned() && tensor.contiguous(),
          "the rows, the basis and the fill must be contiguous float64 CPU tensors");
  return reinterpret_cast<const double*>(tensor.data);
}

bool warp(py::handle volume, py::handle row_factors, py::handle row_basis, py::handle fills, bool is_linear, double tie,
          py::handle output, int threads) {
  const Tensor source(volume), rows(row_factors), basis(row_basis), fill(fills), out(output);
  require(source.on_cpu && source.aligned() && source.ndim == 4 && source.numel, "the source must be a CPU volume");
  require(out.on_cpu && out.aligned() && out.contiguous() && out.ndim == 4 && out.numel &&
              (out.dtype == Dtype::f32 || out.dtype == source.dtype) && out.shape[0] == source.shape[0],
          "the output must be a contiguous CPU volume with the source's channels, in float32 or the source's dtype");
  require(basis.ndim == 2 && basis.shape[1] == out.shape[3] && fill.numel == out.shape[0] &&
              rows.numel == out.shape[1] * out.shape[2] * 3 * basis.shape[0],
          "the rows, the basis and the fill must match the output's shape");
  Warp w{doubles(rows), doubles(basis), doubles(fill), basis.shape[0], out.shape[3], out.numel / out.shape[0]};
  w.tie = tie;
  int64_t reach = 0;
  for (int axis = 0; axis < 4; ++axis) {
    w.size[axis] = source.shape[axis], w.stride[axis] = source.strides[axis];
    if (axis) reach += (w.size[axis] - 1) * std::max<int64_t>(std::abs(w.stride[axis]), 1);
  }
  require(reach < std::numeric_limits<int>::max(), "a channel of the source must span less than 2^31 elements");
  prepare_output(out);
  const py::gil_scoped_release unlocked;
  switch (source.dtype) {
    case Dtype::f32:
      return sample<float>(w, source, is_linear, out, threads);
    case Dtype::f64:
      return sample<double>(w, source, is_linear, out, threads);
    case Dtype::u8:
      return sample<uint8_t>(w, source, is_linear, out, threads);
    case Dtype::i16:
      return sample<int16_t>(w, source, is_linear, out, threads);
    case Dtype::i32:
      return sample<int32_t>(w, source, is_linear, out, threads);
    case Dtype::i64:
      return sample<int64_t>(w, source, is_linear, out, threads);
    default:
      throw py::value_error("the source must be float32, float64, uint8, int16, int32 or int64");
  }
}

const Binding binding([](py::module_& m) { m.def("warp", warp); });

}  // namespace
}  // namespace fastcore
