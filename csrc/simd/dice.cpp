// The two passes of the Dice family over one slab, a tile at a time.
#include "dice_indexed.h"

namespace fastcore {
namespace {

struct RowLoops {
  RowSums (*sum)(Row, DiceMath);
  void (*write)(Row, DiceMath, DiceSlopes, float*, Pull&);
};

template <Activation a, DiceForm f, Extra... extras>
RowLoops row_loops_among(Extra extra) {
  static constexpr RowLoops kLoops[] = {{sum_row<a, f, extras>, write_row<a, f, extras>}...};
  return kLoops[static_cast<int>(extra)];
}

template <Activation a, DiceForm f>
RowLoops row_loops_of(Extra extra) {
  return row_loops_among<a, f, Extra::none, Extra::ignoring, Extra::binary, Extra::weighted_binary, Extra::categorical,
                         Extra::focal>(extra);
}

template <Activation a>
RowLoops row_loops_of(DiceForm form, Extra extra) {
  if (form == DiceForm::squared) return row_loops_of<a, DiceForm::squared>(extra);
  if (form == DiceForm::soft) return row_loops_of<a, DiceForm::soft>(extra);
  return row_loops_of<a, DiceForm::plain>(extra);
}

Extra extra_of(const Slab& slab, const DiceMath& math, const float* pos_weight) {
  if (math.term == Term::none) return slab.rule.ignoring ? Extra::ignoring : Extra::none;
  if (math.term != Term::binary) return math.term == Term::focal ? Extra::focal : Extra::categorical;
  for (int64_t c = 0; c < slab.classes; ++c)
    if (pos_weight[c] != 1.f) return Extra::weighted_binary;
  return Extra::binary;
}

// The current tile of logits and labels.
struct Inputs {
  const Slab& slab;
  Arena arena{slab};
  Block logits{slab.values, arena};
  Labels labels{slab, arena};
  LabelReport report;

  explicit Inputs(const Slab& slab) : slab(slab) {}

  // Calls body(start, n) with each tile read.
  template <class F>
  FASTCORE_INLINE void for_each(F body) {
    for_each_tile(slab.length, arena.width, [&](int64_t start, int n) {
      logits.read(start, n);
      labels.read(start, n);
      if (slab.rule.indices) find_classes(n);
      body(start, n);
    });
  }

  void find_classes(int n) {
    const float* values = labels.block.row(0);
    const Ahead ahead = labels.ahead(0);
    for (int i = 0; i < n; i += kLanes) {
      ahead.fetch(i);
      const Ints index = class_of(load<Vec>(values + i), slab.classes);
      store(labels.indices + i, index);
      Ints stray = index == kNoClass;
      if (slab.rule.ignoring) stray &= load<Vec>(labels.keep + i) != 0.f;
      if (any(stray))
        for (int lane = 0; lane < kLanes; ++lane)
          if (stray[lane]) report.stray = true, report.stray_index = values[i + lane];
    }
    labels.present = range_of(labels.indices, n);
  }
};

// Any loss on any labels, a row at a time. It takes one block of the arena.
class General {
 public:
  General(Inputs& in, const DiceMath& math, const float* pos_weight)
      : in_(in),
        math_(math),
        pos_weight_(pos_weight),
        softmax_(in.slab.classes, in.arena),
        extra_(extra_of(in.slab, math, pos_weight)),
        has_softmax_(needs_softmax(math.activation, extra_)),
        loops_(math.activation == Activation::sigmoid   ? row_loops_of<Activation::sigmoid>(math.form, extra_)
               : math.activation == Activation::softmax ? row_loops_of<Activation::softmax>(math.form, extra_)
                                                        : row_loops_of<Activation::identity>(math.form, extra_)) {}

  FASTCORE_INLINE void add_sums(int n, Vec (*totals)[4]) {
    if (has_softmax_) softmax_.compute(in_.logits, n, in_.labels);
    const Ints real = first_lanes(n);
    for (int64_t c = 0; c < in_.slab.classes; ++c) {
      const RowSums s = loops_.sum(row(c, n), math_);
      totals[c][0] += only(real, s.overlap), totals[c][1] += only(real, s.miss);
      totals[c][2] += only(real, s.term), totals[c][3] += only(real, s.mass);
      largest = max(s.largest, largest);
    }
  }

