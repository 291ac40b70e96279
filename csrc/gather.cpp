// The gather's driver: cuts each plan's output into blocks, and deals them among threads.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "gather_tables.h"
#include "parallel.h"

namespace fastcore {
namespace {

// A thread's working memory. It is kept between calls, unless an unusual plan has made it large.
struct Scratch {
  static constexpr int64_t kKeptFloats = 1 << 20;
  std::unique_ptr<void, decltype(&std::free)> memory{nullptr, std::free};
  int64_t floats = 0;
  bool failed = false;
};

thread_local Scratch scratch;

float* get_scratch(int64_t floats) {
  if (floats > scratch.floats) {
    scratch.memory.reset(std::calloc(floats + 16, sizeof(float)));
    scratch.failed = !scratch.memory;
    scratch.floats = scratch.failed ? 0 : floats;
  }
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(scratch.memory.get()) + 63) & ~uintptr_t{63});
}

// How a plan's output is cut. It does not depend on the threads, so neither does the order of any sum.
struct Grid {
  int row_axis;
  int64_t block[3], counts[3], first_block;
};

// A block's length that is at most `most`, and cuts the axis into nearly equal parts.
int64_t even_length(int64_t length, double most, int64_t multiple = 1) {
  const int64_t limit = std::clamp<double>(most, 1, length), parts = (length + limit - 1) / limit;
  return std::min(length, ((length + parts - 1) / parts + multiple - 1) / multiple * multiple);
}

Grid grid_for(const gather::Plan& plan, const float* numbers, GatherGoal goal) {
  const bool warps = plan.mode == gather::kNearest || plan.mode == gather::kLinear;
  const bool along_depth =
      !warps && is_transposed(plan, 0) && (plan.window[1] == 1 || std::abs(plan.stride[0]) < std::abs(plan.stride[1]));
  const int row_axis = !along_depth, plane_axis = along_depth;
  const bool transposed = !warps && is_transposed(plan, row_axis), labels = goal == GatherGoal::labels;
  // In voxels. A plane is to stay in L1 or near it, and a block's source, kept planes and labels in L2.
  double columns = transposed ? 128 : warps ? 256 : 2048, plane = transposed ? 8192 : warps ? 3072 : 16384;
  double block = 32768. / plan.channels,
         fewest_planes = warps        ? 16
                         : transposed ? 8
                                      : 1,
         most_rows = plan.size[row_axis];
  if (plan.mode == gather::kSeparable) {
    double shrink[3], taps[3];  // source voxels for each output voxel, and taps
    for (int axis = 0; axis < 3; ++axis) {
      const AxisTaps along = taps_of(plan, numbers, axis);
      shrink[axis] = 1. * source_span(along, {0, static_cast<int>(plan.size[axis])}).count / plan.size[axis];
      taps[axis] = along.count;
    }
    columns = std::clamp((transposed ? 128 : 1024) / shrink[2], 16., 256.);
    const double source_columns = std::min<double>(columns, plan.size[2]) * shrink[2] + taps[2];
    most_rows = std::max(4., 24576 / source_columns / shrink[row_axis]);
    plane = std::min(labels ? 2048 : transposed ? 8192 : 4096., 49152 / taps[plane_axis]);
    // Each block resamples anew the planes that it shares with the block before it.
    fewest_planes = std::max(8., 8 * (taps[plane_axis] - 1) / shrink[plane_axis]);
    block *= 2;
  }
  Grid grid{row_axis, {}, {}, 0};
  const int64_t n = grid.block[2] = even_length(plan.size[2], columns, 16);
  const int64_t rows = grid.block[row_axis] = even_length(plan.size[row_axis], std::min(most_rows, plane / n));
  const double planes = std::max(fewest_planes, block / (rows * n));
  grid.block[plane_axis] = even_length(plan.size[plane_axis], labels ? std::min(planes, 49152. / (rows * n)) : planes);
  for (int axis = 0; axis < 3; ++axis) grid.counts[axis] = (plan.size[axis] + grid.block[axis] - 1) / grid.block[axis];
  return grid;
}

// All blocks of all plans, numbered in order.
class Blocks {
 public:
  Blocks(const GatherTables& tables, GatherGoal goal) : tables_(tables), goal_(goal) {
    for (const gather::Plan& plan : tables.plans) {
      Grid& grid = grids_.emplace_back(grid_for(plan, tables.numbers.data(), goal));
      grid.first_block = count_;
      count_ += grid.counts[0] * grid.counts[1] * grid.counts[2];
      elements_ += plan.channels * voxels_of(plan) * (plan.mode == gather::kCopy ? 1 : 4);
    }
  }

  // The number of a plan's first block. That of the plan after the last is the number of blocks.
  int64_t first(size_t plan) const { return plan < grids_.size() ? grids_[plan].first_block : count_; }

