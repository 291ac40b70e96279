// What the Dice metric's driver and its vector loop share. fastcore/_ops/dice_metric/reference.py defines it.
#pragma once

#include "isa.h"
#include "slab.h"

namespace fastcore {

enum class Reading { masks, indices, threshold, argmax };

struct Counts {
  double both, predicted, labelled;
};

// `counts` has one entry for each of the slab's classes.
using CountLoop = void (*)(const Slab&, Reading, Counts* counts);

CountLoop count_loop(isa::baseline);
CountLoop count_loop(isa::avx2);
CountLoop count_loop(isa::avx512);

}  // namespace fastcore