  FASTCORE_INLINE void write_gradient(int n, const DiceSlopes* slopes, const Block& gradient) {
    if (has_softmax_) softmax_.compute(in_.logits, n, in_.labels, gradient);
    for (int i = 0; has_softmax_ && i < n; i += kLanes) store(pull_.all + i, Vec{}), store(pull_.rest + i, Vec{});
    for (int64_t c = 0; c < in_.slab.classes; ++c)
      loops_.write(row(c, n, gradient), math_, slopes[c], gradient.row(c), pull_);
    if (has_softmax_) finish_softmax(n, gradient);
  }

  Vec largest{};  // label

 private:
  // `outputs` is the gradient's block, if there is one.
  template <class... Outputs>
  FASTCORE_INLINE Row row(int64_t c, int n, const Outputs&... outputs) {
    const float* x = in_.logits.row(c);
    if (needs_sigmoid(math_.activation, extra_)) sigmoid_exponentials(x, n, sigmoid_e_, in_.logits.ahead(c));
    return {x, in_.labels.row(c), in_.labels.keep, sigmoid_e_,          softmax_.exponentials(c), &softmax_,
            n, pos_weight_[c],    uniform_,        in_.labels.ahead(c), outputs.ahead(c)...};
  }

  // The gradient through a softmax is h - p sum(h), where h is the derivative with respect to log p. For a leading
  // class that would cancel, so there it is (1 - p) sum(h) less the other classes' h.
  void finish_softmax(int n, const Block& gradient) {
    for (int i = 0; i < n; i += kLanes)
      store(pull_.rest + i, load<Vec>(pull_.rest + i) - load<Vec>(softmax_.rest + i) * load<Vec>(pull_.all + i));
    for (int64_t c = 0; c < gradient.count(); ++c) {
      const float* e = softmax_.exponentials(c);
      float* g = gradient.row(c);
      for (int i = 0; i < n; i += kLanes) {
        const Vec p = load<Vec>(e + i) * load<Vec>(softmax_.inverse + i);
        store(g + i, load<Vec>(g + i) - (Softmax::leads(p) ? load<Vec>(pull_.rest + i) : p * load<Vec>(pull_.all + i)));
      }
    }
  }

  Inputs& in_;
  const DiceMath math_;
  const float* const pos_weight_;
  const float uniform_ = math_.smoothing / in_.slab.classes;
  Softmax softmax_;
  const Extra extra_;
  const bool has_softmax_;
  const RowLoops loops_;
  Pull pull_;
  alignas(64) float sigmoid_e_[kTile];
};

// Calls body with the method that suits the slab.
template <class F>
FASTCORE_INLINE void with_method(Inputs& in, const DiceMath& math, const float* pos_weight, F body) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (!has_indexed_shortcut(in.slab, math)) {
    General method(in, math, pos_weight);
    body(method);
    for (int lane = 0; lane < kLanes; ++lane)
      if (method.largest[lane] > in.report.largest) in.report.largest = method.largest[lane];
  } else if (math.form == DiceForm::squared) {
    Indexed<true> method(in.slab, math, in.logits, in.labels, in.arena);
    body(method);
  } else {
    Indexed<false> method(in.slab, math, in.logits, in.labels, in.arena);
    body(method);
  }
}

void gather_sums(const Slab& slab, const DiceMath& math, const float* pos_weight, DiceSums* sums, LabelReport& report) {
  Inputs in(slab);
  auto* totals = in.arena.zeros<4>(slab.classes);
  with_method(in, math, pos_weight,
              [&](auto& method) { in.for_each([&](int64_t, int n) { method.add_sums(n, totals); }); });
  for (int64_t c = 0; c < slab.classes; ++c)
    sums[c] = {sum(totals[c][0]), sum(totals[c][1]), sum(totals[c][2]), sum(totals[c][3])};
  report = in.report;
}

void write_gradient(const Slab& slab, const DiceMath& math, const float* pos_weight, const DiceSlopes* slopes,
                    const Rows& out) {
  Inputs in(slab);
  Block gradient(out, in.arena);
  with_method(in, math, pos_weight, [&](auto& method) {
    in.for_each([&](int64_t start, int n) {
      gradient.seek(start, n);
      method.write_gradient(n, slopes, gradient);
      gradient.write();
    });
  });
}

}  // namespace

DiceLoops dice_loops(isa::FASTCORE_ISA) { return {gather_sums, write_gradient}; }

}  // namespace fastcore
