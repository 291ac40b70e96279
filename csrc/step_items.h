// Reads an optimizer's tensors from its groups and state at every step, so that no address can go stale.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "step.h"
#include "tensor.h"

namespace fastcore {

// Group in fastcore/_ops/step/spec.py, whose first three fields are the parameters, the moments' keys and the rate.
struct Group {
  bool adam, maximize, decoupled, nesterov;
  double beta1, beta2, eps, weight_decay, dampening;

  explicit Group(const py::tuple& g)
      : adam(g[3].cast<bool>()),
        maximize(g[4].cast<bool>()),
        decoupled(g[5].cast<bool>()),
        nesterov(g[6].cast<bool>()),
        beta1(g[7].cast<double>()),
        beta2(g[8].cast<double>()),
        eps(g[9].cast<double>()),
        weight_decay(g[10].cast<double>()),
        dampening(g[11].cast<double>()) {}
};

struct ParamItem {
  StepSlice slice;
  char* step;  // Adam's count, a float that need not be aligned
  size_t group;
  bool first_momentum;  // SGD's momentum starts with this step
};

class ParamItems {
 public:
  std::vector<Group> groups;
  std::vector<ParamItem> items;
  py::list written, grads;  // they also keep the memory alive while the GIL is released

  // Returns false unless each parameter that has a gradient, that gradient and its state are plain tensors on the
  // device (-1 is the CPU) with one dtype and one dense layout, so that they can be read as flat arrays.
  bool collect(const py::list& sources, py::handle state, int device) {
    if (!PyDict_Check(state.ptr())) return false;
    device_ = device;
    py::object record = py::none();
    for (py::handle source : sources) {
      const auto fields = source.cast<py::tuple>();
      if (groups.empty()) load_extents(record = fields[12]);
      groups.emplace_back(fields);
      const auto keys = fields[1].cast<py::tuple>();
      require(groups.back().adam ? keys.size() == 2 || keys.size() == 3 : keys.size() < 2, "wrong number of moments");
      const std::vector<Objects> all = objects_of(fields[0], keys, state);
      items.reserve(items.size() + all.size());
      checked_.resize(std::max(checked_.size(), (items.size() + all.size()) * kChecked));
      // After a forward and a backward pass none of this is in the CPU's cache, and waiting for it is most of the work.
      for (size_t i = 0; i < all.size() + kAhead; ++i) {
        if (i < all.size()) all[i].prefetch();
        if (i >= kAhead && !add(all[i - kAhead], keys.size())) return false;
      }
    }
    store_extents(record);
    return true;
  }

 private:
  static constexpr size_t kAhead = 2;    // parameters
  static constexpr size_t kChecked = 5;  // a parameter, its step count and its moments. Its gradient may be new

  // A parameter that has a gradient, and what the state holds for it. What is missing is null.
  struct Objects {
    py::object param, grad, moments[3], step;
    bool fresh;

    void prefetch() const {
      for (const py::object* each : {&grad, moments, moments + 1, moments + 2, &step}) __builtin_prefetch(each->ptr());
    }
  };

  void load_extents(py::handle record) {
    if (!PyByteArray_Check(record.ptr())) return;
    checked_.resize(PyByteArray_GET_SIZE(record.ptr()) / sizeof(Extent));
    if (!checked_.empty())
      std::memcpy(checked_.data(), PyByteArray_AS_STRING(record.ptr()), checked_.size() * sizeof(Extent));
  }

  void store_extents(py::handle record) const {
    const size_t bytes = items.size() * kChecked * sizeof(Extent);
    if (!PyByteArray_Check(record.ptr())) return;
    if (PyByteArray_Resize(record.ptr(), bytes) != 0) throw py::error_already_set();
    if (bytes) std::memcpy(PyByteArray_AS_STRING(record.ptr()), checked_.data(), bytes);
  }

  std::optional<Tensor> view(py::handle tensor, Extent* checked) const {
    std::optional<Tensor> t = Tensor::plain(tensor, checked);
    return t && t->device == device_ ? t : std::nullopt;
  }

