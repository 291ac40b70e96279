// Sigmoid and softmax over a tile. Both give 1 - p without subtracting two numbers close to 1.
#pragma once

#include "block.h"

namespace fastcore {
namespace {

constexpr int kLine = 16;  // floats in a cache line

// A prediction beside its label t.
struct Guess {
  Vec p, not_p;
  Vec error;  // p - t
};

struct Sigmoid {
  Vec e;      // e^-|x|
  Vec large;  // the larger of p and 1 - p
  Vec small;  // the other one
  Vec wrong;  // the thresholded prediction less the label
  Ints negative;
  Guess guess;

  FASTCORE_INLINE Sigmoid(Vec x, Vec t, Vec exp_of_minus_abs_x) : e(exp_of_minus_abs_x) {
    large = 1.f / (1.f + e);
    small = e * large;
    negative = (Ints)x >> 31;
    wrong = only(~negative, splat(1.f)) - t;
    guess = {negative < 0 ? small : large, negative < 0 ? large : small, wrong - (Vec)((Bits)small | sign_bit(x))};
  }
};

// Calls use(i, e^-argument(i)) for each vector. The exponentials get loops of their own, since their constants alone
// fill AVX2's registers. These touch little memory, so they fetch the next tiles meanwhile, which saves a tenth of
// the time once tiles come from beyond L2.
template <class Argument, class Use, class... Aheads>
FASTCORE_INLINE void for_each_exponential(int n, Argument argument, Use use, const Aheads... aheads) {
  constexpr int kGroup = 4;
  int i = 0;
  for (; i + kGroup * kLanes <= n; i += kGroup * kLanes) {
    for (int j = 0; j < kGroup * kLanes; j += kLine) (aheads.fetch(i + j), ...);
    Vec e[kGroup];
    for (int j = 0; j < kGroup; ++j) e[j] = argument(i + j * kLanes);
    exp_neg(e);
    for (int j = 0; j < kGroup; ++j) use(i + j * kLanes, e[j]);
  }
  for (; i < n; i += kLanes) use(i, exp_neg(argument(i)));
}

FASTCORE_INLINE void sigmoid_exponentials(const float* x, int n, float* es, const Ahead ahead) {
  for_each_exponential(n, [=](int i) { return abs(load<Vec>(x + i)); }, [=](int i, Vec e) { store(es + i, e); }, ahead);
}

// Takes four rows at a time, the last of them repeated to fill the group.
FASTCORE_INLINE void largest_logits(const Block& logits, int n, float* top) {
  const int64_t last = logits.count() - 1;
  for (int64_t c = 0; c <= last; c += 4) {
    const float* x[4];
    for (int k = 0; k < 4; ++k) x[k] = logits.row(c + k < last ? c + k : last);
    const float* before = c ? top : x[0];
    for (int i = 0; i < n; i += kLanes) {
      const Vec first = max(load<Vec>(x[0] + i), load<Vec>(x[1] + i));
      store(top + i, max(max(first, max(load<Vec>(x[2] + i), load<Vec>(x[3] + i))), load<Vec>(before + i)));
    }
  }
}

// It takes one block of the arena.
class Softmax {
 public:
  Softmax(int64_t classes, Arena& arena) : classes_(classes), pitch_(arena.pitch), e_(arena.take(classes)) {}

  // At most one class of a voxel leads. For the others, 1 - p loses no digits.
  static FASTCORE_INLINE Ints leads(Vec p) { return p > 0.7f; }

  // `others` are fetched ahead like the logits.
  template <class... Others>
  FASTCORE_INLINE void compute(const Block& logits, int n, const Others&... others) {
    largest_logits(logits, n, top);
    // Until the last loop, `inverse` holds the sum of all exponentials, and `rest` that of those clearly below the
    // top. If any other is left out, the total is too large for `rest` to be used.
    for (int i = 0; i < n; i += kLanes) store(inverse + i, Vec{}), store(rest + i, Vec{});
    for (int64_t c = 0; c < classes_; ++c)
      add_row(logits.row(c), n, e_ + c * pitch_, logits.ahead(c), others.ahead(c)...);
    for (int i = 0; i < n; i += kLanes) {
      const Vec total = load<Vec>(inverse + i), scale = 1.f / total;
      const Vec beyond_one = total < 1.5f ? load<Vec>(rest + i) : total - 1.f;
      store(inverse + i, scale);
      store(rest + i, beyond_one * scale);
      store(log_total + i, log1p(beyond_one));
    }
  }

  FASTCORE_INLINE const float* exponentials(int64_t c) const { return e_ + c * pitch_; }

  alignas(64) float top[kTile];        // the largest logit
  alignas(64) float inverse[kTile];    // p = exponential * inverse
  alignas(64) float rest[kTile];       // 1 - p of the top class
  alignas(64) float log_total[kTile];  // -log p = top - x + log_total

 private:
  template <class... Aheads>
  FASTCORE_INLINE void add_row(const float* x, int n, float* es, const Aheads... aheads) {
    const auto below = [=](int i) { return load<Vec>(top + i) - load<Vec>(x + i); };
    const auto add = [=](int i, Vec e) {
      store(es + i, e);
      store(inverse + i, load<Vec>(inverse + i) + e);
      store(rest + i, load<Vec>(rest + i) + only(e < 0.9f, e));
    };
    for_each_exponential(n, below, add, aheads...);
  }

  const int64_t classes_, pitch_;
  float* const e_;
};

}  // namespace
}  // namespace fastcore
