// Box conversion: a vector holds as many whole rows as fit, and two shuffles bring each number its sources.
#include "../box_convert.h"

#include "vec.h"

namespace fastcore {
namespace {

// Lane i of the result is the 32 bits in lane from[i].
template <class V>
FASTCORE_INLINE V pick(V values, Ints from) {
#if defined(__AVX512F__)
  return (V)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)from, (__m512i)values);
#elif defined(__AVX2__)
  return (V)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)from);
#elif defined(__clang__)
  return (V)__builtin_shufflevector((Ints)values, from);
#else
  return (V)__builtin_shuffle((Ints)values, from);
#endif
}

// NaN stays NaN.
template <class V>
FASTCORE_INLINE V clamp(V x, V low, V high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

// Converts the rows that can be loaded and stored as whole vectors, and returns how many that is.
template <class T, bool rich>
int64_t by_vectors(const T* in, T* out, int64_t count, int columns, const BoxPlan& plan, bool& inverted) {
  using V = typename Register<T>::type;
  constexpr int kWords = sizeof(T) / 4, kCount = kLanes / kWords;
  const int rows = kCount / columns;
  Ints first, second, partner, paired, wrong{};
  V first_weight, second_weight, low{}, high{}, divisor{}, factor{}, offset{};
  for (int lane = 0, c = 0; lane < kCount; ++lane, c = c + 1 == columns ? 0 : c + 1) {
    const bool planned = c < plan.width && lane < rows * columns, two = planned && plan.second[c] >= 0;
    for (int w = lane * kWords; w < (lane + 1) * kWords; ++w) {
      first[w] = w + (planned ? plan.first[c] - c : 0) * kWords;
      second[w] = w + (two ? plan.second[c] - c : 0) * kWords;
      partner[w] = w + (rich && planned ? plan.partner[c] - c : 0) * kWords;
      paired[w] = -two;
    }
    // Adding -0.0 changes no number, not even -0.0.
    first_weight[lane] = planned ? plan.first_weight[c] : 1, second_weight[lane] = two ? plan.second_weight[c] : -0.0;
    if (!rich) continue;
    low[lane] = planned ? plan.low[c] : -__builtin_inf(), high[lane] = planned ? plan.high[c] : __builtin_inf();
    divisor[lane] = planned ? plan.divisor[c] : 1, factor[lane] = planned ? plan.factor[c] : 1;
    offset[lane] = planned ? plan.offset[c] : -0.0;
  }
  // Lanes past the last whole row are written again by the next step.
  int64_t row = 0;
  for (; row * columns + kCount <= count * columns; row += rows) {
    V x = load<V>(in + row * columns);
    if (rich) wrong |= (Ints)(pick(x, partner) < x), x = clamp(x, low, high);
    const V y = first_weight * pick(x, first) + second_weight * (V)((Ints)pick(x, second) & paired);
    store(out + row * columns, rich ? y / divisor * factor + offset : y);
  }
  inverted |= any(wrong);
  return row;
}

template <class T, bool rich, int width>
void by_rows(const BoxRows& rows, int64_t start, const BoxPlan& plan, T* __restrict out, bool& inverted) {
  T first_weight[width], second_weight[width];
  int first[width], second[width];
  for (int c = 0; c < width; ++c) {
    first[c] = plan.first[c], second[c] = plan.second[c] < 0 ? width : plan.second[c];
    first_weight[c] = plan.first_weight[c], second_weight[c] = plan.second[c] < 0 ? -0.0 : plan.second_weight[c];
  }
  for (int64_t row = start; row < rows.count; ++row) {
    const T* in = reinterpret_cast<const T*>(rows.data) + row * rows.row_stride;
    T x[width + 1] = {}, *to = out + row * rows.columns;
    for (int c = 0; c < width; ++c) {
      x[c] = in[c * rows.stride];
      if (rich) inverted |= in[plan.partner[c] * rows.stride] < x[c], x[c] = clamp<T>(x[c], plan.low[c], plan.high[c]);
    }
    for (int c = 0; c < width; ++c) {
      const T y = first_weight[c] * x[first[c]] + second_weight[c] * x[second[c]];
      to[c] = rich ? y / T(plan.divisor[c]) * T(plan.factor[c]) + T(plan.offset[c]) : y;
    }
    for (int64_t c = width; c < rows.columns; ++c) to[c] = in[c * rows.stride];
  }
}

template <class T, bool rich>
bool run(const BoxRows& rows, const BoxPlan& plan, char* data) {
  T* out = reinterpret_cast<T*>(data);
  bool inverted = false;
  int64_t done = 0;
  if (rows.stride == 1 && rows.row_stride == rows.columns && rows.columns * sizeof(T) <= sizeof(Vec))
    done = by_vectors<T, rich>(reinterpret_cast<const T*>(rows.data), out, rows.count, rows.columns, plan, inverted);
  if (done < rows.count) (plan.width == 4 ? by_rows<T, rich, 4> : by_rows<T, rich, 6>)(rows, done, plan, out, inverted);
  return inverted;
}

bool convert(const BoxRows& rows, const BoxPlan& plan, char* out) {
  if (rows.doubles) return (plan.rich ? run<double, true> : run<double, false>)(rows, plan, out);
  return (plan.rich ? run<float, true> : run<float, false>)(rows, plan, out);
}

}  // namespace

ConvertLoop convert_loop(isa::FASTCORE_ISA) { return convert; }

}  // namespace fastcore
