// The Dice family: checks the tensors, splits the work, and turns sums into the loss and its slopes.
#include "dice.h"

#include <pybind11/stl.h>

#include <cstring>
#include <optional>

#include "volume.h"

namespace fastcore {
namespace {

template <class Enum>
Enum member(py::handle value, Enum last) {
  const int index = value.cast<int>();
  require(index >= 0 && index <= static_cast<int>(last), "unknown activation, form or term");
  return static_cast<Enum>(index);
}

// DiceSpec in fastcore/_ops/dice/spec.py.
struct Spec {
  DiceMath math;
  LabelRule rule;
  bool batch, reduce, by_mass;
  int64_t first_channel, first_term_channel;
  double smooth_nr, smooth_dr, dice_scale, term_scale;

  explicit Spec(const py::tuple& fields) {
    require(fields.size() == 22, "expected a DiceSpec");
    auto next = [&, i = size_t{0}]() mutable -> py::object { return fields[i++]; };
    math.activation = member(next(), Activation::softmax);
    math.form = member(next(), DiceForm::soft);
    const bool indices = next().cast<bool>();
    rule = label_rule(indices, next());
    batch = next().cast<bool>(), reduce = next().cast<bool>(), first_channel = next().cast<int64_t>();
    for (double* to : {&smooth_nr, &smooth_dr, &dice_scale}) *to = next().cast<double>();
    for (float* to : {&math.over_weight, &math.under_weight}) *to = next().cast<double>();
    math.term = member(next(), Term::focal);
    term_scale = next().cast<double>(), first_term_channel = next().cast<int64_t>(), by_mass = next().cast<bool>();
    for (float* to : {&math.smoothing, &math.gamma, &math.alpha_negative, &math.alpha_positive})
      *to = next().cast<double>();
    for (double* scale : {&dice_scale, &term_scale}) *scale /= next().cast<double>();
    require(!rule.ignoring || math.term == Term::none, "ignore_index does not combine with a second term");
  }

  Slabs split(const Tensor& x, const Tensor& labels) const {
    require(x.dtype == Dtype::f32 || x.dtype == Dtype::f16 || x.dtype == Dtype::bf16,
            "logits must be float32, float16 or bfloat16");
    const Volume logits(x);
    const bool coupled = math.activation == Activation::softmax || math.term == Term::categorical;
    return Slabs(logits, Volume(labels), rule, logits.channels, coupled);
  }
};

// A weight for every channel, from none, one, or one for each channel from `first` on.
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
  to.overlap += from.overlap, to.miss += from.miss, to.term += from.term, to.mass += from.mass;
}

// One DiceSums per Dice term and channel.
std::vector<DiceSums> gather_sums(const Slabs& slabs, const Spec& spec, const float* pos_weight, int threads,
                                  LabelReport& report) {
  const int64_t batch = slabs.values.batch, channels = slabs.classes, groups = channels / slabs.together;
  std::vector<DiceSums> parts(batch * slabs.chunks * channels), sums((spec.batch ? 1 : batch) * channels);
  std::vector<LabelReport> reports(batch * slabs.chunks * groups);
  const auto gather = loops().gather_sums;
  slabs.for_each(threads, [&](const Slab& slab, Slabs::Place at) {
    const int64_t part = at.b * slabs.chunks + at.chunk;
    gather(slab, spec.math, pos_weight + at.c, &parts[part * channels + at.c], reports[part * groups + at.c]);
  });
  for (int64_t part = 0; part < batch * slabs.chunks; ++part) {
    DiceSums* to = &sums[spec.batch ? 0 : part / slabs.chunks * channels];
    for (int64_t c = 0; c < channels; ++c) add(to[c], parts[part * channels + c]);
  }
  for (const LabelReport& r : reports)
    if (!report.stray && (r.stray || r.largest > report.largest)) report = r;
  return sums;
}

void finish(const Spec& spec, const std::vector<DiceSums>& sums, const std::vector<float>& weight,
            const std::vector<float>& term_weight, float* losses, DiceSlopes* slopes) {
  const int64_t channels = weight.size(), count = sums.size();
  double mass = spec.by_mass ? 0 : 1, total = 0;
  for (int64_t i = 0; spec.by_mass && i < count; ++i) mass += term_weight[i % channels] * sums[i].mass;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t c = i % channels;
    const DiceSums& s = sums[i];
    double loss = 0;
    slopes[i] = {};
    if (c >= spec.first_channel) {
      const double scale = spec.dice_scale * weight[c];
      const double lost = s.miss + (spec.smooth_dr - spec.smooth_nr), whole = 2 * s.overlap + s.miss + spec.smooth_dr;
      loss += scale * lost / whole;
      slopes[i].overlap = scale * -2 * lost / (whole * whole);
      slopes[i].miss = scale * (2 * s.overlap + spec.smooth_nr) / (whole * whole);
    }
    if (c >= spec.first_term_channel) {
      const double scale = spec.term_scale * term_weight[c] / mass;
      loss += scale * s.term;
      slopes[i].term = scale;
    }
    total += loss;
    if (!spec.reduce) losses[i] = loss;
  }
  if (spec.reduce) *losses = total;
}

