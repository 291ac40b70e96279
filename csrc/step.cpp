// A step of Adam or SGD over all tensors of all groups: checks everything, then updates in one parallel loop.
#include <cstring>
#include <numeric>

#include "parallel.h"
#include "schedule.h"
#include "step_items.h"

namespace fastcore {
namespace {

constexpr int64_t kChunk = 8192;  // elements per task

int64_t bytes(const StepSlice& slice, int64_t elements) { return elements * kItemSize[static_cast<int>(slice.dtype)]; }

// Whether a parameter is listed twice, or shares memory with another. torch updates those one after the other.
bool params_overlap(const std::vector<ParamItem>& items) {
  std::vector<std::pair<uintptr_t, int64_t>> spans;
  spans.reserve(items.size());
  for (const ParamItem& item : items)  // an empty parameter still has its step count to update
    if (item.slice.length || item.step)
      spans.emplace_back(reinterpret_cast<uintptr_t>(item.slice.length ? item.slice.param : item.step),
                         std::max<int64_t>(1, bytes(item.slice, item.slice.length)));
  std::sort(spans.begin(), spans.end());
  for (size_t i = 1; i < spans.size(); ++i)
    if (spans[i - 1].first + spans[i - 1].second > spans[i].first) return true;
  return false;
}

// All the elements, in chunks that depend on the tensors alone.
class Chunks {
 public:
  explicit Chunks(const std::vector<ParamItem>& items) : items_(items) {
    for (size_t i = 0; i < items.size(); elements_ += items[i++].slice.length)
      for (int64_t start = 0; start < items[i].slice.length; start += kChunk) starts_.emplace_back(i, start);
  }

  size_t size() const { return starts_.size(); }

  // Calls body(slice, index of its item, index of its chunk).
  template <class F>
  void for_each(int threads, F body) const {
    parallel_for(size(), elements_, threads, [&](int64_t chunk) {
      const auto [item, start] = starts_[chunk];
      StepSlice slice = items_[item].slice;
      for (char** data : {&slice.param, &slice.grad, slice.moments, slice.moments + 1, slice.moments + 2})
        if (*data) *data += bytes(slice, start);
      slice.length = std::min(kChunk, slice.length - start);
      body(slice, item, chunk);
    });
  }

 private:
  const std::vector<ParamItem>& items_;
  std::vector<std::pair<size_t, int64_t>> starts_;
  int64_t elements_ = 0;
};

StepScalars scalars_of(const Group& g, double lr, double grad_scale, double step, bool first_momentum) {
  StepScalars s{grad_scale, g.maximize ? -1. : 1., g.weight_decay, 1, lr, g.beta1, 1, g.beta2, g.eps, 1, g.nesterov};
  if (g.decoupled) s.decay = 0, s.param_scale = 1 - lr * g.weight_decay;
  s.grad_weight = g.adam ? 1 - g.beta1 : first_momentum ? 1 : 1 - g.dampening;
  if (g.adam) s.lr /= 1 - std::pow(g.beta1, step), s.inverse_sqrt_bias2 /= std::sqrt(1 - std::pow(g.beta2, step));
  return s;
}

float incremented(char* counter) {
  float count;
  std::memcpy(&count, counter, sizeof count);
  std::memcpy(counter, &++count, sizeof count);
  return count;
}

// Increments each tensor's step count, and computes its constants for this step.
std::vector<StepScalars> count_step(const ParamItems& all, const std::vector<double>& lrs, double grad_scale) {
  std::vector<StepScalars> scalars;
  scalars.reserve(all.items.size());
  std::tuple<size_t, float, bool> last;
  for (const ParamItem& item : all.items) {
    const float step = item.step ? incremented(item.step) : 0;
    const std::tuple kind{item.group, step, item.first_momentum};
    const bool same = !scalars.empty() && kind == last;
    scalars.push_back(same
                          ? scalars.back()
                          : scalars_of(all.groups[item.group], lrs[item.group], grad_scale, step, item.first_momentum));
    last = kind;
  }
  return scalars;
}

void mark_written(const py::list& tensors) {
  // Autograd cannot see a raw write. Without this, a stale backward pass gives wrong gradients silently.
  static const py::handle increment =
      py::object(py::module_::import("torch.autograd.graph").attr("increment_version")).release();
  increment(tensors);
}

// Returns false, having changed nothing, if `ParamItems::collect` rejects the tensors, or if a gradient could be
// rescaled more than once.
bool step(const py::list& groups, py::handle state, py::handle schedule_source, double grad_scale, bool skip,
          double max_norm, py::handle norm_out, int threads) {
  ParamItems all;
  if (!all.collect(groups, state, -1)) return false;
  const bool overlap = params_overlap(all.items);
  if (overlap && (grad_scale != 1 || !norm_out.is_none())) return false;
  std::optional<Schedule> schedule;
  if (!schedule_source.is_none()) schedule.emplace(schedule_source);
  std::vector<double> lrs;
  for (py::handle group : groups)
    lrs.push_back(schedule ? schedule->rate(lrs.size()) : group.cast<py::tuple>()[2].cast<double>());
  float* norm = optional_floats(norm_out, 1, "the norm");
  {
    const py::gil_scoped_release unlocked;
    const StepLoops loops = dispatch([](auto isa) { return step_loops(isa); });
    const Chunks chunks(all.items);
    if (norm) {
      std::vector<double> parts(chunks.size());
      chunks.for_each(threads, [&](const StepSlice& slice, size_t, int64_t i) {
        parts[i] = loops.squared_norm(slice, grad_scale);
      });
      const double total = std::sqrt(std::accumulate(parts.begin(), parts.end(), 0.)), clip = max_norm / (total + 1e-6);
      *norm = total;
      grad_scale *= clip > 1 ? 1 : clip;
    }
    if (skip) return true;
    const std::vector<StepScalars> scalars = count_step(all, lrs, grad_scale);
    chunks.for_each(overlap ? 1 : threads,
                    [&](const StepSlice& slice, size_t item, int64_t) { loops.update(slice, scalars[item]); });
  }
  mark_written(all.written);
  if (grad_scale != 1) mark_written(all.grads);
  if (schedule) schedule->advance();
  return true;
}

// Builds the pointer tables of a GPU step, which in Python would take longer than the kernels.
// fastcore/_ops/step/tables.py has the Python equivalent.
py::object tables(const py::list& groups, py::handle state, int device) {
  ParamItems all;
  if (!all.collect(groups, state, device) || params_overlap(all.items)) return py::none();
  std::vector<int64_t> rows, sizes;
  rows.reserve(9 * all.items.size()), sizes.reserve(2 * all.items.size());
  for (const ParamItem& item : all.items) {
    const StepSlice& r = item.slice;
    for (const void* data : {r.param, r.grad, r.moments[0], r.moments[1], r.moments[2]})
      rows.push_back(reinterpret_cast<intptr_t>(data));
    rows.insert(rows.end(),
                {reinterpret_cast<intptr_t>(item.step), r.length, int64_t(item.group), item.first_momentum});
    sizes.insert(sizes.end(), {static_cast<int64_t>(r.dtype), r.length});
  }
  const auto packed = [](const std::vector<int64_t>& v) {
    return py::bytes(reinterpret_cast<const char*>(v.data()), v.size() * sizeof(int64_t));
  };
  return py::make_tuple(packed(rows), packed(sizes), all.written, all.grads);
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("step", step);
  m.def("step_tables", tables);
});

}  // namespace fastcore
