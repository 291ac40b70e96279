// What the surface distances' driver and its vector loop share. fastcore/_ops/surface_distance.py defines the result.
//
// The axes are x, y and z, with z fastest in memory. A slice is the voxels of one x, and a row those of one x and y.
#pragma once

#include <cstdint>

#include "isa.h"

namespace fastcore {

constexpr int kSearchBlock = 16;       // the loop reads this many doubles along z at a time
constexpr int32_t kMaxAxis = 1 << 29;  // every axis is shorter, which leaves int32 room to mark "no voxel"

// A surface voxel, relative to the corner of its surface's bounding box.
struct SurfacePoint {
  int32_t y, z;
};

struct SurfaceView {
  int32_t corner[3], size[3];   // the bounding box
  const int64_t* slice_starts;  // size[0] + 1 indices into `points`
  const SurfacePoint* points;   // in the volume's order
};

// For each query voxel in a range of slices, the distance to the nearest target voxel.
struct SurfaceSearch {
  SurfaceView queries, targets;  // there is at least one target
  int32_t first_slice, end_slice;
  double spacing[3];
  // The squared length of each offset, from 0 to the volume's size along y. Along z the offsets are signed, and go
  // kSearchBlock beyond the size.
  const double *squares_y, *squares_z;
  double max_square;  // larger squared distances are reported as this, which ends their search early
  float* distances;   // one per query

  // Working memory. A plane has the targets' size[1] rows, of `pitch` items each.
  int64_t pitch;            // the targets' size[2], rounded up to kSearchBlock
  int32_t *before, *after;  // planes: the x of the nearest target on each side of the current slice
  int32_t* following;       // per target: the x of the next target with the same y and z
  double* along_x;          // a plane: the squared distance along x to the nearest target
  int32_t* row_slices;      // per row of `along_x`: the query slice that it was computed for
  double* along_xy;         // a row: the squared distance to the nearest target with that z
};

using SurfaceSearchLoop = void (*)(const SurfaceSearch&);

SurfaceSearchLoop surface_search_loop(isa::baseline);
SurfaceSearchLoop surface_search_loop(isa::avx2);
SurfaceSearchLoop surface_search_loop(isa::avx512);

}  // namespace fastcore
