// The maths of the Dice losses over one row: one channel of one tile of voxels.
#pragma once

#include "../dice.h"
#include "activation.h"

namespace fastcore {
namespace {

// What a loop does besides Dice: it adds a second term, or applies ignore_index. No loss does both.
enum class RowVariant { none, ignoring, binary, weighted_binary, categorical, focal };

constexpr bool needs_sigmoid(Activation a, RowVariant e) {
  return a == Activation::sigmoid || e == RowVariant::binary || e == RowVariant::weighted_binary ||
         e == RowVariant::focal;
}

constexpr bool needs_softmax(Activation a, RowVariant e) {
  return a == Activation::softmax || e == RowVariant::categorical;
}

struct Row {
  const float *x, *t;
  const float* keep;
  const float *sigmoid_e, *softmax_e;
  const Softmax* softmax;
  int n;
  float pos_weight;
  float uniform;                   // what label smoothing adds to each label
  Ahead next_labels, next_output;  // prefetched here, since the sigmoid's loop is too short for it
};

struct RowSums {
  Vec intersection, mismatch, term, label_sum;
  Vec max_label;
};

// Per voxel, the gradient with respect to log p, summed over all classes and over those that are not dominant.
struct LogProbGradSums {
  alignas(64) float total[kTile];
  alignas(64) float non_dominant[kTile];
};

// The activations of one SIMD vector of a row. The compiler drops what a loop does not use.
template <Activation activation, RowVariant variant>
struct Voxels {
  Vec x, t;
  Sigmoid sigmoid;
  Vec softmax{};
  Prediction prediction;  // of the Dice term
  Vec keep = splat(1.f);

  FASTCORE_INLINE Voxels(const Row& row, int i)
      : x(load<Vec>(row.x + i)),
        t(load<Vec>(row.t + i)),
        sigmoid(x, t, needs_sigmoid(activation, variant) ? load<Vec>(row.sigmoid_e + i) : Vec{}) {
    if constexpr (needs_softmax(activation, variant))
      softmax = load<Vec>(row.softmax_e + i) * load<Vec>(row.softmax->inverse_total + i);
    if constexpr (activation == Activation::softmax) {
      const Vec not_p = Softmax::is_dominant(softmax) ? load<Vec>(row.softmax->top_not_p + i) : 1.f - softmax;
      prediction = {softmax, not_p, softmax * (1.f - t) - not_p * t};
    } else {
      prediction = activation == Activation::sigmoid ? sigmoid.prediction : Prediction{x, 1.f - x, x - t};
    }
    if constexpr (variant == RowVariant::ignoring) {
      keep = load<Vec>(row.keep + i);
      t *= keep;
      prediction = {prediction.p * keep, prediction.not_p * keep + (1.f - keep), prediction.error * keep};
    }
  }
};

struct Focal {
  Vec entropy;
  Vec factor;  // multiplies the cross-entropy
  Vec slope;   // d(-log factor)/dx, divided by gamma

