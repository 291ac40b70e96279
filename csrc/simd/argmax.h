// The argmax over the channels of a tile.
#pragma once

#include "block.h"

namespace fastcore {
namespace {

// As torch.argmax: the first of equals, and the first NaN before any number.
FASTCORE_INLINE void argmax(const Block& values, int n, float* classes) {
  alignas(64) float top[kTile];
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
    }
  }
}

}  // namespace
}  // namespace fastcore
