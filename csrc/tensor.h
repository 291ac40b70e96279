// A checked view of a torch tensor, read through DLPack so that nothing links to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "dtype.h"

namespace fastcore {

namespace py = pybind11;

// The memory from a tensor's first element to the end of its last.
struct Extent {
  const char* start;
  int64_t bytes;
};

// Borrows everything from the Python object. `shape` and `strides` may be read only under the GIL.
struct Tensor {
  char* data;
  Dtype dtype;
  bool on_cpu;
  int device;  // a GPU's index; -1 for the CPU, and -2 for anything else
  int ndim;
  const int64_t* shape;
  const int64_t* strides;
  int64_t numel;

  // Raises unless the storage holds every element. Asking torch for its size takes longer than all the rest, so a
  // tensor that still has the extent in `checked` is not asked again. Any other extent that passes is stored there.
  explicit Tensor(py::handle tensor, Extent* checked = nullptr);

  // Nothing for a null handle, a subclass other than Parameter, or a tensor without strided memory.
  static std::optional<Tensor> plain(py::handle tensor, Extent* checked = nullptr);

  bool same_shape(const Tensor& other) const;
  bool same_layout(const Tensor& other) const;  // the same shape, and elements in the same order
  bool aligned() const;                         // for its dtype. One from torch.frombuffer need not be
  bool contiguous() const;
  bool dense() const;  // fills its memory without gap or overlap, in any axis order
};

// The data of a dense fp32 CPU tensor with `numel` elements in C order. Raises, naming it, for anything else.
float* floats(const Tensor& tensor, int64_t numel, const char* name);
inline float* floats(py::handle tensor, int64_t numel, const char* name) { return floats(Tensor(tensor), numel, name); }
inline float* optional_floats(py::handle tensor, int64_t numel, const char* name) {
  return tensor.is_none() ? nullptr : floats(tensor, numel, name);
}

// Asks for huge pages under a large output that is about to be written for the first time.
void prepare_output(const Tensor& tensor);

// Adds functions to fastcore._C when it is imported. Each op's file defines one, as a constant.
struct Binding {
  explicit Binding(void (*define)(py::module_&));
};

// Looks up torch's DLPack table. Called once, on import.
void connect_to_torch();

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

}  // namespace fastcore
