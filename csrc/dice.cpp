// The Dice losses: checks the tensors, splits the work, and turns per-channel sums into the loss and its gradient with
// respect to those sums.
#include "dice.h"

#include <pybind11/stl.h>

#include <cstring>
#include <optional>

#include "volume.h"

namespace fastcore {
namespace {

template <class Enum>
Enum enum_from(py::handle value, Enum last) {
  const int index = value.cast<int>();
  require(index >= 0 && index <= static_cast<int>(last), "unknown activation, form or term");
  return static_cast<Enum>(index);
}

// DiceSpec in fastcore/_ops/dice/spec.py.
struct Spec {
  DiceOptions options;
  LabelRule rule;
  bool batch, reduce, weighted_mean;
  int64_t first_channel, first_term_channel;
  double smooth_nr, smooth_dr, dice_scale, term_scale;

  explicit Spec(const py::tuple& fields) {
    require(fields.size() == 22, "expected a DiceSpec");
    auto next = [&, i = size_t{0}]() mutable -> py::object { return fields[i++]; };
    options.activation = enum_from(next(), Activation::softmax);
    options.form = enum_from(next(), DiceForm::soft);
    const bool indices = next().cast<bool>();
    rule = label_rule(indices, next());
    batch = next().cast<bool>(), reduce = next().cast<bool>(), first_channel = next().cast<int64_t>();
    for (double* to : {&smooth_nr, &smooth_dr, &dice_scale}) *to = next().cast<double>();
    for (float* to : {&options.fp_weight, &options.fn_weight}) *to = next().cast<double>();
    options.term = enum_from(next(), Term::focal);
    term_scale = next().cast<double>(), first_term_channel = next().cast<int64_t>(),
    weighted_mean = next().cast<bool>();
    for (float* to : {&options.smoothing, &options.gamma, &options.alpha_negative, &options.alpha_positive})
      *to = next().cast<double>();
    for (double* scale : {&dice_scale, &term_scale}) *scale /= next().cast<double>();
    require(!rule.ignoring || options.term == Term::none, "ignore_index does not combine with a second term");
  }

  Slabs split(const Tensor& x, const Tensor& labels) const {
    require(x.dtype == Dtype::f32 || x.dtype == Dtype::f16 || x.dtype == Dtype::bf16,
            "logits must be float32, float16 or bfloat16");
    const Volume logits(x);
    const bool needs_all_channels = options.activation == Activation::softmax || options.term == Term::categorical;
    return Slabs(logits, Volume(labels), rule, logits.channels, needs_all_channels);
  }
};

// Expands `given` to one weight per channel. It is None, one number, or one for each channel from `first` on.
std::vector<float> per_channel(py::handle given, int64_t first, int64_t channels, const char* name) {
  require(first >= 0 && first <= channels, "the first channel is out of range");
  std::vector<float> weights(channels, 1.f);
  if (given.is_none()) return weights;
  const bool one = Tensor(given).numel == 1;
  const float* values = floats(given, one ? 1 : channels - first, name);
  for (int64_t c = first; c < channels; ++c) weights[c] = values[one ? 0 : c - first];
  return weights;
}

DiceLoops loops() {
  return dispatch([](auto isa) { return dice_loops(isa); });
}

void add(DiceSums& to, const DiceSums& from) {
  to.intersection += from.intersection, to.mismatch += from.mismatch, to.term += from.term,
      to.label_sum += from.label_sum;
}

// The tensors into which the forward pass copies the logits and the labels. Either may be None.
struct Copies {
  std::optional<Volume> logits, labels;

  Copies(py::handle logits_out, py::handle labels_out, const Slabs& slabs)
      : logits(checked(logits_out, slabs.values, slabs.values.dtype)),
        labels(checked(labels_out, slabs.labels, Dtype::u8)) {
    require(!labels || labels->voxel_stride == 1 || labels->voxels == 1, "the copy of the labels must be contiguous");
  }

