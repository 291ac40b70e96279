// What the Dice driver and its vector loops share. fastcore/_ops/dice/reference.py defines the maths.
#pragma once

#include "isa.h"
#include "slab.h"

namespace fastcore {

enum class Activation { identity, sigmoid, softmax };
enum class DiceForm { plain, squared, soft };
enum class Term { none, binary, categorical, focal };

// The fields of DiceSpec in fastcore/_ops/dice/spec.py that act on each voxel.
struct DiceMath {
  Activation activation;
  DiceForm form;
  Term term;
  float over_weight, under_weight, smoothing, gamma, alpha_negative, alpha_positive;
};

struct DiceSums {
  double overlap, miss, term, mass;
};

// The loss's derivatives with respect to the first three sums.
struct DiceSlopes {
  float overlap, miss, term;
};

// What a pass saw of the labels.
struct LabelReport {
  float largest = 0;  // among masks
  bool stray = false;
  float stray_index = 0;  // one that names no class
};

// `pos_weight`, `sums` and `slopes` have one entry for each of the slab's channels.
struct DiceLoops {
  void (*gather_sums)(const Slab&, const DiceMath&, const float* pos_weight, DiceSums* sums, LabelReport&);
  void (*write_gradient)(const Slab&, const DiceMath&, const float* pos_weight, const DiceSlopes* slopes,
                         const Rows& out);
};

DiceLoops dice_loops(isa::baseline);
DiceLoops dice_loops(isa::avx2);
DiceLoops dice_loops(isa::avx512);

}  // namespace fastcore
