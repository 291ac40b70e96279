// A matrix product whose rows, columns and terms may each span several strided axes: checks, tiles and threads.
#include "product.h"

#include <pybind11/stl.h>

#include <array>

#include "folded_norm_argument.h"
#include "prologue_argument.h"
#include "workspace.h"

namespace fastcore::product {
namespace {

// A small result's sums are split into parts, until there are this many tasks with tiles of the smallest size.
constexpr int64_t kTasks = 64, kSmallestTile = kBand * 64;
constexpr int64_t kFewestTerms = 4 * kTerms, kMostTerms = 256 * kTerms;  // in a part. More would round too much
constexpr int64_t kTilesPerThread = 2;

enum Operand { kLeft, kRight, kOut, kBias, kOperands };
using Axis = std::array<int64_t, 1 + kOperands>;  // its size, and then its stride in each operand

// The axes that make up one index of the product, the outermost first.
struct Index {
  std::vector<Axis> axes;
  int64_t size = 1;

  explicit Index(std::vector<Axis> given) : axes(std::move(given)) {
    require(!axes.empty(), "each index of a product needs an axis");
    for (const Axis& axis : axes) {
      require(axis[0] > 0 && *std::min_element(axis.begin(), axis.end()) >= 0, "an axis is empty or runs backwards");
      size *= axis[0];
    }
  }

  int64_t reach(Operand operand) const {
    int64_t last = 0;
    for (const Axis& axis : axes) last += (axis[0] - 1) * axis[1 + operand];
    return last;
  }

  const int64_t* offsets(Operand operand, int64_t first, int64_t count, int64_t* table) const {
    const int64_t length = axes.back()[0], step = axes.back()[1 + operand];
    for (int64_t done = 0; done < count;) {
      int64_t rest = first + done, offset = 0;
      const int64_t end = std::min(count, done + length - rest % length);
      for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= (*axis++)[0])
        offset += rest % (*axis)[0] * (*axis)[1 + operand];
      for (; done < end; offset += step) table[done++] = offset;
    }
    return table;
  }
};

// Where a block lies in each operand.
struct Offsets {
  int64_t rows[kOperands][kTileRows], columns[kOperands][kTileColumns], terms[kOperands][kTerms];
};

float* data_reaching(py::handle tensor, int64_t last) {
  const Tensor t(tensor);
  require(t.on_cpu && t.dtype == Dtype::f32 && t.aligned() && t.numel > 0, "a product takes float32 CPU tensors");
  for (int axis = 0; axis < t.ndim; ++axis) last -= (t.shape[axis] - 1) * t.strides[axis];
  require(last <= 0, "a product's axes reach beyond a tensor");
  return reinterpret_cast<float*>(t.data);
}

// The size of equal pieces, in whole units.
int64_t piece(int64_t size, int64_t pieces, int64_t unit) { return round_up(divide_up(size, pieces), unit); }

// An index, cut into pieces of whole units that differ by one at most.
struct Cuts {
  int64_t size, unit, count;

