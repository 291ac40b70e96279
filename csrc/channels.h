// What the channel ops' driver and their vector loops share. fastcore/_ops/channels.py defines them.
#pragma once

#include "isa.h"
#include "slab.h"

namespace fastcore {

struct ChannelLoops {
  void (*argmax[2])(const Slab&);  // from the slab's values to its labels. The second marks ties: see argmax.h
  bool (*one_hot)(const Slab&);    // from its labels to its values, which are zeros; false if a label is not a class
  void (*softmax)(const Slab&);    // from its values to its labels
};

ChannelLoops channel_loops(isa::baseline);
ChannelLoops channel_loops(isa::avx2);
ChannelLoops channel_loops(isa::avx512);

}  // namespace fastcore
