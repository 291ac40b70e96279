// The maths of the Dice family, over one channel of one tile.
#pragma once

#include "../dice.h"
#include "activation.h"

namespace fastcore {
namespace {

// What a loop does beside Dice: a Term, or the ignoring of voxels, which no loss combines with a Term.
enum class Extra { none, ignoring, binary, weighted_binary, categorical, focal };

constexpr bool needs_sigmoid(Activation a, Extra e) {
  return a == Activation::sigmoid || e == Extra::binary || e == Extra::weighted_binary || e == Extra::focal;
}

constexpr bool needs_softmax(Activation a, Extra e) { return a == Activation::softmax || e == Extra::categorical; }

struct Row {
  const float *x, *t;
  const float* keep;
  const float *sigmoid_e, *softmax_e;
  const Softmax* softmax;
  int n;
  float pos_weight;
  float uniform;                                   // what label smoothing adds to each label
  Ahead next_labels, next_gradient = next_labels;  // a sigmoid's exponentials are too brief to fetch these too
};

struct RowSums {
  Vec overlap, miss, term, mass;
  Vec largest;  // label
};

// Per voxel, the sum over classes of the derivative with respect to log p; and the same without a leading class.
struct Pull {
  alignas(64) float all[kTile];
  alignas(64) float rest[kTile];
};

// One vector of a row. The compiler drops what a loop does not use.
template <Activation activation, Extra extra>
struct Voxels {
  Vec x, t;
  Sigmoid sigmoid;
  Vec softmax{};
  Guess guess;  // of the Dice term
  Vec keep = splat(1.f);

  FASTCORE_INLINE Voxels(const Row& row, int i)
      : x(load<Vec>(row.x + i)),
        t(load<Vec>(row.t + i)),
        sigmoid(x, t, needs_sigmoid(activation, extra) ? load<Vec>(row.sigmoid_e + i) : Vec{}) {
    if constexpr (needs_softmax(activation, extra))
      softmax = load<Vec>(row.softmax_e + i) * load<Vec>(row.softmax->inverse + i);
    if constexpr (activation == Activation::softmax) {
      const Vec not_p = Softmax::leads(softmax) ? load<Vec>(row.softmax->rest + i) : 1.f - softmax;
      guess = {softmax, not_p, softmax * (1.f - t) - not_p * t};
    } else {
      guess = activation == Activation::sigmoid ? sigmoid.guess : Guess{x, 1.f - x, x - t};
    }
    if constexpr (extra == Extra::ignoring) {
      keep = load<Vec>(row.keep + i);
      t *= keep;
      guess = {guess.p * keep, guess.not_p * keep + (1.f - keep), guess.error * keep};
    }
  }
};

struct Focal {
  Vec entropy;
  Vec factor;  // on the entropy
  Vec slope;   // of -log(factor), over gamma

