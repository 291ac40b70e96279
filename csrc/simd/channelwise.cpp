// One row of a depthwise convolution, a pooling or a resampling, with a channel in each lane.
#include "../channelwise/loops.h"
#include "lanes.h"
#include "norm_activations.h"
#include "transpose.h"

namespace fastcore::channelwise {
namespace {

FASTCORE_INLINE Vec at(const float* vectors, int64_t i) { return load<Vec>(vectors + i * kLanes); }
FASTCORE_INLINE void put(float* vectors, int64_t i, Vec v) { store(vectors + i * kLanes, v); }

// The last vector overlaps the one before it.
void from_planar(const float* planar, int64_t pitch, int channels, int64_t voxels, float* vectors) {
  if (voxels < kLanes) {
    for (int64_t i = 0; i < voxels; ++i)
      for (int c = 0; c < kLanes; ++c) vectors[i * kLanes + c] = c < channels ? planar[c * pitch + i] : 0;
    return;
  }
  for (int64_t next = 0; next < voxels; next += kLanes) {
    const int64_t i = next + kLanes <= voxels ? next : voxels - kLanes;
    for (int c = 0; c < kLanes; c += 4) {
      Vec v[4];
      for (int k = 0; k < 4; ++k) v[k] = c + k < channels ? load<Vec>(planar + (c + k) * pitch + i) : Vec{};
      transpose_quads(v);
      for (int k = 0; k < 4; ++k) store_quads(vectors + (i + k) * kLanes + c, 4 * kLanes, v[k]);
    }
  }
}

// Four channels at a time, since all of them may fall into one set of the cache. It moves indices too, bit for bit.
void to_planar(const float* vectors, int64_t voxels, int channels, float* planar, int64_t pitch) {
  if (voxels < kLanes) {
    for (int c = 0; c < channels; ++c)
      for (int64_t i = 0; i < voxels; ++i) store(planar + c * pitch + i, load<int32_t>(vectors + i * kLanes + c));
    return;
  }
  for (int c = 0; c < channels; c += 4) {
    for (int64_t next = 0; next < voxels; next += kLanes) {
      const int64_t i = next + kLanes <= voxels ? next : voxels - kLanes;
      Vec v[4];
      for (int k = 0; k < 4; ++k) v[k] = load_quads(vectors + (i + k) * kLanes + c, 4 * kLanes);
      transpose_quads(v);
      for (int k = 0; k < 4; ++k)
        if (c + k < channels) store(planar + (c + k) * pitch + i, v[k]);
    }
  }
}

void to_lanes(const float* image, Pitches pitch, int channels, int64_t voxels, float* vectors) {
  if (pitch.voxel == 1) return from_planar(image, pitch.channel, channels, voxels, vectors);
  for (int64_t i = 0; i < voxels; ++i) put(vectors, i, PartVector{channels}.read(image + i * pitch.voxel));
}

void from_lanes(const float* vectors, int64_t voxels, int channels, float* image, Pitches pitch) {
  if (pitch.voxel == 1) return to_planar(vectors, voxels, channels, image, pitch.channel);
  for (int64_t i = 0; i < voxels; ++i, image += pitch.voxel)
    channels == kLanes ? store(image, at(vectors, i)) : store_first(image, at(vectors, i), channels);
}

// `in_register` keeps the compiler from calling the C library for each short row.
void pad_rows(float* vectors, int64_t rows, int64_t before, int64_t width, int64_t after) {
  for (int64_t from = rows * width, to = rows * (before + width + after); from > 0;) {
    for (int64_t i = 0; i < after; ++i) put(vectors, --to, in_register(Vec{}));
    for (int64_t i = 0; i < width; ++i) put(vectors, --to, in_register(at(vectors, --from)));
    for (int64_t i = 0; i < before; ++i) put(vectors, --to, in_register(Vec{}));
  }
}

// Calls body(output, tap, input) for each product of `kOutputs` neighbours, and loads each input once.
template <int kTaps, int kStride, int kOutputs, class F>
FASTCORE_INLINE void for_each_product(const float* inputs, F body) {
#pragma GCC unroll 32
  for (int j = 0; j < (kOutputs - 1) * kStride + kTaps; ++j) {
    const Vec input = in_register(at(inputs, j));
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i)
      if (const int t = j - i * kStride; t >= 0 && t < kTaps) body(i, t, input);
  }
}

template <int kTaps, int kStride>
struct Convolve {
  template <int kOutputs>
  static FASTCORE_INLINE void block(const Row& row, const Phase& phase, const float* weights, Vec bias, int64_t first) {
    Vec sums[kOutputs] = {};
    for (const Source* source = row.sources; source != row.sources + row.count; ++source) {
      Vec taps[kTaps];
#pragma GCC unroll 8
      for (int t = 0; t < kTaps; ++t) taps[t] = at(weights, source->tap + phase.first_tap + t * phase.tap_step);
      for_each_product<kTaps, kStride, kOutputs>(source->row + (phase.start + first * kStride) * kLanes,
                                                 [&](int i, int t, Vec input) { sums[i] += input * taps[t]; });
    }
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i) put(row.output, phase.first + (first + i) * phase.step, sums[i] + bias);
  }

  static void run(Row row, Phase phase, const float* weights, const float* bias) {
    int64_t i = 0;
    for (; i + 4 < phase.count; i += 8) block<8>(row, phase, weights, at(bias, 0), i);
    if (i < phase.count) block<4>(row, phase, weights, at(bias, 0), i);
  }
};

