// What the driver of torch's Bernoulli draws and its vector loop share. fastcore/_ops/bernoulli.py defines the op.
#pragma once

#include "isa.h"
#include "twister.h"

namespace fastcore::bernoulli {

constexpr int kBits = 53;  // of a draw: the low ones of two words, the first of which is the upper

// Writes one for each draw that is below the limit, and zero for the others.
using Loop = void (*)(Twister&, uint64_t limit, float* out, int64_t count);

Loop loop(isa::baseline);
Loop loop(isa::avx2);
Loop loop(isa::avx512);

}  // namespace fastcore::bernoulli
