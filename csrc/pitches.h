// How a batch of images lies in memory.
#pragma once

#include <cstdint>

namespace fastcore {

// The distances between neighbours, in floats. Either the voxels of a channel follow each other, or the channels of a
// voxel are *interleaved*, as in torch's channels-last. Both may be some of the channels of a wider tensor.
struct Pitches {
  int64_t sample, channel, voxel;
};

}  // namespace fastcore
