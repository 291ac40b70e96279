// Calls one loop of csrc/simd, with no Python: `runner OP NUMBER...`. cases.py gives each op's numbers and buffers.
// The buffers come on stdin, each after its size in eight bytes, and go back on stdout as the loop left them.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "box_convert.h"
#include "box_overlap.h"
#include "dice.h"
#include "dice_metric.h"
#include "gather.h"
#include "nms.h"
#include "step.h"

namespace fastcore {
namespace {

constexpr isa::baseline kIsa;  // NEON on aarch64
constexpr int kWidth = 512;

char** arguments;
std::vector<std::vector<char>> buffers;

double number() { return std::atof(*arguments++); }

template <class T = int64_t>
T whole() {
  return static_cast<T>(std::atoll(*arguments++));
}

template <class T = char>
T* buffer(size_t index) {
  return buffers.at(index).empty() ? nullptr : reinterpret_cast<T*>(buffers[index].data());
}

Rows rows(size_t index) { return {buffer(index), whole<Dtype>(), whole(), whole(), whole()}; }

Slab slab() {
  Slab s{rows(0), rows(1), {whole<bool>(), whole<bool>(), whole()}, whole(), whole(), kWidth};
  s.scratch = static_cast<float*>(std::aligned_alloc(64, 4 * kScratchBlocks * (s.classes + 1) * (kWidth + kRowGap)));
  return s;
}

void dice() {
  const Slab s = slab();
  DiceOptions options{whole<Activation>(), whole<DiceForm>(), whole<Term>()};
  for (float* to : {&options.fp_weight, &options.fn_weight, &options.smoothing, &options.gamma}) *to = number();
  options.alpha_negative = number(), options.alpha_positive = number();
  Rows gradient = s.values;
  gradient.data = buffer(5);
  LabelCheck check;
  dice_loops(kIsa).accumulate_sums(s, options, buffer<float>(2), {}, buffer<DiceSums>(4), check);
  dice_loops(kIsa).write_gradient(s, options, buffer<float>(2), buffer<DiceSumGrads>(3), gradient);
}

void dice_metric() {
  const Slab s = slab();
  count_loop(kIsa)(s, whole<PredictionKind>(), buffer<Counts>(2));
}

void step() {
  const StepSlice slice{buffer(0), buffer(1), {buffer(2), buffer(3), buffer(4)}, whole<Dtype>(), whole()};
  StepScalars s{};
  for (double* to :
       {&s.grad_scale, &s.sign, &s.decay, &s.param_scale, &s.lr, &s.beta1, &s.grad_weight, &s.beta2, &s.eps})
    *to = number();
  s.inverse_sqrt_bias2 = number(), s.nesterov = whole<bool>();
  *buffer<double>(5) = step_loops(kIsa).squared_norm(slice, s.grad_scale);
  step_loops(kIsa).update(slice, s);
}

float* gather_scratch(int64_t floats) {
  return static_cast<float*>(std::memset(std::aligned_alloc(64, (floats + 15) / 16 * 64), 0, 4 * floats));
}

// The whole output as one block.
void gather_sample() {
  gather::Plan plan = *buffer<gather::Plan>(1);
  plan.source = reinterpret_cast<intptr_t>(buffer(0) + whole());
  plan.out = reinterpret_cast<intptr_t>(buffer(4));
  const auto all = [&](int axis) { return Span{0, static_cast<int>(plan.size[axis])}; };
  gather_loop(kIsa)({plan,
                     buffer<gather::Instruction>(2),
                     buffer<float>(3),
                     {all(0), all(1), all(2)},
                     1,
                     GatherGoal::store,
                     nullptr,
                     nullptr,
                     gather_scratch});
}

void box_convert() {
  const BoxRows boxes{buffer(0), whole<bool>(), whole(), whole(), whole(), whole()};
  BoxPlan p{whole<int>(), whole<bool>()};
  for (int* to : {p.first, p.second, p.high_corner})
    for (int c = 0; c < p.width; ++c) to[c] = whole<int>();
  for (double* to : {p.first_weight, p.second_weight, p.low, p.high, p.divisor, p.factor, p.offset})
    for (int c = 0; c < p.width; ++c) to[c] = number();
  *buffer<bool>(2) = convert_loop(kIsa)(boxes, p, buffer(1));
}

void box_overlap() {
  const auto matrix = [](size_t index) { return Matrix{buffer(index), whole(), whole(), whole()}; };
  overlap_loop(kIsa)(
      {matrix(0), matrix(1), matrix(2), buffer(3), whole<Measure>(), whole<int>(), whole<bool>(), whole<bool>()});
}

void nms() {
  const int axes = whole<int>();
  const int64_t kept = whole();
  const float iou_threshold = number();
  for (size_t i = 0; i < buffers.at(2).size(); ++i)
    buffer<bool>(2)[i] =
        nms_loop(kIsa, axes)(buffer<float>(0) + i * (2 * axes + 2), buffer<float>(1), kept, iou_threshold);
}

}  // namespace
}  // namespace fastcore

int main(int, char** argv) {
  using namespace fastcore;
  const std::map<std::string, void (*)()> ops = {{"dice", dice},
                                                 {"dice_metric", dice_metric},
                                                 {"step", step},
                                                 {"gather", gather_sample},
                                                 {"nms", nms},
                                                 {"box_convert", box_convert},
                                                 {"box_overlap", box_overlap}};
  for (uint64_t size; std::fread(&size, sizeof size, 1, stdin);)
    if (std::fread(buffers.emplace_back(size).data(), 1, size, stdin) != size) return 1;
  arguments = argv + 2;
  ops.at(argv[1])();
  for (const auto& data : buffers) std::fwrite(data.data(), 1, data.size(), stdout);
  return *arguments != nullptr;  // numbers left over
}
