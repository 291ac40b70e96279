// The label vote: checks the tensors, and shares the output's rows among the threads.
#include "vote.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

bool holds_labels(const Tensor& t) { return t.on_cpu && t.dtype == Dtype::i16 && t.contiguous() && t.aligned(); }

void vote(py::handle labels_in, const std::vector<int>& origin, const std::vector<int>& whole, py::handle grid,
          py::handle affine, int16_t outside, int ties, py::handle out_in, int threads) {
  const Tensor labels(labels_in), out(out_in);
  const int rank = labels.ndim - 1;
  require(holds_labels(labels) && holds_labels(out) && (rank == 2 || rank == 3) && out.ndim == labels.ndim &&
              out.shape[0] == labels.shape[0],
          "the labels and the output must be contiguous int16 CPU tensors of shape (channels, x, y[, z])");
  require(origin.size() == size_t(rank) && whole.size() == size_t(rank), "each axis needs an origin and a length");
  require(ties >= 0 && ties <= static_cast<int>(Ties::highest), "there is no such rule for ties");
  if (!out.numel) return;
  const int64_t channels = out.shape[0], voxels = labels.numel / channels, columns = out.shape[rank];
  const int64_t rows = out.numel / channels / columns;
  require(voxels < INT32_MAX, "a channel of the labels must have fewer than 2^31 voxels");

  Ballot ballot{};
  ballot.rank = rank, ballot.outside = outside, ballot.ties = static_cast<Ties>(ties);
  constexpr int kLongest = 1 << 21;  // so that coordinates can be rounded as floats
  for (int axis = 0; axis < rank; ++axis) {
    require(origin[axis] >= 0 && origin[axis] + labels.shape[axis + 1] <= whole[axis] && whole[axis] < kLongest &&
                out.shape[axis + 1] < kLongest,
            "the labels must lie inside the image, and each side must be shorter than 2^21");
    ballot.box[axis] = labels.shape[axis + 1], ballot.size[axis] = out.shape[axis + 1];
    ballot.origin[axis] = origin[axis], ballot.whole[axis] = whole[axis];
  }
  if (grid.is_none()) {
    const float* row = floats(affine, rank * (rank + 1), "the affine");
    for (int axis = 0; axis < rank; ++axis, row += rank + 1)
      std::copy_n(row, rank, ballot.matrix[axis]), ballot.shift[axis] = row[rank];
  } else {
    ballot.grid = floats(grid, rows * columns * rank, "the grid");
  }
  const py::gil_scoped_release unlocked;

  const VoteLoop loop = dispatch([](auto isa) { return vote_loop(isa); });
  for (int64_t channel = 0; channel < channels; ++channel) {
    ballot.labels = reinterpret_cast<const int16_t*>(labels.data) + channel * voxels;
    int16_t* const first = reinterpret_cast<int16_t*>(out.data) + channel * rows * columns;
    parallel_for(rows, rows * columns, threads, [&](int64_t row) { loop(ballot, row, first + row * columns); });
  }
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("vote", vote); });

}  // namespace fastcore
