// The module fastcore._C. Each op adds its own functions, through a `Binding`.
#include <pybind11/stl.h>

#include <cstdlib>

#include "isa.h"
#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

// A function's static, so that it exists whichever file's constants are constructed first.
std::vector<void (*)(py::module_&)>& bindings() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

}  // namespace

Binding::Binding(void (*define)(py::module_&)) { bindings().push_back(define); }

}  // namespace fastcore

PYBIND11_MODULE(_C, m) {
  using namespace fastcore;
  connect_to_torch();
  m.def("isa", current_isa_name);
  m.def("supported_isas", supported_isas);
  m.def("set_isa", set_isa);
  // Every op asks this, and a miss in os.environ, which mirrors the C environment, takes as long as a small op.
  m.def("is_backend_variable_set", [] { return std::getenv("FASTCORE_BACKEND") != nullptr; });
  m.attr("threaded") = kHasThreads;
  for (const auto define : bindings()) define(m);
}
