// Runs a gather's program on rows of floats in L1, an instruction at a time, so that each one rounds by itself.
#pragma once

#include "gather_read.h"

namespace fastcore {
namespace {

// Some rows of one plane of a block, in one channel. Each row spans the block, and `pitch` is a multiple of kLanes.
struct OutputRows {
  float* values;
  int64_t pitch;
  int channel, plane;
  Span rows;
};

// The number of a row's first voxel within its channel.
FASTCORE_INLINE int64_t first_voxel(const GatherBlock& block, int plane, int row) {
  const int64_t height = block.plan.size[1];
  return (block.row_axis ? plane * height + row : row * height + plane) * block.plan.size[2] + block.span[2].start;
}

// y log2(x), which needs more bits than a float has, as a whole number and the rest.
struct Exponent {
  Ints whole;
  Vec rest;
};

// For normal x > 0 and finite y.
FASTCORE_INLINE Exponent exponent_of_power(Vec x, double y) {
  using Doubles = Lanes<double>::type;
  const Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;  // leaves a factor in [sqrt(1/2), sqrt(2))
  const Doubles m = __builtin_convertvector((Vec)((Bits)x - ((Bits)exponent << 23)), Doubles);
  // ln(m) = 2 atanh(s), by its series.
  const Doubles s = (m - 1) / (m + 1), s2 = s * s, s4 = s2 * s2;
  const Doubles series = (1 + s2 * (1. / 3)) + s4 * ((1. / 5 + s2 * (1. / 7)) + s4 * (1. / 9 + s2 * (1. / 11)));
  // Integers become doubles by way of floats. GCC 12 crashes on the direct conversion, for AVX-512 at -O0.
  const Doubles binade = __builtin_convertvector(__builtin_convertvector(exponent, Vec), Doubles);
  const Doubles t = (s * (y * 2.8853900817779268)) * series + y * binade;
  const Ints k = nearest_integer(min(max(__builtin_convertvector(t, Vec), splat(-200.f)), splat(200.f)));
  return {k, __builtin_convertvector(t - __builtin_convertvector(__builtin_convertvector(k, Vec), Doubles), Vec)};
}

// To about one ulp.
FASTCORE_INLINE Vec power_of_two(const Exponent& exponent) {
  const Ints k = exponent.whole;
  const Vec r = min(max(exponent.rest, splat(-1.f)), splat(1.f));
  Vec p = r * 1.52527338e-5f + 1.54035304e-4f;  // 2^r, by its series
  p = (((p * r + 1.33335581e-3f) * r + 9.61812911e-3f) * r + 5.55041087e-2f) * r + 0.240226507f;
  p = (p * r + 0.693147181f) * r + 1.f;
  // 2^k in two factors, since the result may overflow or be subnormal.
  return p * (Vec)(((k >> 1) + 127) << 23) * (Vec)((k - (k >> 1) + 127) << 23);
}

void raise_to_power(float* values, int64_t n, float y) {
  if (y == 2) {
    for (int64_t i = 0; i < n; ++i) values[i] *= values[i];
    return;
  }
  const Vec of_zero = splat(__builtin_powf(0.f, y)), of_minus_one = splat(__builtin_powf(-1.f, y));
  const Ints not_finite = splat(y - y) != 0.f;
  const auto is_normal = [](Vec x) { return (abs(x) >= 0x1p-126f) & (abs(x) < __builtin_inff()); };
  // In two loops, since one chain of dependent steps would be too long for the CPU to overlap with the next.
  constexpr int kVectors = 32;
  Exponent exponents[kVectors];
  for (; n > 0; n -= kVectors * kLanes) {
    const int vectors = n < kVectors * kLanes ? n / kLanes : kVectors;
    for (int i = 0; i < vectors; ++i) {
      const Vec x = load<Vec>(values + i * kLanes);
      exponents[i] = exponent_of_power(is_normal(x) ? abs(x) : splat(1.f), y);
    }
    for (int i = 0; i < vectors; ++i, values += kLanes) {
      const Vec x = load<Vec>(values), power = power_of_two(exponents[i]);
      const Ints zero = (Ints)x == 0, rare = ~(zero | is_normal(x)) | not_finite;
      store(values, zero ? of_zero : x < 0.f ? power * of_minus_one : power);
      if (any(rare))
        for (int lane = 0; lane < kLanes; ++lane)
          if (rare[lane]) values[lane] = __builtin_powf(x[lane], y);
    }
  }
}

template <int opcode>
void apply_to_all(float* values, int64_t n, float a, float b) {
  for (int64_t i = 0; i < n; ++i) values[i] = gather::apply(opcode, values[i], a, b);
}

// Any instruction but a box or a buffer, on n floats, where n is a multiple of kLanes.
void run_elementwise(const gather::Instruction& step, const float* numbers, int channel, float* values, int64_t n) {
  using namespace gather;
  if (step.opcode == kCast)
    return with_type(step.a.stride, [&](auto tag) {
      for (int64_t i = 0; i < n; ++i) values[i] = cast(values[i], tag.value);
    });
  const float a = *floats_of(step.a, numbers, channel), b = *floats_of(step.b, numbers, channel);
  if (step.opcode == kPower) return raise_to_power(values, n, a);
  // In the order of Opcode.
  static constexpr decltype(&apply_to_all<kAdd>) kLoops[] = {
      apply_to_all<kAdd>,   apply_to_all<kSubtract>,         apply_to_all<kMultiply>,  apply_to_all<kDivide>,   nullptr,
      apply_to_all<kClamp>, apply_to_all<kNormalizeNonzero>, apply_to_all<kKeepAbove>, apply_to_all<kKeepBelow>};
  kLoops[step.opcode](values, n, a, b);
}

void add_buffer(const GatherBlock& block, const OutputRows& part, const float* buffer) {
  const int n = block.span[2].count;
  for (int row = 0; row < part.rows.count; ++row) {
    const float* __restrict from = buffer + first_voxel(block, part.plane, part.rows.start + row);
    float* __restrict to = part.values + row * part.pitch;
    for (int i = 0; i < n; ++i) to[i] += from[i];
  }
}

void fill_box(const GatherBlock& block, const OutputRows& part, const float* corners, float fill, bool outside) {
  const auto within = [&](int axis, int index) { return index >= corners[axis] && index < corners[3 + axis]; };
  const Span columns = block.span[2];
  const int start = gather::clamp(corners[2] - columns.start, 0, columns.count);
  const int stop = gather::clamp(corners[5] - columns.start, start, columns.count);
  const bool plane_within = within(1 - block.row_axis, part.plane);
  for (int row = 0; row < part.rows.count && (plane_within || outside); ++row) {
    const auto set = [&, to = part.values + row * part.pitch](int from, int end) {
      for (int i = from; i < end; ++i) to[i] = fill;
    };
    if (plane_within && within(block.row_axis, part.rows.start + row))
      outside ? (set(0, start), set(stop, columns.count)) : set(start, stop);
    else if (outside)
      set(0, columns.count);
  }
}

void run_program(const GatherBlock& block, const OutputRows& part) {
  const Plan& plan = block.plan;
  for (int index = 0; index < plan.length; ++index) {
    const gather::Instruction& step = block.instructions[plan.program + plan.source_length + index];
    const auto floats = [&](const gather::Operand& operand) { return floats_of(operand, block.numbers, part.channel); };
    if (step.opcode == gather::kAddBuffer)
      add_buffer(block, part, floats(step.a));
    else if (step.opcode == gather::kFillBox || step.opcode == gather::kFillOutsideBox)
      fill_box(block, part, floats(step.a), *floats(step.b), step.opcode == gather::kFillOutsideBox);
    else
      run_elementwise(step, block.numbers, part.channel, part.values, part.rows.count * part.pitch);
  }
}

}  // namespace
}  // namespace fastcore
