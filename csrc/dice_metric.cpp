// The Dice metric: checks the tensors, splits the work, and adds up the counts.
#include "dice_metric.h"

#include "volume.h"

namespace fastcore {
namespace {

void count(py::handle prediction, py::handle labels, int kind_index, py::handle ignore_index, py::handle counts_out,
           int threads) {
  const Tensor out(counts_out);
  require(out.on_cpu && out.dtype == Dtype::f64 && out.ndim == 3 && out.shape[2] == 3 && out.dense(),
          "counts must be a dense float64 CPU tensor of shape (batch, classes, 3)");
  require(kind_index >= 0 && kind_index <= static_cast<int>(PredictionKind::argmax), "unknown kind of prediction");
  const auto kind = static_cast<PredictionKind>(kind_index);
  const Volume values{Tensor(prediction)}, truth{Tensor(labels)};
  const int64_t classes = out.shape[1], strides[] = {out.strides[0], out.strides[1], out.strides[2]};
  require(values.batch == out.shape[0] && values.channels == (kind == PredictionKind::indices ? 1 : classes),
          "the prediction does not fit the counts' shape");
  const bool needs_all_channels = kind == PredictionKind::indices || kind == PredictionKind::argmax;
  const Slabs slabs(values, truth, label_rule(truth.channels == 1, ignore_index), classes, needs_all_channels);
  const py::gil_scoped_release unlocked;

  std::vector<Counts> parts(values.batch * slabs.chunks * classes);
  const CountLoop loop = dispatch([](auto isa) { return count_loop(isa); });
  slabs.for_each(threads, [&](const Slab& slab, Slabs::Place at) {
    loop(slab, kind, &parts[(at.b * slabs.chunks + at.chunk) * classes + at.c]);
  });
  for (int64_t b = 0; b < values.batch; ++b)
    for (int64_t c = 0; c < classes; ++c) {
      Counts total{};
      for (int64_t chunk = 0; chunk < slabs.chunks; ++chunk) {
        const Counts& part = parts[(b * slabs.chunks + chunk) * classes + c];
        total.intersection += part.intersection, total.predicted += part.predicted, total.labelled += part.labelled;
      }
      double* to = reinterpret_cast<double*>(out.data) + b * strides[0] + c * strides[1];
      to[0] = total.intersection, to[strides[2]] = total.predicted, to[2 * strides[2]] = total.labelled;
    }
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("dice_count", count); });

}  // namespace fastcore
