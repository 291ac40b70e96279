// The forward and backward passes of the Dice losses over one slab (see slab.h), a tile of voxels at a time.
#include "dice_indexed.h"

namespace fastcore {
namespace {

struct RowLoops {
  RowSums (*sum)(Row, DiceOptions);
  void (*write)(Row, DiceOptions, DiceSumGrads, float*, LogProbGradSums&);
};

template <Activation a, DiceForm f, RowVariant... variants>
RowLoops row_loops_among(RowVariant variant) {
  static constexpr RowLoops kLoops[] = {{sum_row<a, f, variants>, write_row<a, f, variants>}...};
  return kLoops[static_cast<int>(variant)];
}

template <Activation a, DiceForm f>
RowLoops row_loops_of(RowVariant variant) {
  return row_loops_among<a, f, RowVariant::none, RowVariant::ignoring, RowVariant::binary, RowVariant::weighted_binary,
                         RowVariant::categorical, RowVariant::focal>(variant);
}

template <Activation a>
RowLoops row_loops_of(DiceForm form, RowVariant variant) {
  if (form == DiceForm::squared) return row_loops_of<a, DiceForm::squared>(variant);
  if (form == DiceForm::soft) return row_loops_of<a, DiceForm::soft>(variant);
  return row_loops_of<a, DiceForm::plain>(variant);
}

RowVariant variant_of(const Slab& slab, const DiceOptions& options, const float* pos_weight) {
  if (options.term == Term::none) return slab.rule.ignoring ? RowVariant::ignoring : RowVariant::none;
  if (options.term != Term::binary) return options.term == Term::focal ? RowVariant::focal : RowVariant::categorical;
  for (int64_t c = 0; c < slab.classes; ++c)
    if (pos_weight[c] != 1.f) return RowVariant::weighted_binary;
  return RowVariant::binary;
}

// The current tile of logits and labels.
struct Inputs {
  const Slab& slab;
  Arena arena{slab};
  Block logits{slab.values, arena};
  Labels labels{slab, arena};
  LabelCheck check;

  explicit Inputs(const Slab& slab) : slab(slab) {}

  // Loads each tile in turn, and calls body(start, n) on it.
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
      Ints out_of_range = index == kNoClass;
      if (slab.rule.ignoring) out_of_range &= load<Vec>(labels.keep + i) != 0.f;
      if (any(out_of_range))
        for (int lane = 0; lane < kLanes; ++lane)
          if (out_of_range[lane]) check.out_of_range = true, check.invalid_index = values[i + lane];
    }
    labels.present = range_of(labels.indices, n);
  }

  void copy_labels(const Rows& to, int64_t start, int n) {
    Ints differs{};
    for (int64_t c = 0; c < to.count; ++c) {
      const float* values = labels.block.row(c);
      char partial[kLanes], *bytes = to.data + c * to.row_stride + start, *out = n < kLanes ? partial : bytes;
#pragma GCC unroll 4
      for (int i = 0; i < n; i += kLanes) {
        const Vec value = load<Vec>(values + i);
        const Ints byte = __builtin_convertvector(value, Ints) & 0xff;
        differs |= __builtin_convertvector(byte, Vec) != value;
        Byte::write(out + i, byte);
      }
      if (out == partial) __builtin_memcpy(bytes, partial, n);
    }
    if (any(differs)) check.is_byte = false;
  }
};

// Handles any loss and any kind of label, one channel at a time. It takes one block of the scratch arena.
class GeneralMethod {
 public:
  GeneralMethod(Inputs& in, const DiceOptions& options, const float* pos_weight)
      : in_(in),
        options_(options),
        pos_weight_(pos_weight),
        softmax_(in.slab.classes, in.arena),
        variant_(variant_of(in.slab, options, pos_weight)),
        has_softmax_(needs_softmax(options.activation, variant_)),
        loops_(options.activation == Activation::sigmoid ? row_loops_of<Activation::sigmoid>(options.form, variant_)
               : options.activation == Activation::softmax
                   ? row_loops_of<Activation::softmax>(options.form, variant_)
                   : row_loops_of<Activation::identity>(options.form, variant_)) {}

  FASTCORE_INLINE void add_sums(int n, Vec (*totals)[4], const Block& output) {
    if (has_softmax_) softmax_.compute(in_.logits, n, in_.labels, output);
    const Ints valid_lanes = first_lanes(n);
    for (int64_t c = 0; c < in_.slab.classes; ++c) {
      const RowSums s = loops_.sum(row(c, n, output), options_);
      totals[c][0] += only(valid_lanes, s.intersection), totals[c][1] += only(valid_lanes, s.mismatch);
      totals[c][2] += only(valid_lanes, s.term), totals[c][3] += only(valid_lanes, s.label_sum);
      max_label = max(s.max_label, max_label);
    }
  }

