// Reads a `Prologue` of fastcore/_ops/norm/spec.py.
#pragma once

#include "prologue.h"
#include "tensor.h"

namespace fastcore {

// It may be None. Its coefficients are for each of that many samples, or for all.
inline Prologue prologue_of(py::handle given, int64_t samples, int64_t channels) {
  if (given.is_none()) return {};
  const auto fields = given.cast<py::tuple>();
  const Tensor table(fields[0]);
  const int64_t size = (kSlope + 1) * channels, pitch = table.numel == size ? 0 : size;
  return {floats(table, pitch ? samples * size : size, "the coefficients"), channels, pitch, fields[1].cast<bool>()};
}

}  // namespace fastcore
