// A step of Adam or SGD over all tensors of all groups: checks everything, then updates in one parallel loop.
#include <cstring>
#include <numeric>

#include "parallel.h"
#include "schedule.h"
#include "step_items.h"

namespace fastcore {
namespace {

constexpr int64_t kChunk = 8192;  // elements per task

int64_t bytes(const StepRun& run, int64_t elements) { return elements * kItemSize[static_cast<int>(run.dtype)]; }

// Parameters that share memory must be updated one after the other, as torch does.
bool params_overlap(const std::vector<Item>& items) {
  std::vector<std::pair<uintptr_t, int64_t>> spans;
  spans.reserve(items.size());
  for (const Item& item : items)
    if (item.run.length)
      spans.emplace_back(reinterpret_cast<uintptr_t>(item.run.param), bytes(item.run, item.run.length));
  std::sort(spans.begin(), spans.end());
  for (size_t i = 1; i < spans.size(); ++i)
    if (spans[i - 1].first + spans[i - 1].second > spans[i].first) return true;
  return false;
}

// All the elements, in chunks that depend on the tensors alone.
class Chunks {
 public:
  explicit Chunks(const std::vector<Item>& items) : items_(items) {
    for (size_t i = 0; i < items.size(); elements_ += items[i++].run.length)
      for (int64_t start = 0; start < items[i].run.length; start += kChunk) starts_.emplace_back(i, start);
  }

  size_t size() const { return starts_.size(); }

  // Calls body(run, item, chunk).
  template <class F>
  void for_each(int threads, F body) const {
    parallel_for(size(), elements_, threads, [&](int64_t chunk) {
      const auto [item, start] = starts_[chunk];
      StepRun run = items_[item].run;
      for (char** data : {&run.param, &run.grad, run.moments, run.moments + 1, run.moments + 2})
        if (*data) *data += bytes(run, start);
      run.length = std::min(kChunk, run.length - start);
      body(run, item, chunk);
    });
  }

 private:
  const std::vector<Item>& items_;
  std::vector<std::pair<size_t, int64_t>> starts_;
  int64_t elements_ = 0;
};

StepScalars scalars_of(const Group& g, double rate, double factor, double step, bool fresh) {
  StepScalars s{factor, g.maximize ? -1. : 1., g.weight_decay, 1, rate, g.beta1, 1, g.beta2, g.eps, 1, g.nesterov};
  if (g.decoupled) s.decay = 0, s.shrink = 1 - rate * g.weight_decay;
  s.share = g.adam ? 1 - g.beta1 : fresh ? 1 : 1 - g.dampening;
  if (g.adam) s.rate /= 1 - std::pow(g.beta1, step), s.inverse_root /= std::sqrt(1 - std::pow(g.beta2, step));
  return s;
}

float incremented(char* counter) {
  float count;
  std::memcpy(&count, counter, sizeof count);
  std::memcpy(counter, &++count, sizeof count);
  return count;
}

// Counts the step for each tensor, and works out its constants.
std::vector<StepScalars> count_step(const Items& all, const std::vector<double>& rates, double factor) {
  std::vector<StepScalars> scalars;
  scalars.reserve(all.items.size());
  std::tuple<size_t, float, bool> last;
  for (const Item& item : all.items) {
    const float step = item.step ? incremented(item.step) : 0;
    const std::tuple kind{item.group, step, item.fresh};
    const bool same = !scalars.empty() && kind == last;
    scalars.push_back(same ? scalars.back()
                           : scalars_of(all.groups[item.group], rates[item.group], factor, step, item.fresh));
    last = kind;
  }
  return scalars;
}

void mark_written(const py::list& tensors) {
  // Autograd cannot see a raw write. Without this, a stale backward pass gives wrong gradients silently.
  static const py::handle increment = py::object(py::module_::import("torch._C").attr("_increment_version")).release();
  increment(tensors);
}

// Returns false, having changed nothing, if the tensors cannot be collected.
bool step(const py::list& groups, py::handle state, py::handle schedule_source, double factor, bool skip,
          double max_norm, py::handle norm_out, int threads) {
  Items all;
  if (!all.collect(groups, state, -1)) return false;
  std::optional<Schedule> schedule;
  if (!schedule_source.is_none()) schedule.emplace(schedule_source);
  std::vector<double> rates;
  for (py::handle group : groups)
    rates.push_back(schedule ? schedule->rate(rates.size()) : group.cast<py::tuple>()[2].cast<double>());
  float* norm = norm_out.is_none() ? nullptr : floats(norm_out, 1, "the norm");
  {
    const py::gil_scoped_release unlocked;
    const StepLoops loops = dispatch([](auto isa) { return step_loops(isa); });
    const Chunks chunks(all.items);
    if (norm) {
      std::vector<double> parts(chunks.size());
      chunks.for_each(threads,
                      [&](const StepRun& run, size_t, int64_t i) { parts[i] = loops.squared_norm(run, factor); });
      const double total = std::sqrt(std::accumulate(parts.begin(), parts.end(), 0.)), clip = max_norm / (total + 1e-6);
      *norm = total;
      factor *= clip > 1 ? 1 : clip;
    }
    if (skip) return true;
    const std::vector<StepScalars> scalars = count_step(all, rates, factor);
    chunks.for_each(params_overlap(all.items) ? 1 : threads,
                    [&](const StepRun& run, size_t item, int64_t) { loops.update(run, scalars[item]); });
  }
  mark_written(all.written);
  if (factor != 1) mark_written(all.grads);
  if (schedule) schedule->advance();
  return true;
}

// The same walk for a GPU step, where in Python it would take longer than the kernels.
// Returns what `_tables` in fastcore/_ops/step/tables.py does.
py::object tables(const py::list& groups, py::handle state, int device) {
  Items all;
  if (!all.collect(groups, state, device)) return py::none();
  std::vector<int64_t> rows, sizes;
  for (const Item& item : all.items) {
    const StepRun& r = item.run;
    for (const void* data : {r.param, r.grad, r.moments[0], r.moments[1], r.moments[2]})
      rows.push_back(reinterpret_cast<intptr_t>(data));
    rows.insert(rows.end(), {reinterpret_cast<intptr_t>(item.step), r.length, int64_t(item.group), item.fresh});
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
