// Casts an array of whole numbers to a narrower type, and checks in the same pass that nothing is lost.
#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kBlock = 4096;  // elements between checks, so that an image with fractions is rejected early

template <class Wide, class Narrow>
bool cast(const char* from, Narrow* __restrict to, int64_t count) {
  using Bits =
      std::conditional_t<sizeof(Wide) == 8, uint64_t, std::conditional_t<sizeof(Wide) == 4, uint32_t, uint16_t>>;
  constexpr Wide low = std::numeric_limits<Narrow>::min(), high = std::numeric_limits<Narrow>::max();
  for (int64_t start = 0; start < count; start += kBlock) {
    Bits lost = 0;  // compared as bits, since -0.0 equals 0.0
    for (int64_t i = start, end = std::min(start + kBlock, count); i < end; ++i) {
      Wide value;
      Bits before, after;
      std::memcpy(&value, from + i * sizeof value, sizeof value);
      std::memcpy(&before, &value, sizeof value);
      // A value that does not fit is replaced by zero. Masking its bits, unlike a branch, lets the loop be vectorised.
      const Bits safe = before & -static_cast<Bits>((value >= low) & (value <= high));
      std::memcpy(&value, &safe, sizeof value);
      const auto integer = static_cast<int32_t>(value);
      const auto back = static_cast<Wide>(integer);
      std::memcpy(&after, &back, sizeof back);
      to[i] = static_cast<Narrow>(integer);
      lost |= before ^ after;
    }
    if (lost) return false;
  }
  return true;
}

template <class Wide>
bool cast_to(const Tensor& wide, const Tensor& narrow) {
  if (narrow.dtype == Dtype::u8) return cast<Wide>(wide.data, reinterpret_cast<uint8_t*>(narrow.data), wide.numel);
  if constexpr (sizeof(Wide) > 2)
    if (narrow.dtype == Dtype::i16) return cast<Wide>(wide.data, reinterpret_cast<int16_t*>(narrow.data), wide.numel);
  if constexpr (sizeof(Wide) > 4)
    if (narrow.dtype == Dtype::i32) return cast<Wide>(wide.data, reinterpret_cast<int32_t*>(narrow.data), wide.numel);
  throw py::value_error("the output must be uint8, int16 or int32, and narrower than the input");
}

// Whether `output` now holds exactly the values of `input`.
bool narrow(py::handle input, py::handle output) {
  const Tensor wide(input), narrow(output);
  require(wide.on_cpu && narrow.on_cpu && wide.dense() && wide.same_layout(narrow),
          "expected dense CPU tensors of one layout");
  const py::gil_scoped_release unlocked;
  switch (wide.dtype) {
    case Dtype::f32:
      return cast_to<float>(wide, narrow);
    case Dtype::f64:
      return cast_to<double>(wide, narrow);
    case Dtype::i16:
      return cast_to<int16_t>(wide, narrow);
    case Dtype::i32:
      return cast_to<int32_t>(wide, narrow);
    case Dtype::i64:
      return cast_to<int64_t>(wide, narrow);
    default:
      throw py::value_error("the input must be float32, float64, int16, int32 or int64");
  }
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("narrow", narrow); });

}  // namespace fastcore
