// Argmax, one-hot and softmax over the channels of a (batch, channel, voxel) tensor: checks and threads.
#include "channels.h"

#include "volume.h"

namespace fastcore {
namespace {

ChannelLoops loops() {
  return dispatch([](auto isa) { return channel_loops(isa); });
}

Volume output(py::handle tensor) {
  const Tensor out(tensor);
  const Volume volume(out);
  require(out.contiguous() && out.aligned(), "the output must be contiguous and aligned");
  prepare_output(out);
  return volume;
}

void argmax(py::handle values_in, py::handle labels_out, bool marks_ties, int threads) {
  const Volume values{Tensor(values_in)}, labels = output(labels_out);
  require(labels.dtype == Dtype::f32 || (labels.dtype >= Dtype::u8 && labels.dtype != Dtype::i8),
          "the labels must be uint8, int16, int32, int64 or float32");
  const Slabs slabs(values, labels, {true, false, 0}, values.channels, true);
  const py::gil_scoped_release unlocked;
  slabs.for_each(threads, [loop = loops().argmax[marks_ties]](const Slab& slab, Slabs::Place) { loop(slab); });
}

// Sets the ones in masks that are zero. Returns whether every label was a class.
bool one_hot(py::handle labels_in, py::handle masks_out, int threads) {
  const Volume masks = output(masks_out);
  const Slabs slabs(masks, Volume(Tensor(labels_in)), {true, false, 0}, masks.channels, true);
  const py::gil_scoped_release unlocked;
  std::atomic<bool> valid = true;
  slabs.for_each(threads, [&valid, loop = loops().one_hot](const Slab& slab, Slabs::Place) {
    if (!loop(slab)) valid = false;
  });
  return valid;
}

void softmax(py::handle logits_in, py::handle probabilities_out, int threads) {
  const Volume logits{Tensor(logits_in)}, probabilities = output(probabilities_out);
  require(probabilities.dtype == Dtype::f32, "the probabilities must be float32");
  const Slabs slabs(logits, probabilities, {false, false, 0}, logits.channels, true);
  const py::gil_scoped_release unlocked;
  slabs.for_each(threads, [loop = loops().softmax](const Slab& slab, Slabs::Place) { loop(slab); });
}

void advise_huge_pages(py::handle tensor) {
  const Tensor out(tensor);
  require(out.on_cpu && out.dense(), "expected a dense CPU tensor");
  prepare_output(out);
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("channel_argmax", argmax);
  m.def("channel_one_hot", one_hot);
  m.def("channel_softmax", softmax);
  m.def("advise_huge_pages", advise_huge_pages);
});

}  // namespace fastcore