// It stops at the row's end, since a zero past it times an infinite input would be NaN.
template <int kTaps, int kStride>
struct WeightGradient {
  static constexpr int kSets = kTaps <= 4 ? 2 : 1;  // of sums, so that enough additions are independent

  template <int kOutputs>
  static FASTCORE_INLINE void block(const float* inputs, const float* upstream, Vec (&sums)[kSets][kTaps]) {
    Vec factors[kOutputs];
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i) factors[i] = at(upstream, i);
    for_each_product<kTaps, kStride, kOutputs>(
        inputs, [&](int i, int t, Vec input) { sums[i % kSets][t] += input * factors[i]; });
  }

  static void run(Row row, Phase phase, float* totals) {
    for (const Source* source = row.sources; source != row.sources + row.count; ++source) {
      const float* inputs = source->row + phase.start * kLanes;
      Vec sums[kSets][kTaps] = {};
      int64_t i = 0;
      for (; i + 4 <= phase.count; i += 4) block<4>(inputs + i * kStride * kLanes, row.output + i * kLanes, sums);
      for (; i < phase.count; ++i) block<1>(inputs + i * kStride * kLanes, row.output + i * kLanes, sums);
#pragma GCC unroll 8
      for (int t = 0; t < kTaps; ++t)
        put(totals, source->tap + t,
            at(totals, source->tap + t) + (kSets > 1 ? sums[0][t] + sums[kSets - 1][t] : sums[0][t]));
    }
  }
};

template <template <int, int> class Loop, int kTaps = kMostTaps, class... Rest>
void by_shape(const Row& row, const Phase& phase, Rest... rest) {
  if (phase.taps == kTaps) return (phase.stride == 1 ? Loop<kTaps, 1>::run : Loop<kTaps, 2>::run)(row, phase, rest...);
  if constexpr (kTaps > 1) by_shape<Loop, kTaps - 1>(row, phase, rest...);
}

void convolve(const Row& row, const Phase& phase, const float* weights, const float* bias) {
  if (phase.taps) return by_shape<Convolve>(row, phase, weights, bias);
  for (int64_t i = 0; i < phase.count; ++i) put(row.output, phase.first + i * phase.step, at(bias, 0));
}

void normalize(const FoldedNorm& norm, int64_t channel, float* vectors, int64_t voxels) {
  with_kind(norm.activation, [=](auto kind) {
    const Vec scale = load<Vec>(norm.scale + channel), shift = load<Vec>(norm.shift + channel);
    const Activation<kind.value> activation{load<Vec>(norm.slope + channel), norm.activation};
    for (int64_t i = 0; i < voxels; ++i) put(vectors, i, activation.activate(at(vectors, i) * scale + shift));
  });
}

void add_weight_gradient(const Row& row, const Phase& phase, float* sums) {
  by_shape<WeightGradient>(row, phase, sums);
}

void resample(const Row& shared_row, const Columns& shared_columns, float* mixed) {
  const Row row = shared_row;  // copies, which the stores cannot alias
  const Columns columns = shared_columns;
  if (!row.count) return void(__builtin_memset(row.output, 0, columns.outputs * sizeof(Vec)));
  for (int64_t k = 0; k < row.count; ++k) {
    const Source source = row.sources[k];
    for (int64_t i = 0; i < columns.inputs; ++i)
      put(mixed, i, k ? at(source.row, i) * source.factor + at(mixed, i) : at(source.row, i) * source.factor);
  }
  const Entry* entry = columns.entries;
  for (int64_t i = 0; i < columns.outputs; ++i) {
    const Entry* const end = columns.entries + columns.starts[i + 1];
    Vec sum = splat(entry == end ? 0.f : -0.f);  // adding to -0 keeps the sign of a zero
    for (; entry != end; ++entry) sum += at(mixed, entry->index) * entry->factor;
    put(row.output, i, sum);
  }
}

// As in torch, the first of equal values wins, and the last NaN.
template <bool kIndexed>
void maximum_of(Row row, Columns columns, float* indices) {
  for (int64_t k = 0; k < row.count; ++k) {
    const Source source = row.sources[k];
    const Entry* entry = columns.entries;
    for (int64_t i = 0; i < columns.outputs; ++i) {
      Vec best = k ? at(row.output, i) : splat(-__builtin_inff());
      Ints index = kIndexed && k ? (Ints)at(indices, i) : Ints{} + (source.first + entry->index);
      for (const Entry* const end = columns.entries + columns.starts[i + 1]; entry != end; ++entry) {
        const Vec value = at(source.row, entry->index);
        const Ints wins = (value > best) | (value != value);
        best = wins < 0 ? value : best;
        index = wins < 0 ? Ints{} + (source.first + entry->index) : index;
      }
      put(row.output, i, best);
      if (kIndexed) put(indices, i, (Vec)index);
    }
  }
}

void maximum(const Row& row, const Columns& columns, float* indices) {
  (indices ? maximum_of<true> : maximum_of<false>)(row, columns, indices);
}

}  // namespace

Loops channelwise_loops(isa::FASTCORE_ISA) {
  return {kLanes, to_lanes, from_lanes, pad_rows, convolve, normalize, add_weight_gradient, resample, maximum};
}

}  // namespace fastcore::channelwise