  static bool negated(py::handle tensor) {
    static const py::handle kIsNeg = PyUnicode_InternFromString("is_neg");
    const auto answer = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), kIsNeg.ptr()));
    if (!answer) throw py::error_already_set();
    return answer.ptr() == Py_True;
  }

  static py::handle grad_name() {
    static const py::handle kGrad = PyUnicode_InternFromString("grad");
    return kGrad;
  }

  static py::object entry(py::handle dict, py::handle key) {
    PyObject* value = dict && PyDict_Check(dict.ptr()) ? PyDict_GetItemWithError(dict.ptr(), key.ptr()) : nullptr;
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return py::reinterpret_borrow<py::object>(value);
  }

  // The state usually lists the parameters in the groups' order. Following it spares a tensor's hash, which is Python.
  py::object state_of(py::handle param, py::handle state) {
    PyObject *key, *value;
    Py_ssize_t next = state_position_;
    if (!PyDict_Next(state.ptr(), &next, &key, &value) || key != param.ptr()) return entry(state, param);
    state_position_ = next;
    return py::reinterpret_borrow<py::object>(value);
  }

  std::vector<Objects> objects_of(py::handle params, const py::tuple& keys, py::handle state) {
    static const py::handle kStep = PyUnicode_InternFromString("step"), kFresh = PyUnicode_InternFromString("fresh");
    const py::tuple listed(py::reinterpret_borrow<py::object>(params));
    for (py::handle param : listed) __builtin_prefetch(param.ptr());
    std::vector<Objects> all;
    all.reserve(listed.size());
    for (py::handle param : listed) {
      Objects found{py::reinterpret_borrow<py::object>(param), param.attr(grad_name()), {}, {}, false};
      if (found.grad.is_none()) continue;
      const py::object entries = keys.empty() ? py::object() : state_of(param, state);
      for (size_t k = 0; k < keys.size(); ++k) found.moments[k] = entry(entries, PyTuple_GET_ITEM(keys.ptr(), k));
      if (groups.back().adam)
        found.step = entry(entries, kStep);
      else
        found.fresh = groups.back().dampening != 0 && entry(entries, kFresh);
      all.push_back(std::move(found));
    }
    return all;
  }

  bool add(const Objects& objects, size_t moments) {
    const py::handle parameter = objects.param;
    py::object gradient = objects.grad;
    Extent* const checked = &checked_[items.size() * kChecked];
    const auto param = view(parameter, checked);
    if (!param || param->dtype > Dtype::f64 || !param->dense()) return false;
    // torch negates the imaginary part of a conjugate lazily, which DLPack does not show. Such a view is dense only if
    // it has one element, and autograd can leave one as a gradient.
    if (param->numel == 1) {
      require(!negated(parameter), "a parameter is a lazily negated view; pass its resolve_neg() instead");
      if (negated(gradient)) parameter.attr(grad_name()) = gradient = gradient.attr("resolve_neg")();
    }
    ParamItem item{{param->data, nullptr, {}, param->dtype, param->numel}, nullptr, groups.size() - 1, objects.fresh};
    const auto add_matching = [&](py::handle tensor, Extent* extent, char*& data, py::list& owners) {
      const auto t = view(tensor, extent);
      if (!t || t->dtype != param->dtype || !t->same_layout(*param)) return false;
      data = t->data;
      owners.append(tensor);
      return true;
    };
    if (!add_matching(gradient, nullptr, item.slice.grad, grads)) return false;
    for (size_t k = 0; k < moments; ++k)
      if (!add_matching(objects.moments[k], checked + 2 + k, item.slice.moments[k], written)) return false;
    if (groups.back().adam) {
      const auto step = view(objects.step, checked + 1);
      if (!step || step->dtype != Dtype::f32 || step->numel != 1) return false;
      item.step = step->data;
      written.append(objects.step);
    }
    written.append(parameter);
    items.push_back(item);
    return true;
  }

  int device_;
  std::vector<Extent> checked_;
  Py_ssize_t state_position_ = 0;
};

}  // namespace fastcore
