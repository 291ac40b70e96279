// Surface distances: finds each mask's surface in its bounding box, and shares the searches among threads.
#include "surface_distance.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cmath>
#include <memory>

#include "packed_masks.h"

namespace fastcore {
namespace {

constexpr int64_t kQueriesPerTask = 8192;  // at least, since each task first sweeps over all its targets

// An image of one or two axes is a volume whose y, and then x, is one voxel long and has no neighbours.
struct Grid {
  int64_t size[3] = {1, 1, 1};
  double spacing[3] = {1, 1, 1};
  bool has_x, has_y;

  Grid(const std::vector<int64_t>& shape, const std::vector<double>& lengths)
      : has_x(shape.size() > 1), has_y(shape.size() > 2) {
    require(!shape.empty() && shape.size() <= 3 && lengths.size() == shape.size(),
            "expected one to three axes, with a spacing for each");
    for (size_t i = 0; i < shape.size(); ++i) {
      require(shape[i] > 0 && shape[i] < kMaxAxis, "each axis must have from 1 to 2^29 - 1 voxels");
      require(lengths[i] > 0 && std::isfinite(lengths[i]), "each spacing must be finite and above zero");
      const size_t axis = i + 1 == shape.size() ? 2 : i;
      size[axis] = shape[i], spacing[axis] = lengths[i];
    }
  }

  // The squared lengths of the offsets from `first` to `last`.
  std::vector<double> squares(int axis, int64_t first, int64_t last) const {
    std::vector<double> table(last - first + 1);
    for (int64_t i = first; i <= last; ++i) table[i - first] = (i * spacing[axis]) * (i * spacing[axis]);
    return table;
  }
};

// Calls body(x, y, z, bits) for parts of a mask that lie in one row. Bit 0 is set, and is the voxel at z.
template <class F>
void for_each_row_part(const PackedMasks& masks, int side, int64_t c, const Grid& grid, F body) {
  for (int64_t chunk = 0; chunk < masks.chunks; ++chunk)
    for (const MaskWord& word : masks.words(side, c, chunk))
      for (uint64_t remaining = word.bits; remaining;) {
        const int skipped = __builtin_ctzll(remaining);
        const int64_t voxel = chunk * kVoxelsPerChunk + word.index * 64 + skipped;
        const int64_t row = voxel / grid.size[2], z = voxel % grid.size[2], room = grid.size[2] - z;
        const uint64_t bits = remaining >> skipped & (room < 64 ? (uint64_t{1} << room) - 1 : ~uint64_t{0});
        body(row / grid.size[1], row % grid.size[1], z, bits);
        remaining &= ~(bits << skipped);
      }
}

// The voxels of a mask that share a face with a voxel outside it, or with the image's border.
class Surface {
 public:
  void find(const PackedMasks& masks, int side, int64_t c, const Grid& grid) {
    int64_t low[3] = {kMaxAxis, kMaxAxis, kMaxAxis}, high[3] = {-1, -1, -1};
    for_each_row_part(masks, side, c, grid, [&](int64_t x, int64_t y, int64_t z, uint64_t bits) {
      low[0] = std::min(low[0], x), low[1] = std::min(low[1], y), low[2] = std::min(low[2], z);
      high[0] = x, high[1] = std::max(high[1], y), high[2] = std::max(high[2], z + 63 - __builtin_clzll(bits));
    });
    if (high[0] < 0) return;
    for (int axis = 0; axis < 3; ++axis) view.corner[axis] = low[axis], view.size[axis] = high[axis] - low[axis] + 1;

    // The box as bits, with an empty word after each row, an empty row after each slice and an empty slice at each end.
    const int64_t row_words = (view.size[2] + 63) / 64 + 1, slice_words = (view.size[1] + 1) * row_words;
    std::vector<uint64_t> box((view.size[0] + 2) * slice_words);
    const auto row_at = [&](int64_t x, int64_t y) { return &box[(x + 1) * slice_words + y * row_words]; };
    for_each_row_part(masks, side, c, grid, [&](int64_t x, int64_t y, int64_t z, uint64_t bits) {
      uint64_t* word = row_at(x - low[0], y - low[1]) + (z - low[2]) / 64;
      const int shift = (z - low[2]) % 64;
      word[0] |= bits << shift, word[1] |= bits >> 1 >> (63 - shift);
    });

    const int64_t step_x = grid.has_x ? slice_words : 0, step_y = grid.has_y ? row_words : 0;
    const auto surface_bits = [=](const uint64_t* word) {
      const uint64_t along_z = (word[0] << 1 | word[-1] >> 63) & (word[0] >> 1 | word[1] << 63);
      return word[0] & ~(along_z & word[-step_y] & word[step_y] & word[-step_x] & word[step_x]);
    };
    for (const uint64_t *word = row_at(0, 0), *end = row_at(view.size[0], 0); word < end; ++word)
      if (*word) count += __builtin_popcountll(surface_bits(word));
    points_.reset(new SurfacePoint[count]);
    SurfacePoint* point = points_.get();
    for (int32_t x = 0; x < view.size[0]; ++x) {
      slice_starts_.push_back(point - points_.get());
      for (int32_t y = 0; y < view.size[1]; ++y)
        for (int32_t w = 0; w < row_words - 1; ++w)
          for (uint64_t bits = surface_bits(row_at(x, y) + w); bits; bits &= bits - 1)
            *point++ = {y, w * 64 + __builtin_ctzll(bits)};
    }
    slice_starts_.push_back(count);
    view.slice_starts = slice_starts_.data(), view.points = points_.get();
  }

