// The updates of Adam and SGD, and the gradient's norm, over one run of elements.
#include "../step.h"

#include "tile.h"

namespace fastcore {
namespace {

// T is the type of the arithmetic, and V holds one or more of them. Two moments or more make it Adam.
template <class T, class V, int moments>
FASTCORE_INLINE void update(T* params, T* grads, T* firsts, T* squares, T* peaks, int64_t n, const StepScalars& s) {
  const T factor = s.factor, sign = s.sign, decay = s.decay, shrink = s.shrink, rate = s.rate;
  const T beta1 = s.beta1, share = s.share, beta2 = s.beta2, rest2 = 1 - s.beta2;
  const T inverse_root = s.inverse_root, eps = s.eps;
  const bool scaled = s.factor != 1, decayed = s.decay != 0, nesterov = s.nesterov;
  for (int64_t i = 0; i < n; i += sizeof(V) / sizeof(T)) {
    const V param = load<V>(params + i);
    V grad = load<V>(grads + i);
    if (scaled) store(grads + i, grad *= factor);
    grad *= sign;
    if (decayed) grad += decay * param;
    if constexpr (moments == 0) {
      store(params + i, param - rate * grad);
    } else if constexpr (moments == 1) {
      const V velocity = beta1 * load<V>(firsts + i) + share * grad;
      store(firsts + i, velocity);
      store(params + i, param - rate * (nesterov ? grad + beta1 * velocity : velocity));
    } else {
      V mean = load<V>(firsts + i), square = beta2 * load<V>(squares + i) + rest2 * grad * grad;
      mean += share * (grad - mean);
      store(firsts + i, mean);
      store(squares + i, square);
      if constexpr (moments == 3) {
        const V peak = load<V>(peaks + i);
        square = peak > square ? peak : square;
        store(peaks + i, square);
      }
      store(params + i, shrink * param - rate * mean / (sqrt(square) * inverse_root + eps));
    }
  }
}

template <int moments>
void update_run(const StepRun& run, const StepScalars& scalars) {
  const auto direct = [&](auto item, auto vector, int64_t n) {
    using T = decltype(item);
    const auto at = [](char* p) { return reinterpret_cast<T*>(p); };
    update<T, decltype(vector), moments>(at(run.param), at(run.grad), at(run.moments[0]), at(run.moments[1]),
                                         at(run.moments[2]), n, scalars);
  };
  if (run.dtype == Dtype::f64) return direct(0., 0., run.length);
  const int64_t done = run.dtype == Dtype::f32 ? run.length - run.length % kLanes : 0;
  direct(0.f, Vec{}, done);

  const auto of = [&](int k) { return Run{k < moments ? run.moments[k] : run.param, run.dtype, 1}; };
  const Run param{run.param, run.dtype, 1}, grad{run.grad, run.dtype, 1}, first = of(0), square = of(1), peak = of(2);
  for_each_tile(run.length - done, kTile, [&](int64_t start, int n) {
    start += done;
    Tile p(param, start, n), g(grad, start, n), m(first, start, n), v(square, start, n), top(peak, start, n);
    update<float, Vec, moments>(p.read(), g.read(), moments > 0 ? m.read() : nullptr, moments > 1 ? v.read() : nullptr,
                                moments > 2 ? top.read() : nullptr, n, scalars);
    p.write();
    if (scalars.factor != 1) g.write();
    if (moments > 0) m.write();
    if (moments > 1) v.write();
    if (moments > 2) top.write();
  });
}

void update_any(const StepRun& run, const StepScalars& scalars) {
  const auto& m = run.moments;
  (m[2] ? update_run<3> : m[1] ? update_run<2> : m[0] ? update_run<1> : update_run<0>)(run, scalars);
}

double squared_norm(const StepRun& run, double factor) {
  if (run.dtype == Dtype::f64) {
    double total = 0;
    for (int64_t i = 0; i < run.length; ++i) {
      const double g = factor * load<double>(run.grad + i * sizeof(double));
      total += g * g;
    }
    return total;
  }
  const Run grad{run.grad, run.dtype, 1};
  Vec total{};
  for_each_tile(run.length, kTile, [&](int64_t start, int n) {
    Tile tile(grad, start, n);
    const float* gs = tile.read();
    const auto add = [&](int i, Vec& to) {
      const Vec g = static_cast<float>(factor) * load<Vec>(gs + i);  // before squaring, which could overflow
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