  DiceCopies at(Slabs::Place place, int64_t count) const {
    const auto rows = [&](const auto& copy) { return copy ? copy->at(place.b, place.c, place.voxel, count) : Rows{}; };
    return {rows(logits), rows(labels)};
  }

 private:
  static std::optional<Volume> checked(py::handle given, const Volume& like, Dtype dtype) {
    if (given.is_none()) return std::nullopt;
    const Tensor tensor(given);
    const Volume copy(tensor);
    const bool fits = copy.batch == like.batch && copy.channels == like.channels && copy.voxels == like.voxels;
    require(fits && copy.dtype == dtype && tensor.dense() && tensor.aligned(),
            "a copy must be dense, and like the logits or bytes in the labels' shape");
    prepare_output(tensor);
    return copy;
  }
};

// Returns one DiceSums per sample and channel, or per channel if the spec pools the batch.
std::vector<DiceSums> accumulate_sums(const Slabs& slabs, const Spec& spec, const float* pos_weight,
                                      const Copies& copies, int threads, LabelCheck& check) {
  const int64_t batch = slabs.values.batch, channels = slabs.classes, groups = channels / slabs.together;
  std::vector<DiceSums> parts(batch * slabs.chunks * channels), sums((spec.batch ? 1 : batch) * channels);
  std::vector<LabelCheck> checks(batch * slabs.chunks * groups);
  const auto accumulate = loops().accumulate_sums;
  slabs.for_each(threads, [&](const Slab& slab, Slabs::Place at) {
    const int64_t part = at.b * slabs.chunks + at.chunk;
    accumulate(slab, spec.options, pos_weight + at.c, copies.at(at, slab.classes), &parts[part * channels + at.c],
               checks[part * groups + at.c]);
  });
  for (int64_t part = 0; part < batch * slabs.chunks; ++part) {
    DiceSums* to = &sums[spec.batch ? 0 : part / slabs.chunks * channels];
    for (int64_t c = 0; c < channels; ++c) add(to[c], parts[part * channels + c]);
  }
  for (const LabelCheck& r : checks)
    if (!check.out_of_range && (r.out_of_range || r.max_label > check.max_label)) check = r;
  check.is_byte = copies.labels && std::all_of(checks.begin(), checks.end(), [](auto& r) { return r.is_byte; });
  return sums;
}

void finalize(const Spec& spec, const std::vector<DiceSums>& sums, const std::vector<float>& weight,
              const std::vector<float>& term_weight, float* losses, DiceSumGrads* sum_grads) {
  const int64_t channels = weight.size(), count = sums.size();
  double label_sum = spec.weighted_mean ? 0 : 1, total = 0;
  for (int64_t i = 0; spec.weighted_mean && i < count; ++i) label_sum += term_weight[i % channels] * sums[i].label_sum;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t c = i % channels;
    const DiceSums& s = sums[i];
    double loss = 0;
    sum_grads[i] = {};
    if (c >= spec.first_channel) {
      const double scale = spec.dice_scale * weight[c];
      const double numerator = s.mismatch + (spec.smooth_dr - spec.smooth_nr),
                   denominator = 2 * s.intersection + s.mismatch + spec.smooth_dr;
      loss += scale * numerator / denominator;
      sum_grads[i].intersection = scale * -2 * numerator / (denominator * denominator);
      sum_grads[i].mismatch = scale * (2 * s.intersection + spec.smooth_nr) / (denominator * denominator);
    }
    if (c >= spec.first_term_channel) {
      const double scale = spec.term_scale * term_weight[c] / label_sum;
      loss += scale * s.term;
      sum_grads[i].term = scale;
    }
    total += loss;
    if (!spec.reduce) losses[i] = loss;
  }
  if (spec.reduce) *losses = total;
}

// The largest value of a mask, a class index that is out of range if there is one, and whether the labels were copied.
using LabelCheckResult = std::tuple<float, std::optional<float>, bool>;

LabelCheckResult to_python(const LabelCheck& check) {
  return {check.max_label, check.out_of_range ? std::optional(check.invalid_index) : std::nullopt, check.is_byte};
}

// The first half of `forward`, for sums that are all-reduced across processes before the loss is computed.
LabelCheckResult sums(py::handle logits, py::handle labels, py::handle pos_weights, const py::tuple& spec_fields,
                      py::handle sums_out, py::handle logits_copy, py::handle labels_copy, int threads) {
  const Spec spec(spec_fields);
  const Slabs slabs = spec.split(Tensor(logits), Tensor(labels));
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, slabs.classes, "pos_weight");
  const Copies copies(logits_copy, labels_copy, slabs);
  const Tensor out(sums_out);
  require(spec.batch && out.on_cpu && out.dtype == Dtype::f64 && out.numel == 4 * slabs.classes && out.contiguous(),
          "sums must be a contiguous float64 CPU tensor with four for each channel");
  const py::gil_scoped_release unlocked;
  LabelCheck check;
  std::memcpy(out.data, accumulate_sums(slabs, spec, pos_weight.data(), copies, threads, check).data(), 8 * out.numel);
  return to_python(check);
}

