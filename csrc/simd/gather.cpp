// The gather of a fused augmentation, a piece of a row at a time. kernels/_gather.h has the maths of one voxel.
#include "../gather.h"

#include "tile.h"

namespace fastcore {
namespace {

using gather::Plan;

constexpr int kPiece = 256;  // voxels; the taps of a linear piece then fill half of L1

struct Piece {
  int row, start, n;
};

FASTCORE_INLINE Vec reversed(Vec v) {
  Vec r;
  for (int i = 0; i < kLanes; ++i) r[i] = v[kLanes - 1 - i];
  return r;
}

// Calls fill(values, gain, bias) for one channel of a piece, punches the holes, and stores the result.
template <class Fill>
FASTCORE_INLINE void emit(const GatherRows& job, int c, Piece piece, Fill fill) {
  const gather::Shape& shape = job.shape;
  const int64_t at =
      ((int64_t{c} * shape.size[0] + job.plane) * shape.size[1] + piece.row) * shape.size[2] + piece.start;
  alignas(64) float buffer[kPiece + kLanes];
  float* values = job.dtype == Dtype::f32 ? reinterpret_cast<float*>(job.out) + at : buffer;
  fill(values, job.numbers[c], job.numbers[shape.channels + c]);
  for (int index = 0; index < job.plan.holes; ++index) {
    const float* hole = gather::hole_of(job.numbers, shape, index);
    if (job.plane < hole[0] || job.plane >= hole[3] || piece.row < hole[1] || piece.row >= hole[4]) continue;
    const int end = gather::clamp(hole[5] - piece.start, 0, piece.n);
    for (int i = gather::clamp(hole[2] - piece.start, 0, piece.n); i < end; ++i) values[i] = hole[6 + c];
  }
  const auto convert = [&](gather::Type type) __attribute__((always_inline)) {
    char* __restrict const out = job.out;
    for (int i = 0; i < piece.n; ++i) gather::write(out, type, at + i, buffer[i]);
  };
  switch (job.dtype) {
    case Dtype::f32:
      return;
    case Dtype::f16:
    case Dtype::bf16:
      store(buffer + piece.n, Vec{});
      return encode(job.dtype, buffer, piece.n, job.out + 2 * at, 1);
    case Dtype::f64:
      return convert(gather::kF64);
    case Dtype::i16:
      return convert(gather::kI16);
    case Dtype::i32:
      return convert(gather::kI32);
    case Dtype::i64:
      return convert(gather::kI64);
    default:
      return convert(gather::kU8);
  }
}

template <class F>
FASTCORE_INLINE void for_each_piece(const GatherRows& job, F body) {
  const int width = job.shape.size[2];
  for (int row = job.first_row; row < job.end_row; ++row)
    for (int start = 0; start < width; start += kPiece)
      body(Piece{row, start, width - start < kPiece ? width - start : kPiece});
}

template <class Codec, gather::Type type>
void copy_rows(const GatherRows& job) {
  constexpr int64_t size = sizeof(typename Codec::Item);
  const Plan plan = job.plan;
  const int64_t step = plan.stride[2];
  for (int c = 0; c < job.shape.channels; ++c)
    for_each_piece(job, [&](Piece piece) {
      const int64_t first =
          c * plan.channel_stride + job.plane * plan.stride[0] + piece.row * plan.stride[1] + piece.start * step;
      const char* from = reinterpret_cast<const char*>(plan.source) + first * size;
      const int n = piece.n;
      emit(job, c, piece, [&](float* to, float gain, float bias) {
        if (n < kLanes || (step != 1 && step != -1)) {
          for (int i = 0; i < n; ++i) to[i] = gather::read(plan.source, type, first + i * step) * gain + bias;
          return;
        }
        // A crop's rows are too short for the CPU to see them coming.
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + 4 * plan.stride[1] * size;
        for (int i = 0; i < n * size + 63; i += 64) __builtin_prefetch(reinterpret_cast<const char*>(ahead + i * step));
        for (int next = 0; next < n; next += kLanes) {
          const int i = next + kLanes <= n ? next : n - kLanes;
          const Vec v =
              step == 1 ? Codec::read(from + i * size) : reversed(Codec::read(from - (i + kLanes - 1) * size));
          store(to + i, v * gain + bias);
        }
      });
    });
}

// For each source axis, the offsets and weights of a piece's neighbours. The compiler vectorises the loops.
struct Taps {
  alignas(64) int offset[3][2][kPiece];
  alignas(64) float weight[3][2][kPiece];

