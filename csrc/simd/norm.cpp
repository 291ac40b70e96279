// The loops of a norm and its activation, for contiguous and channels-last tensors.
//
// Both layouts are walked in strips: up to 64 vectors in which each lane stays in one channel. Sums are fp32 within a
// strip, and fp64 across strips.
#include "../norm.h"

#include "lanes.h"
#include "norm_activations.h"
#include "tile.h"

namespace fastcore {
namespace {

constexpr int kStripLength = 64;

struct Strip {
  int64_t row, rows, column, columns;
};

// Reads and writes one vector, of which only the first `lanes` may be in use. The others read as zero.
template <class Codec, bool kFull>
struct Access {
  static constexpr int64_t kSize = sizeof(typename Codec::Item);
  int64_t row, column;
  int lanes;

  FASTCORE_INLINE char* in(NormRows rows) const { return rows.data + (row * rows.pitch + column) * kSize; }
  FASTCORE_INLINE Vec used(Vec x) const { return kFull ? x : only(first_lanes(lanes), x); }

  FASTCORE_INLINE Vec read(NormRows from) const {
    if (kFull) return Codec::read(in(from));
    if (kSize == sizeof(float)) return PartVector{lanes}.read(reinterpret_cast<const float*>(in(from)));
    char padded[kLanes * kSize] = {};
    __builtin_memcpy(padded, in(from), lanes * kSize);
    return Codec::read(padded);
  }

  FASTCORE_INLINE void write(NormRows to, Vec v) const {
    if (kFull) return Codec::write(in(to), v);
    if (kSize == sizeof(float)) return PartVector{lanes}.write(reinterpret_cast<float*>(in(to)), v);
    char padded[kLanes * kSize];
    Codec::write(padded, v);
    __builtin_memcpy(in(to), padded, lanes * kSize);
  }
};

FASTCORE_INLINE int64_t at_most(int64_t count, int64_t limit) { return count < limit ? count : limit; }

template <class F>
FASTCORE_INLINE void for_each_strip(const NormChunk& chunk, F body) {
  const int64_t width = at_most(chunk.length, chunk.is_interleaved ? kLanes : kStripLength * kLanes);
  const int64_t height = chunk.rows > 1 ? kStripLength / unsigned((width + kLanes - 1) / kLanes) : 1;
  for (int64_t row = 0; row < chunk.rows; row += height)
    for (int64_t column = 0; column < chunk.length; column += width)
      body(Strip{row, at_most(chunk.rows - row, height), column, at_most(chunk.length - column, width)});
}

// A batch's rows lie too far apart for the CPU to fetch them by itself. So it fetches later rows of some tensors or, in
// a small chunk or a long row, what follows the strip.
template <class Codec, class F, class... Rows>
FASTCORE_INLINE void for_each_vector(const NormChunk& chunk, const Strip& strip, F body, Rows... fetched) {
  const int64_t end = strip.column + strip.columns;
  const bool has_many_short_rows =
      chunk.rows > 4 && chunk.rows * chunk.length > 8192 && (chunk.is_interleaved || chunk.length < 512);
  const int64_t later = has_many_short_rows ? 4 : 0, further = later ? 0 : strip.columns;
  for (int64_t row = strip.row; row < strip.row + strip.rows; ++row) {
    int64_t column = strip.column;
    for (; column + 2 * kLanes <= end; column += 2 * kLanes) {
      (__builtin_prefetch(Access<Codec, true>{row + later, column + further}.in(fetched)), ...);
      body(Access<Codec, true>{row, column}), body(Access<Codec, true>{row, column + kLanes});
    }
    if (column + kLanes <= end) body(Access<Codec, true>{row, column}), column += kLanes;
    if (column < end) body(Access<Codec, false>{row, column, int(end - column)});
  }
}

// One value per lane, from an array with one per channel.
template <class Codec>
FASTCORE_INLINE Vec per_lane(const NormChunk& chunk, const Strip& strip, const void* values) {
  if (chunk.is_interleaved)
    return Access<Codec, false>{0, strip.column, int(strip.columns)}.read(
        {static_cast<char*>(const_cast<void*>(values))});
  typename Codec::Item same[kLanes];
  for (int i = 0; i < kLanes; ++i) same[i] = load<typename Codec::Item>(values);
  return Codec::read(reinterpret_cast<const char*>(same));
}

FASTCORE_INLINE Vec coefficient(const NormChunk& chunk, const Strip& strip, NormCoefficient which) {
  return per_lane<Single>(chunk, strip, chunk.coefficients + which * chunk.coefficient_stride);
}

// A strip's sum. It has two halves, which take turns, so that no addition waits for the one before.
struct Sum {
  Vec even{}, odd{};
  FASTCORE_INLINE void operator+=(Vec x) { x += even, even = odd, odd = x; }
  FASTCORE_INLINE Vec total() const { return even + odd; }
};

// Adds each lane's sums to its channel's. The lanes of a single channel are kept apart until the end.
class Totals {
 public:
  FASTCORE_INLINE explicit Totals(const NormChunk& chunk) : chunk_(chunk) {
    for (int64_t i = 0; chunk.is_interleaved && i < 3 * chunk.length; ++i) chunk.sums[i] = 0;
  }

