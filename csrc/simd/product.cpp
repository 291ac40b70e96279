// One tile of a matrix product.
#include "../product.h"

#include "norm_activations.h"
#include "panels.h"
#include "prologue.h"

namespace fastcore::product {
namespace {

// Adds the bias or the addend to sums, or applies the norm, and puts them in their places.
class Writer {
 public:
  explicit Writer(const Tile& tile) : tile_(tile), columns_(tile.out.columns, 0, tile.columns) {
    for (int64_t i = 0; i < tile.rows; ++i) row_bias_[i] = tile.bias.rows ? tile.bias.data[tile.bias.rows[i]] : 0;
    for (int64_t j = 0; tile.bias.columns && j < tile.columns; ++j)
      column_bias_[j] = tile.bias.data[tile.bias.columns[j]];
  }

  // Straight from the registers, unless a vector is scattered.
  template <int kRows, int kVectors>
  FASTCORE_INLINE bool write(const Sums<kRows, kVectors>& sums, int64_t row, int64_t vector) const {
    if (tile_.norm->scale || !columns_.is_whole(vector) || !columns_.is_whole(vector + kVectors - 1)) return false;
    float* out[kVectors];
    Vec bias[kVectors];
    for (int j = 0; j < kVectors; ++j)
      out[j] = tile_.out.data + columns_.offset(vector + j), bias[j] = load<Vec>(column_bias_ + (vector + j) * kLanes);
    const int64_t* const rows = tile_.out.rows + row;
    if (tile_.bias.data)
      sums.each([&](int i, int j, Vec sum) { store(out[j] + rows[i], sum + (bias[j] + row_bias_[row + i])); });
    else if (const float* const addend = tile_.addend)
      sums.each([&](int i, int j, Vec sum) {
        store(out[j] + rows[i], sum + load<Vec>(addend + columns_.offset(vector + j) + rows[i]));
      });
    else
      sums.each([&](int i, int j, Vec sum) { store(out[j] + rows[i], sum); });
    return true;
  }

  void write(Panels sums, int rows, int vectors, int64_t row, int64_t vector) const {
    float* const out = tile_.out.data;
    const int64_t* const offsets = tile_.out.rows + row;
    if (tile_.norm->scale)
      return with_kind(tile_.norm->activation,
                       [&](auto kind) { write_normalized<kind.value>(sums, rows, vectors, row, vector); });
    for (int j = 0; j < vectors; ++j) {
      for (int i = 0; tile_.addend && i < rows; ++i) {
        Vec more[1];
        columns_.read(vector + j, [&](int) { return tile_.addend + offsets[i]; }, more);
        store(sums.at(i, j), load<Vec>(sums.at(i, j)) + more[0]);
      }
      const Vec bias = load<Vec>(column_bias_ + (vector + j) * kLanes);
      columns_.write(
          vector + j, rows, [&](int i) { return out + offsets[i]; },
          [&](int i) { return load<Vec>(sums.at(i, j)) + (bias + row_bias_[row + i]); });
    }
  }

 private:
  template <NormActivation kActivation>
  __attribute__((noinline)) void write_normalized(Panels sums, int rows, int vectors, int64_t row,
                                                  int64_t vector) const {
    const FoldedNorm norm = *tile_.norm;
    float* const out = tile_.out.data;
    const int64_t *const offsets = tile_.out.rows + row, first = tile_.first_row + row;
    for (int j = 0; j < vectors; ++j) {
      float* const column = sums.at(0, j);
      const auto value = [&](int i) {
        const Activation<kActivation> activation{splat(norm.slope[first + i]), norm.activation};
        return activation.activate(load<Vec>(column + i * sums.pitch) * norm.scale[first + i] + norm.shift[first + i]);
      };
      if (columns_.is_whole(vector + j)) {
        float* const to = out + columns_.offset(vector + j);
        for (int i = 0; i < rows; ++i) store(to + offsets[i], value(i));
        continue;
      }
      for (int i = 0; i < rows; ++i) store(column + i * sums.pitch, value(i));
      columns_.write(
          vector + j, rows, [&](int i) { return out + offsets[i]; },
          [&](int i) { return load<Vec>(column + i * sums.pitch); });
    }
  }

  const Tile& tile_;
  const Scattered columns_;
  float row_bias_[kTileRows], column_bias_[kTileColumns] = {};
};

// The cache lines along a matrix's rows, or down its columns.
class Lines {
 public:
  Lines() = default;
  Lines(Matrix matrix, int64_t height, int64_t width) {
    const bool is_down = runs_down(matrix.rows, height, matrix.columns, width);
    const int64_t *const inner = is_down ? matrix.rows : matrix.columns, length = is_down ? height : width;
    data_ = matrix.data, outer_ = is_down ? matrix.columns : matrix.rows, size_ = is_down ? width : height;
    for (int64_t j = 0; j < length; ++j)
      if (!count_ || uint64_t(inner[j] - starts_[count_ - 1]) >= kLine) {
        starts_[count_++] = inner[j];
        if (j + kLine <= length && inner[j + kLine - 1] == inner[j] + kLine - 1) j += kLine - 1;
      }
  }

