// The gather's tables, copied out of Python and checked against the tensors that they point into.
#pragma once

#include <cstring>
#include <string_view>
#include <vector>

#include "gather.h"
#include "tensor.h"

namespace fastcore {

class GatherTables {
 public:
  std::vector<gather::Plan> plans;
  std::vector<gather::Instruction> instructions;
  std::vector<float> numbers;

  // `tables` is a Tables of fastcore/_ops/gather/tables.py.
  explicit GatherTables(const py::tuple& tables)
      : plans(unpacked<gather::Plan>(tables[0], 0)),
        instructions(unpacked<gather::Instruction>(tables[1], 0)),
        numbers(unpacked<float>(tables[2], kNumbersSlack)),
        tensors_(tables[3]) {
    for (const gather::Plan& plan : plans) {
      check_source(plan);
      check_mode(plan);
      check_programs(plan);
    }
  }

  // `outs` is a list of tensors, which the plans' outputs fill in order. `labels` have one channel.
  void check_outputs(const py::list& outs, bool labels) const {
    auto plan = plans.begin();
    for (const py::handle handle : outs) {
      const Tensor out(handle);
      require(out.on_cpu && out.aligned() && out.contiguous(), "an output must be a contiguous CPU tensor");
      const int64_t item = kItemSize[static_cast<int>(out.dtype)];
      for (int64_t filled = 0; filled < out.numel; ++plan) {
        require(plan != plans.end() && holds(out, plan->out_type) &&
                    plan->out == reinterpret_cast<intptr_t>(out.data + filled * item),
                "an output does not match its plan in the table");
        filled += (labels ? 1 : plan->channels) * voxels_of(*plan);
        require(filled <= out.numel, "an output is too small for its plan in the table");
      }
      prepare_output(out);
    }
    require(plan == plans.end(), "a plan in the table has no output");
  }

 private:
  static constexpr int64_t kLongestAxis = 1 << 22;  // coordinates are fp32
  static constexpr int64_t kFarthest = INT32_MAX;   // and offsets within a channel are int32

  template <class T>
  static std::vector<T> unpacked(const py::bytes& object, size_t slack) {
    const std::string_view bytes = object;
    require(bytes.size() % sizeof(T) == 0, "a table has the wrong length");
    std::vector<T> items(bytes.size() / sizeof(T) + slack);
    if (!bytes.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
    return items;
  }

  static bool between(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }

  // Python passes a uint16 tensor as int16.
  static bool holds(const Tensor& tensor, int64_t type) {
    const int64_t code = type == gather::kBool ? gather::kU8 : type == gather::kU16 ? gather::kI16 : type;
    return tensor.dtype != Dtype::other && code == static_cast<int>(tensor.dtype);
  }

  // The tensors come in the order of their use: a plan's source, its displacement, and then its operands.
  Tensor next_tensor() {
    require(used_ < tensors_.size(), "the table names more tensors than there are");
    return Tensor(tensors_[used_++]);
  }

  void check_numbers(int64_t start, int64_t count) const {
    const int64_t size = numbers.size() - kNumbersSlack;
    require(between(start, 0, size) && count <= size - start, "a plan reaches outside its table");
  }

  void check_floats(int64_t address, int64_t count) {
    const Tensor tensor = next_tensor();
    require(tensor.on_cpu && tensor.dtype == Dtype::f32 && tensor.contiguous() && tensor.aligned() &&
                address == reinterpret_cast<intptr_t>(tensor.data) && count <= tensor.numel,
            "a tensor in the table is not float32, contiguous, on the CPU and large enough");
  }

  void check_source(const gather::Plan& plan) {
    const Tensor source = next_tensor();
    require(source.on_cpu && source.numel > 0 && holds(source, plan.type),
            "a source must be a CPU tensor of its plan's dtype");
    const int64_t item = kGatherItemSize[plan.type], start = plan.source - reinterpret_cast<intptr_t>(source.data);
    int64_t last = 0, low = start / item, high = low, reach = 0, voxels = 1;
    for (int axis = 0; axis < source.ndim; ++axis) last += (source.shape[axis] - 1) * source.strides[axis];
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t length = plan.window[axis], stride = plan.stride[axis];
      require(between(length, 1, kLongestAxis - 1) && between(stride, -kFarthest, kFarthest) &&
                  between(plan.size[axis], 1, kLongestAxis - 1) && (voxels *= plan.size[axis]) <= kFarthest &&
                  between(plan.origin[axis], -kLongestAxis, kLongestAxis),
              "a window or an output is too large");
      (stride < 0 ? low : high) += (length - 1) * stride;
      reach += (length - 1) * std::abs(stride);
    }
    require(between(plan.channels, 1, kLongestAxis - 1) && between(plan.channel_stride, 0, last) &&
                reach <= kFarthest && plan.source % item == 0 && low >= 0 &&
                high + (plan.channels - 1) * plan.channel_stride <= last,
            "a window reaches outside its source");
  }

