// The types shared by csrc/nms.cpp and its SIMD loop.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

// Kept boxes are stored in blocks of this many, with one array per field: the corners, the area and the label's bits.
constexpr int kNmsBlock = 16;

// Whether `box`, those same fields in a row, has an IoU above the threshold with one of `count` kept boxes of its
// label.
using NmsLoop = bool (*)(const float* box, const float* blocks, int64_t count, float iou_threshold);

NmsLoop nms_loop(isa::baseline, int axes);
NmsLoop nms_loop(isa::avx2, int axes);
NmsLoop nms_loop(isa::avx512, int axes);

}  // namespace fastcore
