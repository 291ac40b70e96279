// Rows of a linear zoom of float16 channels, or their argmax.
//
// Two source rows at a time are blended between their planes and widened to the output's columns. Each output row
// between them is then one product and one sum for each value. A widened row is stored as (group of columns, channel,
// column), so that the argmax reads it in order.
#include "../zoom/halves.h"
#include "tile.h"

namespace fastcore {
namespace {

constexpr int kGroup = 2 * kLanes;  // columns; two vectors hide the latency of a running maximum

FASTCORE_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

FASTCORE_INLINE void blend_planes(const uint16_t* low, const uint16_t* high, const Tap& tap, int64_t n, float* line) {
  const float low_weight = tap.weight[0], high_weight = tap.weight[1];
  uint16_t padded[2][kLanes] = {};
  if (n < kLanes) {
    for (int i = 0; i < n; ++i) padded[0][i] = low[i], padded[1][i] = high[i];
    low = padded[0], high = padded[1], n = kLanes;
  }
  for (int64_t next = 0; next < n; next += kLanes) {
    const int64_t i = least(next, n - kLanes);
    store(line + i, Half::read(reinterpret_cast<const char*>(low + i)) * low_weight +
                        Half::read(reinterpret_cast<const char*>(high + i)) * high_weight);
  }
}

// The values of `line` at a vector of ascending places.
FASTCORE_INLINE Vec take(const float* line, const int32_t* places) {
#if defined(__AVX2__)
  if (places[kLanes - 1] - places[0] < kLanes) {
    const Ints lanes = load<Ints>(places) - places[0];
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)lanes, load<Vec>(line + places[0]));
#else
    return _mm256_permutevar8x32_ps(load<Vec>(line + places[0]), (__m256i)lanes);
#endif
  }
#endif
  Vec values;
  for (int i = 0; i < kLanes; ++i) values[i] = line[places[i]];
  return values;
}

void widen_row(const HalfZoom& shared, int64_t x, int64_t row, float* line, float* wide) {
  const HalfZoom zoom = shared;  // a copy, which no store can alias
  const Tap& tap = zoom.taps[0][x];
  for (int64_t channel = 0; channel < zoom.channels; ++channel) {
    const auto source_row = [&](int side) {
      return zoom.source + ((channel * zoom.size[0] + tap.index[side]) * zoom.size[1] + row) * zoom.size[2];
    };
    blend_planes(source_row(0), source_row(1), tap, zoom.size[2], line);
    for (int64_t group = 0; group < zoom.output_size[2]; group += kGroup)
      for (int lane = 0; lane < kGroup; lane += kLanes) {
        const int64_t z = group + lane;
        store(wide + group * zoom.channels + channel * kGroup + lane,
              take(line, zoom.starts + z) * load<Vec>(zoom.weights[0] + z) +
                  take(line + 1, zoom.starts + z) * load<Vec>(zoom.weights[1] + z));
      }
  }
}

// An output row, as the two widened rows that it lies between.
struct Row {
  int64_t x, y;
  const float *low, *high;
  float low_weight, high_weight;

  template <class V>
  FASTCORE_INLINE V at(int64_t i) const {
    return load<V>(low + i) * low_weight + load<V>(high + i) * high_weight;
  }
};

FASTCORE_INLINE Vec rounded_to_half(Vec values) {
  char halves[2 * kLanes];
  Half::write(halves, values);
  return Half::read(halves);
}

void write_values(const HalfZoom& zoom, const Row row) {
  const auto [planes, rows, columns] = zoom.output_size;
  for (int64_t channel = 0; channel < zoom.channels; ++channel) {
    uint16_t* output = zoom.values + ((channel * planes + row.x) * rows + row.y) * columns;
    const float error = zoom.errors[channel];
    for (int64_t z = 0; z < columns; z += kLanes) {
      Vec values = row.at<Vec>(z / kGroup * kGroup * zoom.channels + channel * kGroup + z % kGroup);
      const Ints is_close = rounded_to_half(values - error) != rounded_to_half(values + error);
      const int count = least(kLanes, columns - z);
      if (any(is_close))
        for (int i = 0; i < count; ++i)
          if (is_close[i]) values[i] = exact_value(zoom, channel, row.x, row.y, z + i);
      uint16_t last[kLanes];
      Half::write(reinterpret_cast<char*>(count == kLanes ? output + z : last), values);
      if (count < kLanes) __builtin_memcpy(output + z, last, count * sizeof *last);
    }
  }
}

// The first largest of the channels that reach `bar`, by their exact values. `start` is the voxel's channel 0.
int16_t settle(const HalfZoom& zoom, const Row& row, int64_t z, int64_t start, float bar) {
  float best = -__builtin_inff();
  int16_t label = 0;
  for (int64_t channel = 0; channel < zoom.channels; ++channel) {
    if (row.at<float>(start + channel * kGroup) < bar) continue;
    if (const float value = exact_value(zoom, channel, row.x, row.y, z); value > best) best = value, label = channel;
  }
  return label;
}

void write_labels(const HalfZoom& zoom, const Row row) {
  const int64_t columns = zoom.output_size[2], channels = zoom.channels;
  int16_t* output = zoom.labels + (row.x * zoom.output_size[1] + row.y) * columns;
  for (int64_t group = 0; group < columns; group += kGroup) {
    const Vec lowest = splat(-__builtin_inff());
    Vec best[2] = {lowest, lowest}, second[2] = {lowest, lowest}, label[2] = {}, channel = {};
    for (int64_t at = group * channels; at < (group + kGroup) * channels; at += kGroup, channel += 1.f)
      for (int j = 0; j < 2; ++j) {
        const Vec value = row.at<Vec>(at + j * kLanes);
        label[j] = max(label[j], only(value > best[j], channel));
        second[j] = max(second[j], min(best[j], value));
        best[j] = max(best[j], value);
      }
    for (int j = 0; j < 2; ++j) {
      // Below this, a channel loses whatever the errors of both are, and however both round to float16.
      const Vec bar = best[j] - 1.01f * (abs(best[j]) * 0x1p-10f + (0x1p-24f + 2 * zoom.largest_error));
      const Ints is_close = second[j] >= bar;
      const int64_t z = group + j * kLanes;
      const int count = least(kLanes, columns - z);
      for (int i = 0; i < count; ++i) output[z + i] = label[j][i];
      if (any(is_close))
        for (int i = 0; i < count; ++i)
          if (is_close[i]) output[z + i] = settle(zoom, row, z + i, group * channels + j * kLanes + i, bar[i]);
    }
  }
}

void zoom_rows(const HalfZoom& zoom, int64_t x, int64_t first_row, int64_t end_row, float* scratch) {
  const int64_t row_size = zoom.channels * zoom.padded_columns;
  int64_t held[2] = {-1, -1};  // an even source row, and an odd one
  const auto widened = [&](int64_t row) {
    float* wide = scratch + row % 2 * row_size;
    if (held[row % 2] != row) widen_row(zoom, x, held[row % 2] = row, scratch + 2 * row_size, wide);
    return wide;
  };
  for (int64_t y = first_row; y < end_row; ++y) {
    const Tap& tap = zoom.taps[1][y];
    const Row row{x, y, widened(tap.index[0]), widened(tap.index[1]), float(tap.weight[0]), float(tap.weight[1])};
    (zoom.labels ? write_labels : write_values)(zoom, row);
  }
}

}  // namespace

HalfZoomLoop half_zoom_loop(isa::FASTCORE_ISA) { return zoom_rows; }

}  // namespace fastcore
