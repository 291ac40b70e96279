// IoU, GIoU and area, and their gradients. Boxes are first transposed into planes in L1: one array per coordinate.
#include "box.h"

namespace fastcore {
namespace {

template <class T, int D, Measure measure>
class Loops {
  using V = typename Register<T>::type;
  using Boxes = Box<V, D>;
  static constexpr int kCount = sizeof(V) / sizeof(T);
  static constexpr int64_t kPitch = kOverlapChunk + kCount;  // off a power of two, which would thrash L1

 public:
  static int run(const OverlapTask& job) {
    T first[(2 * D + 1) * kPitch], second[(2 * D + 1) * kPitch];
    int errors = to_planes(job.first, 0, job.first.rows, first);
    if (job.gradient) __builtin_memset(job.gradient, 0, job.first.rows * 2 * D * sizeof(T));
    for (int64_t start = 0; start < job.second.rows; start += kOverlapChunk) {
      const int64_t n = smaller(kOverlapChunk, job.second.rows - start);
      if (measure != Measure::area) errors |= to_planes(job.second, start, n, second);
      const T* others = measure == Measure::area ? first : second;
      T* values = reinterpret_cast<T*>(job.values.data) + start * job.values.stride;
      if (job.paired) {
        pairs(job, first, others, n, values);
      } else {
        for (int64_t i = 0; i < job.first.rows; ++i)
          row(job, i, Boxes::broadcast(first + i, kPitch), others, n, values);
      }
    }
    return errors;
  }

 private:
  // Zeros fill the last vector.
  static int to_planes(const Matrix& boxes, int64_t start, int64_t n, T* __restrict planes) {
    const T* from = reinterpret_cast<const T*>(boxes.data) + start * boxes.row_stride;
    for (int c = 0; c < 2 * D; ++c) store(planes + c * kPitch + n, V{});
    if (boxes.stride == 1 && boxes.row_stride == 2 * D) {  // constant strides let the compiler use shuffles
      for (int64_t i = 0; i < n; ++i)
        for (int c = 0; c < 2 * D; ++c) planes[c * kPitch + i] = from[i * 2 * D + c];
    } else {
      for (int64_t i = 0; i < n; ++i)
        for (int c = 0; c < 2 * D; ++c) planes[c * kPitch + i] = from[i * boxes.row_stride + c * boxes.stride];
    }
    Ints inverted{}, not_finite{};
    for (int64_t i = 0; i < n; i += kCount) {
      V area = T(1) - V{};
      for (int k = 0; k < D; ++k) {
        const V side = load<V>(planes + (D + k) * kPitch + i) - load<V>(planes + k * kPitch + i);
        area *= side, inverted |= (Ints)(side < 0);
      }
      not_finite |= ~(Ints)(area < T(__builtin_inf()));
      store(planes + 2 * D * kPitch + i, area);
    }
    return any(inverted) ? kInverted : any(not_finite) ? kNotFinite : 0;
  }

  static FASTCORE_INLINE V value(const Boxes& a, const Boxes& b) {
    const Pair<V, D> pair(a, b);
    return measure == Measure::area ? a.area : measure == Measure::iou ? pair.iou() : pair.giou();
  }

  // The derivative of max(more, less) with respect to `more`. At a tie it is a half, as for torch.maximum.
  static FASTCORE_INLINE V max_grad(V more, V less) {
    return more > less ? T(1) - V{} : more == less ? T(.5) - V{} : V{};
  }