LabelCheckResult forward(py::handle logits, py::handle labels, py::handle weights, py::handle term_weights,
                         py::handle pos_weights, const py::tuple& spec_fields, py::handle loss_out,
                         py::handle sum_grads_out, py::handle logits_copy, py::handle labels_copy, int threads) {
  const Spec spec(spec_fields);
  const Slabs slabs = spec.split(Tensor(logits), Tensor(labels));
  const int64_t channels = slabs.classes, count = (spec.batch ? 1 : slabs.values.batch) * channels;
  const auto weight = per_channel(weights, spec.first_channel, channels, "weight");
  const auto term_weight = per_channel(term_weights, spec.first_term_channel, channels, "term_weight");
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, channels, "pos_weight");
  const Copies copies(logits_copy, labels_copy, slabs);
  float* losses = floats(loss_out, spec.reduce ? 1 : count, "loss");
  auto* sum_grads = reinterpret_cast<DiceSumGrads*>(floats(sum_grads_out, count * 3, "sum_grads"));
  const py::gil_scoped_release unlocked;
  LabelCheck check;
  finalize(spec, accumulate_sums(slabs, spec, pos_weight.data(), copies, threads, check), weight, term_weight, losses,
           sum_grads);
  return to_python(check);
}

void backward(py::handle logits, py::handle labels, py::handle pos_weights, const py::tuple& spec_fields,
              py::handle sum_grads_in, py::handle grad_output_in, py::handle gradient_out, int threads) {
  const Spec spec(spec_fields);
  const Tensor x(logits), g(gradient_out);
  const Slabs slabs = spec.split(x, Tensor(labels));
  require(g.same_shape(x) && g.dtype == x.dtype && g.dense(), "the gradient must be dense, and like the logits");
  const Volume gradient(g);
  const int64_t channels = slabs.classes, count = (spec.batch ? 1 : slabs.values.batch) * channels;
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, channels, "pos_weight");
  const auto* saved = reinterpret_cast<DiceSumGrads*>(floats(sum_grads_in, count * 3, "sum_grads"));
  const float* grad_output = floats(grad_output_in, spec.reduce ? 1 : count, "grad_output");
  std::vector<DiceSumGrads> sum_grads(count);
  for (int64_t i = 0; i < count; ++i) {
    const float u = grad_output[spec.reduce ? 0 : i];
    sum_grads[i] = {u * saved[i].intersection, u * saved[i].mismatch, u * saved[i].term};
  }
  prepare_output(g);
  const py::gil_scoped_release unlocked;
  const auto write = loops().write_gradient;
  slabs.for_each(threads, [&](const Slab& slab, Slabs::Place at) {
    write(slab, spec.options, &pos_weight[at.c], &sum_grads[(spec.batch ? 0 : at.b * channels) + at.c],
          gradient.at(at.b, at.c, at.voxel, slab.classes));
  });
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("dice_sums", sums);
  m.def("dice_forward", forward);
  m.def("dice_backward", backward);
});

}  // namespace fastcore
