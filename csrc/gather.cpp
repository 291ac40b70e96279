// The gather of a fused augmentation: checks every plan against its source, and splits the batch among threads.
#include "gather.h"

#include <cstring>
#include <string_view>
#include <vector>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kTaskVoxels = 8192;
constexpr int64_t kLongestAxis = 1 << 22;  // coordinates are fp32
constexpr int64_t kFarthest = INT32_MAX;   // and offsets within a channel are int32

template <class T>
std::vector<T> unpacked(std::string_view bytes) {
  require(!bytes.empty() && bytes.size() % sizeof(T) == 0, "a table has the wrong length");
  std::vector<T> items(bytes.size() / sizeof(T));
  std::memcpy(items.data(), bytes.data(), bytes.size());
  return items;
}

void check(const gather::Plan& plan, const Tensor& source, const gather::Shape& out, int64_t floats) {
  const Dtype dtype = source.dtype;
  require(source.on_cpu && source.numel > 0 && plan.type == static_cast<int>(dtype) && dtype != Dtype::f64 &&
              dtype <= Dtype::i16,
          "a source must be a CPU tensor of a dtype that float32 holds");
  require(plan.mode >= 0 && plan.mode <= gather::kLinear && plan.padding >= 0 && plan.padding <= gather::kReflection,
          "unknown mode or padding");
  const int64_t item = kItemSize[plan.type], start = plan.source - reinterpret_cast<intptr_t>(source.data);
  int64_t last = 0, low = start / item, high = low, reach = 0;
  for (int axis = 0; axis < source.ndim; ++axis) last += (source.shape[axis] - 1) * source.strides[axis];
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = plan.size[axis], stride = plan.stride[axis];
    require(size > 0 && size < kLongestAxis && stride <= kFarthest && stride >= -kFarthest, "a window is too large");
    require(plan.mode != gather::kCopy || size == out.size[axis], "a window does not have the output's shape");
    (stride < 0 ? low : high) += (size - 1) * stride;
    reach += (size - 1) * std::abs(stride);
  }
  require(plan.channel_stride >= 0 && (out.channels == 1 || plan.channel_stride <= last) && reach <= kFarthest &&
              plan.source % item == 0 && low >= 0 && high + (out.channels - 1) * plan.channel_stride <= last,
          "a window reaches outside its source");
  const int64_t steps = plan.mode == gather::kCopy ? 0 : 3 * (out.size[0] + out.size[1] + out.size[2]);
  require(plan.numbers >= 0 && plan.numbers <= floats && plan.holes >= 0 && plan.holes <= floats &&
              plan.numbers + 2 * out.channels + plan.holes * (6 + out.channels) + steps <= floats,
          "a plan reaches outside its table");
}

// `as_gpu` runs the GPU kernel's code instead of the vector loops, so that it can be tested without a GPU.
void gather_batch(const py::list& sources, const py::bytes& table, const py::bytes& floats, py::handle output,
                  bool as_gpu, int threads) {
  const auto plans = unpacked<gather::Plan>(table);
  const auto numbers = unpacked<float>(floats);
  const Tensor out(output);
  require(out.on_cpu && out.ndim == 5 && out.numel > 0 && out.dtype != Dtype::other && out.contiguous(),
          "the output must be a contiguous 5-D CPU tensor");
  require(plans.size() == sources.size() && out.shape[0] == static_cast<int64_t>(plans.size()), "one plan per sample");
  const int64_t voxels = out.shape[2] * out.shape[3] * out.shape[4],
                sample_bytes = out.numel / out.shape[0] * kItemSize[static_cast<int>(out.dtype)];
  require(*std::max_element(out.shape + 1, out.shape + 5) < kLongestAxis && voxels <= kFarthest,
          "the output is too large");
  const gather::Shape shape{int(out.shape[1]), {int(out.shape[2]), int(out.shape[3]), int(out.shape[4])}};
  for (size_t i = 0; i < plans.size(); ++i) check(plans[i], Tensor(sources[i]), shape, numbers.size());
  prepare_output(out);
  const py::gil_scoped_release unlocked;

  const int rows = std::max<int64_t>(1, kTaskVoxels / shape.size[2]), parts = (shape.size[1] + rows - 1) / rows;
  const GatherLoop loop = dispatch([](auto isa) { return gather_loop(isa); });
  parallel_for(plans.size() * shape.size[0] * parts, out.numel, threads, [&](int64_t task) {
    const int64_t sample = task / parts / shape.size[0];
    const gather::Plan& plan = plans[sample];
    const int plane = task / parts % shape.size[0], first = task % parts * rows,
              end = std::min(first + rows, shape.size[1]);
    if (!as_gpu)
      return loop(
          {plan, numbers.data() + plan.numbers, shape, out.data + sample * sample_bytes, out.dtype, plane, first, end});
    for (int i = (plane * shape.size[1] + first) * shape.size[2]; i < (plane * shape.size[1] + end) * shape.size[2];
         ++i)
      gather::gather_voxel(plan, numbers.data(), shape, out.data, static_cast<int>(out.dtype), sample, i);
  });
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("gather", gather_batch); });

}  // namespace fastcore
