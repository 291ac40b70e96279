// What the transposing copy's driver and its vector loop share. fastcore/_ops/transposition.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore::transposition {

constexpr int64_t kSide = 64;  // of the squares that pass through the cache

// to[column * to_pitch + row] = from[row * from_pitch + column]
struct Block {
  const float* from;
  float* to;
  int64_t from_pitch, to_pitch, rows, columns;
};

using Loop = void (*)(const Block&);

Loop loop(isa::baseline);
Loop loop(isa::avx2);
Loop loop(isa::avx512);

}  // namespace fastcore::transposition
