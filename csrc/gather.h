// What the gather's driver and its vector loops share.
#pragma once

#include "../kernels/_gather.h"
#include "dtype.h"
#include "isa.h"

namespace fastcore {

// Some rows of one plane of one sample, in all channels.
struct GatherRows {
  const gather::Plan& plan;
  const float* numbers;  // the sample's own
  gather::Shape shape;
  char* out;  // the sample's first element
  Dtype dtype;
  int plane, first_row, end_row;
};

using GatherLoop = void (*)(const GatherRows&);

GatherLoop gather_loop(isa::baseline);
GatherLoop gather_loop(isa::avx2);
GatherLoop gather_loop(isa::avx512);

}  // namespace fastcore
