// What the NMS driver and its vector loop share.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

// Kept boxes lie in blocks, one plane for each number: the two corners, the area and the label's bits.
constexpr int kNmsBlock = 16;

// Whether `box`, which is those numbers in a row, overlaps one of `count` kept boxes of its label by more than `limit`.
using NmsLoop = bool (*)(const float* box, const float* blocks, int64_t count, float limit);

NmsLoop nms_loop(isa::baseline, int axes);
NmsLoop nms_loop(isa::avx2, int axes);
NmsLoop nms_loop(isa::avx512, int axes);

}  // namespace fastcore
