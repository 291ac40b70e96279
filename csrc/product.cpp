// A matrix product whose rows, columns and terms may each span several strided axes: checks, tiles and threads.
#include "product.h"

#include <pybind11/stl.h>

#include <array>

#include "tensor.h"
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

float* data_reaching(py::handle tensor, int64_t last) {
  const Tensor t(tensor);
  require(t.on_cpu && t.dtype == Dtype::f32 && t.aligned() && t.numel > 0, "a product takes float32 CPU tensors");
  for (int axis = 0; axis < t.ndim; ++axis) last -= (t.shape[axis] - 1) * t.strides[axis];
  require(last <= 0, "a product's axes reach beyond a tensor");
  return reinterpret_cast<float*>(t.data);
}

// The size of equal pieces, in whole units.
int64_t piece(int64_t size, int64_t pieces, int64_t unit) { return round_up(divide_up(size, pieces), unit); }

// Returns whether the result is finite. How the sums are split depends on the shape alone. The tiles' size also
// depends on the threads, but it changes no bit.
bool multiply(py::handle left_in, py::handle right_in, py::handle result, py::handle bias_in,
              std::array<std::vector<Axis>, 3> indices, int threads) {
  const Index rows(std::move(indices[0])), columns(std::move(indices[1])), terms(std::move(indices[2]));
  float* const left = data_reaching(left_in, rows.reach(kLeft) + terms.reach(kLeft));
  float* const right = data_reaching(right_in, terms.reach(kRight) + columns.reach(kRight));
  float* const out = data_reaching(result, rows.reach(kOut) + columns.reach(kOut));
  float* const bias = bias_in.is_none() ? nullptr : data_reaching(bias_in, rows.reach(kBias) + columns.reach(kBias));
  const bool is_bias_by_row = rows.reach(kBias) > 0;
  require(!is_bias_by_row || !columns.reach(kBias), "a bias must be constant along the rows or the columns");
  const Loops loop = dispatch([](auto isa) { return loops(isa); });
  const py::gil_scoped_release unlocked;

  const int64_t wanted =
      std::min(kTasks / divide_up(rows.size * columns.size, kSmallestTile), terms.size / kFewestTerms);
  const int64_t length = piece(terms.size, std::max(wanted, divide_up(terms.size, kMostTerms)), 16);
  const int64_t parts = divide_up(terms.size, length), block = piece(length, divide_up(length, kTerms), 16);
  int64_t down = divide_up(rows.size, kTileRows), across = divide_up(columns.size, kTileColumns), height, width;
  for (;; height > width ? ++down : ++across) {
    height = piece(rows.size, down, 12), width = piece(columns.size, across, kWidest);
    const int64_t tasks = divide_up(rows.size, height) * divide_up(columns.size, width) * parts;
    const bool is_even = tasks % std::max(threads, 1) == 0 || tasks >= 4 * kTilesPerThread * threads;
    if (threads < 2 || (is_even && tasks >= kTilesPerThread * threads) || height * width <= kSmallestTile) break;
  }
  down = divide_up(rows.size, height), across = divide_up(columns.size, width);
  const int64_t tiles = down * across, area = height * width, packed = (kBand + width) * kTerms;
  const Workspace partial_sums(parts > 1 ? parts * tiles * area : 0);
  std::atomic<bool> is_finite = true;

  const auto with_tile = [&](int64_t index, float* sums, auto body) {
    const int64_t top = index % down * height, first = index / down * width;
    Tile tile{std::min(height, rows.size - top), std::min(width, columns.size - first), sums, width, {}, {bias}};
    int64_t by_row[2][kTileRows], by_column[2][kTileColumns];
    tile.out = {out, rows.offsets(kOut, top, tile.rows, by_row[0]),
                columns.offsets(kOut, first, tile.columns, by_column[0])};
    if (bias && is_bias_by_row) tile.bias.rows = rows.offsets(kBias, top, tile.rows, by_row[1]);
    if (bias && !is_bias_by_row) tile.bias.columns = columns.offsets(kBias, first, tile.columns, by_column[1]);
    body(tile, top, first);
  };
  parallel_with_memory(parts * tiles, packed + area, threads, [&](int64_t task, float* memory, int64_t) {
    float* const sums = parts > 1 ? partial_sums.data() + task * area : memory + packed;
    with_tile(task % tiles, sums, [&](const Tile& tile, int64_t top, int64_t first) {
      int64_t by_row[kTileRows], by_column[kTileColumns], by_term[2][kTerms];
      const Matrix a{left, rows.offsets(kLeft, top, tile.rows, by_row), by_term[0]};
      const Matrix b{right, by_term[1], columns.offsets(kRight, first, tile.columns, by_column)};
      const int64_t start = task / tiles * length, end = std::min(start + length, terms.size);
      for (int64_t term = start; term < end; term += block) {
        const int64_t count = std::min(block, end - term);
        terms.offsets(kLeft, term, count, by_term[0]), terms.offsets(kRight, term, count, by_term[1]);
        if (!loop.accumulate(tile, a, b, count, term == start, parts == 1 && term + count == end, memory))
          is_finite = false;
      }
    });
  });
  if (parts > 1)
    parallel_for(tiles, parts * tiles * area, threads, [&](int64_t index) {
      with_tile(index, partial_sums.data() + index * area, [&](const Tile& tile, int64_t, int64_t) {
        if (!loop.combine(tile, parts, tiles * area)) is_finite = false;
      });
    });
  return is_finite;
}

