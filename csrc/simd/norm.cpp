// The loops of a norm and its activation, for contiguous and channels-last tensors.
//
// Both layouts are walked in strips: up to 64 vectors in which each lane stays in one channel. Sums are fp32 within a
// strip, and fp64 across strips.
#include "../norm.h"

#include "smooth.h"
#include "tile.h"

namespace fastcore {
namespace {

constexpr int kStripLength = 64;
constexpr int kStreams = 8;  // how many distant rows the first cache and its prefetcher can follow

struct Strip {
  int64_t start, step;  // in elements
  int length;           // in vectors
  int lanes;            // how many of a vector's lanes are in use
  int64_t channel;      // of the first lane
  int64_t first, input_step, shortcut_step;

  FASTCORE_INLINE int64_t in_input(int64_t vector) const { return (first + vector) * input_step + channel; }
  FASTCORE_INLINE int64_t in_shortcut(int64_t vector) const { return (first + vector) * shortcut_step + channel; }
};

// Reads and writes the vectors of a strip. Lanes that are not in use read as zero.
template <class Codec, bool kFull>
struct Access {
  static constexpr int64_t kSize = sizeof(typename Codec::Item);

  static FASTCORE_INLINE Vec read(const char* data, int64_t at, int lanes) {
    if (kFull) return Codec::read(data + at * kSize);
    char padded[kLanes * kSize] = {};
    __builtin_memcpy(padded, data + at * kSize, lanes * kSize);
    return Codec::read(padded);
  }

  static FASTCORE_INLINE void write(char* data, int64_t at, int lanes, Vec v) {
    if (kFull) return Codec::write(data + at * kSize, v);
    char padded[kLanes * kSize];
    Codec::write(padded, v);
    __builtin_memcpy(data + at * kSize, padded, lanes * kSize);
  }
};

FASTCORE_INLINE int at_most(int64_t count, int limit) { return count < limit ? count : limit; }

// Where a chunk has only some of the channels, its voxels are far apart, and a strip takes `kDistantLength` of them.
template <class Codec, int kDistantLength = kStripLength, class F>
FASTCORE_INLINE void for_each_strip(const NormChunk& chunk, F body) {
  const int64_t voxels = chunk.voxels, channels = chunk.channels, vectors = channels == 1 ? voxels / kLanes : voxels;
  const int64_t step = channels == 1 ? kLanes : chunk.step, input_step = channels == 1 ? kLanes : chunk.input_step;
  const int64_t shortcut_step = channels == 1 ? kLanes : chunk.shortcut_step;
  const int64_t width = channels == 1 ? kLanes : channels, whole = width - width % kLanes;
  const int longest = step > width ? kDistantLength : kStripLength;
  const auto strip = [&](int64_t first, int length, int lanes, int64_t channel) {
    return Strip{first * step + channel, step, length, lanes, channel, first, input_step, shortcut_step};
  };
  for (int64_t first = 0; first < vectors; first += longest) {
    const int length = at_most(vectors - first, longest);
    for (int64_t channel = 0; channel < whole; channel += kLanes)
      body(strip(first, length, kLanes, channel), Access<Codec, true>{});
    if (whole < width) body(strip(first, length, int(width - whole), whole), Access<Codec, false>{});
  }
  if (channels == 1 && voxels % kLanes) body(strip(vectors, 1, int(voxels % kLanes), 0), Access<Codec, false>{});
}

// One value per lane, from an array with one per channel.
template <class Codec>
FASTCORE_INLINE Vec per_lane(const NormChunk& chunk, const Strip& strip, const void* values) {
  const char* data = static_cast<const char*>(values);
  if (chunk.channels == 1) {
    typename Codec::Item same[kLanes];
    for (int i = 0; i < kLanes; ++i) same[i] = load<typename Codec::Item>(data);
    return Codec::read(reinterpret_cast<const char*>(same));
  }
  if (strip.lanes == kLanes) return Access<Codec, true>::read(data, strip.channel, kLanes);
  return Access<Codec, false>::read(data, strip.channel, strip.lanes);
}

FASTCORE_INLINE Vec coefficient(const NormChunk& chunk, const Strip& strip, NormCoefficient which) {
  return per_lane<Single>(chunk, strip, chunk.coefficients + which * chunk.coefficient_stride);
}

// Adds each lane's sums to its channel's. The lanes of a single channel are kept apart until the end.
class Totals {
 public:
  FASTCORE_INLINE explicit Totals(const NormChunk& chunk) : chunk_(chunk) {}

