// The argmax over the channels of a tile.
#pragma once

#include "block.h"

namespace fastcore {
namespace {

// As torch.argmax: the first of equals, and the first NaN before any number.
//
// With `marks_ties` it gives -1 wherever the softmax's argmax may differ: where an earlier class is so close that the
// two probabilities could round to one, and where they are NaN.
template <bool marks_ties = false>
FASTCORE_INLINE void argmax(const Block& values, int n, float* classes) {
  alignas(64) float top[kTile], before[marks_ties ? kTile : 1];
  for (int i = 0; marks_ties && i < n; i += kLanes) store(before + i, splat(-__builtin_inff()));
  for (int i = 0; i < n; i += kLanes)
    values.ahead(0).fetch(i), store(top + i, load<Vec>(values.row(0) + i)), store(classes + i, Vec{});
  for (int64_t c = 1; c < values.count(); ++c) {
    const float* row = values.row(c);
    const Ahead ahead = values.ahead(c);
    for (int i = 0; i < n; i += kLanes) {
      ahead.fetch(i);
      const Vec x = load<Vec>(row + i), best = load<Vec>(top + i);
      const Ints wins = ~(x <= best) & (best == best);
      store(top + i, wins ? x : best);
      store(classes + i, wins ? splat(c) : load<Vec>(classes + i));
      if constexpr (marks_ties) store(before + i, wins ? best : load<Vec>(before + i));
    }
  }
  for (int i = 0; marks_ties && i < n; i += kLanes) {
    const Vec best = load<Vec>(top + i);
    const Ints is_clear = (best - load<Vec>(before + i) > 1e-5f) & (best < __builtin_inff());
    store(classes + i, is_clear ? load<Vec>(classes + i) : splat(-1));
  }
}

}  // namespace
}  // namespace fastcore
