// An exact Euclidean distance transform that is evaluated only at the query voxels.
//
// A squared distance is (dx^2 + dy^2) + dz^2, so its minimum can be taken one axis at a time: along x for the rows near
// a query, along y for the rows that hold one, and along z for the query alone. Each minimum covers only the offsets
// that could still win. The sums are in float64, as in SciPy's k-d tree, which MONAI uses, so that the distances round
// to the same float32.
#include "../surface_distance.h"

#include "vec.h"

namespace fastcore {
namespace {

using Doubles = Register<double>::type;
constexpr int kDoubles = kLanes / 2, kVectorsPerBlock = kSearchBlock / kDoubles;
constexpr double kInfinity = __builtin_inf();
constexpr int32_t kNoTarget = 2 * kMaxAxis;

template <class T>
FASTCORE_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FASTCORE_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

FASTCORE_INLINE double smallest_lane(Doubles lanes) {
  typedef double Pair __attribute__((vector_size(16)));
  Pair least{lanes[0], lanes[1]};
  for (int i = 2; i < kDoubles; i += 2) least = smaller(least, Pair{lanes[i], lanes[i + 1]});
  return smaller(least[0], least[1]);
}

// How far a coordinate is from [0, size).
FASTCORE_INLINE int32_t outside(int32_t at, int32_t size) { return larger(0, larger(-at, at - (size - 1))); }

// An offset, in voxels, that is at least as long as the root of `square`.
FASTCORE_INLINE int32_t offset_covering(double square, double spacing) {
  return static_cast<int32_t>(smaller<double>(sqrt(larger(square, 0.)) / spacing, kMaxAxis)) + 1;
}

// All coordinates here are relative to the targets' box, unless they are said to be the queries'.
class Sweep {
 public:
  explicit Sweep(const SurfaceSearch& search) : s_(search), targets_(s_.targets) {
    for (int64_t i = 0; i < targets_.size[1] * s_.pitch; ++i) s_.before[i] = -kNoTarget, s_.after[i] = kNoTarget;
    for (int32_t y = 0; y < targets_.size[1]; ++y) s_.row_slices[y] = -1;
    for (int32_t x = targets_.size[0]; x-- > 0;)
      for (int64_t i = targets_.slice_starts[x]; i < targets_.slice_starts[x + 1]; ++i) {
        int32_t& after = s_.after[column(i)];
        s_.following[i] = after, after = x;
      }
  }

  void search_slice(int32_t query_slice) {
    slice_ = query_slice, x_ = query_slice + shift(0);
    for (; passed_ <= x_ && passed_ < targets_.size[0]; ++passed_)
      for (int64_t i = targets_.slice_starts[passed_]; i < targets_.slice_starts[passed_ + 1]; ++i)
        s_.before[column(i)] = passed_, s_.after[column(i)] = s_.following[i];
    const double gap = outside(x_, targets_.size[0]) * s_.spacing[0];
    least_x_ = gap * gap;

    const SurfacePoint* points = s_.queries.points;
    const int64_t slice_end = s_.queries.slice_starts[query_slice + 1];
    for (int64_t first = s_.queries.slice_starts[query_slice], end = first; first < slice_end; first = end) {
      while (end < slice_end && points[end].y == points[first].y) ++end;
      search_row(points[first].y + shift(1), first, end);
    }
  }

 private:
  int32_t shift(int axis) const { return s_.queries.corner[axis] - targets_.corner[axis]; }
  int64_t column(int64_t target) const { return targets_.points[target].y * s_.pitch + targets_.points[target].z; }

  // Looks at the target rows within a radius of y, and widens it until no other row could hold a nearer target.
  void search_row(int32_t y, int64_t first, int64_t end) {
    const int32_t rows = targets_.size[1], gap = outside(y, rows), all_rows = larger(y, rows - 1 - y);
    const double least_xy = least_x_ + s_.squares_y[gap];
    if (least_xy >= s_.max_square) {
      for (int64_t i = first; i < end; ++i) s_.distances[i] = sqrt(s_.max_square);
      return;
    }
    for (int32_t radius = smaller(larger(radius_, gap), all_rows);;) {
      minimise_along_y(y, larger(0, y - radius), smaller(rows - 1, y + radius));
      const double least_unseen = least_x_ + s_.squares_y[radius + 1];
      double longest = 0;  // the most that dy^2 could be for a nearer target
      bool settled = true;
      for (int64_t i = first; i < end; ++i) {
        const int32_t z = s_.queries.points[i].z + shift(2);
        const double least_z = s_.squares_z[outside(z, targets_.size[2])], square = minimise_along_z(z, least_xy);
        s_.distances[i] = sqrt(square);
        settled &= square <= least_unseen + least_z;
        longest = larger(longest, square - least_x_ - least_z);
      }
      radius_ = offset_covering(longest, s_.spacing[1]);
      if (settled || radius == all_rows) return;
      // The estimate can be far too large while nothing near has been seen, so the radius at most triples.
      radius = smaller(larger(radius + 1, smaller(radius_, 3 * radius + 2)), all_rows);
    }
  }

