// The types shared by csrc/dice_metric.cpp and its SIMD loop. fastcore/_ops/dice_metric/reference.py defines the op.
#pragma once

#include "isa.h"
#include "slab.h"

namespace fastcore {

enum class PredictionKind { masks, indices, threshold, argmax };

struct Counts {
  double intersection, predicted, labelled;
};

// `counts` has one entry for each of the slab's classes.
using CountLoop = void (*)(const Slab&, PredictionKind, Counts* counts);

CountLoop count_loop(isa::baseline);
CountLoop count_loop(isa::avx2);
CountLoop count_loop(isa::avx512);

}  // namespace fastcore
