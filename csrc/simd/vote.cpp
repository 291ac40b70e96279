// The label vote, for a vector of output voxels at a time. Where all their neighbours agree, nothing is weighed.
#include "../vote.h"

#include "box.h"

namespace fastcore {
namespace {

FASTCORE_INLINE Vec as_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// The bits of a normal float16's value as a float, which compare as the values do.
FASTCORE_INLINE Ints rounded_to_half(Vec x) { return ((Ints)x + 0xfff + ((Ints)x >> 13 & 1)) & ~0x1fff; }

// A point that lies half way between two voxels goes to one or the other by its last bit. So this rounds where torch
// does: its 2-D kernel fuses the multiplication with the subtraction, and its 3-D kernel does not.
template <int rank>
FASTCORE_INLINE Vec in_voxels(Vec normalized, float length) {
  const Vec scaled = (normalized + 1.f) * (length / 2);
  return min(max((rank == 2 ? scaled : prevent_fma(scaled)) - 0.5f, splat(-2.f)), splat(length + 1));
}

// Bit 0 of a corner's number is the last axis.
template <int rank>
FASTCORE_INLINE bool is_upper(int corner, int axis) {
  return corner >> (rank - 1 - axis) & 1;
}

// The labels at the corners around each point. `low` is the first corner's place in the box.
template <int rank>
FASTCORE_INLINE void read_corners(const Ballot& b, const Ints (&low)[rank], Ints (&labels)[1 << rank]) {
  Ints is_interior = ~Ints{}, is_near = ~Ints{};
  for (int axis = 0; axis < rank; ++axis) {
    is_interior &= (low[axis] >= 0) & (low[axis] < b.box[axis] - 1);
    is_near &= (low[axis] >= -1) & (low[axis] < b.box[axis]);
  }
  if (!any(~is_interior)) {
    Ints offsets = low[0];
    for (int axis = 1; axis < rank; ++axis) offsets = offsets * b.box[axis] + low[axis];
    for (int corner = 0; corner < 1 << rank; corner += 2) {
      const int16_t* from = b.labels + ((corner >> 2) * b.box[1] + (corner >> 1 & 1)) * b.box[rank - 1];
      Ints pairs;
      for (int lane = 0; lane < kLanes; ++lane) pairs[lane] = load<int32_t>(from + offsets[lane]);
      labels[corner] = (Ints)((Bits)pairs << 16) >> 16, labels[corner + 1] = pairs >> 16;
    }
    return;
  }
  for (Ints& each : labels) each = Ints{} + b.outside;
  if (!any(is_near)) return;
  for (int corner = 0; corner < 1 << rank; ++corner) {
    Ints is_inside = ~Ints{}, offsets{};
    for (int axis = 0; axis < rank; ++axis) {
      const Ints index = low[axis] + int{is_upper<rank>(corner, axis)};
      is_inside &= (index >= 0) & (index < b.box[axis]);
      offsets = (offsets & is_inside) * b.box[axis] + (index & is_inside);
    }
    if (!any(is_inside)) continue;
    Ints found;
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = b.labels[offsets[lane]];
    labels[corner] = is_inside ? found : labels[corner];
  }
}

template <int rank>
FASTCORE_INLINE Ints winner(const Ballot& b, const Vec (&x)[rank]) {
  constexpr int kCorners = 1 << rank;
  Ints below[rank], low[rank], labels[kCorners], differs{};
  for (int axis = 0; axis < rank; ++axis) {
    const Ints truncated = __builtin_convertvector(x[axis], Ints);
    below[axis] = truncated + (x[axis] < as_floats(truncated));
    low[axis] = below[axis] - b.origin[axis];
  }
  read_corners<rank>(b, low, labels);
  for (int corner = 1; corner < kCorners; ++corner) differs |= labels[corner] ^ labels[0];
  if (!any(differs != 0)) return labels[0];

  Vec weights[kCorners];
  Ints nearest{};  // a corner's number
  for (Vec& weight : weights) weight = splat(1.f);
  for (int axis = rank - 1; axis >= 0; --axis) {
    const Vec upper = x[axis] - as_floats(below[axis]), lower = as_floats(below[axis] + 1) - x[axis];
    for (int corner = 0; corner < kCorners; ++corner) weights[corner] *= is_upper<rank>(corner, axis) ? upper : lower;
    nearest |= (nearest_integer(x[axis]) - below[axis]) << (rank - 1 - axis);
  }
  for (Vec& weight : weights) weight *= 1000.f;

  Ints best = labels[0], best_score = ~Ints{}, nearest_label{}, nearest_score{};
  for (int corner = 0; corner < kCorners; ++corner) {
    Vec total{};
    for (int other = 0; other < kCorners; ++other) total += only(labels[other] == labels[corner], weights[other]);
    const Ints score = rounded_to_half(total), label = labels[corner];
    const Ints wins =
        (score > best_score) | ((score == best_score) & (b.ties == Ties::highest ? label > best : label < best));
    best = wins ? label : best, best_score = wins ? score : best_score;
    nearest_label |= label & (nearest == corner), nearest_score |= score & (nearest == corner);
  }
  return b.ties == Ties::nearest ? (nearest_score == best_score ? nearest_label : best) : best;
}

template <int rank>
void vote_row(const Ballot& b, int64_t row, int16_t* out) {
  const int columns = b.size[rank - 1];
  const int64_t index[] = {rank == 3 ? row / b.size[1] : row, row % b.size[1]};
  Vec base[rank], lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int axis = 0; axis < rank; ++axis) {  // in the order of a matrix product's sum
    base[axis] = prevent_fma(splat(index[0] - (b.size[0] - 1) / 2.f) * b.matrix[axis][0]);
    if (rank == 3) base[axis] += splat(index[1] - (b.size[1] - 1) / 2.f) * b.matrix[axis][1];
  }
  for (int start = 0; start < columns; start += kLanes) {
    const int count = columns - start < kLanes ? columns - start : kLanes;
    const Vec column = lanes + (start - (columns - 1) / 2.f);
    Vec x[rank];
    for (int axis = 0; axis < rank; ++axis) {
      Vec normalized{};
      if (b.grid) {
        const float* from = b.grid + (row * columns + start) * rank + rank - 1 - axis;
        for (int lane = 0; lane < count; ++lane) normalized[lane] = from[lane * rank];
      } else {
        normalized = (base[axis] + column * b.matrix[axis][rank - 1] + b.shift[axis]) / (b.whole[axis] / 2.f);
      }
      x[axis] = in_voxels<rank>(normalized, b.whole[axis]);
    }
    const auto found = __builtin_convertvector(winner<rank>(b, x), Lanes<int16_t>::type);
    if (count == kLanes) {
      store(out + start, found);
    } else {
      for (int lane = 0; lane < count; ++lane) out[start + lane] = found[lane];
    }
  }
}

void vote(const Ballot& b, int64_t row, int16_t* out) { (b.rank == 2 ? vote_row<2> : vote_row<3>)(b, row, out); }

}  // namespace

VoteLoop vote_loop(isa::FASTCORE_ISA) { return vote; }

}  // namespace fastcore
