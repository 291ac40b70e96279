// Separable resampling. Each source plane that a block needs is read once, resampled along its two axes, and kept for
// as long as output planes blend it.
#pragma once

#include "gather_output.h"

namespace fastcore {
namespace {

// The taps of one output index that are not absent.
struct Blend {
  const float** rows;
  float* weights;
  int count;

  // row_of(index) gives the floats for an index into the window.
  template <class F>
  FASTCORE_INLINE void collect(const AxisTaps& taps, int64_t at, F row_of) {
    count = 0;
    for (int64_t k = at * taps.count; k < (at + 1) * taps.count; ++k) {
      const float weight = taps.weights ? taps.weights[k] : 1.f;
      if (weight != 0) weights[count] = weight, rows[count++] = row_of(taps.indices[k]);
    }
  }

  template <int vectors>
  FASTCORE_INLINE void write_vectors(float* to, int64_t i) const {
    Vec totals[vectors];
    for (int j = 0; j < vectors; ++j) totals[j] = load<Vec>(rows[0] + i + j * kLanes) * weights[0];
    for (int k = 1; k < count; ++k)
      for (int j = 0; j < vectors; ++j) totals[j] += load<Vec>(rows[k] + i + j * kLanes) * weights[k];
    for (int j = 0; j < vectors; ++j) store(to + i + j * kLanes, totals[j]);
  }

