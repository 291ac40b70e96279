// Layer norm of short rows. Each step runs over several rows, whose chains of dependent sums then overlap.
#include "../layer_norm.h"

#include "lanes.h"

namespace fastcore::layer_norm {
namespace {

constexpr int kGroup = 8;

// Calls body(each) for each group of rows. each(step) calls step(row, its place in the group, its offset).
template <class F>
FASTCORE_INLINE void in_groups(const Rows& rows, F body) {
  for (int64_t first = 0, count = rows.count, width = rows.width; first < count; first += kGroup)
    body([&](auto step) {
      for (int k = 0; k < kGroup && first + k < count; ++k) step(first + k, k, (first + k) * width);
    });
}

template <class F>
FASTCORE_INLINE float mean_along(int64_t width, F term) {
  Vec total{};
  along_row(width, [&](int64_t i, auto vector) { total += vector.padded(term(i, vector), 0); });
  return sum_of_lanes(total)[0] / width;
}

// What rounding has left of a row's mean. It matters where the mean is far larger than the spread.
FASTCORE_INLINE float residue(const float* x, int64_t width, float mean) {
  return mean_along(width, [&](int64_t i, auto vector) { return vector.read(x + i) - mean; });
}

void forward(const Rows& given, const float* bias, float eps, float* output) {
  const Rows rows = given;
  in_groups(rows, [&](auto each) {
    float residues[kGroup];
    each([&](int64_t row, int, int64_t at) {
      rows.mean[row] = mean_along(rows.width, [&](int64_t i, auto vector) { return vector.read(rows.input + at + i); });
    });
    each([&](int64_t row, int k, int64_t at) { residues[k] = residue(rows.input + at, rows.width, rows.mean[row]); });
    each([&](int64_t row, int k, int64_t at) {
      const float variance = mean_along(rows.width, [&](int64_t i, auto vector) {
        const Vec centred = vector.read(rows.input + at + i) - rows.mean[row] - residues[k];
        return centred * centred;
      });
      rows.scale[row] = 1 / __builtin_sqrtf(variance + eps);
    });
    each([&](int64_t row, int k, int64_t at) {
      const float mean = rows.mean[row], rest = residues[k], scale = rows.scale[row];
      along_row(rows.width, [&](int64_t i, auto vector) {
        const Vec normed = (vector.read(rows.input + at + i) - mean - rest) * scale;
        vector.write(output + at + i, normed * vector.read(rows.weight + i) + vector.read(bias + i));
      });
    });
  });
}

void backward(const Rows& given, const float* upstream, float* of_input, float* sums, int64_t pitch) {
  const Rows rows = given;
  for (int64_t i = 0; i < 2 * pitch; ++i) sums[i] = 0;
  in_groups(rows, [&](auto each) {
    float residues[kGroup], means[kGroup], slopes[kGroup];
    const auto normed = [&](int64_t row, int k, int64_t at, auto vector) {
      return (vector.read(rows.input + at) - rows.mean[row] - residues[k]) * rows.scale[row];
    };
    const auto weighted = [&](int64_t at, int64_t i, auto vector) {
      return vector.read(upstream + at + i) * vector.read(rows.weight + i);
    };
    each([&](int64_t row, int k, int64_t at) {
      residues[k] = residue(rows.input + at, rows.width, rows.mean[row]);
      means[k] = mean_along(rows.width, [&](int64_t i, auto vector) { return weighted(at, i, vector); });
    });
    each([&](int64_t row, int k, int64_t at) {
      slopes[k] = mean_along(
          rows.width, [&](int64_t i, auto vector) { return weighted(at, i, vector) * normed(row, k, at + i, vector); });
    });
    along_row(rows.width, [&](int64_t i, auto vector) {
      Vec of_weight{}, of_bias{};
      each([&](int64_t row, int k, int64_t at) {
        const Vec x = normed(row, k, at + i, vector), gradient = vector.read(upstream + at + i);
        of_weight += gradient * x, of_bias += gradient;
        vector.write(of_input + at + i, (weighted(at, i, vector) - means[k] - x * slopes[k]) * rows.scale[row]);
      });
      store(sums + i, load<Vec>(sums + i) + of_weight), store(sums + pitch + i, load<Vec>(sums + pitch + i) + of_bias);
    });
  });
}

}  // namespace

Loops loops(isa::FASTCORE_ISA) { return {forward, backward}; }

}  // namespace fastcore::layer_norm