  int64_t at(int64_t piece) const { return std::min(size, divide_up(size, unit) * piece / count * unit); }
  int64_t longest() const { return divide_up(divide_up(size, unit), count) * unit; }
};

// How the sums are split depends on the shape alone. The tiles' size also depends on the threads, but it changes no
// bit.
void multiply(py::handle left_in, py::handle right_in, py::handle result, py::handle bias_in,
              std::array<std::vector<Axis>, 3> indices, int threads, py::handle prologue_in, bool are_terms_channels,
              py::handle norm_in, py::handle addend_in) {
  const Index rows(std::move(indices[0])), columns(std::move(indices[1])), terms(std::move(indices[2]));
  float* const left = data_reaching(left_in, rows.reach(kLeft) + terms.reach(kLeft));
  float* const right = data_reaching(right_in, terms.reach(kRight) + columns.reach(kRight));
  float* const out = data_reaching(result, rows.reach(kOut) + columns.reach(kOut));
  float* bias = bias_in.is_none() ? nullptr : data_reaching(bias_in, rows.reach(kBias) + columns.reach(kBias));
  const bool is_bias_by_row = rows.reach(kBias) > 0;
  require(!is_bias_by_row || !columns.reach(kBias), "a bias must be constant along the rows or the columns");
  const Prologue prologue = prologue_of(prologue_in, 1, (are_terms_channels ? terms : columns).size);
  require(norm_in.is_none() || !bias || (rows.reach(kBias) == rows.size - 1 && !columns.reach(kBias)),
          "before a norm, a bias must have one value for each row");
  const FoldedNormArgument folded(norm_in, rows.size, bias);
  if (folded.norm.scale) bias = nullptr;
  require(
      addend_in.is_none() || (bias_in.is_none() && norm_in.is_none() && Tensor(addend_in).same_layout(Tensor(result))),
      "an addend must have the result's layout, and comes without a bias or a norm");
  float* const addend =
      addend_in.is_none() ? nullptr : data_reaching(addend_in, rows.reach(kOut) + columns.reach(kOut));
  const Loops loop = dispatch([](auto isa) { return loops(isa); });
  const py::gil_scoped_release unlocked;

  const int64_t wanted =
      std::min(kTasks / divide_up(rows.size * columns.size, kSmallestTile), terms.size / kFewestTerms);
  const int64_t length = piece(terms.size, std::max(wanted, divide_up(terms.size, kMostTerms)), 16);
  const int64_t parts = divide_up(terms.size, length), block = piece(length, divide_up(length, kTerms), 16);
  Cuts down{rows.size, 12, divide_up(rows.size, kTileRows)},
      across{columns.size, kWidest, divide_up(columns.size, kTileColumns)};
  for (;; ++(down.longest() > across.longest() ? down : across).count) {
    const int64_t tasks = down.count * across.count * parts;
    const bool is_even = tasks % std::max(threads, 1) == 0 || tasks >= 4 * kTilesPerThread * threads;
    if (threads < 2 || (is_even && tasks >= kTilesPerThread * threads) ||
        down.longest() * across.longest() <= kSmallestTile)
      break;
  }
  const int64_t height = down.longest(), width = across.longest();
  const int64_t tiles = down.count * across.count, area = height * width, packed = (kBand + width) * kTerms;
  const Workspace partial_sums(parts > 1 ? parts * tiles * area : 0);

  const auto tile_at = [&](int64_t index, float* sums, Offsets& at) {
    const int64_t i = index % down.count, j = index / down.count, top = down.at(i), first = across.at(j);
    Tile tile{down.at(i + 1) - top, across.at(j + 1) - first, sums, width, {}, {bias}, addend, &folded.norm, top};
    for (const Operand each : {kLeft, kOut, kBias}) rows.offsets(each, top, tile.rows, at.rows[each]);
    for (const Operand each : {kRight, kOut, kBias}) columns.offsets(each, first, tile.columns, at.columns[each]);
    tile.out = {out, at.rows[kOut], at.columns[kOut]};
    if (bias)
      (is_bias_by_row ? tile.bias.rows : tile.bias.columns) = is_bias_by_row ? at.rows[kBias] : at.columns[kBias];
    return tile;
  };
  // A task is a run of tiles, so that each block can be fetched during the one before.
  const int64_t runs = std::min<int64_t>(parts * tiles, 4 * kTilesPerThread * std::max(threads, 1));
  parallel_with_memory(runs, packed + area, threads, [&](int64_t run, float* memory, int64_t) {
    Offsets tables[2];
    Block latest;
    int64_t count = 0;
    for (int64_t i = parts * tiles * run / runs; i < parts * tiles * (run + 1) / runs; ++i) {
      const int64_t start = i / tiles * length, end = std::min(start + length, terms.size);
      for (int64_t term = start; term < end; term += block) {
        Offsets& at = tables[count % 2];
        const int64_t size = std::min(block, end - term);
        const Block next{tile_at(i % tiles, parts > 1 ? partial_sums.data() + i * area : memory + packed, at),
                         {left, at.rows[kLeft], terms.offsets(kLeft, term, size, at.terms[kLeft])},
                         {right, terms.offsets(kRight, term, size, at.terms[kRight]), at.columns[kRight]},
                         size,
                         term == start,
                         parts == 1 && term + size == end,
                         &prologue,
                         are_terms_channels ? term : across.at(i % tiles / down.count),
                         are_terms_channels};
        if (count++) loop.accumulate(latest, &next, memory);
        latest = next;
      }
    }
    loop.accumulate(latest, nullptr, memory);
  });
  if (parts > 1)
    parallel_for(tiles, parts * tiles * area, threads, [&](int64_t index) {
      Offsets at;
      loop.combine(tile_at(index, partial_sums.data() + index * area, at), parts, tiles * area);
    });
}

bool is_amd() {
#if FASTCORE_HAS_AVX
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const Binding binding([](py::module_& m) {
  using py::literals::operator""_a;
  m.def("multiply", multiply, "left"_a, "right"_a, "out"_a, "bias"_a, "axes"_a, "threads"_a, "prologue"_a = py::none(),
        "are_terms_channels"_a = false, "norm"_a = py::none(), "addend"_a = py::none());
  m.def("is_amd", is_amd);
});

}  // namespace
}  // namespace fastcore::product
