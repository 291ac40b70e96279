// The module fastcore._C. Its stub is fastcore/_C.pyi.
#include <pybind11/stl.h>

#include "isa.h"
#include "tensor.h"

namespace fastcore {
void bind_box_convert(py::module_& m);
void bind_box_overlap(py::module_& m);
void bind_nms(py::module_& m);
void bind_gather(py::module_& m);
void bind_narrow(py::module_& m);
void bind_step(py::module_& m);
void bind_dice(py::module_& m);
void bind_dice_metric(py::module_& m);
}  // namespace fastcore

PYBIND11_MODULE(_C, m) {
  using namespace fastcore;
  connect_to_torch();
  m.def("isa", current_isa_name);
  m.def("supported_isas", supported_isas);
  m.def("set_isa", set_isa);
#ifdef _OPENMP
  m.attr("threaded") = true;
#else
  m.attr("threaded") = false;
#endif
  bind_box_convert(m);
  bind_box_overlap(m);
  bind_nms(m);
  bind_gather(m);
  bind_narrow(m);
  bind_step(m);
  bind_dice(m);
  bind_dice_metric(m);
}
