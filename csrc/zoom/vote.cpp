// Zooms a label map: each voxel takes the label with the most weight among its eight neighbours.
#include <pybind11/stl.h>

#include "taps.h"

namespace fastcore {
namespace {

template <class T>
T winner(const T (&labels)[8], T nearest, const Tap& x, const Tap& y, const Tap& z) {
  double shares[8], most = 0;
  for (int corner = 0; corner < 8; ++corner) shares[corner] = weighted(1, x, y, z, corner);
  T best = nearest;
  for (const T label : labels) {
    if (most && label == best) continue;
    double score = 0;
    for (int corner = 0; corner < 8; ++corner) score += labels[corner] == label ? shares[corner] : 0;
    if (score > most || (score == most && best != nearest && (label == nearest || label < best)))
      most = score, best = label;
  }
  return best;
}

template <class T>
void vote_as(const Tensor& source, const std::array<std::vector<Tap>, 3>& taps, const Tensor& output, int threads) {
  const int64_t rows = source.shape[1], columns = source.shape[2];
  const py::gil_scoped_release unlocked;
  parallel_for(taps[0].size() * taps[1].size(), output.numel, threads, [&](int64_t task) {
    const Tap &x = taps[0][task / taps[1].size()], &y = taps[1][task % taps[1].size()];
    const auto line = [&](int64_t plane, int64_t row) {
      return reinterpret_cast<const T*>(source.data) + (plane * rows + row) * columns;
    };
    const T *nearest = line(x.nearest, y.nearest), *lines[4];
    for (int i = 0; i < 4; ++i) lines[i] = line(x.index[i >> 1], y.index[i & 1]);
    T* next = reinterpret_cast<T*>(output.data) + task * taps[2].size();
    for (const Tap& z : taps[2]) {
      T labels[8];
      bool is_mixed = false;
      for (int corner = 0; corner < 8; ++corner) {
        labels[corner] = lines[corner >> 1][z.index[corner & 1]];
        is_mixed |= labels[corner] != labels[0];
      }
      *next++ = is_mixed ? winner(labels, nearest[z.nearest], x, y, z) : labels[0];
    }
  });
}

void zoom_labels(py::handle source_in, const std::array<py::handle, 3>& coordinates, py::handle output_in,
                 int threads) {
  const Tensor source(source_in), output(output_in);
  require_volume(source, 3), require_volume(output, 3);
  require(source.dtype == output.dtype, "the labels and the output must have one dtype");
  const auto taps = taps_of(source, coordinates, output);
  prepare_output(output);
  switch (source.dtype) {
    case Dtype::u8:
      return vote_as<uint8_t>(source, taps, output, threads);
    case Dtype::i8:
      return vote_as<int8_t>(source, taps, output, threads);
    case Dtype::i16:
      return vote_as<int16_t>(source, taps, output, threads);
    case Dtype::i32:
      return vote_as<int32_t>(source, taps, output, threads);
    default:
      throw py::value_error("the labels must be uint8, int8, int16 or int32");
  }
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("zoom_labels", zoom_labels); });

}  // namespace fastcore
