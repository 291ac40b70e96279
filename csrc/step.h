// The types shared by csrc/step.cpp and its SIMD loops.
#pragma once

#include "dtype.h"
#include "isa.h"

namespace fastcore {

// One tensor's constants for one step, worked out in fp64.
struct StepScalars {
  double grad_scale;   // from unscaling and clipping; unless it is 1, the scaled gradient is stored
  double sign;         // -1 to maximize
  double decay;        // L2 weight decay: this times the parameter is added to the gradient
  double param_scale;  // 1 - lr * weight_decay under decoupled decay, else 1
  double lr;           // Adam's includes 1 / (1 - beta1^step)
  double beta1;        // or SGD's momentum
  double grad_weight;  // the gradient's weight in the first moment
  double beta2, eps;
  double inverse_sqrt_bias2;  // 1 / sqrt(1 - beta2^step)
  bool nesterov;
};

// The same contiguous range of a parameter, its gradient and its moments, all of one dtype.
struct StepSlice {
  char *param, *grad;
  char* moments[3];  // Adam has two, or three with amsgrad. SGD has one, or none. The rest are null.
  Dtype dtype;
  int64_t length;
};

struct StepLoops {
  void (*update)(const StepSlice&, const StepScalars&);
  double (*squared_norm)(const StepSlice&, double grad_scale);  // of the scaled gradient
};

StepLoops step_loops(isa::baseline);
StepLoops step_loops(isa::avx2);
StepLoops step_loops(isa::avx512);

}  // namespace fastcore
