// A `Twister` from Python, and its key on the way back.
#pragma once

#include <cstring>
#include <string_view>

#include "tensor.h"
#include "twister.h"

namespace fastcore {

inline Twister twister_of(const py::bytes& key, int position) {
  Twister twister;
  const std::string_view words = key;
  require(words.size() == sizeof twister.key && position >= 0 && position <= Twister::kWords,
          "the state must be that of MT19937: 624 words, and a position among them");
  std::memcpy(twister.key, words.data(), words.size());
  twister.position = position;
  return twister;
}

inline py::bytes key_of(const Twister& twister) {
  return {reinterpret_cast<const char*>(twister.key), sizeof twister.key};
}

}  // namespace fastcore
