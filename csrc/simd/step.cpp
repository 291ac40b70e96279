// The updates of Adam and SGD, and the gradient's norm, over one slice of a parameter.
#include "../step.h"

#include "tile.h"

namespace fastcore {
namespace {

// T is the scalar type, and V is T or a vector of it. `moments` is 0 or 1 for SGD, and 2 or 3 for Adam.
template <class T, class V, int moments>
FASTCORE_INLINE void update(T* params, T* grads, T* first_moments, T* second_moments, T* max_second_moments, int64_t n,
                            const StepScalars& s) {
  const T grad_scale = s.grad_scale, sign = s.sign, decay = s.decay, param_scale = s.param_scale, lr = s.lr;
  const T beta1 = s.beta1, grad_weight = s.grad_weight, beta2 = s.beta2, one_minus_beta2 = 1 - s.beta2;
  const T inverse_sqrt_bias2 = s.inverse_sqrt_bias2, eps = s.eps;
  const bool scaled = s.grad_scale != 1, decayed = s.decay != 0, nesterov = s.nesterov;
  for (int64_t i = 0; i < n; i += sizeof(V) / sizeof(T)) {
    const V param = load<V>(params + i);
    V grad = load<V>(grads + i);
    if (scaled) store(grads + i, grad *= grad_scale);
    grad *= sign;
    if (decayed) grad += decay * param;
    if constexpr (moments == 0) {
      store(params + i, param - lr * grad);
    } else if constexpr (moments == 1) {
      const V velocity = beta1 * load<V>(first_moments + i) + grad_weight * grad;
      store(first_moments + i, velocity);
      store(params + i, param - lr * (nesterov ? grad + beta1 * velocity : velocity));
    } else {
      V mean = load<V>(first_moments + i), square = beta2 * load<V>(second_moments + i) + one_minus_beta2 * grad * grad;
      mean += grad_weight * (grad - mean);
      store(first_moments + i, mean);
      store(second_moments + i, square);
      if constexpr (moments == 3) {
        const V max_square = load<V>(max_second_moments + i);
        square = max_square > square ? max_square : square;
        store(max_second_moments + i, square);
      }
      store(params + i, param_scale * param - lr * mean / (sqrt(square) * inverse_sqrt_bias2 + eps));
    }
  }
}

template <int moments>
void update_slice(const StepSlice& slice, const StepScalars& scalars) {
  const auto direct = [&](auto item, auto vector, int64_t n) {
    using T = decltype(item);
    const auto at = [](char* p) { return reinterpret_cast<T*>(p); };
    update<T, decltype(vector), moments>(at(slice.param), at(slice.grad), at(slice.moments[0]), at(slice.moments[1]),
                                         at(slice.moments[2]), n, scalars);
  };
  if (slice.dtype == Dtype::f64) return direct(0., 0., slice.length);
  const int64_t done = slice.dtype == Dtype::f32 ? slice.length - slice.length % kLanes : 0;
  direct(0.f, Vec{}, done);

  const auto of = [&](int k) { return Run{k < moments ? slice.moments[k] : slice.param, slice.dtype, 1}; };
  const Run param{slice.param, slice.dtype, 1}, grad{slice.grad, slice.dtype, 1}, first = of(0), square = of(1),
                                                                                  max_square = of(2);
  for_each_tile(slice.length - done, kTile, [&](int64_t start, int n) {
    start += done;
    Tile p(param, start, n), g(grad, start, n), m(first, start, n), v(square, start, n), top(max_square, start, n);
    update<float, Vec, moments>(p.read(), g.read(), moments > 0 ? m.read() : nullptr, moments > 1 ? v.read() : nullptr,
                                moments > 2 ? top.read() : nullptr, n, scalars);
    p.write();
    if (scalars.grad_scale != 1) g.write();
    if (moments > 0) m.write();
    if (moments > 1) v.write();
    if (moments > 2) top.write();
  });
}

void update_any(const StepSlice& slice, const StepScalars& scalars) {
  const auto& m = slice.moments;
  (m[2] ? update_slice<3> : m[1] ? update_slice<2> : m[0] ? update_slice<1> : update_slice<0>)(slice, scalars);
}

double squared_norm(const StepSlice& slice, double grad_scale) {
  if (slice.dtype == Dtype::f64) {
    double total = 0;
    for (int64_t i = 0; i < slice.length; ++i) {
      const double g = grad_scale * load<double>(slice.grad + i * sizeof(double));
      total += g * g;
    }
    return total;
  }
  const Run grad{slice.grad, slice.dtype, 1};
  Vec total{};
  for_each_tile(slice.length, kTile, [&](int64_t start, int n) {
    Tile tile(grad, start, n);
    const float* gs = tile.read();
    const auto add = [&](int i, Vec& to) {
      const Vec g = static_cast<float>(grad_scale) * load<Vec>(gs + i);  // before squaring, which could overflow
      to += g * g;
    };
    Vec parts[4]{};
    int i = 0;
    for (; i + 4 * kLanes <= n; i += 4 * kLanes)
      for (int j = 0; j < 4; ++j) add(i + j * kLanes, parts[j]);
    for (; i < n; i += kLanes) add(i, parts[0]);
    total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  });
  return sum(total);
}

}  // namespace

StepLoops step_loops(isa::FASTCORE_ISA) { return {update_any, squared_norm}; }

}  // namespace fastcore
