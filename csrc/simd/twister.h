// Draws from MT19937. The compiler vectorises the plain loops.
#pragma once

#include "../twister.h"
#include "vec.h"

namespace fastcore {
namespace {

constexpr int kWords = Twister::kWords;

FASTCORE_INLINE uint32_t twisted(uint32_t upper, uint32_t lower, uint32_t far) {
  const uint32_t joined = (upper & 0x80000000u) | (lower & 0x7fffffffu);
  return far ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0dfu);
}

void twist(Twister& twister) {
  constexpr int kFar = 397;
  uint32_t* const key = twister.key;
  for (int i = 0; i < kWords - kFar; ++i) key[i] = twisted(key[i], key[i + 1], key[i + kFar]);
  for (int i = kWords - kFar; i < kWords - 1; ++i) key[i] = twisted(key[i], key[i + 1], key[i + kFar - kWords]);
  key[kWords - 1] = twisted(key[kWords - 1], key[0], key[kFar - 1]);
  twister.position = 0;
}

FASTCORE_INLINE uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680u;
  word ^= word << 15 & 0xefc60000u;
  return word ^ word >> 18;
}

// The next words, which have yet to be tempered.
FASTCORE_INLINE void take_words(Twister& twister, uint32_t* words, int wanted) {
  for (int taken = 0; taken < wanted;) {
    if (twister.position == kWords) twist(twister);
    const int left = kWords - twister.position, count = left < wanted - taken ? left : wanted - taken;
    __builtin_memcpy(words + taken, twister.key + twister.position, count * sizeof(uint32_t));
    taken += count, twister.position += count;
  }
}

}  // namespace
}  // namespace fastcore
