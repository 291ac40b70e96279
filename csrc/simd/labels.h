// A tile of labels as one mask per class, whether they are stored as masks or as class indices.
#pragma once

#include "block.h"

namespace fastcore {
namespace {

constexpr int32_t kNoClass = -1;

// The class that each value names, rounding toward zero; kNoClass for one that is out of range or NaN.
FASTCORE_INLINE Ints class_of(Vec value, int64_t classes) {
  const Ints valid = (value > -1.f) & (value < static_cast<float>(classes));
  return __builtin_convertvector(only(valid, value), Ints) | ~valid;
}

// The smallest and largest class in a tile of indices, which are usually close. The range is never empty.
struct Range {
  int32_t first, last;
};

FASTCORE_INLINE Range range_of(const int32_t* indices, int n) {
  Bits low = ~Bits{};  // as unsigned, kNoClass is the largest
  Ints high{};
  for (int i = 0; i < n; i += kLanes) {
    const Ints index = load<Ints>(indices + i);
    low = (Bits)index < low ? (Bits)index : low;
    high = index > high ? index : high;
  }
  uint32_t first = ~0u;
  int32_t last = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    first = low[lane] < first ? low[lane] : first, last = high[lane] > last ? high[lane] : last;
  return {first == ~0u ? 0 : static_cast<int32_t>(first), last};
}

// Writes 1 where the index is c, and 0 elsewhere.
FASTCORE_INLINE void one_class(const int32_t* indices, int32_t c, int n, float* mask) {
#pragma GCC unroll 4
  for (int i = 0; i < n; i += kLanes) store(mask + i, only(load<Ints>(indices + i) == c, splat(1.f)));
}

class Labels {
 public:
  Labels(const Slab& slab, Arena& arena) : block(slab.labels, arena), rule_(slab.rule) {}

  // Reads the values, and with an ignore_index fills `keep`. For indices, the caller then fills `indices` and
  // `present`.
  FASTCORE_INLINE void read(int64_t start, int n) {
    block.read(start, n_ = n);
    if (rule_.ignoring) find_kept();
  }

  // The mask of class c, valid until the next call.
  FASTCORE_INLINE const float* row(int64_t c) {
    if (!rule_.indices) return block.row(c);
    one_class(indices, c, n_, mask_);
    return mask_;
  }

  FASTCORE_INLINE Ahead ahead(int64_t c) const { return block.ahead(rule_.indices ? 0 : c); }

  alignas(64) int32_t indices[kTile];
  alignas(64) float keep[kTile];  // each voxel's weight under ignore_index
  Range present;
  Block block;

 private:
  void find_kept() {
    const int64_t ignored = rule_.ignore_index, count = block.count();
    for (int i = 0; i < n_; i += kLanes) {
      Vec kept{};
      if (count == 1) {
        kept = only(load<Vec>(block.row(0) + i) != static_cast<float>(ignored), splat(1.f));
      } else if (ignored >= 0 && ignored < count) {
        kept = 1.f - load<Vec>(block.row(ignored) + i);
      } else {
        for (int64_t c = 0; c < count; ++c) kept += load<Vec>(block.row(c) + i);
        kept = only(kept > 0.f, splat(1.f));
      }
      store(keep + i, kept);
    }
  }

  alignas(64) float mask_[kTile];
  const LabelRule rule_;
  int n_;
};

}  // namespace
}  // namespace fastcore
