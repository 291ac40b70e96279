// A fast path for the commonest case, softmax with class indices, at about half the instructions of dice_row.h.
//
// Each voxel has one target class, and its other labels are 0. So the target class is handled once per voxel, and each
// other class adds only its p to the sums.
#pragma once

#include "dice_row.h"
#include "labels.h"

namespace fastcore {
namespace {

inline bool is_indexed_softmax(const Slab& slab, const DiceOptions& options) {
  const bool plain_term = options.term == Term::none || (options.term == Term::categorical && options.smoothing == 0);
  return slab.rule.indices && options.activation == Activation::softmax && options.form != DiceForm::soft && plain_term;
}

// It takes one block of the scratch arena.
template <bool squared>
class IndexedSoftmaxMethod {
 public:
  IndexedSoftmaxMethod(const Slab& slab, const DiceOptions& options, const Block& logits, const Labels& labels,
                       Arena& arena)
      : options_(options),
        logits_(logits),
        labels_(labels),
        ignoring_(slab.rule.ignoring),
        classes_(slab.classes),
        pitch_(arena.pitch),
        e_(arena.take(slab.classes)) {}

  void add_sums(int n, Vec (*totals)[4], const Block& output) {
    const int32_t* indices = labels_.indices;
    exponentials<false>(n, nullptr, output);
    for (int i = 0; i < n; i += kLanes) {
      const TargetClass target = target_class(i);
      store(coupling_ + i, max(Vec{}, target.others + (target.e - 1.f)));
      store(scale_ + i, target.keep * target.inverse);
      store(target_ + i, target.keep * target.p);
      store(others_ + i,
            target.keep * target.not_p * (squared ? options_.fp_weight * target.not_p : splat(options_.fn_weight)));
    }
    for (int i = 0; options_.term != Term::none && i < n; i += kLanes)  // -log p
      store(top_ + i, load<Vec>(top_ + i) + log1p(load<Vec>(coupling_ + i)));
    const Ints valid_lanes = first_lanes(n);
    for (int64_t c = 0; c < classes_; ++c) {
      const float* e = e_ + c * pitch_;
      Vec fp{};
#pragma GCC unroll 4
      for (int i = 0; i < n; i += kLanes) {
        const Vec p = load<Vec>(e + i) * load<Vec>(scale_ + i);
        fp += squared ? p * p : p;
      }
      totals[c][1] += only(valid_lanes, options_.fp_weight * fp);
    }
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c) {
      Vec intersection{}, mismatch{}, term{};
      Ints count{};
#pragma GCC unroll 2
      for (int i = 0; i < n; i += kLanes) {
        const Ints hit = has_label(c, indices + i);
        intersection += only(hit, load<Vec>(target_ + i)), mismatch += only(hit, load<Vec>(others_ + i));
        term += only(hit, load<Vec>(top_ + i)), count -= hit;
      }
      totals[c][0] += only(valid_lanes, intersection), totals[c][1] += only(valid_lanes, mismatch);
      if (options_.term == Term::none) continue;
      totals[c][2] += only(valid_lanes, term), totals[c][3] += __builtin_convertvector(count & valid_lanes, Vec);
    }
  }

  // With h the gradient with respect to log p, the gradient of a logit is h - p sum(h).
  void write_gradient(int n, const DiceSumGrads* sum_grads, const Block& gradient) {
    const int32_t* indices = labels_.indices;
    exponentials<true>(n, sum_grads, gradient);
    alignas(64) float grads[3][kTile];  // the sum_grads of each voxel's target class
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c) {
      const DiceSumGrads s = sum_grads[c];
      const float grad_term = options_.term == Term::none ? 0.f : s.term;
      const float class_grads[] = {squared ? s.intersection : s.intersection - s.mismatch * options_.fn_weight,
                                   grad_term, grad_fp(s)};
      for (int k = 0; k < 2 + squared; ++k)
        set_where_label(c, n, grads[k], [v = splat(class_grads[k])](int) { return v; });
    }
    for (int i = 0; i < n; i += kLanes) {
      const TargetClass target = target_class(i);
      const Vec scale = target.keep * target.inverse, power = squared ? scale * scale : scale;
      Vec grad_p = load<Vec>(grads[0] + i);
      if constexpr (squared) grad_p -= load<Vec>(grads[2] + i) * target.not_p;
      const Vec h = target.keep * grad_p * target.p - load<Vec>(grads[1] + i), rest = load<Vec>(coupling_ + i) * power;
      store(target_ + i, h * target.not_p - target.p * rest);
      store(coupling_ + i, (h + rest) * target.inverse);
      store(scale_ + i, power);
    }
    for (int32_t c = 0; c < classes_; ++c) {
      const float *es = e_ + c * pitch_, fp = grad_fp(sum_grads[c]);
      float* g = gradient.row(c);
#pragma GCC unroll 2
      for (int i = 0; i < n; i += kLanes) {
        const Vec e = load<Vec>(es + i);
        const Vec other = e * ((squared ? fp * e : splat(fp)) * load<Vec>(scale_ + i) - load<Vec>(coupling_ + i));
        store(g + i, has_label(c, indices + i) < 0 ? load<Vec>(target_ + i) : other);
      }
    }
  }

