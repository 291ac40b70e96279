// One sample's predicted and labelled masks as bits. Only words with a set bit are stored, so the memory follows the
// size of the structures and not the number of classes.
#pragma once

#include <exception>
#include <vector>

#include "mask_words.h"
#include "parallel.h"
#include "tensor.h"

namespace fastcore {

// As parallel_for, for a body that allocates: an exception must not leave an OpenMP loop, so it is thrown afterwards.
template <class F>
void parallel_for_allocating(int64_t tasks, int64_t elements, int threads, F body) {
  std::vector<std::exception_ptr> errors(tasks);
  parallel_for(tasks, elements, threads, [&](int64_t task) {
    try {
      body(task);
    } catch (...) {
      errors[task] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors)
    if (error) std::rethrow_exception(error);
}

class PackedMasks {
 public:
  // Checks the tuple that fastcore/_ops/masks.py makes in `extension_samples`. It needs the GIL.
  explicit PackedMasks(const py::tuple& sample);

  // Reads each tensor once. It does not need the GIL.
  void pack(int threads);

  // Side 0 is the prediction and side 1 the labels. `c` counts from the first scored class.
  const std::vector<MaskWord>& words(int side, int64_t c, int64_t chunk) const {
    return words_[(chunk * 2 + side) * classes + c];
  }

  int64_t classes, voxels, chunks;
  bool masks_are_binary = true, label_maps_are_valid = true;

 private:
  struct Source {
    Rows channels;
    bool is_label_map;
  };

  Source sources_[2];
  Rows keep_{};  // a mask of the voxels that count, if its data is not null
  LabelMapClasses label_map_classes_;
  std::vector<std::vector<MaskWord>> words_;
};

}  // namespace fastcore
