// What the label vote's driver and its vector loop share. fastcore/_ops/vote.py defines the op.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

enum class Ties { nearest, lowest, highest };

// One channel of the labels, and where the outputs read it. Only the first `rank` entries of an array count.
struct Ballot {
  int rank;
  const int16_t* labels;  // a contiguous box of the image
  int box[3], origin[3];  // its shape, and where it starts
  int whole[3];           // the image's shape
  int size[3];            // the output's
  const float* grid;      // (*size, rank), as grid_sample takes it; or null, for the next two
  float matrix[3][3], shift[3];
  int outside;
  Ties ties;
};

// Fills the output's row of that number.
using VoteLoop = void (*)(const Ballot&, int64_t row, int16_t* out);

VoteLoop vote_loop(isa::baseline);
VoteLoop vote_loop(isa::avx2);
VoteLoop vote_loop(isa::avx512);

}  // namespace fastcore
