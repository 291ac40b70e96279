// The counts behind intersection over union, from packed masks. fastcore/_ops/iou.py defines them.
#include "packed_masks.h"

namespace fastcore {
namespace {

// Fills `counts_out`, or returns false if a mask is not binary or a label map holds a value that is no class.
bool count(const py::tuple& sample, py::handle counts_out, int threads) {
  PackedMasks masks(sample);
  const Tensor out(counts_out);
  require(out.on_cpu && out.dtype == Dtype::f64 && out.numel == masks.classes * 3 && out.contiguous() && out.aligned(),
          "counts must be a contiguous float64 CPU tensor of shape (classes, 3)");
  const py::gil_scoped_release unlocked;
  masks.pack(threads);
  if (!masks.masks_are_binary || !masks.label_maps_are_valid) return false;

  parallel_for(masks.classes, masks.classes * masks.voxels / 64, threads, [&](int64_t c) {
    int64_t both = 0, predicted = 0, labelled = 0;
    for (int64_t chunk = 0; chunk < masks.chunks; ++chunk) {
      const std::vector<MaskWord>& labels = masks.words(1, c, chunk);
      for (const MaskWord& word : labels) labelled += __builtin_popcountll(word.bits);
      auto label = labels.begin();
      for (const MaskWord& word : masks.words(0, c, chunk)) {
        predicted += __builtin_popcountll(word.bits);
        while (label != labels.end() && label->index < word.index) ++label;
        if (label != labels.end() && label->index == word.index) both += __builtin_popcountll(word.bits & label->bits);
      }
    }
    double* to = reinterpret_cast<double*>(out.data) + 3 * c;
    to[0] = both, to[1] = predicted, to[2] = labelled;
  });
  return true;
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("iou_count", count); });

}  // namespace fastcore