  template <class F>
  FASTCORE_INLINE void add(const Strip& strip, int which, F of_lane) {
    if (chunk_.is_interleaved)
      for (int i = 0; i < strip.columns; ++i) chunk_.sums[(strip.column + i) * 3 + which] += of_lane(i);
    else
      for (int i = 0; i < kLanes; ++i) lanes_[which][i] += of_lane(i);
  }

  FASTCORE_INLINE void finish() {
    for (int which = 0; !chunk_.is_interleaved && which < 3; ++which) {
#pragma GCC unroll 4
      for (int half = kLanes / 2; half > 0; half /= 2)
        for (int i = 0; i < half; ++i) lanes_[which][i] += lanes_[which][i + half];
      chunk_.sums[which] = lanes_[which][0];
    }
  }

 private:
  const NormChunk& chunk_;
  double lanes_[3][kLanes] = {};
};

template <NormActivation kActivation>
struct Layer : Activation<kActivation> {
  Vec centre, scale, shift;

  FASTCORE_INLINE Layer(const NormChunk& chunk, const Strip& strip)
      : Activation<kActivation>{coefficient(chunk, strip, kSlope), chunk.activation},
        centre(coefficient(chunk, strip, kCentre)),
        scale(coefficient(chunk, strip, kScale)),
        shift(coefficient(chunk, strip, kShift)) {}

