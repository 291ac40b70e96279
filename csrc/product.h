// What the matrix product's driver and its vector loops share. fastcore/_ops/product.py defines the op.
#pragma once

#include <cstdint>

#include "folded_norm.h"
#include "isa.h"
#include "prologue.h"

namespace fastcore::product {

// A task computes a tile of the result, of at most this size. For each block of terms, it packs the right factor for
// the L2 cache, and the left one a band of rows at a time.
constexpr int kTileRows = 384, kTileColumns = 256, kTerms = 128, kBand = 48;
constexpr int kWidest = 32;  // floats in a panel, on any instruction set

// Its elements are data[rows[i] + columns[j]].
struct Matrix {
  float* data;
  const int64_t *rows, *columns;
};

struct Tile {
  int64_t rows, columns;
  float* sums;
  int64_t pitch;     // of the sums: the columns, rounded up to a panel
  Matrix out, bias;  // the bias may have no data. It is constant along its rows or its columns, which are then null
  float* addend;     // if any: it lies as the result does, and takes the bias's place
  const FoldedNorm* norm;  // whose channels are the rows
  int64_t first_row;
};

// What a tile adds up at a time.
struct Block {
  Tile tile;
  Matrix left, right;
  int64_t terms;
  bool is_first, is_last;
  // For the right factor, whose channels are its terms or its columns.
  const Prologue* prologue;
  int64_t first_channel;
  bool are_terms_channels;
};

struct Loops {
  // After the last block, it writes the result. It fetches the next one, if any.
  void (*accumulate)(const Block&, const Block* next, float* memory);
  // Adds up several tiles of sums that lie `step` apart, and writes the result likewise.
  void (*combine)(const Tile&, int64_t parts, int64_t step);
};

Loops loops(isa::baseline);
Loops loops(isa::avx2);
Loops loops(isa::avx512);

}  // namespace fastcore::product