  void minimise_along_x(int32_t y) {
    const int32_t *before = s_.before + y * s_.pitch, *after = s_.after + y * s_.pitch;
    double* squares = s_.along_x + y * s_.pitch;
    const int32_t x = x_;
    const double spacing = s_.spacing[0];
    for (int64_t block = 0; block < s_.pitch; block += kSearchBlock)
#pragma GCC unroll 1  // so that it is vectorised as a loop
      for (int i = 0; i < kSearchBlock; ++i) {
        const double offset = smaller(x - before[block + i], after[block + i] - x), length = offset * spacing;
        squares[block + i] = offset < kMaxAxis ? length * length : kInfinity;
      }
    s_.row_slices[y] = slice_;
  }

  void minimise_along_y(int32_t y, int32_t first_row, int32_t last_row) {
    for (int32_t row = first_row; row <= last_row; ++row)
      if (s_.row_slices[row] != slice_) minimise_along_x(row);
    for (int64_t z = 0; z < s_.pitch; z += kSearchBlock) {
      Doubles least[kVectorsPerBlock];
      for (Doubles& vector : least) vector = kInfinity - Doubles{};
      for (int32_t row = first_row; row <= last_row; ++row) {
        const double *along_x = s_.along_x + row * s_.pitch + z, square = s_.squares_y[larger(row - y, y - row)];
        for (int v = 0; v < kVectorsPerBlock; ++v)
          least[v] = smaller(least[v], load<Doubles>(along_x + v * kDoubles) + square);
      }
      for (int v = 0; v < kVectorsPerBlock; ++v) store(s_.along_xy + z + v * kDoubles, least[v]);
    }
  }

  // The least squared distance from z to the blocks that start in [first, end).
  FASTCORE_INLINE double scan(int32_t z, int32_t first, int32_t end) const {
    Doubles least = s_.max_square - Doubles{};
    for (int32_t at = first; at < end; at += kSearchBlock) {
      const double *along_xy = s_.along_xy + at, *squares = s_.squares_z + (at - z);
      Doubles block = load<Doubles>(along_xy) + load<Doubles>(squares);
      for (int i = kDoubles; i < kSearchBlock; i += kDoubles)
        block = smaller(block, load<Doubles>(along_xy + i) + load<Doubles>(squares + i));
      least = smaller(least, block);
    }
    return smallest_lane(least);
  }

  FASTCORE_INLINE double minimise_along_z(int32_t z, double least_xy) const {
    const int32_t nearby = larger(0, smaller<int32_t>(z - kSearchBlock / 2, s_.pitch - kSearchBlock));
    const double square = scan(z, nearby, nearby + 1);
    if (square <= least_xy + s_.squares_z[larger(kSearchBlock / 2, outside(z, targets_.size[2]))]) return square;
    const int32_t radius = offset_covering(square - least_xy, s_.spacing[2]);
    const int32_t first = larger(0, z - radius) / kSearchBlock * kSearchBlock;
    return smaller(square, scan(z, first, smaller(targets_.size[2], z + radius + 1)));
  }

  const SurfaceSearch s_;
  const SurfaceView& targets_;
  int32_t slice_ = 0, x_ = 0;  // the current slice, in the queries' box and in the targets'
  int32_t passed_ = 0;         // the target slices below this are in `before`
  int32_t radius_ = 1;         // what the last row needed, which is a good first guess for the next
  double least_x_ = 0;         // no target's dx^2 is smaller
};

void search(const SurfaceSearch& search) {
  Sweep sweep(search);
  for (int32_t slice = search.first_slice; slice < search.end_slice; ++slice) sweep.search_slice(slice);
}

}  // namespace

SurfaceSearchLoop surface_search_loop(isa::FASTCORE_ISA) { return search; }

}  // namespace fastcore
