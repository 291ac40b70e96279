// Reads a `FoldedNorm` of fastcore/_ops/norm/spec.py.
#pragma once

#include <cmath>
#include <vector>

#include "folded_norm.h"
#include "tensor.h"

namespace fastcore {

// It may be None. A norm takes the layer's bias into its shift.
class FoldedNormArgument {
 public:
  FoldedNorm norm;

  FoldedNormArgument(py::handle given, int64_t channels, const float* layer_bias) {
    if (given.is_none()) return;
    const auto fields = given.cast<py::tuple>();
    const auto parameters = fields[0].cast<py::tuple>(), running = fields[1].cast<py::tuple>();
    const int64_t slopes = parameters[2].is_none() || Tensor(parameters[2]).numel == 1 ? 1 : channels;
    const float *const weight = optional_floats(parameters[0], channels, "the norm's weight"),
                       *const bias = optional_floats(parameters[1], channels, "the norm's bias"),
                       *const slope = optional_floats(parameters[2], slopes, "the slope"),
                       *const mean = floats(running[0], channels, "the running mean"),
                       *const variance = floats(running[1], channels, "the running variance");
    const double eps = fields[2].cast<double>();
    const float negative_slope = fields[4].cast<float>();
    table_.resize(3 * channels + kWidestVector);
    for (int64_t c = 0; c < channels; ++c) {
      table_[c] = (weight ? weight[c] : 1) / std::sqrt(variance[c] + eps);
      table_[channels + c] = (double(layer_bias ? layer_bias[c] : 0) - mean[c]) * table_[c] + (bias ? bias[c] : 0);
      table_[2 * channels + c] = slope ? slope[slopes > 1 ? c : 0] : negative_slope;
    }
    norm = {&table_[0], &table_[channels], &table_[2 * channels], NormActivation(fields[3].cast<int>())};
  }

 private:
  static constexpr int kWidestVector = 16;
  std::vector<float> table_;
};

}  // namespace fastcore
