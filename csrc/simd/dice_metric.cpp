// Counts predicted and labelled voxels over one slab, a tile at a time.
#include "../dice_metric.h"

#include "argmax.h"
#include "labels.h"

namespace fastcore {
namespace {

// Fills `indices` with the class that each value equals. With one class, that class is the value 1.
Range exact_classes(const float* values, int n, int64_t classes, int32_t* indices) {
  for (int i = 0; i < n; i += kLanes) {
    const Vec value = load<Vec>(values + i);
    const Ints index = class_of(value, classes);
    store(indices + i, classes == 1 ? value != 1.f : index | (__builtin_convertvector(index, Vec) != value));
  }
  return range_of(indices, n);
}

template <class Predicts, class... Prefetchers>
FASTCORE_INLINE void count_row(const float* labels, const float* keep, int n, Vec* totals, Predicts predicts,
                               const Prefetchers... prefetchers) {
  Vec intersection{}, labelled{};
  Ints predicted{};
#pragma GCC unroll 2
  for (int i = 0; i < n; i += kLanes) {
    (prefetchers.fetch(i), ...);
    Vec t = load<Vec>(labels + i);
    Ints hit = predicts(i);
    if (keep) t *= load<Vec>(keep + i), hit &= load<Vec>(keep + i) != 0.f;
    intersection += only(hit, t), predicted -= hit, labelled += t;
  }
  const Ints valid_lanes = first_lanes(n);
  totals[0] += only(valid_lanes, intersection), totals[1] += __builtin_convertvector(predicted & valid_lanes, Vec);
  totals[2] += only(valid_lanes, labelled);
}

void count(const Slab& slab, PredictionKind kind, Counts* counts) {
  Arena arena(slab);
  Block values(slab.values, arena);
  Labels labels(slab, arena);
  auto* totals = arena.zeros<3>(slab.classes);
  const float* keep = slab.rule.ignoring ? labels.keep : nullptr;
  alignas(64) float argmax_classes[kTile];
  alignas(64) int32_t predicted[kTile];
  for_each_tile(slab.length, arena.width, [&](int64_t start, int n) {
    values.read(start, n);
    labels.read(start, n);
    Range a{0, static_cast<int32_t>(slab.classes - 1)}, b = a;
    if (slab.rule.indices) a = exact_classes(labels.block.row(0), n, slab.classes, labels.indices);
    if (kind == PredictionKind::argmax) argmax(values, n, argmax_classes);
    if (kind == PredictionKind::argmax || kind == PredictionKind::indices)
      b = exact_classes(kind == PredictionKind::argmax ? argmax_classes : values.row(0), n, slab.classes, predicted);
    for (int64_t c = a.first < b.first ? a.first : b.first; c <= a.last || c <= b.last; ++c) {
      const float* t = labels.row(c);
      if (kind == PredictionKind::masks)
        count_row(
            t, keep, n, totals[c], [x = values.row(c)](int i) { return load<Vec>(x + i) != 0.f; }, values.ahead(c),
            labels.ahead(c));
      else if (kind == PredictionKind::threshold)
        count_row(
            t, keep, n, totals[c], [x = values.row(c)](int i) { return load<Vec>(x + i) >= 0.f; }, values.ahead(c),
            labels.ahead(c));
      else
        count_row(t, keep, n, totals[c], [&](int i) { return load<Ints>(predicted + i) == static_cast<int32_t>(c); });
    }
  });
  for (int64_t c = 0; c < slab.classes; ++c) counts[c] = {sum(totals[c][0]), sum(totals[c][1]), sum(totals[c][2])};
}

}  // namespace

CountLoop count_loop(isa::FASTCORE_ISA) { return count; }

}  // namespace fastcore
