// The state of MT19937, the Mersenne Twister behind NumPy's legacy generator and torch's on the CPU.
#pragma once

#include <cstdint>

namespace fastcore {

struct Twister {
  static constexpr int kWords = 624;
  uint32_t key[kWords];
  int position;
};

}  // namespace fastcore