  FASTCORE_INLINE Focal(Vec x, Vec t, const Sigmoid& s, const DiceMath& math, float pos_weight) {
    const Vec side = 2.f * t - 1.f, z = x * side, softness = log1p_unit(s.e);
    entropy = softness + x * s.wrong;
    if (any(abs(side) != 1.f)) {
      const Sigmoid soft(z, t, exp_neg(abs(z)));
      factor = exp_neg(math.gamma * (log1p_unit(soft.e) + max(Vec{}, z)));
      slope = side * soft.guess.p;
    } else {  // |z| is |x|, whose exponential is at hand
      factor = math.gamma == 2.f ? s.guess.error * s.guess.error : exp_neg(math.gamma * (softness + max(Vec{}, z)));
      slope = t * s.guess.p - (1.f - t) * s.guess.not_p;
    }
    factor *= t == 1.f ? splat(math.alpha_positive * pos_weight)
                       : math.alpha_negative + (math.alpha_positive - math.alpha_negative) * t;
  }
};

template <Activation activation, DiceForm form, Extra extra>
RowSums sum_row(const Row row, const DiceMath math) {
  Vec overlap{}, over{}, under{}, term{}, mass{}, largest{};
  Vec product{};  // the running product of 1 + e, less one so that tiny terms keep their digits
#pragma GCC unroll 2
  for (int i = 0; i < row.n; i += kLanes) {
    if constexpr (needs_sigmoid(activation, extra)) row.next_labels.fetch(i);
    const Voxels<activation, extra> v(row, i);
    const auto [p, not_p, error] = v.guess;
    const Vec x = v.x, t = v.t;
    largest = max(t, largest);
    if constexpr (form == DiceForm::soft) {
      const Vec excess = min(p, t) >= 0.f ? error : abs(p) - abs(t);
      overlap += only((Ints)((Bits)p ^ (Bits)t) >= 0, min(abs(p), abs(t)));
      over += 0.5f * (abs(error) + excess);
      under += 0.5f * (abs(error) - excess);
    } else if constexpr (form == DiceForm::squared) {
      overlap += p * t;
      over += error * error;
    } else {
      overlap += p * t;
      over += p * (1.f - t);
      under += not_p * t;
    }
    if constexpr (extra == Extra::binary) {
      term += x * v.sigmoid.wrong;
      product = product * (1.f + v.sigmoid.e) + v.sigmoid.e;
    } else if constexpr (extra == Extra::weighted_binary) {
      const Vec positive = row.pos_weight * t;
      term +=
          (1.f - t + positive) * log1p_unit(v.sigmoid.e) + x * (v.sigmoid.negative < 0 ? -positive : v.sigmoid.wrong);
    } else if constexpr (extra == Extra::categorical) {
      const Vec smooth = (1.f - math.smoothing) * t + row.uniform;
      const Vec surprise = (load<Vec>(row.softmax->top + i) - x) + load<Vec>(row.softmax->log_total + i);
      term += smooth * only(smooth != 0.f, surprise);  // a logit of -inf may rule a class out
      mass += t;
    } else if constexpr (extra == Extra::focal) {
      const Focal focal(x, t, v.sigmoid, math, row.pos_weight);
      term += focal.factor * focal.entropy;
    }
  }
  if constexpr (extra == Extra::binary) term += log1p(product);
  return {overlap, math.over_weight * over + math.under_weight * under, term, mass, largest};
}

// With a softmax this writes only part of the gradient, and adds to `pull` what the rest needs.
template <Activation activation, DiceForm form, Extra extra>
void write_row(const Row row, const DiceMath math, const DiceSlopes by, float* gradient, Pull& pull) {
  const float by_over = by.miss * math.over_weight, by_under = by.miss * math.under_weight;
#pragma GCC unroll 2
  for (int i = 0; i < row.n; i += kLanes) {
    if constexpr (needs_sigmoid(activation, extra)) row.next_labels.fetch(i), row.next_gradient.fetch(i);
    const Voxels<activation, extra> v(row, i);
    const Vec t = v.t;
    Vec by_p;
    if constexpr (form == DiceForm::soft) {
      const Vec size = activation == Activation::identity ? sign(v.guess.p) : splat(1.f), side = sign(v.guess.error);
      by_p = 0.5f * (by.overlap - by_under) * (size - side) + 0.5f * by_over * (size + side);
    } else if constexpr (form == DiceForm::squared) {
      by_p = by.overlap * t + 2.f * by_over * v.guess.error;
    } else {
      by_p = (by.overlap - by_under) * t + by_over * (1.f - t);
    }
    if constexpr (extra == Extra::ignoring) by_p *= v.keep;

    // Adding -0 changes nothing, so the compiler drops it. It must keep an addition of +0.
    Vec by_x = -Vec{}, by_log_p = -Vec{};
    if constexpr (activation == Activation::identity) by_x = by_p;
    if constexpr (activation == Activation::sigmoid) by_x = by_p * (v.sigmoid.small * v.sigmoid.large);
    if constexpr (activation == Activation::softmax) by_log_p = by_p * v.softmax;

    const Guess& s = v.sigmoid.guess;
    if constexpr (extra == Extra::binary) {
      by_x += by.term * s.error;
    } else if constexpr (extra == Extra::weighted_binary) {
      by_x += by.term * ((1.f - t) * s.p - row.pos_weight * t * s.not_p);
    } else if constexpr (extra == Extra::categorical) {
      by_log_p -= by.term * (1.f - math.smoothing) * t + by.term * row.uniform;
    } else if constexpr (extra == Extra::focal) {
      const Focal focal(v.x, t, v.sigmoid, math, row.pos_weight);
      by_x += by.term * focal.factor * (s.error - math.gamma * focal.slope * focal.entropy);
    }

    if constexpr (needs_softmax(activation, extra)) {
      const Vec unless_leading = unless(Softmax::leads(v.softmax), by_log_p);
      store(pull.all + i, load<Vec>(pull.all + i) + by_log_p);
      store(pull.rest + i, load<Vec>(pull.rest + i) + unless_leading);
      by_x += unless_leading;
    }
    store(gradient + i, by_x);
  }
}

}  // namespace
}  // namespace fastcore
