// One candidate against the boxes kept so far.
#include "../nms.h"

#include "box.h"

namespace fastcore {
namespace {

template <int D>
bool suppressed(const float* box, const float* blocks, int64_t count, float iou_threshold) {
  const auto candidate = Box<Vec, D>::broadcast(box, 1);
  const Ints label = load<int32_t>(box + 2 * D + 1) + Ints{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const float* planes = blocks + i / kNmsBlock * kNmsBlock * (2 * D + 2) + i % kNmsBlock;
    const Vec iou = Pair<Vec, D>(candidate, Box<Vec, D>::load_vector(planes, kNmsBlock)).iou();
    if (any((iou > iou_threshold) & (load<Ints>(planes + (2 * D + 1) * kNmsBlock) == label))) return true;
  }
  return false;
}

}  // namespace

NmsLoop nms_loop(isa::FASTCORE_ISA, int axes) { return axes == 2 ? suppressed<2> : suppressed<3>; }

}  // namespace fastcore