  template <bool linear, int padding>
  void find(const GatherRows& job, Piece piece) {
    for (int to = 0; to < 3; ++to) {
      const auto steps = [&](int axis) { return gather::steps_of(job.plan, job.numbers, job.shape, axis, to); };
      const float base = steps(0)[job.plane] + steps(1)[piece.row];
      const float* __restrict along = steps(2) + piece.start;
      const int size = job.plan.size[to], stride = job.plan.stride[to];
      for (int i = 0; i < piece.n; ++i)
        for (int side = 0; side <= linear; ++side) {
          const float x = base + along[i];
          const gather::Tap t = linear ? gather::linear(x, size, padding, side) : gather::nearest(x, size, padding);
          offset[to][side][i] = t.index * stride, weight[to][side][i] = t.weight;
        }
    }
    for (int i = 0; !linear && i < piece.n; ++i) {
      offset[0][0][i] += offset[1][0][i] + offset[2][0][i];
      weight[0][0][i] *= weight[1][0][i] * weight[2][0][i];
    }
  }
};

template <gather::Type type, bool linear>
void resample_rows(const GatherRows& job) {
  const Plan plan = job.plan;
  const auto find = plan.padding == gather::kZeros    ? &Taps::find<linear, gather::kZeros>
                    : plan.padding == gather::kBorder ? &Taps::find<linear, gather::kBorder>
                                                      : &Taps::find<linear, gather::kReflection>;
  Taps taps;
  for_each_piece(job, [&](Piece piece) {
    (taps.*find)(job, piece);
    const int n = piece.n;
    for (int c = 0; c < job.shape.channels; ++c)
      emit(job, c, piece, [&](float* __restrict to, float gain, float bias) {
        const int64_t channel = c * plan.channel_stride;
        alignas(64) float got[kPiece], total[kPiece];
        for (int i = 0; i < n; ++i) total[i] = -0.f;
        // Loads go one at a time, and the arithmetic in vectors.
        for (int corner = 0; corner < (linear ? 8 : 1); ++corner) {
          const int a = corner >> 2, b = corner >> 1 & 1, d = corner & 1;
          if (a && plan.size[0] == 1 && plan.padding != gather::kZeros) break;  // a 2-D image
          alignas(64) int sum[kPiece];
          for (int i = 0; linear && i < n; ++i)
            sum[i] = taps.offset[0][a][i] + taps.offset[1][b][i] + taps.offset[2][d][i];
          const int* offsets = linear ? sum : taps.offset[0][0];
#pragma GCC unroll 4
          for (int i = 0; i < n; ++i) got[i] = gather::read(plan.source, type, channel + offsets[i]);
          for (int i = 0; i < n; ++i) {
            const float weight =
                linear ? taps.weight[0][a][i] * taps.weight[1][b][i] * taps.weight[2][d][i] : taps.weight[0][0][i];
            total[i] += gather::weighted(got[i], weight);
          }
        }
        for (int i = 0; i < n; ++i) to[i] = total[i] * gain + bias;
      });
  });
}

template <class Codec, gather::Type type>
void rows_of(const GatherRows& job) {
  if (job.plan.mode == gather::kCopy) return copy_rows<Codec, type>(job);
  job.plan.mode == gather::kLinear ? resample_rows<type, true>(job) : resample_rows<type, false>(job);
}

void gather_rows(const GatherRows& job) {
  switch (job.plan.type) {
    case gather::kF32:
      return rows_of<Single, gather::kF32>(job);
    case gather::kF16:
      return rows_of<Half, gather::kF16>(job);
    case gather::kBf16:
      return rows_of<Bfloat, gather::kBf16>(job);
    case gather::kU8:
      return rows_of<Byte, gather::kU8>(job);
    case gather::kI8:
      return rows_of<Number<int8_t>, gather::kI8>(job);
    default:
      return rows_of<Number<int16_t>, gather::kI16>(job);
  }
}

}  // namespace

GatherLoop gather_loop(isa::FASTCORE_ISA) { return gather_rows; }

}  // namespace fastcore