  template <class F>
  FASTCORE_INLINE void add(const Strip& strip, int which, F of_lane) {
    if (chunk_.channels == 1)
      for (int i = 0; i < strip.lanes; ++i) lanes_[which][i] += of_lane(i);
    else
      for (int i = 0; i < strip.lanes; ++i) chunk_.sums[(strip.channel + i) * 3 + which] += of_lane(i);
  }

  FASTCORE_INLINE ~Totals() {
    if (chunk_.channels > 1) return;
    for (int which = 0; which < 3; ++which) {
      double total = 0;
      for (int i = 0; i < kLanes; ++i) total += lanes_[which][i];
      chunk_.sums[which] += total;
    }
  }

 private:
  const NormChunk& chunk_;
  double lanes_[3][kLanes] = {};
};

template <NormActivation kActivation>
struct Layer {
  Vec centre, scale, shift, slope;
  NormActivation activation;

  FASTCORE_INLINE Layer(const NormChunk& chunk, const Strip& strip)
      : centre(coefficient(chunk, strip, kCentre)),
        scale(coefficient(chunk, strip, kScale)),
        shift(coefficient(chunk, strip, kShift)),
        slope(coefficient(chunk, strip, kSlope)),
        activation(chunk.activation) {}

  FASTCORE_INLINE Vec norm(Vec centred) const { return centred * scale + shift; }

  FASTCORE_INLINE Activated smooth(Vec z) const {
    if (activation == NormActivation::elu) return elu(z, slope);
    if (activation == NormActivation::silu) return silu(z);
    return activation == NormActivation::gelu ? gelu(z) : gelu_by_tanh(z);
  }

  FASTCORE_INLINE Vec activate(Vec z) const {
    if constexpr (kActivation == NormActivation::smooth) return smooth(z).value;
    return gate(z, z);
  }

  // Multiplies by the activation's derivative at z. NaN passes.
  FASTCORE_INLINE Vec gate(Vec z, Vec value) const {
    if constexpr (kActivation == NormActivation::smooth) return value * smooth(z).slope;
    if (kActivation == NormActivation::relu) return unless(z <= 0.f, value);
    if (kActivation == NormActivation::leaky) return z > 0.f ? value : value * slope;
    return value;
  }
};

template <class Codec, NormActivation>
struct Moments {
  static void run(const NormChunk& chunk) {
    Totals totals(chunk);
    for_each_strip<Codec>(chunk, [&](const Strip strip, auto access) {
      // Subtracting the mean of a few of the strip's values keeps the squares small, however far it is from zero.
      const auto at = [&](int i) { return access.read(chunk.input, strip.in_input(i), strip.lanes); };
      Vec pivot{}, sum{}, squares{};
      for (int i = 0; i < 8; ++i) pivot += at(i * strip.length / 8) * 0.125f;
      for (int i = 0; i < strip.length; ++i) {
        // The pivot's reads are out of order, so the CPU does not fetch the next strip by itself.
        const int64_t ahead = strip.in_input(i + kStripLength) * sizeof(typename Codec::Item);
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(chunk.input) + ahead));
        const Vec difference = at(i) - pivot;
        sum += difference, squares += difference * difference;
      }
      const Vec origin = per_lane<Codec>(chunk, strip, chunk.origin);
      double offset[kLanes], moved[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        offset[i] = double(pivot[i]) - origin[i];
        moved[i] = sum[i] + strip.length * offset[i];
      }
      totals.add(strip, 1, [&](int i) { return moved[i]; });
      totals.add(strip, 2, [&](int i) { return squares[i] + offset[i] * (sum[i] + moved[i]); });
      for (int i = 0; i < at_most(chunk.channels, strip.lanes); ++i) chunk.sums[(strip.channel + i) * 3] = origin[i];
    });
  }
};