  void check_mode(const gather::Plan& plan) {
    using namespace gather;
    const bool warps = plan.mode == kNearest || plan.mode == kLinear, separable = plan.mode == kSeparable;
    require(
        between(plan.mode, 0, kSeparable) && between(plan.padding, 0, kReflection) && between(plan.out_type, 0, kU16),
        "unknown mode, padding or dtype");
    int64_t count = warps ? 3 * (plan.size[0] + plan.size[1] + plan.size[2]) : 0;
    bool blends = plan.mode == kLinear;
    for (int axis = 0; axis < 3; ++axis) {
      require(
          between(plan.taps[axis], -separable, separable * kLongestAxis) && (plan.mode == kCopy || !plan.origin[axis]),
          "a plan has taps or an origin that its mode does not take");
      require(!separable || plan.taps[axis] || plan.size[axis] == plan.window[axis],
              "an axis without taps must have the same length in the window and the output");
      count += plan.size[axis] * (plan.taps[axis] < 0 ? 1 : 2 * plan.taps[axis]);
      blends |= plan.taps[axis] > 0;
    }
    require(!(blends && moves_wide_items(plan)), "this mode cannot keep the source's dtype exactly");
    check_numbers(plan.numbers, count);
    for (int axis = 0; axis < 3; ++axis) {
      const AxisTaps taps = taps_of(plan, numbers.data(), axis);
      unsigned highest = 0;
      for (int64_t i = 0; taps.indices && i < plan.size[axis] * taps.count; ++i)
        highest = std::max<unsigned>(highest, taps.indices[i]);
      require(highest < plan.window[axis], "a tap lies outside its window");
    }
    require(warps || !plan.displacement, "a plan has a displacement that its mode does not take");
    if (plan.displacement) check_floats(plan.displacement, 3 * voxels_of(plan));
  }

  void check_programs(const gather::Plan& plan) {
    using namespace gather;
    const int64_t size = instructions.size();
    require(between(plan.program, 0, size) && between(plan.source_length, 0, plan.mode == kSeparable ? size : 0) &&
                between(plan.length, 0, size - plan.program - plan.source_length),
            "a program reaches outside its table");
    const auto check = [&](const Operand& operand, int64_t count) {
      require(between(operand.stride, 0, kFarthest), "an operand in the table has a wrong stride");
      count += (plan.channels - 1) * operand.stride;
      operand.at < 0 ? check_numbers(~operand.at, count) : check_floats(operand.at, count);
    };
    for (int64_t index = 0; index < plan.source_length + plan.length; ++index) {
      const Instruction& step = instructions[plan.program + index];
      const bool positional = between(step.opcode, kAddBuffer, kFillOutsideBox);
      require(between(step.opcode, 0, kCast) && !(positional && index < plan.source_length) &&
                  (step.opcode != kCast || between(step.a.stride, 0, kU16)),
              "the table has an unknown instruction, or a source program has a box or a buffer");
      if (step.opcode == kCast) continue;
      check(step.a, step.opcode == kAddBuffer ? voxels_of(plan) : positional ? 6 : 1);
      check(step.b, 1);
    }
  }

  const py::list tensors_;
  size_t used_ = 0;
};

}  // namespace fastcore
