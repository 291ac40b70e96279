// A shortcut for the commonest case, softmax against class indices, at about half the instructions of dice_row.h.
//
// All but one of a voxel's labels are 0. So the labelled class is worked out once per voxel, and each other class
// adds only its p to the sums.
#pragma once

#include "dice_row.h"
#include "labels.h"

namespace fastcore {
namespace {

inline bool has_indexed_shortcut(const Slab& slab, const DiceMath& math) {
  const bool plain_term = math.term == Term::none || (math.term == Term::categorical && math.smoothing == 0);
  return slab.rule.indices && math.activation == Activation::softmax && math.form != DiceForm::soft && plain_term;
}

// It takes one block of the arena.
template <bool squared>
class Indexed {
 public:
  Indexed(const Slab& slab, const DiceMath& math, const Block& logits, const Labels& labels, Arena& arena)
      : math_(math),
        logits_(logits),
        labels_(labels),
        ignoring_(slab.rule.ignoring),
        classes_(slab.classes),
        pitch_(arena.pitch),
        e_(arena.take(slab.classes)) {}

  void add_sums(int n, Vec (*totals)[4]) {
    const int32_t* indices = labels_.indices;
    exponentials<false>(n, nullptr);
    for (int i = 0; i < n; i += kLanes) {
      const Own own = own_class(i);
      store(pull_ + i, max(Vec{}, own.others + (own.e - 1.f)));
      store(scale_ + i, own.keep * own.inverse);
      store(own_ + i, own.keep * own.p);
      store(others_ + i, own.keep * own.not_p * (squared ? math_.over_weight * own.not_p : splat(math_.under_weight)));
    }
    for (int i = 0; math_.term != Term::none && i < n; i += kLanes)  // -log p
      store(top_ + i, load<Vec>(top_ + i) + log1p(load<Vec>(pull_ + i)));
    const Ints real = first_lanes(n);
    for (int64_t c = 0; c < classes_; ++c) {
      const float* e = e_ + c * pitch_;
      Vec over{};
#pragma GCC unroll 4
      for (int i = 0; i < n; i += kLanes) {
        const Vec p = load<Vec>(e + i) * load<Vec>(scale_ + i);
        over += squared ? p * p : p;
      }
      totals[c][1] += only(real, math_.over_weight * over);
    }
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c) {
      Vec overlap{}, miss{}, term{};
      Ints count{};
#pragma GCC unroll 2
      for (int i = 0; i < n; i += kLanes) {
        const Ints hit = is(c, indices + i);
        overlap += only(hit, load<Vec>(own_ + i)), miss += only(hit, load<Vec>(others_ + i));
        term += only(hit, load<Vec>(top_ + i)), count -= hit;
      }
      totals[c][0] += only(real, overlap), totals[c][1] += only(real, miss);
      if (math_.term == Term::none) continue;
      totals[c][2] += only(real, term), totals[c][3] += __builtin_convertvector(count & real, Vec);
    }
  }

  // With h the derivative with respect to log p, the gradient is h - p sum(h).
  void write_gradient(int n, const DiceSlopes* slopes, const Block& gradient) {
    const int32_t* indices = labels_.indices;
    exponentials<true>(n, slopes, gradient);
    alignas(64) float by[3][kTile];  // the labelled class's slopes
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c) {
      const DiceSlopes s = slopes[c];
      const float by_term = math_.term == Term::none ? 0.f : s.term;
      const float wanted[] = {squared ? s.overlap : s.overlap - s.miss * math_.under_weight, by_term, by_over(s)};
      for (int k = 0; k < 2 + squared; ++k) pick(c, n, by[k], [v = splat(wanted[k])](int) { return v; });
    }
    for (int i = 0; i < n; i += kLanes) {
      const Own own = own_class(i);
      const Vec scale = own.keep * own.inverse, power = squared ? scale * scale : scale;
      Vec by_p = load<Vec>(by[0] + i);
      if constexpr (squared) by_p -= load<Vec>(by[2] + i) * own.not_p;
      const Vec h = own.keep * by_p * own.p - load<Vec>(by[1] + i), rest = load<Vec>(pull_ + i) * power;
      store(own_ + i, h * own.not_p - own.p * rest);
      store(pull_ + i, (h + rest) * own.inverse);
      store(scale_ + i, power);
    }
    for (int32_t c = 0; c < classes_; ++c) {
      const float *es = e_ + c * pitch_, over = by_over(slopes[c]);
      float* g = gradient.row(c);
#pragma GCC unroll 2
      for (int i = 0; i < n; i += kLanes) {
        const Vec e = load<Vec>(es + i);
        const Vec other = e * ((squared ? over * e : splat(over)) * load<Vec>(scale_ + i) - load<Vec>(pull_ + i));
        store(g + i, is(c, indices + i) < 0 ? load<Vec>(own_ + i) : other);
      }
    }
  }

