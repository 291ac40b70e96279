// Linear grid sampling: checks and threads.
#include "grid_sample.h"

#include <vector>

#include "tensor.h"
#include "workspace.h"

namespace fastcore::grid_sample {
namespace {

// A (sample, axis, point) tensor. torch's grids list the image's last axis first.
struct Grid {
  Coordinates first{};
  int64_t sample_stride = 0;

  Grid() = default;
  Grid(py::handle handle, int64_t samples, const Block& all) {
    const Tensor t(handle);
    require(t.on_cpu && t.dtype == Dtype::f32 && t.aligned() && t.ndim == 3 && t.shape[0] == samples &&
                t.shape[1] == all.axes && t.shape[2] == all.points,
            "the grid must be a float32 CPU tensor of shape (sample, axis, point)");
    first = {reinterpret_cast<float*>(t.data), t.strides[1], t.strides[2]}, sample_stride = t.strides[0];
    if (!all.is_displacement) first.data += (all.axes - 1) * first.axis_stride, first.axis_stride *= -1;
  }

  Coordinates of(int64_t sample) const {
    return {first.data + sample * sample_stride, first.axis_stride, first.stride};
  }
};

struct Problem {
  Block all{};
  Grid grid;
  int64_t samples, blocks, per_sample, numel;  // blocks and outputs of a sample, and all outputs
  Loops loop;

  Problem(py::handle image_in, py::handle grid_in, bool is_displacement, bool clamps, bool aligns_corners) {
    const Tensor image(image_in), points(grid_in);
    require((image.ndim == 4 || image.ndim == 5) && image.numel && points.ndim == 3, "the image must be 2D or 3D");
    samples = image.shape[0], all.channels = image.shape[1], all.axes = image.ndim - 2;
    all.voxels = image.numel / (samples * all.channels), all.points = points.shape[2];
    require(all.voxels <= INT32_MAX, "the image is too large");
    require(!is_displacement || all.points == all.voxels, "there must be a displacement for each voxel");
    for (int axis = 0; axis < all.axes; ++axis) {
      all.sizes[axis] = int(image.shape[2 + axis]);
      require(all.sizes[axis] > 1 && all.sizes[axis] <= 1 << 20, "each axis must have from 2 to 2^20 voxels");
    }
    all.is_displacement = is_displacement, all.clamps = clamps, all.aligns_corners = aligns_corners;
    all.image = floats(image_in, image.numel, "the image");
    grid = Grid(grid_in, samples, all);
    blocks = divide_up(all.points, kBlock), per_sample = all.channels * all.points, numel = samples * per_sample;
    loop = dispatch([&](auto isa) { return loops(isa, all.axes); });
  }

  Block block(int64_t sample, int64_t index) const {
    Block b = all;
    b.image += sample * all.channels * all.voxels, b.grid = grid.of(sample);
    b.first = index * kBlock, b.count = int(std::min<int64_t>(kBlock, all.points - b.first));
    return b;
  }

  // Whether body(task, sample, block) is true of each block.
  template <class F>
  bool all_of(int threads, F body) const {
    std::atomic<bool> holds{true};
    parallel_for(samples * blocks, 8 * numel, threads, [&](int64_t task) {
      if (!body(task, task / blocks, block(task / blocks, task % blocks))) holds = false;
    });
    return holds;
  }
};

bool forward(py::handle image, py::handle grid, bool is_displacement, bool clamps, bool aligns_corners,
             py::handle output, int threads) {
  const Problem p(image, grid, is_displacement, clamps, aligns_corners);
  float* const out = floats(output, p.numel, "the output");
  const py::gil_scoped_release unlocked;
  return p.all_of(threads,
                  [&](int64_t, int64_t n, const Block& b) { return p.loop.sample(b, out + n * p.per_sample); });
}

// Either gradient may be None. If they share their memory, it gets their sum.
bool backward(py::handle image, py::handle grid, bool is_displacement, bool clamps, bool aligns_corners,
              py::handle upstream_in, py::handle image_out, py::handle grid_out, int threads) {
  const Problem p(image, grid, is_displacement, clamps, aligns_corners);
  const int64_t channels = p.all.channels, voxels = p.all.voxels, planes = p.all.sizes[0], plane = voxels / planes;
  const float* const upstream = floats(upstream_in, p.numel, "the output's gradient");
  float* const of_image = optional_floats(image_out, p.samples * channels * voxels, "a gradient");
  const Grid of_grid = grid_out.is_none() ? Grid() : Grid(grid_out, p.samples, p.all);
  std::vector<Planes> read(p.samples * p.blocks);
  const py::gil_scoped_release unlocked;
  const bool is_finite = p.all_of(threads, [&](int64_t task, int64_t n, const Block& b) {
    return p.loop.grid_gradient(b, upstream + n * p.per_sample, of_grid.of(n), &read[task]);
  });
  if (!is_finite || !of_image) return is_finite;
  // A task owns some planes, and goes through the blocks that read them. So each voxel gets its terms in one order,
  // however the planes are shared out.
  const int64_t parts = std::min(planes, divide_up(threads > 1 ? 2 * threads : 1, p.samples));
  parallel_for(p.samples * parts, 8 * p.numel, threads, [&](int64_t task) {
    const int64_t n = task / parts, part = task % parts;
    const Planes owned{int(planes * part / parts), int(planes * (part + 1) / parts)};
    float* const sums = of_image + n * channels * voxels;
    for (int64_t c = 0; c < channels && of_image != of_grid.first.data; ++c)
      std::fill(sums + c * voxels + owned.first * plane, sums + c * voxels + owned.end * plane, 0.f);
    for (int64_t i = 0; i < p.blocks; ++i) {
      const Planes& wanted = read[n * p.blocks + i];
      if (wanted.first < owned.end && owned.first < wanted.end)
        p.loop.add_image_gradient(p.block(n, i), upstream + n * p.per_sample, sums, owned);
    }
  });
  return true;
}

const Binding binding([](py::module_& m) {
  m.def("grid_sample", forward);
  m.def("grid_sample_gradients", backward);
});

}  // namespace
}  // namespace fastcore::grid_sample
