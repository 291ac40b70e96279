// The types shared by csrc/dice.cpp and its SIMD loops. fastcore/_ops/dice/reference.py defines the maths.
#pragma once

#include "isa.h"
#include "slab.h"

namespace fastcore {

enum class Activation { identity, sigmoid, softmax };
enum class DiceForm { plain, squared, soft };
enum class Term { none, binary, categorical, focal };

// The fields of DiceSpec in fastcore/_ops/dice/spec.py that act on each voxel.
struct DiceOptions {
  Activation activation;
  DiceForm form;
  Term term;
  float fp_weight, fn_weight, smoothing, gamma, alpha_negative, alpha_positive;
};

struct DiceSums {
  double intersection, mismatch, term, label_sum;
};

// The gradient of the loss with respect to the first three sums.
struct DiceSumGrads {
  float intersection, mismatch, term;
};

// What the forward pass found out about the labels, for Python's errors and warnings.
struct LabelCheck {
  float max_label = 0;  // only for masks, not for class indices
  bool out_of_range = false;
  float invalid_index = 0;  // a class index that is out of range
  bool is_byte = true;      // whether each label that was copied is a whole number from 0 to 255
};

// Where the forward pass copies its inputs, for the backward pass. Rows without data are left out.
struct DiceCopies {
  Rows logits;  // in the logits' dtype
  Rows labels;  // as bytes, with a stride of 1
};

// `pos_weight`, `sums` and `sum_grads` have one entry for each of the slab's channels. `out` may be the logits.
struct DiceLoops {
  void (*accumulate_sums)(const Slab&, const DiceOptions&, const float* pos_weight, const DiceCopies&, DiceSums* sums,
                          LabelCheck&);
  void (*write_gradient)(const Slab&, const DiceOptions&, const float* pos_weight, const DiceSumGrads* sum_grads,
                         const Rows& out);
};

DiceLoops dice_loops(isa::baseline);
DiceLoops dice_loops(isa::avx2);
DiceLoops dice_loops(isa::avx512);

}  // namespace fastcore
