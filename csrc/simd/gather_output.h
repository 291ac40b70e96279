// What becomes of a gather's finished rows: they are stored, measured, or compared with the channels before them.
#pragma once

#include "gather_program.h"

namespace fastcore {
namespace {

template <int type>
void store_typed_rows(const GatherBlock& block, const OutputRows& part) {
  constexpr int64_t size = kGatherItemSize[type];
  const int n = block.span[2].count;
  const int64_t step = (first_voxel(block, 0, 1) - first_voxel(block, 0, 0)) * size;
  intptr_t out =
      block.plan.out + (part.channel * voxels_of(block.plan) + first_voxel(block, part.plane, part.rows.start)) * size;
  const float* __restrict from = part.values;
  for (int row = 0; row < part.rows.count; ++row, out += step, from += part.pitch) {
    if (step != n * size) prefetch(out + 4 * step, n * size);
    if (type > gather::kBf16 || n < kLanes) {
      for (int i = 0; i < n; ++i) gather::write(out, type, i, from[i]);
      continue;
    }
    cover(n, [&](int i) {
      char* const to = reinterpret_cast<char*>(out) + i * size;
      const Vec v = load<Vec>(from + i);
      type == gather::kF32 ? Single::write(to, v) : type == gather::kF16 ? Half::write(to, v) : Bfloat::write(to, v);
    });
  }
}

void store_rows(const GatherBlock& block, const OutputRows& part) {
  with_type(block.plan.out_type, [&](auto tag) { store_typed_rows<tag.value>(block, part); });
}

// Sets what lies beyond the end of each row, so that the rows can be read as one run.
FASTCORE_INLINE void fill_margins(const OutputRows& part, int n, float fill) {
  for (int i = n / kLanes * kLanes; i < part.pitch; i += kLanes) {
    const Ints kept = first_lanes(n - i);
    for (int row = 0; row < part.rows.count; ++row) {
      float* const at = part.values + row * part.pitch + i;
      store(at, kept ? load<Vec>(at) : splat(fill));
    }
  }
}

FASTCORE_INLINE Register<double>::type half_as_doubles(Vec v, int half) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#else
  Register<double>::type wide;
  for (int lane = 0; lane < kLanes / 2; ++lane) wide[lane] = v[half * kLanes / 2 + lane];
  return wide;
#endif
}

// Sums in float64 the deviations from one of the values. That value also stands in for those that do not count, since
// it changes no sum and no extreme.
template <bool nonzero>
void measure_rows(const GatherBlock& block, const OutputRows& part) {
  using Doubles = Register<double>::type;
  const int64_t length = part.rows.count * part.pitch;
  int64_t start = 0;
  float pivot = part.values[0];
  fill_margins(part, block.span[2].count, nonzero ? 0 : pivot);
  if (nonzero) {
    while (start < length && !any(load<Vec>(part.values + start) != 0.f)) start += kLanes;
    if (start == length) return;
    for (int64_t i = start; (pivot = part.values[i]) == 0;) ++i;
  }
  const double shift = pivot - pivot == 0 ? pivot : 0;
  Vec low = splat(pivot), high = low;
  Ints counted{}, nan{};
  Doubles sums[2] = {}, squares[2] = {};
  for (int64_t i = start; i < length; i += kLanes) {
    Vec v = load<Vec>(part.values + i);
    if (nonzero) counted -= v != 0.f, v = v != 0.f ? v : splat(pivot);
    low = min(v, low), high = max(v, high), nan |= v != v;
    for (int half = 0; half < 2; ++half) {
      const Doubles deviation = half_as_doubles(v, half) - shift;
      sums[half] += deviation, squares[half] += deviation * deviation;
    }
  }
  Moments found{nonzero ? 0. : 1. * part.rows.count * block.span[2].count, pivot, pivot, 0, 0};
  for (int lane = 0; lane < kLanes; ++lane) {
    found.count += counted[lane];
    found.low = low[lane] < found.low ? low[lane] : found.low;
    found.high = high[lane] > found.high ? high[lane] : found.high;
    found.sum += sums[lane % 2][lane / 2], found.squares += squares[lane % 2][lane / 2];
  }
  if (any(nan)) found.low = found.high = __builtin_nan("");
  found.squares -= found.sum * found.sum / found.count;
  found.sum += shift * found.count;
  merge(block.moments[part.channel], found);
}

void bound_rows(const GatherBlock& block, const OutputRows& part) {
  VoxelBox& box = *block.box;
  const Span columns = block.span[2];
  fill_margins(part, columns.count, 0);
  for (int row = 0; row < part.rows.count; ++row) {
    const float* values = part.values + row * part.pitch;
    int first = 0, last = whole_vectors(columns.count) - kLanes;
    while (first <= last && !any(load<Vec>(values + first) > 0.f)) first += kLanes;
    if (first > last) continue;
    while (!any(load<Vec>(values + last) > 0.f)) last -= kLanes;
    extend(box, block.row_axis, part.rows.start + row, part.rows.start + row + 1);
    extend(box, 1 - block.row_axis, part.plane, part.plane + 1);
    last += kLanes - 1;
    if (columns.start + first >= box.start[2] && columns.start + last < box.stop[2]) continue;
    while (!(values[first] > 0)) ++first;
    while (!(values[last] > 0)) --last;
    extend(box, 2, columns.start + first, columns.start + last + 1);
  }
}

// The floats that finish_rows needs for a block: for labels, each voxel's highest value so far and its channel.
FASTCORE_INLINE int64_t output_state_size(const GatherBlock& block, int64_t pitch) {
  return block.goal == GatherGoal::labels ? 2 * pitch * block.span[0].count * block.span[1].count : 0;
}

void choose_labels(const GatherBlock& block, const OutputRows& part, float* state) {
  const Span planes = block.span[1 - block.row_axis], rows = block.span[block.row_axis];
  float* best = state + (int64_t{part.plane - planes.start} * rows.count + part.rows.start - rows.start) * part.pitch;
  float* labels = best + output_state_size(block, part.pitch) / 2;
  const int64_t length = part.rows.count * part.pitch;
  const Vec channel = splat(part.channel);
  for (int64_t i = 0; part.channel == 0 && i < length; i += kLanes)
    store(best + i, load<Vec>(part.values + i)), store(labels + i, Vec{});
  for (int64_t i = 0; part.channel > 0 && i < length; i += kLanes) {
    const Vec v = load<Vec>(part.values + i), before = load<Vec>(best + i);
    const Ints wins = ~(v <= before) & (before == before);  // the first NaN wins, as in torch.argmax
    store(best + i, wins ? v : before), store(labels + i, wins ? channel : load<Vec>(labels + i));
  }
  if (part.channel == block.plan.channels - 1) store_rows(block, {labels, part.pitch, 0, part.plane, part.rows});
}

// Takes rows as they were read. Each voxel's channels must come in order.
void finish_rows(const GatherBlock& block, const OutputRows& part, float* state) {
  run_program(block, part);
  switch (block.goal) {
    case GatherGoal::store:
      return store_rows(block, part);
    case GatherGoal::statistics:
      return measure_rows<false>(block, part);
    case GatherGoal::nonzero_statistics:
      return measure_rows<true>(block, part);
    case GatherGoal::bounding_box:
      return bound_rows(block, part);
    case GatherGoal::labels:
      return choose_labels(block, part, state);
  }
}

// Converts n items of a float64, int32 or int64 source without going through float32.
using MoveItems = void (*)(intptr_t source, const int* offsets, const int* inside, int n, intptr_t out);

template <int type, int out_type>
void move_items(intptr_t source, const int* offsets, const int* inside, int n, intptr_t out) {
  for (int i = 0; i < n; ++i) gather::move(source, type, offsets[i], inside[i], out, out_type, i);
}

// Null unless the block needs one.
MoveItems wide_item_mover(const GatherBlock& block) {
  using namespace gather;
  const Plan& plan = block.plan;
  if (block.goal != GatherGoal::store || !moves_wide_items(plan)) return nullptr;
  return with_type(plan.out_type, [&](auto tag) -> MoveItems {
    constexpr int to = tag.value > kBf16 ? tag.value : kF64;
    return plan.type == kF64 ? move_items<kF64, to> : plan.type == kI32 ? move_items<kI32, to> : move_items<kI64, to>;
  });
}

FASTCORE_INLINE intptr_t output_row(const GatherBlock& block, int channel, int plane, int row) {
  const Plan& plan = block.plan;
  return plan.out + (channel * voxels_of(plan) + first_voxel(block, plane, row)) * kGatherItemSize[plan.out_type];
}

}  // namespace
}  // namespace fastcore