  FASTCORE_INLINE Vec norm(Vec centred) const { return centred * scale + shift; }
};

template <class Codec, NormActivation>
struct Moments {
  static void run(const NormChunk& chunk) {
    Totals totals(chunk);
    for_each_strip(chunk, [&](const Strip strip) __attribute__((always_inline)) {
      // Subtracting the mean of a few of the strip's values keeps the squares small, however far it is from zero.
      const int lanes = at_most(strip.columns, kLanes);
      Vec pivot{};
      for (int i = 0; i < 8; ++i) {
        const int64_t row = strip.row + i * strip.rows / 8, column = strip.column + i * (strip.columns - lanes) / 8;
        pivot += Access<Codec, false>{row, column, lanes}.read(chunk.input) * 0.125f;
      }
      Sum sums, squares;
      const auto add = [&](auto at) __attribute__((always_inline)) {
        const Vec difference = at.used(at.read(chunk.input) - pivot);
        sums += difference, squares += difference * difference;
      };
      for_each_vector<Codec>(chunk, strip, add, chunk.input);
      const Vec origin = per_lane<Codec>(chunk, strip, chunk.origin), sum = sums.total(), square = squares.total();
      const Ints counts = (int(strip.columns / kLanes) - first_lanes(strip.columns % kLanes)) * int(strip.rows);
      double offset[kLanes], moved[kLanes];
      for (int i = 0; i < kLanes; ++i)
        offset[i] = double(pivot[i]) - origin[i], moved[i] = sum[i] + counts[i] * offset[i];
      totals.add(strip, 1, [&](int i) { return moved[i]; });
      totals.add(strip, 2, [&](int i) { return square[i] + offset[i] * (sum[i] + moved[i]); });
      for (int i = 0; chunk.is_interleaved && i < lanes; ++i) chunk.sums[(strip.column + i) * 3] = origin[i];
    });
    totals.finish();
    if (!chunk.is_interleaved) chunk.sums[0] = per_lane<Codec>(chunk, {}, chunk.origin)[0];
  }
};

template <class Codec, NormActivation kActivation>
struct Normalize {
  static void run(const NormChunk& shared) {
    const NormChunk chunk = shared;  // a copy, which the stores cannot alias
    for_each_strip(chunk, [&](const Strip strip) __attribute__((always_inline)) {
      const Layer<kActivation> layer(chunk, strip);
      const auto normalize = [&](auto at) __attribute__((always_inline)) {
        Vec z = layer.norm(at.read(chunk.input) - layer.centre);
        if (chunk.shortcut.data && !chunk.adds_last) z += at.read(chunk.shortcut);
        z = layer.activate(z);
        if (chunk.shortcut.data && chunk.adds_last) z += at.read(chunk.shortcut);
        at.write(chunk.output, z);
      };
      for_each_vector<Codec>(chunk, strip, normalize, chunk.input, chunk.output);
    });
  }
};

template <class Codec, NormActivation kActivation>
struct GradientSums {
  static void run(const NormChunk& shared) {
    const NormChunk chunk = shared;  // a copy, which the stores cannot alias
    constexpr bool kMayHaveGate = kActivation == NormActivation::relu || kActivation == NormActivation::leaky;
    Totals totals(chunk);
    for_each_strip(chunk, [&](const Strip strip) __attribute__((always_inline)) {
      const Layer<kActivation> layer(chunk, strip);
      Sum sums[3];
      const auto add = [&](auto at) __attribute__((always_inline)) {
        const Vec centred = at.read(chunk.input) - layer.centre;
        const Vec z = kMayHaveGate && chunk.gate.data ? at.read(chunk.gate) : layer.norm(centred);
        const Vec grad_output = at.read(chunk.grad_output), grad_z = layer.gate(z, grad_output);
        sums[0] += at.used(grad_z), sums[1] += at.used(grad_z * centred);
        if (chunk.parked.data) at.write(chunk.parked, grad_z);
        if (kActivation == NormActivation::leaky) sums[2] += at.used(unless(z > 0.f, grad_output * z));
      };
      if (kMayHaveGate && chunk.gate.data)
        for_each_vector<Codec>(chunk, strip, add, chunk.input, chunk.grad_output, chunk.gate, chunk.parked);
      else
        for_each_vector<Codec>(chunk, strip, add, chunk.input, chunk.grad_output);
#pragma GCC unroll 3
      for (int which = 0; which < (kActivation == NormActivation::leaky ? 3 : 2); ++which)
        totals.add(strip, which, [total = sums[which].total()](int i) { return total[i]; });
    });
    totals.finish();
  }
};

template <class Codec, NormActivation kActivation>
struct InputGradient {
  static void run(const NormChunk& shared) {
    const NormChunk chunk = shared;  // a copy, which the stores cannot alias
    for_each_strip(chunk, [&](const Strip strip) __attribute__((always_inline)) {
      const Layer<kActivation> layer(chunk, strip);
      const Vec grad_scale = coefficient(chunk, strip, kGradScale), grad_shift = coefficient(chunk, strip, kGradShift);
      const Ints measured = Ints{} - !chunk.fixed_statistics;  // a mask, since an infinite input times zero is NaN
      const auto differentiate = [&](auto at) __attribute__((always_inline)) {
        const Vec centred = at.read(chunk.input) - layer.centre;
        const Vec grad_z = layer.gate(layer.norm(centred), at.read(chunk.grad_output));
        const Vec gradient = grad_z * layer.scale + only(measured, centred * grad_scale + grad_shift);
        at.write(chunk.output, chunk.shortcut.data ? gradient + at.read(chunk.shortcut) : gradient);
      };
      for_each_vector<Codec>(chunk, strip, differentiate, chunk.shortcut.data ? chunk.shortcut : chunk.input,
                             chunk.output);
    });
  }
};

template <template <class, NormActivation> class Loop, NormActivation kActivation>
void by_dtype(const NormChunk& chunk) {
  if (chunk.dtype == Dtype::f32) return Loop<Single, kActivation>::run(chunk);
  if (chunk.dtype == Dtype::f16) return Loop<Half, kActivation>::run(chunk);
  Loop<Bfloat, kActivation>::run(chunk);
}

template <template <class, NormActivation> class Loop>
void by_activation(const NormChunk& chunk) {
  with_kind(chunk.activation, [&](auto kind) { by_dtype<Loop, kind.value>(chunk); });
}

void input_gradient(const NormChunk& given) {
  if (!given.parked.data) return by_activation<InputGradient>(given);
  NormChunk chunk = given;
  chunk.grad_output = chunk.parked;
  InputGradient<Single, NormActivation::none>::run(chunk);
}

}  // namespace

NormLoops norm_loops(isa::FASTCORE_ISA) {
  return {by_dtype<Moments, NormActivation::none>, by_activation<Normalize>, by_activation<GradientSums>,
          input_gradient};
}

}  // namespace fastcore
