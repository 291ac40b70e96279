// The types shared by csrc/box_convert.cpp and its SIMD loop. fastcore/_ops/box_convert/spec.py describes a plan.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

constexpr int kBoxColumns = 6;

struct BoxPlan {
  int width;
  bool has_extras;                             // it clamps, scales or checks corners
  int first[16], second[16], high_corner[16];  // padded to the widest vector
  double first_weight[kBoxColumns], second_weight[kBoxColumns];
  double low[kBoxColumns], high[kBoxColumns], divisor[kBoxColumns], factor[kBoxColumns], offset[kBoxColumns];
};

// Boxes in rows of `columns` floats or doubles. Strides are in elements.
struct BoxRows {
  const char* data;
  bool doubles;
  int64_t count, columns, row_stride, stride;
};

// Writes contiguous rows to `out`, and returns whether any box has a low corner above its high corner.
using ConvertLoop = bool (*)(const BoxRows&, const BoxPlan&, char* out);

ConvertLoop convert_loop(isa::baseline);
ConvertLoop convert_loop(isa::avx2);
ConvertLoop convert_loop(isa::avx512);

}  // namespace fastcore