  // Adds the gradient of `a` to its low and high corner in `to`.
  static FASTCORE_INLINE void add_gradient(const Boxes& a, const Boxes& b, V grad_output, V (&to)[2 * D]) {
    const Pair<V, D> p(a, b);
    const V union_area = p.union_area + kOverlapEpsilon, enclosing_area = p.enclosing_area + kOverlapEpsilon;
    V grad_area = -grad_output * p.intersection / union_area / union_area, grad_enclosing{}, sides[D];
    if (measure == Measure::giou)
      grad_area += grad_output / enclosing_area,
          grad_enclosing = -grad_output * union_area / enclosing_area / enclosing_area;
    V grad_intersection = grad_output / union_area - grad_area;
    if (measure == Measure::area) grad_area = grad_output, grad_intersection = V{};
    for (int k = 0; k < D; ++k) sides[k] = a.high[k] - a.low[k];
    for (int k = 0; k < D; ++k) {
      const V via_area = grad_area * product_without(sides, k), outer = grad_enclosing * product_without(p.outer, k);
      const V inner = p.signed_inner[k] >= 0 ? grad_intersection * product_without(p.inner, k) : V{};
      to[k] -= via_area + inner * max_grad(a.low[k], b.low[k]) + outer * max_grad(b.low[k], a.low[k]);
      to[D + k] += via_area + inner * max_grad(b.high[k], a.high[k]) + outer * max_grad(a.high[k], b.high[k]);
    }
  }

  static FASTCORE_INLINE V load_grad_output(const T* from, int64_t stride, int64_t left) {
    if (stride == 1 && left >= kCount) return load<V>(from);
    V v{};
    for (int lane = 0; lane < kCount && lane < left; ++lane) v[lane] = from[lane * stride];
    return v;
  }

  template <class F>
  static FASTCORE_INLINE void fill(T* out, int64_t n, F value_at) {
    int64_t j = 0;
    for (; j + kCount <= n; j += kCount) store(out + j, value_at(j));
    if (j == n) return;
    const V last = value_at(j);
    for (int lane = 0; lane < kCount - 1; ++lane)
      if (j + lane < n) out[j + lane] = last[lane];
  }

  static FASTCORE_INLINE void row(const OverlapTask& job, int64_t i, const Boxes& a, const T* second, int64_t n,
                                  T* values) {
    values += i * job.values.row_stride;
    if (!job.gradient)
      return fill(values, n, [&](int64_t j) { return value(a, Boxes::load_vector(second + j, kPitch)); });
    V sums[2 * D] = {};
    for (int64_t j = 0, stride = job.values.stride; j < n; j += kCount)
      add_gradient(a, Boxes::load_vector(second + j, kPitch), load_grad_output(values + j * stride, stride, n - j),
                   sums);
    T* gradient = reinterpret_cast<T*>(job.gradient) + i * 2 * D;
    for (int c = 0; c < 2 * D; ++c)
      for (int lane = 0; lane < kCount; ++lane) gradient[c] += sums[c][lane];
  }

  static void pairs(const OverlapTask& job, const T* first, const T* second, int64_t n, T* values) {
    const auto at = [](const T* planes, int64_t j) { return Boxes::load_vector(planes + j, kPitch); };
    if (!job.gradient) return fill(values, n, [&](int64_t j) { return value(at(first, j), at(second, j)); });
    T* gradient = reinterpret_cast<T*>(job.gradient);
    for (int64_t j = 0, stride = job.values.row_stride; j < n; j += kCount) {
      V sums[2 * D] = {};
      add_gradient(at(first, j), at(second, j), load_grad_output(values + j * stride, stride, n - j), sums);
      for (int lane = 0; lane < kCount && j + lane < n; ++lane)
        for (int c = 0; c < 2 * D; ++c) gradient[(j + lane) * 2 * D + c] = sums[c][lane];
    }
  }
};

template <class T, int D>
int dispatch_measure(const OverlapTask& job) {
  if (job.measure == Measure::area) return Loops<T, D, Measure::area>::run(job);
  return job.measure == Measure::iou ? Loops<T, D, Measure::iou>::run(job) : Loops<T, D, Measure::giou>::run(job);
}

int overlap(const OverlapTask& job) {
  if (job.doubles) return job.axes == 2 ? dispatch_measure<double, 2>(job) : dispatch_measure<double, 3>(job);
  return job.axes == 2 ? dispatch_measure<float, 2>(job) : dispatch_measure<float, 3>(job);
}

}  // namespace

OverlapLoop overlap_loop(isa::FASTCORE_ISA) { return overlap; }

}  // namespace fastcore