  SurfaceView view{};
  int64_t count = 0;

 private:
  std::vector<int64_t> slice_starts_;
  std::unique_ptr<SurfacePoint[]> points_;
};

// Gives the search its working memory, and runs it.
void run(SurfaceSearchLoop loop, SurfaceSearch search) {
  const SurfaceView& targets = search.targets;
  search.pitch = (targets.size[2] + kSearchBlock - 1) / kSearchBlock * kSearchBlock;
  const int64_t rows = targets.size[1], plane = rows * search.pitch;
  const std::unique_ptr<int32_t[]> integers(new int32_t[2 * plane + rows + targets.slice_starts[targets.size[0]]]);
  search.before = integers.get(), search.after = search.before + plane;
  search.row_slices = search.after + plane, search.following = search.row_slices + rows;
  const std::unique_ptr<double[]> doubles(new double[plane + search.pitch + 8]);
  search.along_x = reinterpret_cast<double*>((reinterpret_cast<uintptr_t>(doubles.get()) + 63) & ~uintptr_t{63});
  search.along_xy = search.along_x + plane;
  loop(search);
}

// Returns two flat lists with an item per class and side: the number of surface voxels, and their distances to the
// other side's surface. Returns None if a label map holds a value that is no class.
py::object surface_distances(const py::tuple& sample, const std::vector<int64_t>& shape,
                             const std::vector<double>& spacing, bool symmetric,
                             const std::vector<float>& max_distances, int threads) {
  PackedMasks masks(sample);
  const Grid grid(shape, spacing);
  require(masks.voxels % grid.size[0] == 0 && masks.voxels / grid.size[0] == grid.size[1] * grid.size[2],
          "the shape does not fit the masks");
  require(static_cast<int64_t>(max_distances.size()) == masks.classes, "expected a largest distance for each class");
  std::vector<Surface> surfaces(2 * masks.classes);
  {
    const py::gil_scoped_release unlocked;
    masks.pack(threads);
    parallel_for_allocating(surfaces.size(), masks.voxels, threads,
                            [&](int64_t i) { surfaces[i].find(masks, i % 2, i / 2, grid); });
  }
  if (!masks.label_maps_are_valid) return py::none();

  const int64_t reach_z = grid.size[2] + kSearchBlock;
  const std::vector<double> squares_y = grid.squares(1, 0, grid.size[1]),
                            squares_z = grid.squares(2, -reach_z, reach_z);
  py::list counts, distances;
  std::vector<SurfaceSearch> tasks;
  int64_t total = 0;
  for (size_t i = 0; i < surfaces.size(); ++i) {
    const Surface &queries = surfaces[i], &targets = surfaces[i ^ 1];
    const int64_t count = targets.count && (symmetric || i % 2 == 0) ? queries.count : 0;
    py::array_t<float> out(count);
    counts.append(queries.count), distances.append(out);
    if (!count) continue;
    total += count;
    SurfaceSearch search{};
    search.queries = queries.view, search.targets = targets.view, search.distances = out.mutable_data();
    std::copy_n(grid.spacing, 3, search.spacing);
    search.squares_y = squares_y.data(), search.squares_z = squares_z.data() + reach_z;
    search.max_square = static_cast<double>(max_distances[i / 2]) * max_distances[i / 2];
    // Every distance is exact, so how the slices are split cannot change one.
    const int64_t parts = std::max<int64_t>(1, std::min<int64_t>(count / kQueriesPerTask, threads));
    for (int64_t part = 0; part < parts; ++part) {
      search.first_slice = queries.view.size[0] * part / parts;
      search.end_slice = queries.view.size[0] * (part + 1) / parts;
      if (search.first_slice < search.end_slice) tasks.push_back(search);
    }
  }
  {
    const py::gil_scoped_release unlocked;
    const SurfaceSearchLoop loop = dispatch([](auto isa) { return surface_search_loop(isa); });
    parallel_for_allocating(tasks.size(), total * kSearchBlock, threads, [&](int64_t i) { run(loop, tasks[i]); });
  }
  return py::make_tuple(counts, distances);
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("surface_distances", surface_distances); });

}  // namespace fastcore
