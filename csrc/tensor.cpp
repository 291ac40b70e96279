#include "tensor.h"

#include <algorithm>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastcore {
namespace {

// The parts of the DLPack 1.x ABI that are used here.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeTable {
  uint32_t major, minor;
  ExchangeTable* older;
  void* unused[3];
  int (*describe)(void* object, DLTensor* out);
};

enum TypeCode { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kBool = 6 };
constexpr int32_t kCpu = 1, kCuda = 2, kPinned = 3, kRocm = 10;

const ExchangeTable* exchange = nullptr;
PyTypeObject *tensor_type = nullptr, *parameter_type = nullptr;
py::handle untyped_storage, storage_offset, storage_nbytes;  // methods of torch.Tensor and torch.UntypedStorage

Dtype dtype_of(const DLTensor& d) {
  constexpr struct {
    int code, bits;
    Dtype dtype;
  } known[] = {{kFloat, 32, Dtype::f32}, {kFloat, 16, Dtype::f16}, {kBfloat, 16, Dtype::bf16}, {kFloat, 64, Dtype::f64},
               {kUInt, 8, Dtype::u8},    {kBool, 8, Dtype::u8},    {kInt, 8, Dtype::i8},       {kInt, 16, Dtype::i16},
               {kInt, 32, Dtype::i32},   {kInt, 64, Dtype::i64}};
  for (const auto& k : known)
    if (k.code == d.type_code && k.bits == d.type_bits && d.type_lanes == 1) return k.dtype;
  return Dtype::other;
}

// Calls a method with no arguments through its descriptor, which saves looking it up and binding it on each call.
py::object call_method(py::handle descriptor, py::handle self) {
  PyObject* result = PyObject_CallOneArg(descriptor.ptr(), self.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A storage can be freed or shrunk under its tensors, and DLPack does not give its size.
bool fits_in_storage(py::handle tensor, int item_size, int64_t bytes) {
  const auto offset = call_method(storage_offset, tensor).cast<int64_t>();
  return offset * item_size + bytes <=
         call_method(storage_nbytes, call_method(untyped_storage, tensor)).cast<int64_t>();
}

}  // namespace

void connect_to_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api"))
    exchange = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (!exchange || !exchange->describe)
    throw py::import_error("this torch offers no DLPack 1.x exchange table; torch 2.11 or later is needed");
  untyped_storage = py::getattr(type, "untyped_storage").release();
  storage_offset = py::getattr(type, "storage_offset").release();
  storage_nbytes = py::getattr(py::module_::import("torch").attr("UntypedStorage"), "nbytes").release();
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  py::object parameter = py::module_::import("torch.nn").attr("Parameter");
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.release().ptr());
}

std::optional<Tensor> Tensor::plain(py::handle tensor, Extent* checked) {
  if (!tensor || (Py_TYPE(tensor.ptr()) != tensor_type && Py_TYPE(tensor.ptr()) != parameter_type)) return std::nullopt;
  try {
    return Tensor(tensor, checked);
  } catch (const py::error_already_set&) {  // torch could not describe it
    return std::nullopt;
  }
}

Tensor::Tensor(py::handle tensor, Extent* checked) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type))
    throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(tensor.ptr())->tp_name);
  DLTensor d;
  if (exchange->describe(tensor.ptr(), &d) != 0) throw py::error_already_set();
  dtype = dtype_of(d);
  on_cpu = d.device_type == kCpu || d.device_type == kPinned;
  device = on_cpu ? -1 : d.device_type == kCuda || d.device_type == kRocm ? d.device_id : -2;
  ndim = d.ndim;
  shape = d.shape;
  strides = d.strides;
  uint64_t count = 1;  // the other axes of an empty tensor may overflow
  for (int i = 0; i < ndim; ++i) count *= shape[i];
  numel = count;
  data = static_cast<char*>(d.data) + d.byte_offset;
  if (numel == 0) return;
  int64_t last = 0;  // torch has no negative strides, and refuses extents that overflow
  for (int i = 0; i < ndim; ++i) last += (shape[i] - 1) * strides[i];
  const int item_size = d.type_bits * d.type_lanes / 8;
  const int64_t bytes = (last + 1) * item_size;
  const bool known = checked && checked->start == data && checked->bytes == bytes;
  require(d.data && (known || fits_in_storage(tensor, item_size, bytes)),
          "a tensor has elements but no memory for them; its storage was freed, shrunk or never allocated");
  if (checked) *checked = {data, bytes};
}

bool Tensor::same_shape(const Tensor& other) const {
  return ndim == other.ndim && std::equal(shape, shape + ndim, other.shape);
}

bool Tensor::same_layout(const Tensor& other) const {
  if (!same_shape(other)) return false;
  for (int i = 0; i < ndim && numel > 0; ++i)
    if (shape[i] > 1 && strides[i] != other.strides[i]) return false;
  return true;
}

bool Tensor::dense() const {
  // Each axis's stride must be the extent of the axes inside it.
  for (int64_t covered = 1; covered < numel;) {
    int i = ndim - 1;
    while (i >= 0 && (shape[i] == 1 || strides[i] != covered)) --i;
    if (i < 0) return false;
    covered *= shape[i];
  }
  return true;
}

bool Tensor::aligned() const {
  return dtype != Dtype::other && reinterpret_cast<uintptr_t>(data) % kItemSize[static_cast<int>(dtype)] == 0;
}

bool Tensor::contiguous() const {
  int64_t stride = 1;
  for (int i = ndim - 1; i >= 0 && numel > 0; stride *= shape[i--])
    if (shape[i] != 1 && strides[i] != stride) return false;
  return true;
}

float* floats(const Tensor& t, int64_t numel, const char* name) {
  const bool fits = t.on_cpu && t.dtype == Dtype::f32 && t.numel == numel && t.contiguous() && t.aligned();
  if (!fits)
    throw py::value_error(std::string(name) + " must be a contiguous, aligned float32 CPU tensor of " +
                          std::to_string(numel) + " elements");
  return reinterpret_cast<float*>(t.data);
}

void prepare_output([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  // Faulting in fresh memory 4 kB at a time costs more than computing what goes into it.
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (start + tensor.numel * kItemSize[static_cast<int>(tensor.dtype)]) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fastcore
