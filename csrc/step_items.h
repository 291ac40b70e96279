// Reads an optimizer's tensors from its groups and state at every step, so that there is no cache to go stale.
#pragma once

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
    for (py::handle source : sources) {
      const auto fields = source.cast<py::tuple>();
      groups.emplace_back(fields);
      const auto keys = fields[1].cast<py::tuple>();
      require(groups.back().adam ? keys.size() == 2 || keys.size() == 3 : keys.size() < 2, "wrong number of moments");
      for (py::handle param : fields[0])
        if (!add(param, keys, state)) return false;
    }
    return true;
  }

 private:
  std::optional<Tensor> view(py::handle tensor) const {
    std::optional<Tensor> t = Tensor::plain(tensor);
    return t && t->device == device_ ? t : std::nullopt;
  }

  static bool negated(py::handle tensor) { return tensor.attr("is_neg")().cast<bool>(); }

  static py::handle entry(py::handle dict, py::handle key) {
    PyObject* value = dict && PyDict_Check(dict.ptr()) ? PyDict_GetItemWithError(dict.ptr(), key.ptr()) : nullptr;
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  bool add(py::handle parameter, const py::tuple& keys, py::handle state) {
    static const py::handle kGrad = PyUnicode_InternFromString("grad"), kStep = PyUnicode_InternFromString("step"),
                            kFirstMomentum = PyUnicode_InternFromString("fresh");
    py::object gradient = parameter.attr(kGrad);
    if (gradient.is_none()) return true;
    const py::handle param_state = keys.empty() ? py::handle() : entry(state, parameter);
    const auto param = view(parameter);
    if (!param || param->dtype > Dtype::f64 || !param->dense()) return false;
    // torch negates the imaginary part of a conjugate lazily, which DLPack does not show. Such a view is dense only if
    // it has one element, and autograd can leave one as a gradient.
    if (param->numel == 1) {
      require(!negated(parameter), "a parameter is a lazily negated view; pass its resolve_neg() instead");
      if (negated(gradient)) parameter.attr(kGrad) = gradient = gradient.attr("resolve_neg")();
    }
    ParamItem item{{param->data, nullptr, {}, param->dtype, param->numel}, nullptr, groups.size() - 1, false};
    const auto add_matching = [&](py::handle tensor, char*& data, py::list& owners) {
      const auto t = view(tensor);
      if (!t || t->dtype != param->dtype || !t->same_layout(*param)) return false;
      data = t->data;
      owners.append(tensor);
      return true;
    };
    if (!add_matching(gradient, item.slice.grad, grads)) return false;
    for (size_t k = 0; k < keys.size(); ++k)
      if (!add_matching(entry(param_state, PyTuple_GET_ITEM(keys.ptr(), k)), item.slice.moments[k], written))
        return false;
    if (groups.back().adam) {
      const py::handle counter = entry(param_state, kStep);
      const auto step = view(counter);
      if (!step || step->dtype != Dtype::f32 || step->numel != 1) return false;
      item.step = step->data;
      written.append(counter);
    } else {
      item.first_momentum = groups.back().dampening != 0 && entry(param_state, kFirstMomentum);
    }
    written.append(parameter);
    items.push_back(item);
    return true;
  }

  int device_;
};

}  // namespace fastcore