template <class Codec, NormActivation kActivation>
struct Normalize {
  static void run(const NormChunk& shared) {
    const NormChunk chunk = shared;  // a copy, which the stores cannot alias
    for_each_strip<Codec, kStreams>(chunk, [&](const Strip strip, auto access) {
      const Layer<kActivation> layer(chunk, strip);
      for (int64_t i = 0, at = strip.start; i < strip.length; ++i, at += strip.step) {
        Vec z = layer.norm(access.read(chunk.input, strip.in_input(i), strip.lanes) - layer.centre);
        if (chunk.shortcut && !chunk.adds_last) z += access.read(chunk.shortcut, strip.in_shortcut(i), strip.lanes);
        z = layer.activate(z);
        if (chunk.shortcut && chunk.adds_last) z += access.read(chunk.shortcut, strip.in_shortcut(i), strip.lanes);
        access.write(chunk.output, at, strip.lanes, z);
      }
    });
  }
};

template <class Codec, NormActivation kActivation>
struct GradientSums {
  static void run(const NormChunk& chunk) {
    Totals totals(chunk);
    for_each_strip<Codec>(chunk, [&](const Strip strip, auto access) {
      const Layer<kActivation> layer(chunk, strip);
      Vec sum{}, products{}, grad_slope{};
      for (int64_t i = 0, at = strip.start; i < strip.length; ++i, at += strip.step) {
        const Vec centred = access.read(chunk.input, strip.in_input(i), strip.lanes) - layer.centre;
        const Vec z = layer.norm(centred);
        const Vec grad_output = access.read(chunk.grad_output, at, strip.lanes), grad_z = layer.gate(z, grad_output);
        sum += grad_z, products += grad_z * centred;
        if (kActivation == NormActivation::leaky) grad_slope += unless(z > 0.f, grad_output * z);
      }
      totals.add(strip, 0, [&](int i) { return sum[i]; });
      totals.add(strip, 1, [&](int i) { return products[i]; });
      if (kActivation == NormActivation::leaky) totals.add(strip, 2, [&](int i) { return grad_slope[i]; });
    });
  }
};

template <class Codec, NormActivation kActivation>
struct InputGradient {
  static void run(const NormChunk& shared) {
    const NormChunk chunk = shared;  // a copy, which the stores cannot alias
    for_each_strip<Codec, kStreams>(chunk, [&](const Strip strip, auto access) {
      const Layer<kActivation> layer(chunk, strip);
      const Vec grad_scale = coefficient(chunk, strip, kGradScale), grad_shift = coefficient(chunk, strip, kGradShift);
      const Ints measured = Ints{} - !chunk.fixed_statistics;  // a mask, since an infinite input times zero is NaN
      for (int64_t i = 0, at = strip.start; i < strip.length; ++i, at += strip.step) {
        const Vec centred = access.read(chunk.input, strip.in_input(i), strip.lanes) - layer.centre;
        const Vec grad_z = layer.gate(layer.norm(centred), access.read(chunk.grad_output, at, strip.lanes));
        Vec gradient = grad_z * layer.scale + only(measured, centred * grad_scale + grad_shift);
        if (chunk.shortcut) gradient += access.read(chunk.shortcut, strip.in_shortcut(i), strip.lanes);
        access.write(chunk.output, at, strip.lanes, gradient);
      }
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
  if (chunk.activation == NormActivation::relu) return by_dtype<Loop, NormActivation::relu>(chunk);
  if (chunk.activation == NormActivation::leaky) return by_dtype<Loop, NormActivation::leaky>(chunk);
  if (chunk.activation == NormActivation::none) return by_dtype<Loop, NormActivation::none>(chunk);
  by_dtype<Loop, NormActivation::smooth>(chunk);
}

}  // namespace

NormLoops norm_loops(isa::FASTCORE_ISA) {
  return {by_dtype<Moments, NormActivation::none>, by_activation<Normalize>, by_activation<GradientSums>,
          by_activation<InputGradient>};
}

}  // namespace fastcore
