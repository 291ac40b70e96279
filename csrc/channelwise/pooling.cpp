// Max pooling, and linear maps that act on each axis alone: average pooling, upsampling and their gradients.
#include <cstring>

#include "walk.h"

namespace fastcore::channelwise {
namespace {

Walk walk_of(py::handle input, py::handle output, const Axis& depth, const Axis& height, const Axis& width,
             int threads) {
  const Walk walk({input, "the input"}, {output, "the output"}, depth, height, kTasksPerThread * threads);
  require(width.inputs == walk.input.width && width.outputs == walk.output.width, "the rows must fit their axis");
  return walk;
}

void resample(py::handle input, py::handle output, const Axis& depth, const Axis& height, const Axis& width,
              int threads) {
  const Walk walk = walk_of(input, output, depth, height, width, threads);
  const py::gil_scoped_release unlocked;
  walk.for_each_tile(width.inputs, 1, threads, [&](const Tile& tile, auto box, float* plane, float* spare) {
    for (int64_t z = tile.z; z < tile.z_end; ++z) {
      walk.for_each_row(tile, box, z, plane, [&](const Row& row) { walk.loops.resample(row, width.columns(), spare); });
      walk.write(tile, z, plane);
    }
  });
}

int64_t* indices_like(py::handle indices_in, py::handle output) {
  const Tensor indices(indices_in);
  require(indices.on_cpu && indices.dtype == Dtype::i64 && indices.contiguous() && indices.aligned() &&
              indices.same_shape(Tensor(output)),
          "the indices must be a contiguous int64 CPU tensor of the output's shape");
  return reinterpret_cast<int64_t*>(indices.data);
}

void max_pool(py::handle input, py::handle output, py::handle indices_in, const Axis& depth, const Axis& height,
              const Axis& width, int threads) {
  const Walk walk = walk_of(input, output, depth, height, width, threads);
  require(!depth.has_gaps && !height.has_gaps && !width.has_gaps, "each window must hold a voxel");
  require(walk.output.is_contiguous(), "the maxima must be contiguous");
  int64_t* const indices = indices_in.is_none() ? nullptr : indices_like(indices_in, output);
  const py::gil_scoped_release unlocked;
  walk.for_each_tile(walk.plane_vectors(), 1, threads, [&](const Tile& tile, auto box, float* plane, float* found) {
    const int64_t voxels = walk.voxels(tile);
    for (int64_t z = tile.z; z < tile.z_end; ++z) {
      walk.for_each_row(tile, box, z, plane, [&](const Row& row) {
        walk.loops.maximum(row, width.columns(), indices ? found + (row.output - plane) : nullptr);
      });
      walk.write(tile, z, plane);
      if (!indices) continue;
      walk.loops.from_lanes(found, voxels, tile.channels, plane, {0, voxels, 1});
      for (int c = 0; c < tile.channels; ++c) {
        int64_t* const wide = indices + (walk.start(tile, z) - walk.output.data) + c * walk.output.voxels();
        for (int64_t i = 0; i < voxels; ++i) {
          int32_t index;
          std::memcpy(&index, plane + c * voxels + i, sizeof index);
          wide[i] = index;
        }
      }
    }
  });
}

const Binding binding([](py::module_& m) {
  m.def("resample_axes", resample);
  m.def("max_pool", max_pool);
});

}  // namespace
}  // namespace fastcore::channelwise
