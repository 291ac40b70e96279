// What happens to one voxel of a fused augmentation. It includes nothing, so that both NVRTC and the host's compiler
// take it. fastcore/_ops/gather/reference.py defines the maths, and fastcore/_ops/gather/spec.py the tables.
#ifndef FASTCORE_GATHER_H
#define FASTCORE_GATHER_H

#ifdef __CUDACC__
#define FASTCORE_VOXEL static __device__ __forceinline__
#else
#define FASTCORE_VOXEL static inline __attribute__((always_inline))
#endif

namespace gather {

enum Mode { kCopy, kNearest, kLinear };
enum Padding { kZeros, kBorder, kReflection };
enum Type { kF32, kF16, kBf16, kF64, kU8, kI8, kI16, kI32, kI64 };  // as in csrc/dtype.h

// One sample's row of the table. Strides are in elements, and may be negative.
struct Plan {
  long long source;  // the address of the window's first element
  long long type, channel_stride, stride[3], size[3], mode, padding;
  long long numbers, holes;  // where its floats start, and how many holes they hold
};

// The output's axes after the batch.
struct Shape {
  int channels, size[3];
};

// A sample's floats: each channel's gain and bias; each hole's two corners and its fill per channel; and when
// resampling, for each output axis, three rows of what its indices add to the three source coordinates.
FASTCORE_VOXEL const float* hole_of(const float* numbers, const Shape& out, long long index) {
  return numbers + 2 * out.channels + index * (6 + out.channels);
}

FASTCORE_VOXEL const float* steps_of(const Plan& plan, const float* numbers, const Shape& out, int axis, int to) {
  const int before = (axis > 0) * out.size[0] + (axis > 1) * out.size[1];
  return hole_of(numbers, out, plan.holes) + 3 * before + to * out.size[axis];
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

// One neighbour along one axis. Outside the window its weight is 0 and its index is safe.
struct Tap {
  int index;
  float weight;
};

FASTCORE_VOXEL Tap tap(int index, float weight, int size) {
  const bool inside = static_cast<unsigned>(index) < static_cast<unsigned>(size);
  return {inside ? index : 0, inside ? weight : 0.f};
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

// Padding must not pass on a NaN from the place that stands in for it.
FASTCORE_VOXEL float weighted(float value, float weight) { return weight != 0 ? value * weight : 0.f; }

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

FASTCORE_VOXEL float read(long long source, int type, long long i) {
  if (type == kF32) return reinterpret_cast<const float*>(source)[i];
  if (type == kU8) return reinterpret_cast<const unsigned char*>(source)[i];
  if (type == kI8) return reinterpret_cast<const signed char*>(source)[i];
  if (type == kI16) return reinterpret_cast<const short*>(source)[i];
  const unsigned bits = reinterpret_cast<const unsigned short*>(source)[i];
  return type == kF16 ? from_half(bits) : Word{bits << 16}.value;
}

FASTCORE_VOXEL void write(void* out, int type, long long i, float x) {
  Word w;
  w.value = x;
  const unsigned bfloat = x == x ? (w.bits + 0x7fff + (w.bits >> 16 & 1)) >> 16 : 0x7fc0;
  if (type == kF32) static_cast<float*>(out)[i] = x;
  if (type == kF64) static_cast<double*>(out)[i] = x;
  if (type == kF16 || type == kBf16) static_cast<unsigned short*>(out)[i] = type == kF16 ? to_half(x) : bfloat;
  if (type == kI64) static_cast<long long*>(out)[i] = static_cast<long long>(clamp(x, -9e18f, 9e18f));
  if (type < kU8 || type == kI64) return;
  const int whole = static_cast<int>(clamp(x, -2147483648.f, 2147483520.f));
  if (type == kU8 || type == kI8) static_cast<unsigned char*>(out)[i] = whole;
  if (type == kI16) static_cast<short*>(out)[i] = whole;
  if (type == kI32) static_cast<int*>(out)[i] = whole;
}

// All channels of the sample's voxel number `voxel`: the work of one GPU thread.
FASTCORE_VOXEL void gather_voxel(const Plan& plan, const float* numbers, const Shape& shape, void* out, int type,
                                 long long sample, int voxel) {
  const int at[3] = {voxel / shape.size[2] / shape.size[1], voxel / shape.size[2] % shape.size[1],
                     voxel % shape.size[2]};
  const long long voxels = static_cast<long long>(shape.size[0]) * shape.size[1] * shape.size[2];
  const int mode = plan.mode, padding = plan.padding;
  numbers += plan.numbers;
  Tap lower[3], upper[3];
  for (int to = 0; to < 3; ++to) {
    float x = 0;
    for (int axis = 0; axis < 3 && mode != kCopy; ++axis) x += steps_of(plan, numbers, shape, axis, to)[at[axis]];
    const int size = plan.size[to];
    lower[to] = mode == kCopy      ? Tap{at[to], 1.f}
                : mode == kNearest ? nearest(x, size, padding)
                                   : linear(x, size, padding, 0);
    upper[to] = linear(x, size, padding, 1);
  }
  const float* fill = nullptr;
  for (int index = 0; index < plan.holes; ++index) {
    const float* hole = hole_of(numbers, shape, index);
    bool inside = true;
    for (int axis = 0; axis < 3; ++axis) inside &= at[axis] >= hole[axis] && at[axis] < hole[3 + axis];
    if (inside) fill = hole + 6;
  }
  for (int c = 0; c < shape.channels; ++c) {
    float value = -0.f;
    for (int corner = 0; corner < (mode == kLinear ? 8 : 1); ++corner) {
      const Tap a = corner & 4 ? upper[0] : lower[0], b = corner & 2 ? upper[1] : lower[1];
      const Tap d = corner & 1 ? upper[2] : lower[2];
      const long long i =
          c * plan.channel_stride + a.index * plan.stride[0] + b.index * plan.stride[1] + d.index * plan.stride[2];
      value += weighted(read(plan.source, plan.type, i), a.weight * b.weight * d.weight);
    }
    write(out, type, (sample * shape.channels + c) * voxels + voxel,
          fill ? fill[c] : value * numbers[c] + numbers[shape.channels + c]);
  }
}

}  // namespace gather

#endif
