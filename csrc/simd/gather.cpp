// The gather's vector loops: the copies, and the choice among all modes. kernels/_gather.h has the maths of one voxel.
#include "gather_separable.h"
#include "gather_warp.h"

namespace fastcore {
namespace {

// The part of some output indices whose voxels lie in the window, in a copy. It may be empty.
FASTCORE_INLINE Span within_window(const Plan& plan, int axis, Span out) {
  const int start = larger(out.start, -plan.origin[axis]);
  return {start, larger(0, smaller(out.start + out.count, plan.window[axis] - plan.origin[axis]) - start)};
}

// Copies a block that lies in the window and has no program, if that needs no buffer. Returns whether it did.
bool copy_directly(const GatherBlock& block) {
  const Plan& plan = block.plan;
  const bool same_items = plan.type == plan.out_type && plan.stride[2] == 1;
  if (block.goal != GatherGoal::store || plan.length || block.row_axis != 1) return false;
  if (!same_items && (plan.out_type != gather::kF32 || is_transposed(plan, 1))) return false;
  Span from[3];
  for (int axis = 0; axis < 3; ++axis) {
    if (within_window(plan, axis, block.span[axis]).count != block.span[axis].count) return false;
    from[axis] = {static_cast<int>(block.span[axis].start + plan.origin[axis]), block.span[axis].count};
  }
  const int64_t size = kGatherItemSize[plan.type];
  for (int channel = 0; channel < plan.channels; ++channel)
    for (int i = 0; i < from[0].count; ++i) {
      const SourcePlane plane = source_plane(block, channel, from[0].start + i, from[1], from[2]);
      const intptr_t out = output_row(block, channel, block.span[0].start + i, block.span[1].start);
      if (plan.out_type == gather::kF32) {
        read_plane(plan.type, plane, reinterpret_cast<float*>(out), plan.size[2]);
        continue;
      }
      for (int64_t row = 0; row < plane.rows; ++row) {
        prefetch(plane.first + (row + 4) * plane.row_stride * size, plane.n * size);
        __builtin_memcpy(reinterpret_cast<char*>(out + row * plan.size[2] * size),
                         reinterpret_cast<const char*>(plane.first + row * plane.row_stride * size), plane.n * size);
      }
    }
  return true;
}

void copy_block(const GatherBlock& block) {
  constexpr int kVoxelsInL1 = 2048;
  const Plan& plan = block.plan;
  const int row_axis = block.row_axis, plane_axis = 1 - row_axis, n = block.span[2].count, pitch = pitch_for(block, n);
  const Span planes = block.span[plane_axis], all_rows = block.span[row_axis];
  const Span columns = within_window(plan, 2, block.span[2]);
  const int most_rows = is_transposed(plan, row_axis) ? all_rows.count : larger(1, kVoxelsInL1 / pitch);
  const int64_t sizes[] = {int64_t{most_rows} * pitch, output_state_size(block, pitch)};
  float* parts[2];
  if (!allocate(block, sizes, parts)) return;
  float* const values = parts[0];
  const auto in_window = [&](int axis, Span out) {
    return Span{static_cast<int>(out.start + plan.origin[axis]), out.count};
  };

  for (int channel = 0; channel < plan.channels; ++channel)
    for (int plane = planes.start; plane < planes.start + planes.count; ++plane)
      for (int row = all_rows.start; row < all_rows.start + all_rows.count; row += most_rows) {
        const Span rows{row, smaller(most_rows, all_rows.start + all_rows.count - row)};
        const Span read = within_window(plan, row_axis, rows);
        const bool reads = within_window(plan, plane_axis, {plane, 1}).count && read.count && columns.count;
        clear_margins(values, rows.count, reads && read.count == rows.count && columns.count == n ? n : 0, pitch);
        if (reads)
          read_plane(plan.type,
                     source_plane(block, channel, plane + plan.origin[plane_axis], in_window(row_axis, read),
                                  in_window(2, columns)),
                     values + (read.start - row) * pitch + columns.start - block.span[2].start, pitch);
        finish_rows(block, {values, pitch, channel, plane, rows}, parts[1]);
      }
}

// A copy, or a lookup along each axis, of items that float32 cannot hold.
void move_block(const GatherBlock& block, MoveItems move_wide) {
  const Plan& plan = block.plan;
  const int row_axis = block.row_axis, plane_axis = 1 - row_axis, n = block.span[2].count;
  const int64_t sizes[] = {n, n, n};
  float* parts[3];
  if (!allocate(block, sizes, parts)) return;
  int *const offsets = reinterpret_cast<int*>(parts[0]), *const inside = reinterpret_cast<int*>(parts[1]);
  int* const nowhere = reinterpret_cast<int*>(parts[2]);
  const int* indices[3];
  for (int axis = 0; axis < 3; ++axis) indices[axis] = taps_of(plan, block.numbers, axis).indices;
  const auto tap = [&](int axis, int index) {
    return gather::tap(indices[axis] ? indices[axis][index] : index + plan.origin[axis], 1.f, plan.window[axis]);
  };
  for (int i = 0; i < n; ++i) {
    const gather::Tap column = tap(2, block.span[2].start + i);
    offsets[i] = column.index * plan.stride[2], inside[i] = column.inside, nowhere[i] = false;
  }
  // Strips keep the cache lines of a transposed source until their other rows have been read.
  const int strip = is_transposed(plan, row_axis) ? 16 : n;
  const bool along_memory = __builtin_llabs(plan.stride[2]) == 1;
  const int64_t size = kGatherItemSize[plan.type];
  const Span planes = block.span[plane_axis], rows = block.span[row_axis];
  for (int channel = 0; channel < plan.channels; ++channel)
    for (int plane = planes.start; plane < planes.start + planes.count; ++plane)
      for (int start = 0; start < n; start += strip)
        for (int row = rows.start; row < rows.start + rows.count; ++row) {
          const gather::Tap a = tap(plane_axis, plane), b = tap(row_axis, row);
          const intptr_t first = source_plane(block, channel, a.index, {b.index, 1}, {0, 1}).first;
          if (along_memory)
            prefetch(first + (4 * plan.stride[row_axis] + smaller(offsets[0], offsets[n - 1])) * size, n * size);
          move_wide(first, offsets + start, a.inside && b.inside ? inside + start : nowhere, smaller(strip, n - start),
                    output_row(block, channel, plane, row) + start * kGatherItemSize[plan.out_type]);
        }
}

void gather_block(const GatherBlock& block) {
  const int mode = block.plan.mode;
  if (mode == gather::kNearest || mode == gather::kLinear) return warp_block(block);
  if (mode == gather::kCopy && copy_directly(block)) return;
  if (const MoveItems move_wide = wide_item_mover(block)) return move_block(block, move_wide);
  mode == gather::kCopy ? copy_block(block) : SeparableBlock(block).run();
}

}  // namespace

GatherLoop gather_loop(isa::FASTCORE_ISA) { return gather_block; }

}  // namespace fastcore
