// Box conversion. A vector holds as many whole boxes as fit, and two permutes fetch each output's two inputs.
#include "../box_convert.h"

#include "vec.h"

namespace fastcore {
namespace {

// Lane i of the result is the 32 bits in lane from[i].
template <class V>
FASTCORE_INLINE V permute(V values, Ints from) {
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

// A plan, repeated across the lanes of a vector.
template <class T, bool has_extras>
class Converter {
  using V = typename Register<T>::type;
  static constexpr int kWords = sizeof(T) / 4, kCount = kLanes / kWords;

 public:
  FASTCORE_INLINE Converter(const BoxPlan& plan, int columns) : columns_(columns), rows_(kCount / columns) {
    // Finds each 32-bit word's column with vector operations. A scalar loop would take as long as converting 100 boxes.
    Ints word;
    for (int w = 0; w < kLanes; ++w) word[w] = w;
    const Ints lane = word / kWords, place = lane - (lane * (256 / columns + 1) >> 8) * columns;
    const Ints planned = (place < plan.width) & (lane < rows_ * columns), column = planned & place;
    const auto source = [&](const int* of) {
      const Ints from = permute(load<Ints>(of), column);
      return word + (planned & (from >= 0) & (from - place)) * kWords;
    };
    const auto numbers = [&](const double* of, T otherwise) {
      V table{};
      for (int c = 0; c < kCount && c < kBoxColumns; ++c) table[c] = of[c];
      return (V)(planned ? permute((Ints)table, column * kWords + word % kWords) : (Ints)(otherwise - V{}));
    };
    first_ = source(plan.first), second_ = source(plan.second);
    has_second_ = planned & (permute(load<Ints>(plan.second), column) >= 0);
    // Adding -0.0 changes no number, not even -0.0.
    first_weight_ = numbers(plan.first_weight, 1);
    second_weight_ = (V)(has_second_ ? (Ints)numbers(plan.second_weight, 0) : (Ints)-V{});
    if (!has_extras) return;
    high_corner_ = source(plan.high_corner);
    low_ = numbers(plan.low, -__builtin_inf()), high_ = numbers(plan.high, __builtin_inf());
    divisor_ = numbers(plan.divisor, 1), factor_ = numbers(plan.factor, 1), offset_ = numbers(plan.offset, -0.0);
  }

  // Converts the dense rows that can be loaded and stored as whole vectors, and returns how many that is.
  FASTCORE_INLINE int64_t run(const T* in, T* out, int64_t count, bool& inverted) const {
    Ints inverted_lanes{};
    int64_t row = 0;
    // Lanes past the last whole row are written again by the next step.
    for (; row * columns_ + kCount <= count * columns_; row += rows_) {
      V x = load<V>(in + row * columns_);
      if (has_extras) inverted_lanes |= (Ints)(permute(x, high_corner_) < x), x = clamp(x, low_, high_);
      const V y = first_weight_ * permute(x, first_) + second_weight_ * (V)((Ints)permute(x, second_) & has_second_);
      store(out + row * columns_, has_extras ? y / divisor_ * factor_ + offset_ : y);
    }
    inverted |= any(inverted_lanes);
    return row;
  }

 private:
  const int columns_, rows_;
  Ints first_, second_, has_second_, high_corner_{};
  V first_weight_, second_weight_, low_{}, high_{}, divisor_{}, factor_{}, offset_{};
};

// Copies strided rows into dense ones. Constant counts and strides let the compiler use shuffles.
template <int fixed, class T>
void pack(const T* in, const BoxRows& rows, int64_t count, T* __restrict to) {
  const int64_t columns = fixed ? fixed : rows.columns;
  const auto copy = [=](int64_t row_stride, int64_t stride) __attribute__((always_inline)) {
    for (int64_t row = 0; row < count; ++row)
      for (int c = 0; c < columns; ++c) to[row * columns + c] = in[row * row_stride + c * stride];
  };
  rows.row_stride == 1 ? copy(1, rows.stride)
  : rows.stride == 1   ? copy(rows.row_stride, 1)
                       : copy(rows.row_stride, rows.stride);
}

// Returns how many rows it has done.
template <class T, bool has_extras>
int64_t convert_vectors(const BoxRows& rows, const BoxPlan& plan, T* out, bool& inverted) {
  const Converter<T, has_extras> converter(plan, rows.columns);
  const T* in = reinterpret_cast<const T*>(rows.data);
  if (rows.stride == 1 && rows.row_stride == rows.columns) return converter.run(in, out, rows.count, inverted);
  constexpr int64_t kRows = 128;
  alignas(64) T dense[kRows * sizeof(Vec) / sizeof(T)];
  for (int64_t done = 0;;) {
    const int64_t count = rows.count - done < kRows ? rows.count - done : kRows;
    (rows.columns == 4   ? pack<4, T>
     : rows.columns == 6 ? pack<6, T>
                         : pack<0, T>)(in + done * rows.row_stride, rows, count, dense);
    done += converter.run(dense, out + done * rows.columns, count, inverted);
    if (count < kRows) return done;
  }
}

template <class T, bool has_extras, int width>
void convert_rows(const BoxRows& rows, int64_t start, const BoxPlan& plan, T* __restrict out, bool& inverted) {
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
      if (has_extras)
        inverted |= in[plan.high_corner[c] * rows.stride] < x[c], x[c] = clamp<T>(x[c], plan.low[c], plan.high[c]);
    }
    for (int c = 0; c < width; ++c) {
      const T y = first_weight[c] * x[first[c]] + second_weight[c] * x[second[c]];
      to[c] = has_extras ? y / T(plan.divisor[c]) * T(plan.factor[c]) + T(plan.offset[c]) : y;
    }
    for (int64_t c = width; c < rows.columns; ++c) to[c] = in[c * rows.stride];
  }
}

template <class T, bool has_extras>
bool run(const BoxRows& rows, const BoxPlan& plan, char* data) {
  T* out = reinterpret_cast<T*>(data);
  bool inverted = false;
  const bool fits = rows.columns * sizeof(T) <= sizeof(Vec) && rows.count * rows.columns * sizeof(T) >= sizeof(Vec);
  const int64_t done = fits ? convert_vectors<T, has_extras>(rows, plan, out, inverted) : 0;
  if (done < rows.count)
    (plan.width == 4 ? convert_rows<T, has_extras, 4> : convert_rows<T, has_extras, 6>)(rows, done, plan, out,
                                                                                        inverted);
  return inverted;
}

bool convert(const BoxRows& rows, const BoxPlan& plan, char* out) {
  if (rows.doubles) return (plan.has_extras ? run<double, true> : run<double, false>)(rows, plan, out);
  return (plan.has_extras ? run<float, true> : run<float, false>)(rows, plan, out);
}

}  // namespace

ConvertLoop convert_loop(isa::FASTCORE_ISA) { return convert; }

}  // namespace fastcore