  FASTCORE_INLINE void write_gradient(int n, const DiceSumGrads* sum_grads, const Block& gradient) {
    if (has_softmax_) softmax_.compute(in_.logits, n, in_.labels, gradient);
    for (int i = 0; has_softmax_ && i < n; i += kLanes)
      store(log_p_grads_.total + i, Vec{}), store(log_p_grads_.non_dominant + i, Vec{});
    for (int64_t c = 0; c < in_.slab.classes; ++c)
      loops_.write(row(c, n, gradient), options_, sum_grads[c], gradient.row(c), log_p_grads_);
    if (has_softmax_) finish_softmax(n, gradient);
  }

  Vec max_label{};

 private:
  // `output` is the block that this pass writes, which is prefetched.
  FASTCORE_INLINE Row row(int64_t c, int n, const Block& output) {
    const float* x = in_.logits.row(c);
    if (needs_sigmoid(options_.activation, variant_)) sigmoid_exponentials(x, n, sigmoid_e_, in_.logits.ahead(c));
    return {x, in_.labels.row(c), in_.labels.keep, sigmoid_e_,          softmax_.exponentials(c), &softmax_,
            n, pos_weight_[c],    uniform_,        in_.labels.ahead(c), output.ahead(c)};
  }

  // The gradient through a softmax is h - p sum(h), where h is the gradient with respect to log p. For a dominant class
  // (p near 1) the two terms would cancel, so there it is (1 - p) sum(h) minus the other classes' h.
  void finish_softmax(int n, const Block& gradient) {
    for (int i = 0; i < n; i += kLanes)
      store(log_p_grads_.non_dominant + i, load<Vec>(log_p_grads_.non_dominant + i) -
                                               load<Vec>(softmax_.top_not_p + i) * load<Vec>(log_p_grads_.total + i));
    for (int64_t c = 0; c < gradient.count(); ++c) {
      const float* e = softmax_.exponentials(c);
      float* g = gradient.row(c);
      for (int i = 0; i < n; i += kLanes) {
        const Vec p = load<Vec>(e + i) * load<Vec>(softmax_.inverse_total + i);
        store(g + i, load<Vec>(g + i) - (Softmax::is_dominant(p) ? load<Vec>(log_p_grads_.non_dominant + i)
                                                                 : p * load<Vec>(log_p_grads_.total + i)));
      }
    }
  }

  Inputs& in_;
  const DiceOptions options_;
  const float* const pos_weight_;
  const float uniform_ = options_.smoothing / in_.slab.classes;
  Softmax softmax_;
  const RowVariant variant_;
  const bool has_softmax_;
  const RowLoops loops_;
  LogProbGradSums log_p_grads_;
  alignas(64) float sigmoid_e_[kTile];
};

// Calls body with the fastest method that applies to the slab.
template <class F>
FASTCORE_INLINE void with_method(Inputs& in, const DiceOptions& options, const float* pos_weight, F body) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (!is_indexed_softmax(in.slab, options)) {
    GeneralMethod method(in, options, pos_weight);
    body(method);
    for (int lane = 0; lane < kLanes; ++lane)
      if (method.max_label[lane] > in.check.max_label) in.check.max_label = method.max_label[lane];
  } else if (options.form == DiceForm::squared) {
    IndexedSoftmaxMethod<true> method(in.slab, options, in.logits, in.labels, in.arena);
    body(method);
  } else {
    IndexedSoftmaxMethod<false> method(in.slab, options, in.logits, in.labels, in.arena);
    body(method);
  }
}

// A tile is copied while it is in the cache, and its destination is prefetched during the arithmetic of earlier ones.
void accumulate_sums(const Slab& slab, const DiceOptions& options, const float* pos_weight, const DiceCopies& copies,
                     DiceSums* sums, LabelCheck& check) {
  Inputs in(slab);
  Block output(copies.logits.data ? copies.logits : slab.values, in.arena);  // without a copy, only for prefetching
  auto* totals = in.arena.zeros<4>(slab.classes);
  with_method(in, options, pos_weight, [&](auto& method) {
    in.for_each([&](int64_t start, int n) {
      output.seek(start, n);
      method.add_sums(n, totals, output);
      if (copies.logits.data) output.copy(in.logits);
      if (copies.labels.data && in.check.is_byte) in.copy_labels(copies.labels, start, n);
    });
  });
  for (int64_t c = 0; c < slab.classes; ++c)
    sums[c] = {sum(totals[c][0]), sum(totals[c][1]), sum(totals[c][2]), sum(totals[c][3])};
  check = in.check;
}

void write_gradient(const Slab& slab, const DiceOptions& options, const float* pos_weight,
                    const DiceSumGrads* sum_grads, const Rows& out) {
  Inputs in(slab);
  Block gradient(out, in.arena);
  with_method(in, options, pos_weight, [&](auto& method) {
    in.for_each([&](int64_t start, int n) {
      gradient.seek(start, n);
      method.write_gradient(n, sum_grads, gradient);
      gradient.write();
    });
  });
}

}  // namespace

DiceLoops dice_loops(isa::FASTCORE_ISA) { return {accumulate_sums, write_gradient}; }

}  // namespace fastcore
