// What the optimizers' driver and their vector loops share.
#pragma once

#include "dtype.h"
#include "isa.h"

namespace fastcore {

// One tensor's constants for one step, worked out in fp64.
struct StepScalars {
  double factor;  // on the gradient, from unscaling and clipping; unless it is 1 the product is stored
  double sign;    // -1 to maximize
  double decay;   // added to the gradient, times the parameter
  double shrink;  // the parameter's factor under decoupled decay
  double rate;    // Adam's includes 1 / (1 - beta1^step)
  double beta1;   // or SGD's momentum
  double share;   // the gradient's, in the first moment
  double beta2, eps;
  double inverse_root;  // 1 / sqrt(1 - beta2^step)
  bool nesterov;
};

// Matching contiguous stretches of a parameter and its companions, all of one dtype.
struct StepRun {
  char *param, *grad;
  char* moments[3];  // Adam has two, or three with amsgrad. SGD has one, or none. The rest are null.
  Dtype dtype;
  int64_t length;
};

struct StepLoops {
  void (*update)(const StepRun&, const StepScalars&);
  double (*squared_norm)(const StepRun&, double factor);  // of the gradient times the factor
};

StepLoops step_loops(isa::baseline);
StepLoops step_loops(isa::avx2);
StepLoops step_loops(isa::avx512);

}  // namespace fastcore