 private:
  struct TargetClass {
    Vec e, others, inverse, p, not_p, keep;
  };

  FASTCORE_INLINE TargetClass target_class(int i) const {
    const Vec e = load<Vec>(target_ + i), others = load<Vec>(others_ + i), inverse = 1.f / (e + others);
    return {e, others, inverse, e * inverse, others * inverse, ignoring_ ? load<Vec>(labels_.keep + i) : splat(1)};
  }

  FASTCORE_INLINE static Ints has_label(int32_t c, const int32_t* index) { return load<Ints>(index) == c; }
  FASTCORE_INLINE float grad_fp(const DiceSumGrads& s) const {
    return (squared ? 2 : 1) * s.mismatch * options_.fp_weight;
  }

  // Sets `to` where the label is c. The first class sets it everywhere.
  template <class F>
  FASTCORE_INLINE void set_where_label(int32_t c, int n, float* to, F value) const {
    const int32_t* indices = labels_.indices;
    if (c == labels_.present.first) {
      for (int i = 0; i < n; i += kLanes) store(to + i, value(i));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < n; i += kLanes) store(to + i, has_label(c, indices + i) < 0 ? value(i) : load<Vec>(to + i));
    }
  }

  // Fills top_ with the largest logit minus the target's, and target_ with the target's exponential. For the other
  // classes it fills e_ with their exponentials, others_ with the sum of those and, for the gradient, coupling_ with
  // their part of sum(h) before normalisation. The callers then reuse these buffers for other values, to stay in L1.
  template <bool for_gradient>
  FASTCORE_INLINE void exponentials(int n, const DiceSumGrads* sum_grads, const Block& output) {
    const int32_t* indices = labels_.indices;
    largest_logits(logits_, n, top_);
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c)
      set_where_label(c, n, target_, [x = logits_.row(c)](int i) { return load<Vec>(x + i); });
    for (int i = 0; i < n; i += kLanes) store(others_ + i, Vec{}), store(coupling_ + i, Vec{});
    for (int32_t c = 0; c < classes_; ++c) {
      const float *x = logits_.row(c), fp = for_gradient ? grad_fp(sum_grads[c]) : 0;
      float* es = e_ + c * pitch_;
      const auto max_minus_x = [=](int i) { return load<Vec>(top_ + i) - load<Vec>(x + i); };
      const auto add = [=](int i, Vec all) {
        const Vec e = unless(has_label(c, indices + i), all);
        store(es + i, e);
        store(others_ + i, load<Vec>(others_ + i) + e);
        if constexpr (for_gradient) store(coupling_ + i, load<Vec>(coupling_ + i) + fp * (squared ? e * e : e));
      };
      for_each_exponential(n, max_minus_x, add, logits_.ahead(c), output.ahead(c));
    }
    const auto max_minus_x = [=](int i) {
      const Vec gap = load<Vec>(top_ + i) - load<Vec>(target_ + i);
      store(top_ + i, gap);
      return gap;
    };
    for_each_exponential(n, max_minus_x, [=](int i, Vec e) { store(target_ + i, e); });
  }

  alignas(64) float top_[kTile], target_[kTile], others_[kTile], scale_[kTile], coupling_[kTile];
  const DiceOptions options_;
  const Block& logits_;
  const Labels& labels_;
  const bool ignoring_;
  const int64_t classes_, pitch_;
  float* const e_;
};

}  // namespace
}  // namespace fastcore