// The largest value of a mask, and a class index that is out of range if there is one.
using Seen = std::pair<float, std::optional<float>>;

Seen seen(const LabelReport& report) {
  return {report.largest, report.stray ? std::optional(report.stray_index) : std::nullopt};
}

// The first half of `forward`, for sums that are pooled with other processes.
Seen sums(py::handle logits, py::handle labels, py::handle pos_weights, const py::tuple& options, py::handle sums_out,
          int threads) {
  const Spec spec(options);
  const Slabs slabs = spec.split(Tensor(logits), Tensor(labels));
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, slabs.classes, "pos_weight");
  const Tensor out(sums_out);
  require(spec.batch && out.on_cpu && out.dtype == Dtype::f64 && out.numel == 4 * slabs.classes && out.contiguous(),
          "sums must be a contiguous float64 CPU tensor with four for each channel");
  const py::gil_scoped_release unlocked;
  LabelReport report;
  std::memcpy(out.data, gather_sums(slabs, spec, pos_weight.data(), threads, report).data(), 8 * out.numel);
  return seen(report);
}

Seen forward(py::handle logits, py::handle labels, py::handle weights, py::handle term_weights, py::handle pos_weights,
             const py::tuple& options, py::handle loss_out, py::handle slopes_out, int threads) {
  const Spec spec(options);
  const Slabs slabs = spec.split(Tensor(logits), Tensor(labels));
  const int64_t channels = slabs.classes, count = (spec.batch ? 1 : slabs.values.batch) * channels;
  const auto weight = per_channel(weights, spec.first_channel, channels, "weight");
  const auto term_weight = per_channel(term_weights, spec.first_term_channel, channels, "term_weight");
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, channels, "pos_weight");
  float* losses = floats(loss_out, spec.reduce ? 1 : count, "loss");
  auto* slopes = reinterpret_cast<DiceSlopes*>(floats(slopes_out, count * 3, "slopes"));
  const py::gil_scoped_release unlocked;
  LabelReport report;
  finish(spec, gather_sums(slabs, spec, pos_weight.data(), threads, report), weight, term_weight, losses, slopes);
  return seen(report);
}

void backward(py::handle logits, py::handle labels, py::handle pos_weights, const py::tuple& options,
              py::handle slopes_in, py::handle upstream_in, py::handle gradient_out, int threads) {
  const Spec spec(options);
  const Tensor x(logits), g(gradient_out);
  const Slabs slabs = spec.split(x, Tensor(labels));
  require(g.same_shape(x) && g.dtype == x.dtype && g.dense(), "the gradient must be dense, and like the logits");
  const Volume gradient(g);
  const int64_t channels = slabs.classes, count = (spec.batch ? 1 : slabs.values.batch) * channels;
  const auto pos_weight = per_channel(pos_weights, spec.first_term_channel, channels, "pos_weight");
  const auto* saved = reinterpret_cast<DiceSlopes*>(floats(slopes_in, count * 3, "slopes"));
  const float* upstream = floats(upstream_in, spec.reduce ? 1 : count, "the incoming gradient");
  std::vector<DiceSlopes> slopes(count);
  for (int64_t i = 0; i < count; ++i) {
    const float u = upstream[spec.reduce ? 0 : i];
    slopes[i] = {u * saved[i].overlap, u * saved[i].miss, u * saved[i].term};
  }
  prepare_output(g);
  const py::gil_scoped_release unlocked;
  const auto write = loops().write_gradient;
  slabs.for_each(threads, [&](const Slab& slab, Slabs::Place at) {
    write(slab, spec.math, &pos_weight[at.c], &slopes[(spec.batch ? 0 : at.b * channels) + at.c],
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