 private:
  struct Own {
    Vec e, others, inverse, p, not_p, keep;
  };

  FASTCORE_INLINE Own own_class(int i) const {
    const Vec e = load<Vec>(own_ + i), others = load<Vec>(others_ + i), inverse = 1.f / (e + others);
    return {e, others, inverse, e * inverse, others * inverse, ignoring_ ? load<Vec>(labels_.keep + i) : splat(1)};
  }

  FASTCORE_INLINE static Ints is(int32_t c, const int32_t* index) { return load<Ints>(index) == c; }
  FASTCORE_INLINE float by_over(const DiceSlopes& s) const { return (squared ? 2 : 1) * s.miss * math_.over_weight; }

  // Sets `to` where the label is c. The first class sets it everywhere.
  template <class F>
  FASTCORE_INLINE void pick(int32_t c, int n, float* to, F value) const {
    const int32_t* indices = labels_.indices;
    if (c == labels_.present.first) {
      for (int i = 0; i < n; i += kLanes) store(to + i, value(i));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < n; i += kLanes) store(to + i, is(c, indices + i) < 0 ? value(i) : load<Vec>(to + i));
    }
  }

  // Leaves in top_ how far the labelled logit is below the largest, and in own_ its exponential. e_, their sum
  // others_, and pull_ cover the other classes.
  template <bool pulling, class... Outputs>
  FASTCORE_INLINE void exponentials(int n, const DiceSlopes* slopes, const Outputs&... outputs) {
    const int32_t* indices = labels_.indices;
    largest_logits(logits_, n, top_);
    for (int32_t c = labels_.present.first; c <= labels_.present.last; ++c)
      pick(c, n, own_, [x = logits_.row(c)](int i) { return load<Vec>(x + i); });
    for (int i = 0; i < n; i += kLanes) store(others_ + i, Vec{}), store(pull_ + i, Vec{});
    for (int32_t c = 0; c < classes_; ++c) {
      const float *x = logits_.row(c), over = pulling ? by_over(slopes[c]) : 0;
      float* es = e_ + c * pitch_;
      const auto below = [=](int i) { return load<Vec>(top_ + i) - load<Vec>(x + i); };
      const auto add = [=](int i, Vec all) {
        const Vec e = unless(is(c, indices + i), all);
        store(es + i, e);
        store(others_ + i, load<Vec>(others_ + i) + e);
        if constexpr (pulling) store(pull_ + i, load<Vec>(pull_ + i) + over * (squared ? e * e : e));
      };
      for_each_exponential(n, below, add, logits_.ahead(c), outputs.ahead(c)...);
    }
    const auto below = [=](int i) {
      const Vec gap = load<Vec>(top_ + i) - load<Vec>(own_ + i);
      store(top_ + i, gap);
      return gap;
    };
    for_each_exponential(n, below, [=](int i, Vec e) { store(own_ + i, e); });
  }

  alignas(64) float top_[kTile], own_[kTile], others_[kTile], scale_[kTile], pull_[kTile];
  const DiceMath math_;
  const Block& logits_;
  const Labels& labels_;
  const bool ignoring_;
  const int64_t classes_, pitch_;
  float* const e_;
};

}  // namespace
}  // namespace fastcore
