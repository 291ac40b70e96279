// How much memory lies behind a tensor. DLPack does not say, and a storage can be freed or shrunk under its tensors.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace fastcore {

struct Storage {
  int64_t bytes;
  int64_t offset;  // of the tensor's first element, in elements
};

Storage storage_of(pybind11::handle tensor);

// Looks for the quick way to ask. Called once, on import.
void connect_to_storages();

}  // namespace fastcore
