// Transposes a block of floats. It passes through the cache, so that memory is read and written in whole runs.
#include "../transposition.h"

#include "panels.h"

namespace fastcore::transposition {
namespace {

constexpr int kPitch = kSide + kLanes;

void copy(const Block& block) {
  alignas(64) float staged[kSide * kPitch];
  for (int64_t top = 0; top < block.rows; top += kSide)
    for (int64_t left = 0; left < block.columns; left += kSide) {
      const int64_t rows = least(kSide, block.rows - top), columns = least(kSide, block.columns - left);
      const float* const from = block.from + top * block.from_pitch + left;
      pack({staged, kPitch}, from, Every{1}, columns, Every{block.from_pitch}, rows);
      for (int64_t column = 0; column < columns; ++column) {
        float* const to = block.to + (left + column) * block.to_pitch + top;
        along_row(rows, [&](int64_t i, auto vector) { vector.write(to + i, load<Vec>(staged + column * kPitch + i)); });
      }
    }
}

}  // namespace

Loop loop(isa::FASTCORE_ISA) { return copy; }

}  // namespace fastcore::transposition
