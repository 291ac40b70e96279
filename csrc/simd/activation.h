// Sigmoid and softmax over a tile. Both give 1 - p without subtracting two numbers close to 1.
#pragma once

#include "block.h"

namespace fastcore {
namespace {

constexpr int kLine = 16;  // floats in a cache line

// A probability, its complement, and its difference from the label t.
struct Prediction {
  Vec p, not_p;
  Vec error;  // p - t
};

struct Sigmoid {
  Vec e;           // e^-|x|
  Vec large;       // the larger of p and 1 - p
  Vec small;       // the other one
  Vec hard_error;  // the prediction thresholded at 0.5, minus the label
  Ints negative;
  Prediction prediction;

  FASTCORE_INLINE Sigmoid(Vec x, Vec t, Vec exp_of_minus_abs_x) : e(exp_of_minus_abs_x) {
    large = 1.f / (1.f + e);
    small = e * large;
    negative = (Ints)x >> 31;
    hard_error = only(~negative, splat(1.f)) - t;
    prediction = {negative < 0 ? small : large, negative < 0 ? large : small,
                  hard_error - (Vec)((Bits)small | sign_bit(x))};
  }
};

// Calls use(i, e^-argument(i)) for each vector. The exponentials get loops of their own, since their constants alone
// fill AVX2's registers. These loops touch little memory, so they also prefetch the next tiles, which saves a tenth of
// the time once tiles come from beyond L2.
template <class Argument, class Use, class... Prefetchers>
FASTCORE_INLINE void for_each_exponential(int n, Argument argument, Use use, const Prefetchers... prefetchers) {
  constexpr int kGroup = 4;
  int i = 0;
  for (; i + kGroup * kLanes <= n; i += kGroup * kLanes) {
    for (int j = 0; j < kGroup * kLanes; j += kLine) (prefetchers.fetch(i + j), ...);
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

// Each voxel's largest logit. It reads four channels at a time, and repeats the last to fill the group.
FASTCORE_INLINE void largest_logits(const Block& logits, int n, float* max_logit) {
  const int64_t last = logits.count() - 1;
  for (int64_t c = 0; c <= last; c += 4) {
    const float* x[4];
    for (int k = 0; k < 4; ++k) x[k] = logits.row(c + k < last ? c + k : last);
    const float* before = c ? max_logit : x[0];
    for (int i = 0; i < n; i += kLanes) {
      const Vec first = max(load<Vec>(x[0] + i), load<Vec>(x[1] + i));
      store(max_logit + i, max(max(first, max(load<Vec>(x[2] + i), load<Vec>(x[3] + i))), load<Vec>(before + i)));
    }
  }
}

// It takes one block of the scratch arena.
class Softmax {
 public:
  Softmax(int64_t classes, Arena& arena) : classes_(classes), pitch_(arena.pitch), e_(arena.take(classes)) {}

  // At most one class of a voxel is dominant. For the others, 1 - p can be computed directly without losing precision.
  static FASTCORE_INLINE Ints is_dominant(Vec p) { return p > 0.7f; }

  // `others` are prefetched along with the logits.
  template <class... Others>
  FASTCORE_INLINE void compute(const Block& logits, int n, const Others&... others) {
    largest_logits(logits, n, max_logit);
    // Until the last loop, `inverse_total` holds the sum of all exponentials, and `top_not_p` the sum of those below
    // 0.9. If that leaves out any besides the top class's, the total is above 1.5 and the second sum is not used.
    for (int i = 0; i < n; i += kLanes) store(inverse_total + i, Vec{}), store(top_not_p + i, Vec{});
    for (int64_t c = 0; c < classes_; ++c)
      add_row(logits.row(c), n, e_ + c * pitch_, logits.ahead(c), others.ahead(c)...);
    for (int i = 0; i < n; i += kLanes) {
      const Vec total = load<Vec>(inverse_total + i), scale = 1.f / total;
      const Vec total_minus_one = total < 1.5f ? load<Vec>(top_not_p + i) : total - 1.f;
      store(inverse_total + i, scale);
      store(top_not_p + i, total_minus_one * scale);
      store(log_total + i, log1p(total_minus_one));
    }
  }

  FASTCORE_INLINE const float* exponentials(int64_t c) const { return e_ + c * pitch_; }

  alignas(64) float max_logit[kTile];
  alignas(64) float inverse_total[kTile];  // p = exponential * inverse_total
  alignas(64) float top_not_p[kTile];      // 1 - p of the top class
  alignas(64) float log_total[kTile];      // -log p = max_logit - x + log_total

 private:
  template <class... Prefetchers>
  FASTCORE_INLINE void add_row(const float* x, int n, float* es, const Prefetchers... prefetchers) {
    const auto max_minus_x = [=](int i) { return load<Vec>(max_logit + i) - load<Vec>(x + i); };
    const auto add = [=](int i, Vec e) {
      store(es + i, e);
      store(inverse_total + i, load<Vec>(inverse_total + i) + e);
      store(top_not_p + i, load<Vec>(top_not_p + i) + only(e < 0.9f, e));
    };
    for_each_exponential(n, max_minus_x, add, prefetchers...);
  }

  const int64_t classes_, pitch_;
  float* const e_;
};

}  // namespace
}  // namespace fastcore
