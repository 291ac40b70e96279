// The vector loops that turn a run of voxels into bits, 64 voxels to a word.
#pragma once

#include "dtype.h"
#include "isa.h"

namespace fastcore {

constexpr int64_t kVoxelsPerChunk = 16384;  // the longest run that the loops take

// 64 consecutive voxels, of which at least one belongs to the class. The lowest bit is the first voxel.
struct MaskWord {
  uint64_t bits;
  int32_t index;        // of the word within its run
  int32_t class_index;  // as in the label map; 0 for a mask
};

struct LabelMapClasses {
  int32_t first, end;  // the classes to pack. Those below `first` are valid, but skipped
  float ignored;       // one more valid value, or NaN
};

struct PackedRun {
  int64_t words;
  bool valid;  // a mask held only 0 and 1, or a label map only valid values
};

// Both write words in the order of their indices. `words` has room for one per voxel.
struct MaskWordLoops {
  PackedRun (*pack_mask)(const Run&, int64_t length, MaskWord* words);  // a voxel belongs if it equals 1
  PackedRun (*pack_label_map)(const Run&, int64_t length, LabelMapClasses, MaskWord* words);
};

MaskWordLoops mask_word_loops(isa::baseline);
MaskWordLoops mask_word_loops(isa::avx2);
MaskWordLoops mask_word_loops(isa::avx512);

}  // namespace fastcore