  // Lists the `part`th of some `parts` of them, as far as there is room.
  const float** list(const float** to, const float** end, int64_t part = 0, int64_t parts = 1) const {
    for (int64_t i = size_ * part / parts; i < size_ * (part + 1) / parts && to + count_ <= end; ++i, to += count_)
      for (int64_t j = 0; j < count_; ++j) to[j] = data_ + outer_[i] + starts_[j];
    return to;
  }

 private:
  static constexpr int kLine = 16;
  const float* data_;
  const int64_t* outer_;
  int64_t size_ = 0, count_ = 0, starts_[kTileRows];
};

// While a band is multiplied, it fetches what comes next, so that neither packing nor writing waits for memory.
struct BandTraffic {
  const float *const *next, *const *end;
  const Writer* writer;  // if the sums are complete
  int64_t top;

  template <class F>
  FASTCORE_INLINE void fetch(int64_t& terms, F add_term) {
    const float* const* line = next;
    for (; terms >= 4; terms -= 4, line += line != end)  // with a second way out, GCC spills sums
      __builtin_prefetch(*line, 0, 2), add_term(), add_term(), add_term(), add_term();
    next = line;
  }
  template <int kRows, int kVectors>
  FASTCORE_INLINE bool write(const Sums<kRows, kVectors>& sums, int64_t row, int64_t vector) const {
    return writer && writer->write(sums, top + row, vector);
  }
  FASTCORE_INLINE void written(Panels sums, int rows, int vectors, int64_t row, int64_t vector) const {
    if (writer) writer->write(sums, rows, vectors, top + row, vector);
  }
};

Lines band_of(Matrix matrix, int64_t top, int64_t height, int64_t width) {
  return {{matrix.data, matrix.rows + top, matrix.columns}, least(kBand, height - top), width};
}

// Of the packed right factor, in place.
void normalize(const Block& block, Panels packed) {
  const auto apply = [](const Normalizing& norm, float* at) { store(at, norm(load<Vec>(at))); };
  const int64_t vectors = vectors_in(block.tile.columns);
  for (int64_t term = 0; block.are_terms_channels && term < block.terms; ++term) {
    const Normalizing norm(*block.prologue, 0, block.first_channel + term);
    for (int64_t vector = 0; vector < vectors; ++vector) apply(norm, packed.at(term, vector));
  }
  for (int64_t vector = 0; !block.are_terms_channels && vector < vectors; ++vector) {
    const auto norm = Normalizing::across(*block.prologue, 0, block.first_channel + vector * kLanes);
    for (int64_t term = 0; term < block.terms; ++term) apply(norm, packed.at(term, vector));
  }
}

void accumulate(const Block& block, const Block* next, float* memory) {
  const auto& [tile, left, right, terms, is_first, is_last, prologue, first_channel, are_terms_channels] = block;
  const Panels band{memory, kTerms}, packed = Panels::packed(memory + kBand * kTerms, terms);
  pack(packed, right.data, right.rows, terms, right.columns, tile.columns);
  if (prologue->coefficients) normalize(block, packed);
  const Writer writer(tile);
  const Lines next_right = next ? Lines(next->right, next->terms, next->tile.columns) : Lines();
  for (int64_t top = 0; top < tile.rows; top += kBand) {
    const int64_t rows = least(kBand, tile.rows - top), next_top = top + rows < tile.rows ? top + rows : 0;
    pack(band, left.data, left.rows + top, rows, left.columns, terms);
    constexpr int kMostLines = 3072;
    const float *lines[kMostLines + 1], **end = lines;
    if (const Block* const after = next_top ? &block : next) {
      const Tile& its = after->tile;
      end = band_of(after->left, next_top, its.rows, after->terms).list(end, lines + kMostLines);
      float* const written[] = {its.addend, its.out.data};
      for (float* const data : written)
        if (data && after->is_last)
          end = band_of({data, its.out.rows, its.out.columns}, next_top, its.rows, its.columns)
                    .list(end, lines + kMostLines);
    }
    end = next_right.list(end, lines + kMostLines, top / kBand, (tile.rows + kBand - 1) / kBand);
    *end = memory;  // which is fetched again and again, once the list is done
    // Sums that are complete at once need not leave the nearest cache.
    const Panels sums{tile.sums + (is_first && is_last ? 0 : top * tile.pitch), tile.pitch};
    multiply<kTerms>({band.data, 1, packed, sums, rows, vectors_in(tile.columns), terms, !is_first},
                     BandTraffic{lines, end, is_last ? &writer : nullptr, top});
  }
}

void combine(const Tile& tile, int64_t parts, int64_t step) {
  const Writer writer(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* const sums = tile.sums + row * tile.pitch;
    for (int64_t part = 1; part < parts; ++part)
      for (int64_t j = 0; j < tile.columns; j += kLanes)
        store(sums + j, load<Vec>(sums + j) + load<Vec>(sums + part * step + j));
    writer.write({sums, tile.pitch}, 1, vectors_in(tile.columns), row, 0);
  }
}

}  // namespace

Loops loops(isa::FASTCORE_ISA) { return {accumulate, combine}; }

}  // namespace fastcore::product
