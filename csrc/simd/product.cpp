// One tile of a matrix product.
#include "../product.h"

#include "lanes.h"
#include "panels.h"

namespace fastcore::product {
namespace {

// Adds the bias to rows of sums, and puts them in their places.
class Writer {
 public:
  explicit Writer(const Tile& tile) : tile_(tile) {
    for (int64_t j = 0; j < tile.columns; j += kLanes)
      is_run_[j / kLanes] = is_run(tile.out.columns, j, least(kLanes, tile.columns - j));
    if (tile.bias.columns)
      for (int64_t j = 0; j < tile.columns; ++j) bias_[j] = tile.bias.data[tile.bias.columns[j]];
  }

  void write(int64_t row, const float* sums) {
    float* const out = tile_.out.data + tile_.out.rows[row];
    const int64_t *const columns = tile_.out.columns, width = tile_.columns;
    const float bias = tile_.bias.rows ? tile_.bias.data[tile_.bias.rows[row]] : 0;
    Bits zeros = zeros_;
    along_row(width, [&](int64_t j, auto vector) {
      const Vec x = load<Vec>(sums + j) + (load<Vec>(bias_ + j) + bias);
      zeros |= (Bits)(x - x);
      if (is_run_[j / kLanes]) return vector.write(out + columns[j], x);
      for (int lane = 0; lane < least(kLanes, width - j); ++lane) out[columns[j + lane]] = x[lane];
    });
    zeros_ = zeros;
  }

  void prefetch(int64_t row) const {
    for (int64_t j = 0; j < tile_.columns; j += 16)
      __builtin_prefetch(tile_.out.data + tile_.out.rows[row] + tile_.out.columns[j], 1);
  }

  bool is_finite() const { return !any(zeros_ != 0); }

 private:
  const Tile& tile_;
  bool is_run_[kTileColumns / kLanes];
  float bias_[kTileColumns] = {};
  Bits zeros_{};
};

bool accumulate(const Tile& tile, Matrix left, Matrix right, int64_t terms, bool is_first, bool is_last,
                float* memory) {
  const Panels band{memory, kTerms}, packed = Panels::packed(memory + kBand * kTerms, terms);
  pack(packed, right.data, right.rows, terms, right.columns, tile.columns);
  Writer writer(tile);
  for (int64_t top = 0; top < tile.rows; top += kBand) {
    const int64_t rows = least(kBand, tile.rows - top);
    pack(band, left.data, left.rows + top, rows, left.columns, terms);
    // Sums that are complete at once need not leave the nearest cache.
    const Panels sums{tile.sums + (is_first && is_last ? 0 : top * tile.pitch), tile.pitch};
    multiply<kTerms>({band.data, 1, packed, sums, rows, vectors_in(tile.columns), terms, !is_first});
    for (int64_t row = 0; is_last && row < rows; ++row) {
      if (top + row + 2 < tile.rows) writer.prefetch(top + row + 2);
      writer.write(top + row, sums.at(row));
    }
  }
  return writer.is_finite();
}

bool combine(const Tile& tile, int64_t parts, int64_t step) {
  Writer writer(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* const sums = tile.sums + row * tile.pitch;
    for (int64_t part = 1; part < parts; ++part)
      for (int64_t j = 0; j < tile.columns; j += kLanes)
        store(sums + j, load<Vec>(sums + j) + load<Vec>(sums + part * step + j));
    writer.write(row, sums);
  }
  return writer.is_finite();
}

}  // namespace

Loops loops(isa::FASTCORE_ISA) { return {accumulate, combine}; }

}  // namespace fastcore::product
