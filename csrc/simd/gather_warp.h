// Nearest and linear resampling at coordinates that differ for each voxel. The neighbours of a few rows are found once,
// and then read in each channel.
#pragma once

#include "gather_output.h"

namespace fastcore {
namespace {

// Where a vector of output voxels reads.
struct Neighbours {
  Ints offsets;  // of the nearest voxel, or of the lowest corner of eight; always safe to read
  Ints inside;   // nearest: whether that voxel is in the window. Linear: whether all corners of all lanes are
  // Linear: for each axis, of the lower and the upper corner. -0 marks one that must not be read, lest it be NaN.
  Vec weights[3][2];
};

// The window's axes are put in an order that suits the loops: one of a single voxel first, and one of stride 1 last.
struct WarpAxes {
  int order[3], size[3], stride[3];
  bool flat;    // the first axis has one voxel, so there are four corners
  bool paired;  // the last axis has its two corners side by side, so one load gets both

  explicit WarpAxes(const Plan& plan) : order{0, 1, 2} {
    const auto rank = [&](int axis) {
      return plan.window[axis] == 1 ? 0 : __builtin_llabs(plan.stride[axis]) == 1 ? 2 : 1;
    };
    for (int pass = 0; pass < 3; ++pass) {
      int &a = order[pass % 2], &b = order[pass % 2 + 1];
      if (const int was = a; rank(a) > rank(b)) a = b, b = was;
    }
    for (int i = 0; i < 3; ++i) size[i] = plan.window[order[i]], stride[i] = size[i] > 1 ? plan.stride[order[i]] : 0;
    flat = size[0] == 1, paired = rank(order[2]) == 2;
  }
};

FASTCORE_INLINE Vec clamped(Vec x, float low, float high) { return min(max(x, splat(low)), splat(high)); }
FASTCORE_INLINE Ints truncated(Vec x) { return __builtin_convertvector(x, Ints); }

// As gather::padded.
FASTCORE_INLINE Vec padded(Vec x, float size, int padding) {
  if (padding == gather::kZeros) return clamped(x, -2, size + 1);
  if (padding == gather::kReflection) {
    const Vec turns = to_floats(truncated(clamped(abs(x + 0.5f) / (2 * size), 0, 1e9f)));
    const Vec within = (x < -0.5f ? -1.f - x : x) - 2 * size * turns;
    x = min(within, 2 * size - 1 - within);
  }
  return clamped(x, 0, size - 1);
}

FASTCORE_INLINE void find_nearest(const Vec (&x)[3], const WarpAxes& axes, int padding, Neighbours& found) {
  Ints offsets{}, inside = ~Ints{};
  for (int axis = 0; axis < 3; ++axis) {
    Ints index = nearest_integer(padded(x[axis], axes.size[axis], padding));  // torch's ties go to even too
    if (padding == gather::kZeros) inside &= (index >= 0) & (index < axes.size[axis]), index &= inside;
    offsets += index * axes.stride[axis];
  }
  found.offsets = offsets, found.inside = inside;
}

FASTCORE_INLINE void find_linear(const Vec (&x)[3], const WarpAxes& axes, int padding, Neighbours& found) {
  Ints interior = axes.flat ? x[0] == 0.f : (x[0] >= 0.f) & (x[0] < axes.size[0] - 1.f), offsets{};
  for (int axis = 1; axis < 3; ++axis) interior &= (x[axis] >= 0.f) & (x[axis] < axes.size[axis] - 1.f);
  if (!any(~interior)) {
    for (int axis = 0; axis < 3; ++axis) {
      const Ints below = truncated(x[axis]);
      const Vec fraction = x[axis] - to_floats(below);
      offsets += below * axes.stride[axis];
      found.weights[axis][0] = 1.f - fraction, found.weights[axis][1] = fraction;
    }
    found.offsets = offsets, found.inside = interior;
    return;
  }
  // At an edge, the two corners move inside the window, and each takes the weight that belongs to its new place.
  for (int axis = 0; axis < 3; ++axis) {
    const Vec at = padded(x[axis], axes.size[axis], padding), whole = to_floats(truncated(at)), absent = -Vec{};
    const Vec below = whole - only(at < whole, splat(1.f)), fraction = abs(at - below);
    const Vec lower = clamped(below, 0, larger(axes.size[axis] - 2, 0)), moved = lower - below;
    offsets += truncated(lower) * axes.stride[axis];
    found.weights[axis][0] = moved == 0.f ? 1.f - fraction : moved == 1.f ? fraction : absent;
    found.weights[axis][1] = axes.size[axis] == 1 ? absent
                             : moved == 0.f       ? fraction
                             : moved == -1.f      ? 1.f - fraction
                                                  : absent;
  }
  found.offsets = offsets, found.inside = Ints{};
}

template <bool linear, int padding>
void find_neighbours(const GatherBlock& block, const WarpAxes axes, int plane, Span rows,
                     Neighbours* __restrict found) {
  const Plan& plan = block.plan;
  const Span columns = block.span[2];
  const int64_t voxels = voxels_of(plan);
  const float* along[3];
  for (int i = 0; i < 3; ++i) along[i] = steps_of(plan, block.numbers, 2, axes.order[i]) + columns.start;
  for (int row = rows.start; row < rows.start + rows.count; ++row) {
    float base[3];
    for (int i = 0; i < 3; ++i)
      base[i] =
          steps_of(plan, block.numbers, 0, axes.order[i])[plane] + steps_of(plan, block.numbers, 1, axes.order[i])[row];
    const float* shifts = reinterpret_cast<const float*>(plan.displacement);
    if (shifts) shifts += first_voxel(block, plane, row);
    for (int start = 0; start < columns.count; start += kLanes, ++found) {
      Vec x[3];
      for (int i = 0; i < 3; ++i) x[i] = base[i] + load<Vec>(along[i] + start);
      for (int i = 0; shifts && i < 3; ++i) {
        const float* from = shifts + axes.order[i] * voxels + start;
        float last[kLanes] = {};
        if (columns.count - start < kLanes) {
          for (int lane = 0; lane < columns.count - start; ++lane) last[lane] = from[lane];
          from = last;
        }
        x[i] += load<Vec>(from);
      }
      linear ? find_linear(x, axes, padding, *found) : find_nearest(x, axes, padding, *found);
    }
  }
}

// Separate loads, here and below, since a gather instruction is slower on AMD's cores and on many of Intel's.
template <class Item, int64_t step = sizeof(Item)>
FASTCORE_INLINE Ints load_integers(const char* from, const int* offsets) {
  Ints v;
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = load<Item>(from + offsets[lane] * step);
  return v;
}

template <int type>
FASTCORE_INLINE Vec load_scattered(const char* from, const int* offsets) {
  if constexpr (type == gather::kU8) return to_floats(load_integers<uint8_t>(from, offsets));
  if constexpr (type == gather::kI16) return to_floats(load_integers<int16_t>(from, offsets));
  Vec v;
  for (int lane = 0; lane < kLanes; ++lane)
    v[lane] = gather::read(reinterpret_cast<intptr_t>(from), type, offsets[lane]);
  return v;
}

constexpr bool loads_pairs(int type) { return type == gather::kF32 || type == gather::kI16 || type == gather::kU8; }

// The items at the offsets, and those just after them.
template <int type>
FASTCORE_INLINE void load_pairs(const char* from, const int* offsets, Vec& first, Vec& second) {
  if constexpr (type == gather::kF32) {
    Register<double>::type halves[2];
    for (int half = 0; half < 2; ++half)
      for (int i = 0; i < kLanes / 2; ++i)
        halves[half][i] = load<double>(from + offsets[i / 2 * 4 + 2 * half + i % 2] * int64_t{4});
    first = shuffle_quads<0, 2, 4, 6>((Vec)halves[0], (Vec)halves[1]);
    second = shuffle_quads<1, 3, 5, 7>((Vec)halves[0], (Vec)halves[1]);
  } else if constexpr (type == gather::kI16) {
    const Ints both = load_integers<int32_t, 2>(from, offsets);
    first = to_floats((Ints)((Bits)both << 16) >> 16), second = to_floats(both >> 16);
  } else {
    const Ints both = load_integers<uint16_t, 1>(from, offsets);
    first = to_floats(both & 0xff), second = to_floats(both >> 8);
  }
}

// How far, in bytes, the source voxels of a later plane lie from this plane's. The CPU cannot foresee a slanted walk.
FASTCORE_INLINE int64_t distance_ahead(const GatherBlock& block, int plane) {
  const Plan& plan = block.plan;
  const int later = smaller(plane + 3, plan.size[0] - 1);
  int64_t distance = 0;
  for (int to = 0; to < 3; ++to) {
    const float* steps = steps_of(plan, block.numbers, 0, to);
    distance += static_cast<int>(gather::clamp(steps[later] - steps[plane], -64, 64)) * plan.stride[to];
  }
  return distance * kGatherItemSize[plan.type];
}

FASTCORE_INLINE void prefetch_neighbours(intptr_t ahead, const int* offsets, int64_t item_size) {
  for (int lane = 0; lane < kLanes; lane += 4)
    __builtin_prefetch(reinterpret_cast<const char*>(ahead + offsets[lane] * item_size), 0, 2);
}

template <int type>
void read_nearest(const char* from, intptr_t ahead, const WarpAxes&, const Neighbours* found, int vectors, float* to) {
  for (int i = 0; i < vectors; ++i) {
    const int* offsets = reinterpret_cast<const int*>(&found[i]);
    prefetch_neighbours(ahead, offsets, kGatherItemSize[type]);
    store(to + i * kLanes, only(found[i].inside, load_scattered<type>(from, offsets)));
  }
}

template <bool at_edge>
FASTCORE_INLINE Vec blend(Vec lower, Vec upper, const Vec& lower_weight, const Vec& upper_weight) {
  if (at_edge) lower = unless((Ints)lower_weight >> 31, lower), upper = unless((Ints)upper_weight >> 31, upper);
  const Vec part = lower * lower_weight;
  return upper * upper_weight + part;
}

template <int type, bool paired>
void read_linear(const char* from, intptr_t ahead, const WarpAxes& axes, const Neighbours* found, int vectors,
                 float* to) {
  constexpr int64_t size = kGatherItemSize[type];
  const int64_t steps[] = {axes.stride[0] * size, axes.stride[1] * size, axes.stride[2] * size};
  const bool flat = axes.flat, backward = paired && steps[2] < 0;  // then a pair starts with its upper corner
  if (backward) from += steps[2];
  for (int i = 0; i < vectors; ++i) {
    const int* offsets = reinterpret_cast<const int*>(&found[i]);
    const auto& weights = found[i].weights;
    prefetch_neighbours(ahead, offsets, size);
    const auto voxel = [&](auto at_edge) __attribute__((always_inline)) {
      const auto line = [&](const char* start) __attribute__((always_inline)) {
        Vec first, second;
        if constexpr (paired)
          load_pairs<type>(start, offsets, first, second);
        else
          first = load_scattered<type>(start, offsets), second = load_scattered<type>(start + steps[2], offsets);
        return blend<at_edge.value>(first, second, weights[2][backward], weights[2][!backward]);
      };
      const auto square = [&](const char* start) __attribute__((always_inline)) {
        return blend<at_edge.value>(line(start), line(start + steps[1]), weights[1][0], weights[1][1]);
      };
      return blend<at_edge.value>(square(from), flat ? Vec{} : square(from + steps[0]), weights[0][0], weights[0][1]);
    };
    // Only the common dtypes are worth a second copy of the loads.
    store(to + i * kLanes, paired && found[i].inside[0] ? voxel(TypeTag<false>{}) : voxel(TypeTag<true>{}));
  }
}

void warp_block(const GatherBlock& block) {
  using namespace gather;
  constexpr int kVoxelsInL1 = 384;
  const Plan& plan = block.plan;
  const WarpAxes axes(plan);
  const bool linear = plan.mode == kLinear;
  static constexpr decltype(&find_neighbours<true, kZeros>) kFinders[2][3] = {
      {find_neighbours<false, kZeros>, find_neighbours<false, kBorder>, find_neighbours<false, kReflection>},
      {find_neighbours<true, kZeros>, find_neighbours<true, kBorder>, find_neighbours<true, kReflection>}};
  const auto read = with_type(plan.type, [&](auto tag) {
    constexpr int type = as_source(tag.value);
    return !linear ? read_nearest<type> : axes.paired ? read_linear<type, loads_pairs(type)> : read_linear<type, false>;
  });
  const MoveItems move_wide = wide_item_mover(block);
  const int n = block.span[2].count, pitch = whole_vectors(n), most_rows = larger(1, kVoxelsInL1 / pitch);
  const int64_t room = most_rows * pitch;
  const int64_t sizes[] = {room, room * static_cast<int64_t>(sizeof(Neighbours) / sizeof(Vec)),
                           output_state_size(block, pitch)};
  float* parts[3];
  if (!allocate(block, sizes, parts)) return;
  Neighbours* const found = reinterpret_cast<Neighbours*>(parts[1]);

  const int end_row = block.span[1].start + block.span[1].count;
  for (int plane = block.span[0].start; plane < block.span[0].start + block.span[0].count; ++plane)
    for (int row = block.span[1].start; row < end_row; row += most_rows) {
      const Span rows{row, smaller(most_rows, end_row - row)};
      const int64_t distance = distance_ahead(block, plane);
      kFinders[linear][plan.padding](block, axes, plane, rows, found);
      for (int channel = 0; channel < plan.channels; ++channel) {
        const intptr_t source = plan.source + channel * plan.channel_stride * kGatherItemSize[plan.type];
        const intptr_t ahead = source + distance;
        if (!move_wide) {
          read(reinterpret_cast<const char*>(source), ahead, axes, found, rows.count * pitch / kLanes, parts[0]);
          finish_rows(block, {parts[0], pitch, channel, plane, rows}, parts[2]);
          continue;
        }
        const Neighbours* next = found;
        for (int r = row; r < row + rows.count; ++r)
          for (int i = 0; i < n; i += kLanes, ++next) {
            prefetch_neighbours(ahead, reinterpret_cast<const int*>(&next->offsets), kGatherItemSize[plan.type]);
            move_wide(source, reinterpret_cast<const int*>(&next->offsets), reinterpret_cast<const int*>(&next->inside),
                      smaller(kLanes, n - i),
                      output_row(block, channel, plane, r) + i * kGatherItemSize[plan.out_type]);
          }
      }
    }
}

}  // namespace
}  // namespace fastcore
