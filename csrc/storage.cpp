#include "storage.h"

#include <dlfcn.h>

#include <string>

namespace fastcore {
namespace {

namespace py = pybind11;

// Two functions of torch's stable C ABI. Python's methods would cost more than the update of a small parameter.
using Query = int32_t (*)(void* tensor, int64_t* answer);
Query get_bytes = nullptr, get_offset = nullptr;
size_t place = 0;  // of the C++ tensor within the Python object, in words; 0 if it was not found

}  // namespace

void connect_to_storages() {
  const py::module_ torch = py::module_::import("torch"), core = py::module_::import("torch._C");
  void* library =
      dlopen(py::str(py::getattr(core, "__file__", py::str())).cast<std::string>().c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  get_bytes = reinterpret_cast<Query>(dlsym(library, "aoti_torch_get_storage_size"));
  get_offset = reinterpret_cast<Query>(dlsym(library, "aoti_torch_get_storage_offset"));
  if (!get_bytes || !get_offset) return;
  // A C++ tensor is one pointer, which `_cdata` shows.
  const py::object probe = torch.attr("empty")(0, py::arg("device") = "cpu"), address = probe.attr("_cdata");
  const size_t words = core.attr("TensorBase").attr("__basicsize__").cast<size_t>() / sizeof(void*);
  for (size_t i = 1; i < words && !place; ++i)
    if (reinterpret_cast<void**>(probe.ptr())[i] == PyLong_AsVoidPtr(address.ptr())) place = i;
}

Storage storage_of(py::handle tensor) {
  Storage found;
  void* handle = reinterpret_cast<void**>(tensor.ptr()) + place;
  if (place && get_bytes(handle, &found.bytes) == 0 && get_offset(handle, &found.offset) == 0) return found;
  return {tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>(),
          tensor.attr("storage_offset")().cast<int64_t>()};
}

}  // namespace fastcore