  // n is a multiple of kLanes.
  void write(float* to, int64_t n) const {
    const Blend blend = *this;  // a copy that the stores cannot alias
    if (!count) return void(__builtin_memset(to, 0, n * sizeof(float)));
    int64_t i = 0;
    for (; i + 8 * kLanes <= n; i += 8 * kLanes) blend.write_vectors<8>(to, i);
    for (; i + 4 * kLanes <= n; i += 4 * kLanes) blend.write_vectors<4>(to, i);
    for (; i < n; i += kLanes) blend.write_vectors<1>(to, i);
  }
};

// How the values that a vector of output columns needs from one tap lie in a row, from the cheapest case to the
// dearest.
enum Spread { kConsecutive, kInOneVector, kInTwoVectors, kScattered };

// One tap of a vector of output columns: lane i reads column `first + picks[i]`.
struct ColumnTap {
  Ints picks;
  Vec weights;
  int first, spread;  // the spread is the same for all taps of a vector
};

template <int spread>
FASTCORE_INLINE Vec pick(const float* from, Ints picks) {
  if (spread == kConsecutive) return load<Vec>(from);
#if defined(__AVX2__) && !defined(__clang__)
  if (spread == kInOneVector) return __builtin_shuffle(load<Vec>(from), picks);
  if (spread == kInTwoVectors) return __builtin_shuffle(load<Vec>(from), load<Vec>(from + kLanes), picks);
#endif
  Vec v;
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = from[picks[lane]];
  return v;
}

// `source_start` is the window's index of the rows' first column.
void arrange_column_taps(const AxisTaps& taps, Span columns, int source_start, ColumnTap* table) {
  for (int start = 0; start < columns.count; start += kLanes, table += taps.count) {
    const int lanes = smaller(kLanes, columns.count - start);
    int reach = 0;
    bool consecutive = true;
    for (int k = 0; k < taps.count; ++k) {
      ColumnTap& tap = table[k] = {Ints{}, Vec{}, INT32_MAX, 0};
      for (int lane = 0; lane < lanes; ++lane) {
        const int64_t at = (columns.start + start + lane) * taps.count + k;
        tap.weights[lane] = taps.weights ? taps.weights[at] : 1.f;
        tap.picks[lane] = taps.indices[at] - source_start;
        if (tap.weights[lane] != 0) tap.first = smaller(tap.first, tap.picks[lane]);
      }
      if (tap.first == INT32_MAX) tap.first = 0;
      tap.picks = (tap.picks - tap.first) & (tap.weights != 0.f);
      for (int lane = 0, lead = -1; lane < lanes; ++lane) {
        if (tap.weights[lane] == 0) continue;
        if (lead < 0) tap.spread = lead = lane;
        consecutive &= tap.picks[lane] == lane - lead;
        reach = larger(reach, tap.picks[lane]);
      }
    }
    for (int k = 0; k < taps.count; ++k) {
      if (consecutive) table[k].first -= table[k].spread;  // which held the first lane with a weight until now
      table[k].spread = consecutive          ? kConsecutive
                        : reach < kLanes     ? kInOneVector
                        : reach < 2 * kLanes ? kInTwoVectors
                                             : kScattered;
    }
  }
}

// One vector of columns, four rows at a time, which share the loads of the taps.
template <int spread>
void resample_column_vector(const ColumnTap* taps, int count, const float* from, int64_t from_pitch, int rows,
                            float* to, int64_t pitch) {
  for (int start = 0; start < rows; start += 4) {
    int row[4];
    Vec totals[4];
    for (int j = 0; j < 4; ++j) row[j] = smaller(start + j, rows - 1), totals[j] = -Vec{};
    for (const ColumnTap* tap = taps; tap < taps + count; ++tap) {
      const Ints present = tap->weights != 0.f;
      for (int j = 0; j < 4; ++j)
        totals[j] += only(present, pick<spread>(from + row[j] * from_pitch + tap->first, tap->picks)) * tap->weights;
    }
    for (int j = 0; j < 4; ++j) store(to + row[j] * pitch, totals[j]);
  }
}

void resample_columns(const ColumnTap* table, int count, const float* from, int64_t from_pitch, int rows, float* to,
                      int64_t pitch) {
  static constexpr decltype(&resample_column_vector<0>) kLoops[] = {
      resample_column_vector<kConsecutive>, resample_column_vector<kInOneVector>, resample_column_vector<kInTwoVectors>,
      resample_column_vector<kScattered>};
  constexpr int kRowsInL1 = 16;
  for (int row = 0; row < rows; row += kRowsInL1)
    for (int64_t i = 0; i < pitch / kLanes; ++i)
      kLoops[table[i * count].spread](table + i * count, count, from + row * from_pitch, from_pitch,
                                      smaller(kRowsInL1, rows - row), to + row * pitch + i * kLanes, pitch);
}

class SeparableBlock {
 public:
  explicit SeparableBlock(const GatherBlock& block)
      : block_(block),
        plane_taps_(taps_of(block.plan, block.numbers, 1 - block.row_axis)),
        row_taps_(taps_of(block.plan, block.numbers, block.row_axis)),
        column_taps_(taps_of(block.plan, block.numbers, 2)),
        rows_(block.span[block.row_axis]),
        source_rows_(source_span(row_taps_, rows_)),
        source_columns_(source_span(column_taps_, block.span[2])),
        source_pitch_(pitch_for(block, source_columns_.count)),
        pitch_(column_taps_.indices ? whole_vectors(block.span[2].count) : source_pitch_),
        // The pass along a row costs most, so it gets the fewer rows. All blocks of a plan must agree on that.
        rows_first_(block.plan.size[block.row_axis] <= block.plan.window[block.row_axis]) {}

