// The learning-rate schedule inside an optimizer's step. fastcore/_ops/step/curve.py defines it.
#pragma once

#include <cmath>
#include <vector>

#include "tensor.h"

namespace fastcore {

class Schedule {
 public:
  explicit Schedule(py::handle source) : source_(source), position_(source.attr("position").cast<int64_t>()) {
    const py::tuple curve = source.attr("curve");
    size_t field = 0;
    for (double* to : {&period_, &growth_, &origin_, &floor_, &ratio_, &min_lr_, &warmup_, &start_})
      *to = curve[field++].cast<double>();
    require(period_ > 0 && (growth_ == 0 || growth_ >= 1), "a schedule's period must be positive, and never shrink");
    for (py::handle base : source.attr("bases")) bases_.push_back(base.cast<double>());
  }

  double rate(size_t group) const {
    const double base = bases_.at(group);
    if (warmup_ > 0 && position_ < warmup_) return base * (start_ + (1 - start_) * position_ / std::fmax(1, warmup_));
    double steps = position_ - origin_, period = period_;
    if (growth_ == 1) steps -= period * std::floor(steps / period);
    while (growth_ > 1 && steps >= period) steps -= period, period *= growth_;
    const double low = floor_ + ratio_ * base;
    return std::fmax(min_lr_, low + (base - low) * (1 + std::cos(M_PI * steps / period)) / 2);
  }

  // Advances one step, and gives the Python object the new position and the next step's learning rates.
  void advance() {
    ++position_;
    py::list rates;
    for (size_t group = 0; group < bases_.size(); ++group) rates.append(rate(group));
    source_.attr("advanced")(position_, rates);
  }

 private:
  py::handle source_;
  int64_t position_;
  double period_, growth_, origin_, floor_, ratio_, min_lr_, warmup_, start_;
  std::vector<double> bases_;
};

}  // namespace fastcore