  // prepare(block, plan's number, block's number within the plan) says where a block's measurements go.
  template <class F>
  void run(int threads, F prepare) const {
    const GatherLoop loop = dispatch([](auto isa) { return gather_loop(isa); });
    std::atomic<bool> out_of_memory{false};
    const py::gil_scoped_release unlocked;
    parallel_for(count_, elements_, threads, [&](int64_t number) {
      const auto after = [](int64_t n, const Grid& grid) { return n < grid.first_block; };
      const size_t index = std::upper_bound(grids_.begin(), grids_.end(), number, after) - grids_.begin() - 1;
      const Grid& grid = grids_[index];
      const gather::Plan& plan = tables_.plans[index];
      GatherBlock block{
          plan,       tables_.instructions.data(), tables_.numbers.data(), {}, grid.row_axis, goal_, nullptr, nullptr,
          get_scratch};
      int64_t rest = number - grid.first_block;
      prepare(block, index, rest);
      for (const int axis : {2, grid.row_axis, 1 - grid.row_axis}) {
        const int64_t start = rest % grid.counts[axis] * grid.block[axis];
        block.span[axis] = {static_cast<int>(start),
                            static_cast<int>(std::min<int64_t>(grid.block[axis], plan.size[axis] - start))};
        rest /= grid.counts[axis];
      }
      loop(block);
      if (scratch.failed) out_of_memory = true;
      if (scratch.failed || scratch.floats > Scratch::kKeptFloats) scratch = {};
    });
    if (out_of_memory) throw std::bad_alloc();
  }

 private:
  const GatherTables& tables_;
  const GatherGoal goal_;
  std::vector<Grid> grids_;
  int64_t count_ = 0, elements_ = 0;
};

// Puts the axes of a copy in the order of the source's memory, for a measurement that needs no particular order.
// Returns the old number of each new axis.
std::array<int, 3> reorder_by_memory(gather::Plan& plan, const std::vector<gather::Instruction>& instructions) {
  std::array<int, 3> order{0, 1, 2};
  const auto first = instructions.begin() + plan.program;
  const auto positional = [](const auto& step) {
    return step.opcode >= gather::kAddBuffer && step.opcode != gather::kCast;
  };
  if (plan.mode != gather::kCopy || std::any_of(first, first + plan.length, positional)) return order;
  const gather::Plan old = plan;
  const auto distance = [&](int axis) { return old.window[axis] == 1 ? INT64_MAX : std::abs(old.stride[axis]); };
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return distance(a) > distance(b); });
  for (int axis = 0; axis < 3; ++axis) {
    const int from = order[axis];
    plan.stride[axis] = old.stride[from], plan.window[axis] = old.window[from];
    plan.size[axis] = old.size[from], plan.origin[axis] = old.origin[from];
  }
  return order;
}

void write_outputs(const py::tuple& packed, const py::list& outs, bool labels, int threads) {
  const GatherTables tables(packed);
  tables.check_outputs(outs, labels);
  Blocks(tables, labels ? GatherGoal::labels : GatherGoal::store).run(threads, [](auto&...) {});
}

// Fills a float64 tensor with five numbers for each channel of each plan.
void statistics(const py::tuple& packed, bool nonzero, py::handle output, int threads) {
  GatherTables tables(packed);
  for (gather::Plan& plan : tables.plans) reorder_by_memory(plan, tables.instructions);
  const Blocks blocks(tables, nonzero ? GatherGoal::nonzero_statistics : GatherGoal::statistics);
  std::vector<int64_t> starts{0};
  int64_t channels = 0;
  for (size_t i = 0; i < tables.plans.size(); ++i) {
    channels += tables.plans[i].channels;
    starts.push_back(starts.back() + (blocks.first(i + 1) - blocks.first(i)) * tables.plans[i].channels);
  }
  const Tensor out(output);
  require(out.on_cpu && out.dtype == Dtype::f64 && out.aligned() && out.contiguous() && out.numel == 5 * channels,
          "the statistics need a contiguous float64 CPU tensor with five numbers for each channel");
  std::vector<Moments> parts(starts.back());
  blocks.run(threads, [&](GatherBlock& block, size_t plan, int64_t number) {
    block.moments = &parts[starts[plan] + number * block.plan.channels];
  });
  double* to = reinterpret_cast<double*>(out.data);
  for (size_t i = 0; i < tables.plans.size(); ++i)
    for (int64_t channel = 0; channel < tables.plans[i].channels; ++channel) {
      Moments m;
      for (int64_t at = starts[i] + channel; at < starts[i + 1]; at += tables.plans[i].channels) merge(m, parts[at]);
      for (const double value : {m.count, m.low, m.high, m.sum / std::max(m.count, 1.), m.squares}) *to++ = value;
    }
}

py::object bounding_box(const py::tuple& packed, int threads) {
  GatherTables tables(packed);
  require(tables.plans.size() == 1, "the table must have one plan");
  const auto order = reorder_by_memory(tables.plans[0], tables.instructions);
  const Blocks blocks(tables, GatherGoal::bounding_box);
  std::vector<VoxelBox> parts(blocks.first(1));
  blocks.run(threads, [&](GatherBlock& block, size_t, int64_t number) { block.box = &parts[number]; });
  VoxelBox box;
  for (const VoxelBox& part : parts)
    for (int axis = 0; axis < 3; ++axis) extend(box, order[axis], part.start[axis], part.stop[axis]);
  if (!box.stop[0]) return py::none();
  return py::make_tuple(py::make_tuple(box.start[0], box.start[1], box.start[2]),
                        py::make_tuple(box.stop[0], box.stop[1], box.stop[2]));
}

const Binding binding([](py::module_& m) {
  m.def("gather", write_outputs);
  m.def("gather_statistics", statistics);
  m.def("gather_bounding_box", bounding_box);
});

}  // namespace
}  // namespace fastcore