  void run() {
    const int64_t plane_size = rows_.count * pitch_, slots = plane_taps_.indices ? plane_taps_.count : 0;
    const int64_t most_taps = larger(plane_taps_.count, row_taps_.count);
    const int64_t sizes[] = {source_rows_.count * source_pitch_,
                             rows_first_ ? rows_.count * source_pitch_ : source_rows_.count * pitch_,
                             (slots + 1) * plane_size,
                             pitch_ / kLanes * column_taps_.count * static_cast<int64_t>(sizeof(ColumnTap) / 4),
                             output_state_size(block_, pitch_),
                             4 * most_taps,
                             2 * most_taps,
                             2 * slots};
    float* parts[8];
    if (!allocate(block_, sizes, parts)) return;
    source_ = parts[0], between_ = parts[1], table_ = reinterpret_cast<ColumnTap*>(parts[3]);
    row_blend_ = {reinterpret_cast<const float**>(parts[5]), parts[6], 0};
    Blend blend{row_blend_.rows + most_taps, parts[6] + most_taps, 0};
    float *const finished = parts[2], *const kept = finished + plane_size;
    int *const index_in = reinterpret_cast<int*>(parts[7]), *const last_use = index_in + slots;
    if (column_taps_.indices) arrange_column_taps(column_taps_, block_.span[2], source_columns_.start, table_);

    const Span planes = block_.span[1 - block_.row_axis];
    for (int channel = 0; channel < block_.plan.channels; ++channel) {
      for (int slot = 0; slot < slots; ++slot) index_in[slot] = last_use[slot] = -1;
      for (int plane = planes.start; plane < planes.start + planes.count; ++plane) {
        if (slots) {
          // Marks the kept planes that are needed again, before any is replaced.
          const auto find = [&](int index) {
            int slot = 0;
            while (slot < slots && index_in[slot] != index) ++slot;
            if (slot < slots) last_use[slot] = plane;
            return slot;
          };
          blend.collect(plane_taps_, plane, [&](int index) { return find(index), nullptr; });
          blend.collect(plane_taps_, plane, [&](int index) {
            int slot = find(index);
            if (slot == slots) {
              for (slot = 0; last_use[slot] == plane;) ++slot;
              index_in[slot] = index, last_use[slot] = plane;
              make_plane(channel, index, kept + slot * plane_size);
            }
            return kept + slot * plane_size;
          });
          blend.write(finished, plane_size);
        } else {
          make_plane(channel, plane, finished);
        }
        finish_rows(block_, {finished, pitch_, channel, plane, rows_}, parts[4]);
      }
    }
  }

 private:
  void resample_rows(const float* from, int64_t pitch, float* to) {
    for (int row = 0; row < rows_.count; ++row) {
      row_blend_.collect(row_taps_, rows_.start + row,
                         [&](int index) { return from + (index - source_rows_.start) * pitch; });
      row_blend_.write(to + row * pitch, pitch);
    }
  }

  // The window's plane number `index`, resampled to the block's rows and columns.
  void make_plane(int channel, int index, float* to) {
    const Plan& plan = block_.plan;
    const bool by_rows = row_taps_.indices, by_columns = column_taps_.indices;
    float* const source = by_rows || by_columns ? source_ : to;
    clear_margins(source, source_rows_.count, source_columns_.count, source_pitch_);
    read_plane(plan.type, source_plane(block_, channel, index, source_rows_, source_columns_), source, source_pitch_);
    for (int step = 0; step < plan.source_length; ++step)
      run_elementwise(block_.instructions[plan.program + step], block_.numbers, channel, source,
                      source_rows_.count * source_pitch_);
    const auto columns = [&](const float* from, int rows, float* into) {
      resample_columns(table_, column_taps_.count, from, source_pitch_, rows, into, pitch_);
    };
    if (by_rows && by_columns && rows_first_)
      resample_rows(source, source_pitch_, between_), columns(between_, rows_.count, to);
    else if (by_rows && by_columns)
      columns(source, source_rows_.count, between_), resample_rows(between_, pitch_, to);
    else if (by_rows)
      resample_rows(source, pitch_, to);
    else if (by_columns)
      columns(source, rows_.count, to);
  }

  const GatherBlock& block_;
  const AxisTaps plane_taps_, row_taps_, column_taps_;
  const Span rows_, source_rows_, source_columns_;
  const int64_t source_pitch_, pitch_;
  const bool rows_first_;
  float *source_ = nullptr, *between_ = nullptr;
  ColumnTap* table_ = nullptr;
  Blend row_blend_{};
};

}  // namespace
}  // namespace fastcore