  FASTCORE_INLINE Focal(Vec x, Vec t, const Sigmoid& s, const DiceOptions& options, float pos_weight) {
    const Vec label_sign = 2.f * t - 1.f, z = x * label_sign, softplus = log1p_unit(s.e);
    entropy = softplus + x * s.hard_error;
    if (any(abs(label_sign) != 1.f)) {
      const Sigmoid soft(z, t, exp_neg(abs(z)));
      factor = exp_neg(options.gamma * (log1p_unit(soft.e) + max(Vec{}, z)));
      slope = label_sign * soft.prediction.p;
    } else {  // |z| is |x|, whose exponential is at hand
      factor = options.gamma == 2.f ? s.prediction.error * s.prediction.error
                                    : exp_neg(options.gamma * (softplus + max(Vec{}, z)));
      slope = t * s.prediction.p - (1.f - t) * s.prediction.not_p;
    }
    factor *= t == 1.f ? splat(options.alpha_positive * pos_weight)
                       : options.alpha_negative + (options.alpha_positive - options.alpha_negative) * t;
  }
};

template <Activation activation, DiceForm form, RowVariant variant>
RowSums sum_row(const Row row, const DiceOptions options) {
  Vec intersection{}, false_positives{}, false_negatives{}, term{}, label_sum{}, max_label{};
  Vec product{};  // the running product of (1 + e), minus one so that tiny terms keep their precision
#pragma GCC unroll 2
  for (int i = 0; i < row.n; i += kLanes) {
    if constexpr (needs_sigmoid(activation, variant)) row.next_labels.fetch(i), row.next_output.fetch(i);
    const Voxels<activation, variant> v(row, i);
    const auto [p, not_p, error] = v.prediction;
    const Vec x = v.x, t = v.t;
    max_label = max(t, max_label);
    if constexpr (form == DiceForm::soft) {
      const Vec excess = min(p, t) >= 0.f ? error : abs(p) - abs(t);
      intersection += only((Ints)((Bits)p ^ (Bits)t) >= 0, min(abs(p), abs(t)));
      false_positives += 0.5f * (abs(error) + excess);
      false_negatives += 0.5f * (abs(error) - excess);
    } else if constexpr (form == DiceForm::squared) {
      intersection += p * t;
      false_positives += error * error;
    } else {
      intersection += p * t;
      false_positives += p * (1.f - t);
      false_negatives += not_p * t;
    }
    if constexpr (variant == RowVariant::binary) {
      term += x * v.sigmoid.hard_error;
      product = product * (1.f + v.sigmoid.e) + v.sigmoid.e;
    } else if constexpr (variant == RowVariant::weighted_binary) {
      const Vec positive = row.pos_weight * t;
      term += (1.f - t + positive) * log1p_unit(v.sigmoid.e) +
              x * (v.sigmoid.negative < 0 ? -positive : v.sigmoid.hard_error);
    } else if constexpr (variant == RowVariant::categorical) {
      const Vec smooth = (1.f - options.smoothing) * t + row.uniform;
      const Vec neg_log_p = (load<Vec>(row.softmax->max_logit + i) - x) + load<Vec>(row.softmax->log_total + i);
      term += smooth * only(smooth != 0.f, neg_log_p);  // a logit of -inf may rule a class out
      label_sum += t;
    } else if constexpr (variant == RowVariant::focal) {
      const Focal focal(x, t, v.sigmoid, options, row.pos_weight);
      term += focal.factor * focal.entropy;
    }
  }
  if constexpr (variant == RowVariant::binary) term += log1p(product);
  return {intersection, options.fp_weight * false_positives + options.fn_weight * false_negatives, term, label_sum,
          max_label};
}

// With a softmax, this writes only the part of the gradient that depends on this channel alone. It adds to
// `log_p_grads` the sums from which `finish_softmax` completes it.
template <Activation activation, DiceForm form, RowVariant variant>
void write_row(const Row row, const DiceOptions options, const DiceSumGrads grads, float* gradient,
               LogProbGradSums& log_p_grads) {
  const float grad_fp = grads.mismatch * options.fp_weight, grad_fn = grads.mismatch * options.fn_weight;
#pragma GCC unroll 2
  for (int i = 0; i < row.n; i += kLanes) {
    if constexpr (needs_sigmoid(activation, variant)) row.next_labels.fetch(i), row.next_output.fetch(i);
    const Voxels<activation, variant> v(row, i);
    const Vec t = v.t;
    Vec grad_p;
    if constexpr (form == DiceForm::soft) {
      const Vec sign_p = activation == Activation::identity ? sign(v.prediction.p) : splat(1.f),
                sign_error = sign(v.prediction.error);
      grad_p = 0.5f * (grads.intersection - grad_fn) * (sign_p - sign_error) + 0.5f * grad_fp * (sign_p + sign_error);
    } else if constexpr (form == DiceForm::squared) {
      grad_p = grads.intersection * t + 2.f * grad_fp * v.prediction.error;
    } else {
      grad_p = (grads.intersection - grad_fn) * t + grad_fp * (1.f - t);
    }
    if constexpr (variant == RowVariant::ignoring) grad_p *= v.keep;

    // Adding -0 changes nothing, so the compiler drops it. It must keep an addition of +0.
    Vec grad_x = -Vec{}, grad_log_p = -Vec{};
    if constexpr (activation == Activation::identity) grad_x = grad_p;
    if constexpr (activation == Activation::sigmoid) grad_x = grad_p * (v.sigmoid.small * v.sigmoid.large);
    if constexpr (activation == Activation::softmax) grad_log_p = grad_p * v.softmax;

    const Prediction& s = v.sigmoid.prediction;
    if constexpr (variant == RowVariant::binary) {
      grad_x += grads.term * s.error;
    } else if constexpr (variant == RowVariant::weighted_binary) {
      grad_x += grads.term * ((1.f - t) * s.p - row.pos_weight * t * s.not_p);
    } else if constexpr (variant == RowVariant::categorical) {
      grad_log_p -= grads.term * (1.f - options.smoothing) * t + grads.term * row.uniform;
    } else if constexpr (variant == RowVariant::focal) {
      const Focal focal(v.x, t, v.sigmoid, options, row.pos_weight);
      if (grads.term != 0)  // a background that is left out need not be finite
        grad_x += grads.term * focal.factor * (s.error - options.gamma * focal.slope * focal.entropy);
    }

    if constexpr (needs_softmax(activation, variant)) {
      const Vec unless_dominant = unless(Softmax::is_dominant(v.softmax), grad_log_p);
      store(log_p_grads.total + i, load<Vec>(log_p_grads.total + i) + grad_log_p);
      store(log_p_grads.non_dominant + i, load<Vec>(log_p_grads.non_dominant + i) + unless_dominant);
      grad_x += unless_dominant;
    }
    store(gradient + i, grad_x);
  }
}

}  // namespace
}  // namespace fastcore