using Triple = std::array<int64_t, 3>;

// Adds up overlapping windows. They are (batch, channel, taps..., positions...), and the image has three spatial axes.
void fold(py::handle windows_in, py::handle bias_in, py::handle image_out, Triple taps, Triple grid, Triple stride,
          Triple padding, int threads) {
  const Tensor target(image_out);
  require(target.ndim == 5 && target.numel > 0, "the image must have five axes, none of them empty");
  for (int axis = 0; axis < 3; ++axis)
    require(std::min({taps[axis], grid[axis], stride[axis]}) > 0 && padding[axis] >= 0, "the windows are empty");
  const Triple size{target.shape[2], target.shape[3], target.shape[4]};
  const int64_t channels = target.shape[1], planes = target.shape[0] * channels, voxels = target.numel / planes;
  const int64_t kernel = taps[0] * taps[1] * taps[2], positions = grid[0] * grid[1] * grid[2];
  const float* const windows = floats(windows_in, planes * kernel * positions, "the windows");
  const float* const bias = bias_in.is_none() ? nullptr : floats(bias_in, channels, "the bias");
  float* const image = floats(image_out, target.numel, "the image");
  const py::gil_scoped_release unlocked;
  parallel_for(planes, planes * kernel * positions, threads, [&](int64_t plane) {
    std::fill_n(image + plane * voxels, voxels, bias ? bias[plane % channels] : 0.f);
    Triple tap{}, shift, low, high;
    const float* from = windows + plane * kernel * positions;
    for (int64_t done = 0; done < kernel; ++done, from += positions) {
      for (int a = 0; a < 3; ++a) {
        shift[a] = tap[a] - padding[a], low[a] = 0, high[a] = grid[a];
        while (low[a] * stride[a] + shift[a] < 0) ++low[a];
        while (high[a] > low[a] && (high[a] - 1) * stride[a] + shift[a] >= size[a]) --high[a];
      }
      for (int64_t z = low[0]; z < high[0]; ++z)
        for (int64_t y = low[1]; y < high[1]; ++y) {
          const int64_t row = (z * stride[0] + shift[0]) * size[1] + y * stride[1] + shift[1];
          const int64_t to = plane * voxels + row * size[2] + shift[2], source = (z * grid[1] + y) * grid[2];
          for (int64_t x = low[2]; x < high[2]; ++x) image[to + x * stride[2]] += from[source + x];
        }
      for (int a = 2; a >= 0 && ++tap[a] == taps[a]; --a) tap[a] = 0;
    }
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
  m.def("multiply", multiply);
  m.def("fold_windows", fold);
  m.def("is_amd", is_amd);
});

}  // namespace
}  // namespace fastcore::product
