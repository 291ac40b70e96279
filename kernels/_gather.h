// What the gather does to one voxel. It includes nothing, so that both NVRTC and the host's compiler take it.
// fastcore/_ops/gather/reference.py defines the maths, and fastcore/_ops/gather/tables.py writes the tables.
#ifndef FASTCORE_GATHER_H
#define FASTCORE_GATHER_H

#ifdef __CUDACC__
#define FASTCORE_VOXEL static __device__ __forceinline__
#define FASTCORE_POWER powf
#else
#define FASTCORE_VOXEL static inline __attribute__((always_inline))
#define FASTCORE_POWER __builtin_powf
#endif

namespace gather {

enum Mode { kCopy, kNearest, kLinear, kSeparable };
enum Padding { kZeros, kBorder, kReflection };
enum Type { kF32, kF16, kBf16, kF64, kU8, kI8, kI16, kI32, kI64, kBool, kU16 };  // up to kI64, as in csrc/dtype.h
enum Opcode {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kClamp,
  kNormalizeNonzero,
  kKeepAbove,
  kKeepBelow,
  kAddBuffer,
  kFillBox,
  kFillOutsideBox,
  kCast
};

// One row of the table of plans. Strides are in elements, and may be negative.
struct Plan {
  long long source;  // the address of the window's first element
  long long type, channels, channel_stride, stride[3], window[3];
  long long out, out_type, size[3];  // an address, with the channels and voxels in C order
  long long mode, padding, origin[3];
  // Where its steps or taps start among the numbers. Steps: for each output axis, three rows of what its indices add to
  // the window's coordinates. Taps: for each axis, the int32 indices and then the weights.
  long long numbers;
  long long taps[3];       // per output index: 0 leaves the axis as it is, and -1 is one tap without a weight
  long long displacement;  // an address, or 0
  long long program, source_length, length;  // its first instruction, and how many precede and follow the read
};

// Floats at an address, or if `at` is negative at index ~at of the numbers. Channels are `stride` floats apart.
struct Operand {
  long long at, stride;
};

// A box has its two corners in `a` and its fill in `b`. A cast has its Type in `a.stride`.
struct Instruction {
  long long opcode;
  Operand a, b;
};

FASTCORE_VOXEL const float* floats_of(const Operand& operand, const float* numbers, int channel) {
  return (operand.at < 0 ? numbers + ~operand.at : reinterpret_cast<const float*>(operand.at)) +
         channel * operand.stride;
}

FASTCORE_VOXEL const float* steps_of(const Plan& plan, const float* numbers, int axis, int to) {
  const long long before = (axis > 0) * plan.size[0] + (axis > 1) * plan.size[1];
  return numbers + plan.numbers + 3 * before + to * plan.size[axis];
}

// One axis of a separable plan. Without indices it stays as it is, and without weights each weight is 1.
struct AxisTaps {
  const int* indices;
  const float* weights;
  long long count;  // for each output index
};

FASTCORE_VOXEL AxisTaps taps_of(const Plan& plan, const float* numbers, int axis) {
  numbers += plan.numbers;
  for (int before = 0; before < axis; ++before)
    numbers += plan.size[before] * (plan.taps[before] < 0 ? 1 : 2 * plan.taps[before]);
  const long long count = plan.taps[axis];
  if (!count) return {nullptr, nullptr, 1};
  return {reinterpret_cast<const int*>(numbers), count < 0 ? nullptr : numbers + plan.size[axis] * count,
          count < 0 ? 1 : count};
}

FASTCORE_VOXEL long long voxels_of(const Plan& plan) { return plan.size[0] * plan.size[1] * plan.size[2]; }

// Whether its values must not pass through float32, which could change them.
FASTCORE_VOXEL bool moves_wide_items(const Plan& plan) {
  return (plan.type == kF64 || plan.type == kI32 || plan.type == kI64) && plan.out_type > kBf16 &&
         plan.source_length + plan.length == 0;
}

FASTCORE_VOXEL float clamp(float x, float low, float high) {
  x = x > low ? x : low;  // NaN becomes `low`
  return x < high ? x : high;
}

// A coordinate brought into [-2, size + 1], and unless the padding is zeros into the window.
FASTCORE_VOXEL float padded(float x, float size, int padding) {
  if (padding == kReflection) {
    const float turns = static_cast<int>(clamp((x < -0.5f ? -0.5f - x : x + 0.5f) / (2 * size), 0, 1e9f));
    const float within = (x < -0.5f ? -1 - x : x) - 2 * size * turns, back = 2 * size - 1 - within;
    x = within < back ? within : back;
  }
  return padding == kZeros ? clamp(x, -2, size + 1) : clamp(x, 0, size - 1);
}

// One neighbour along one axis. Outside the window its index is safe to read.
struct Tap {
  int index;
  float weight;
  bool inside;
};

FASTCORE_VOXEL Tap tap(int index, float weight, int size) {
  const bool inside = static_cast<unsigned>(index) < static_cast<unsigned>(size);
  return {inside ? index : 0, weight, inside};
}

FASTCORE_VOXEL Tap nearest(float x, int size, int padding) {
  // Adding 1.5 * 2^23 rounds to the nearest even, as torch does.
  return tap(static_cast<int>(padded(x, size, padding) + 12582912.f) - 12582912, 1.f, size);
}

FASTCORE_VOXEL Tap linear(float x, int size, int padding, int upper) {
  x = padded(x, size, padding);
  const int whole = static_cast<int>(x), below = whole - (x < whole);
  return tap(below + upper, upper ? x - below : 1 - (x - below), size);
}

union Word {
  unsigned bits;
  float value;
};

FASTCORE_VOXEL float from_half(unsigned h) {
  const unsigned size = h & 0x7fff;
  Word w = {size < 0x7c00 ? (size << 13) + (112u << 23) : size << 13 | 0x7f800000};
  if (size < 0x400) w.value = size / 16777216.f;
  w.bits |= (h & 0x8000) << 16;
  return w.value;
}

FASTCORE_VOXEL unsigned to_half(float x) {
  Word w, small;
  w.value = x;
  const unsigned sign = w.bits >> 16 & 0x8000, size = w.bits &= 0x7fffffff;
  small.value = w.value + 0.5f;  // floats in [0.5, 1) are as far apart as fp16's subnormals
  if (size < 113u << 23) return sign | (small.bits - 0x3f000000);
  if (size < 143u << 23) return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return sign | (x == x ? 0x7c00 : 0x7e00);
}

FASTCORE_VOXEL unsigned to_bfloat(float x) {
  Word w;
  w.value = x;
  return x == x ? (w.bits + 0x7fff + (w.bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// What is out of range becomes the lowest integer, as it does in torch on x86.
FASTCORE_VOXEL int to_int(float x) { return static_cast<int>(x < 0x1p31f && x > -0x1p31f ? x : -0x1p31f); }
FASTCORE_VOXEL long long to_long(double x) { return static_cast<long long>(x < 0x1p63 && x > -0x1p63 ? x : -0x1p63); }

FASTCORE_VOXEL float read(long long source, int type, long long i) {
  if (type == kF32) return reinterpret_cast<const float*>(source)[i];
  if (type == kU8 || type == kBool) return reinterpret_cast<const unsigned char*>(source)[i];
  if (type == kI8) return reinterpret_cast<const signed char*>(source)[i];
  if (type == kI16) return reinterpret_cast<const short*>(source)[i];
  if (type == kI32) return reinterpret_cast<const int*>(source)[i];
  if (type == kI64) return reinterpret_cast<const long long*>(source)[i];
  if (type == kF64) return reinterpret_cast<const double*>(source)[i];
  const unsigned bits = reinterpret_cast<const unsigned short*>(source)[i];
  return type == kU16 ? bits : type == kF16 ? from_half(bits) : Word{bits << 16}.value;
}

FASTCORE_VOXEL void write_integer(long long out, int type, long long i, long long whole) {
  if (type == kU8 || type == kI8 || type == kBool) reinterpret_cast<unsigned char*>(out)[i] = whole;
  if (type == kI16 || type == kU16) reinterpret_cast<unsigned short*>(out)[i] = whole;
  if (type == kI32) reinterpret_cast<int*>(out)[i] = whole;
  if (type == kI64) reinterpret_cast<long long*>(out)[i] = whole;
}

FASTCORE_VOXEL void write(long long out, int type, long long i, float x) {
  if (type == kF32) reinterpret_cast<float*>(out)[i] = x;
  if (type == kF64) reinterpret_cast<double*>(out)[i] = x;
  if (type == kF16 || type == kBf16) write_integer(out, kU16, i, type == kF16 ? to_half(x) : to_bfloat(x));
  if (type == kI64) write_integer(out, kI64, i, to_long(x));
  if (type >= kU8 && type != kI64) write_integer(out, type, i, type == kBool ? x != 0 : to_int(x));
}

// Converts item i of a float64, int32 or int64 source, or 0 if it is not `inside`, to item j of the output.
FASTCORE_VOXEL void move(long long source, int type, long long i, bool inside, long long out, int out_type,
                         long long j) {
  if (type == kF64) {
    const double x = inside ? reinterpret_cast<const double*>(source)[i] : 0;
    if (out_type == kF64) reinterpret_cast<double*>(out)[j] = x;
    return write_integer(out, out_type, j, out_type == kBool ? x != 0 : to_long(x));
  }
  long long x = type == kI32 ? reinterpret_cast<const int*>(source)[i] : reinterpret_cast<const long long*>(source)[i];
  x = inside ? x : 0;
  if (out_type == kF64) reinterpret_cast<double*>(out)[j] = x;
  write_integer(out, out_type, j, out_type == kBool ? x != 0 : x);
}

FASTCORE_VOXEL float cast(float x, int type) {
  if (type == kF16) return from_half(to_half(x));
  if (type == kBf16) return Word{to_bfloat(x) << 16}.value;
  if (type == kBool) return x != 0 ? 1.f : 0.f;
  if (type == kU8) return to_int(x) & 0xff;
  if (type == kU16) return to_int(x) & 0xffff;
  if (type == kI8) return ((to_int(x) & 0xff) ^ 0x80) - 0x80;
  if (type == kI16) return ((to_int(x) & 0xffff) ^ 0x8000) - 0x8000;
  if (type == kI32) return to_int(x);
  if (type == kI64) return x < 0x1p31f && x > -0x1p31f ? to_int(x) : x < 0x1p63f && x > -0x1p63f ? x : -0x1p63f;
  return x;
}

// The instructions before kAddBuffer, which depend on nothing but the value and two numbers.
FASTCORE_VOXEL float apply(int opcode, float v, float a, float b) {
  if (opcode == kAdd) return v + a;
  if (opcode == kSubtract) return v - a;
  if (opcode == kMultiply) return v * a;
  if (opcode == kDivide) return v / a;
  if (opcode == kPower) return FASTCORE_POWER(v, a);
  if (opcode == kNormalizeNonzero) return v != 0 ? (v - a) / b : v;
  if (opcode == kKeepAbove) return v > a ? v : b;
  if (opcode == kKeepBelow) return v < a ? v : b;
  if (a != a || b != b) return a + b;  // torch.clamp passes on a bound that is NaN
  v = v < a ? a : v;
  return v > b ? b : v;
}

}  // namespace gather

#endif
