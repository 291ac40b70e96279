// Takes images and weights to Winograd's points, and back.
//
// An image is transformed along its depth and height one channel at a time, with vectors along its rows. Each row is
// then transposed with those of the next channels, and transformed along the width.
#include "transpose.h"
#include "winograd_lines.h"
#include "winograd_products.h"

namespace fastcore::winograd {
namespace {

constexpr int whole_vectors(int floats) { return (floats + kLanes - 1) / kLanes * kLanes; }
constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) { return x < low ? low : x > high ? high : x; }

// From kLanes rows that lie `pitch` apart, to a vector for each of their elements. It rounds `count` up to fours.
FASTCORE_INLINE void to_lanes(const float* rows, int64_t pitch, int count, float* vectors, int64_t step) {
  for (int x = 0; x < count; x += 4) {
    Vec v[4];
    for (int i = 0; i < 4; ++i) v[i] = load_quads(rows + i * pitch + x, 4 * pitch);
    transpose_quads(v);
    for (int i = 0; i < 4; ++i) store(vectors + (x + i) * step, v[i]);
  }
}

// The reverse. It rounds `count` up to whole vectors.
FASTCORE_INLINE void from_lanes(const float* vectors, int64_t step, int count, float* rows, int64_t pitch) {
  for (int x = 0; x < count; x += kLanes)
    for (int quad = 0; quad < kLanes; quad += 4) {
      Vec v[4];
      for (int i = 0; i < 4; ++i) v[i] = load_quads(vectors + (x + i) * step + quad, 4 * step);
      transpose_quads(v);
      for (int i = 0; i < 4; ++i) store(rows + (quad + i) * pitch + x, v[i]);
    }
}

// Stores `count` floats plus a bias. Returns the lanes in which all were within the limit, which NaN is not.
FASTCORE_INLINE Ints write_row(const float* from, int count, const float bias, const float limit, float* to) {
  if (count < kLanes) {
    const Vec value = only(first_lanes(count), load<Vec>(from));
    return store_first(to, value + bias, count), abs(value) <= limit;
  }
  Ints are_within = ~Ints{};
  for (int next = 0; next < count; next += kLanes) {
    const int x = next + kLanes <= count ? next : count - kLanes;
    const Vec value = load<Vec>(from + x);
    store(to + x, value + bias), are_within &= abs(value) <= limit;
  }
  return are_within;
}

// The part of an image under a run. Each channel's copy is (point along the depth, point along the height, width).
struct Box {
  int size[3], row, plane, pitch;
  int64_t offsets[36];  // of each row's first voxel that is inside the image, in its channel
  int slots[36], rows = 0;
  int before, inside;  // along the width: zeros of the padding, and then voxels
  int64_t voxels;
  bool has_outside;

  Box(const Axes& axes, const Image& image, const Run& run, bool is_input) {
    int64_t start[3];
    for (int i = 0; i < 3; ++i)
      size[i] = is_input ? axes[i].points : axes[i].tile, start[i] = run.origin[i] - (is_input ? axes[i].padding : 0);
    size[2] = ((run.groups - 1) * axes[2].tile + size[2]) * axes[2].dilation;
    row = whole_vectors(size[2]), plane = axes[1].points * row, pitch = (axes[0].points * plane + 31) / 32 * 32 + 16;
    voxels = image.size[0] * image.size[1] * image.size[2];
    before = clamp(-start[2], 0, size[2]), inside = clamp(image.size[2] - start[2], before, size[2]) - before;
    for (int i = 0; i < size[0] && inside; ++i)
      for (int j = 0; j < size[1]; ++j) {
        const int64_t z = start[0] + i * axes[0].dilation, y = start[1] + j * axes[1].dilation;
        if (z >= 0 && z < image.size[0] && y >= 0 && y < image.size[1])
          offsets[rows] = (z * image.size[1] + y) * image.size[2] + start[2] + before,
          slots[rows++] = i * plane + j * row;
      }
    has_outside = rows < size[0] * size[1];
  }

  FASTCORE_INLINE void prefetch(const float* channel, int i) const {
    for (int x = 0; x < inside + kLine - 1; x += kLine) __builtin_prefetch(channel + offsets[i] + x);
  }

  // It may write up to a vector beyond the last row.
  FASTCORE_INLINE void read(const float* channel, float* copy) const {
    for (int x = 0; has_outside && x < size[0] * plane; x += kLanes) store(copy + x, Vec{});
    const int whole = inside / kLanes * kLanes;
    const Ints rest = first_lanes(inside - whole);
    for (int i = 0; i < rows; ++i) {
      const float* const from = channel + offsets[i];
      float* const to = copy + slots[i] + before;
      prefetch(channel + 2 * voxels, i);
      for (int x = 0; x < before; x += kLanes) store(to - before + x, Vec{});
      for (int x = 0; x < whole; x += kLanes) store(to + x, load<Vec>(from + x));
      if (whole < inside) store(to + whole, load_where(rest, from + whole));
      for (int x = whole_vectors(inside); x < row - before; x += kLanes) store(to + x, Vec{});
    }
  }
};

template <template <int, int> class Kind, bool kIsInput>
void to_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, float* points,
               int64_t point_pitch, float* scratch) {
  const Box box(axes, image, run, kIsInput);
  const auto [depth, height, width] = axes;
  const auto along = [](const Axis& axis) { return line_transform<Kind>(kIsInput ? 2 : axis.tile, axis.points); };
  for (int lane = 0; lane < kLanes; ++lane) {
    float* const copy = scratch + lane * box.pitch;
    if (channel + lane >= image.channels) {
      for (int x = 0; x < box.pitch; x += kLanes) store(copy + x, Vec{});
      continue;
    }
    box.read(image.data + (run.sample * image.channels + channel + lane) * box.voxels, copy);
    for (int x = 0; image.means && x < box.size[0] * box.plane; x += kLanes)
      store(copy + x, load<Vec>(copy + x) - image.means[run.sample * image.channels + channel + lane]);
    if (height.points > 1)
      along(height)({copy, box.row, box.plane}, {copy, box.row, box.plane}, box.size[0], box.row / kLanes);
    if (depth.points > 1) along(depth)({copy, box.plane, 0}, {copy, box.plane, 0}, 1, box.plane / kLanes);
  }
  float* const line = scratch + kLanes * box.pitch;
  const int64_t group = width.dilation * kLanes;
  const LineTransform along_width = along(width);
  for (int row = 0; row < depth.points * height.points; ++row, points += width.points * point_pitch) {
    to_lanes(scratch + row * box.row, box.pitch, box.size[2], line, kLanes);
    along_width({line, group, width.tile * group}, {points, point_pitch, group}, run.groups, width.dilation);
  }
}

bool output_from_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, const float* points,
                        int64_t point_pitch, const Epilogue& epilogue, float* scratch) {
  const Box box(axes, image, run, false);
  const auto [depth, height, width] = axes;
  const auto along = [](const Axis& axis) { return line_transform<Combine>(axis.tile, axis.points); };
  float* const line = scratch + kLanes * box.pitch;
  float* const first = image.data + (run.sample * image.channels + channel) * box.voxels;
  const int64_t group = width.dilation * kLanes;
  const LineTransform along_width = along(width);
  for (int row = 0; row < depth.points * height.points; ++row, points += width.points * point_pitch) {
    for (int i = 0; i < 2 && row < box.rows; ++i) box.prefetch(first + i * box.voxels, row);
    along_width({points, point_pitch, group}, {line, group, width.tile * group}, run.groups, width.dilation);
    from_lanes(line, kLanes, box.size[2], scratch + row * box.row, box.pitch);
  }
  Ints are_within = ~Ints{};
  for (int lane = 0; lane < kLanes && channel + lane < image.channels; ++lane) {
    float *const copy = scratch + lane * box.pitch, *const to = first + lane * box.voxels;
    if (depth.points > 1) along(depth)({copy, box.plane, 0}, {copy, box.plane, 0}, 1, box.plane / kLanes);
    if (height.points > 1)
      along(height)({copy, box.row, box.plane}, {copy, box.row, box.plane}, depth.tile, box.row / kLanes);
    const float bias = epilogue.bias ? epilogue.bias[run.sample * epilogue.bias_pitch + channel + lane] : 0;
    for (int i = 0; i < box.rows; ++i) {
      box.prefetch(to + 2 * box.voxels, i);
      are_within &= write_row(copy + box.slots[i], box.inside, bias, epilogue.limit, to + box.offsets[i]);
    }
  }
  return !any(~are_within);
}

// Transforms the outermost axis of a kernel, whose other axes have `inner` floats.
FASTCORE_INLINE void stage(LineTransform transform, const float* from, float* to, int inner) {
  transform({from, inner, 0}, {to, inner, 0}, 1, inner / kLanes);
}

void weights_to_points(const Axes& axes, const Weights& weights, int64_t input, int64_t output, int vectors,
                       float* points, int64_t point_pitch, float* scratch) {
  const auto [depth, height, width] = axes;
  const auto along = [](const Axis& axis) { return line_transform<Evaluate>(axis.taps, axis.points); };
  const int taps = depth.taps * height.taps * width.taps, row = whole_vectors(taps),
            item = kWeightChannels * vectors * kLanes;
  // The taps, as (tap, input, vector, lane), have three spare ones on each side.
  float *const rows = scratch, *const by_tap = rows + kLanes * row + 3 * item,
               *const planes = by_tap + (taps + 3) * item;
  float* const lines = planes + depth.points * height.taps * width.taps * item;
  const Ints rest = first_lanes(taps - (row - kLanes));
  for (int vector = 0; vector < vectors; ++vector)
    for (int i = 0; i < kWeightChannels; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t k = output + vector * kLanes + lane;
        const bool exists = k < weights.outputs && input + i < weights.inputs;
        const float* const from =
            exists ? weights.data + k * weights.output_pitch + (input + i) * weights.input_pitch : nullptr;
        for (int x = 0; x < row; x += kLanes) {
          if (exists) __builtin_prefetch(from + kWeightChannels * weights.input_pitch + x);
          store(rows + lane * row + x, !exists            ? Vec{}
                                       : x + kLanes < row ? load<Vec>(from + x)
                                                          : load_where(rest, from + x));
        }
      }
      float* const to = by_tap + (i * vectors + vector) * kLanes + (weights.is_flipped ? (taps - 1) * item : 0);
      to_lanes(rows, row, taps, to, weights.is_flipped ? -item : item);
    }
  stage(along(depth), by_tap, planes, height.taps * width.taps * item);
  for (int z = 0; z < depth.points; ++z, points += height.points * width.points * point_pitch) {
    stage(along(height), planes + z * height.taps * width.taps * item, lines, width.taps * item);
    along(width)({lines, item, width.taps * item}, {points, point_pitch, width.points * point_pitch}, height.points,
                 item / kLanes);
  }
}

bool gradient_from_points(const Axes& axes, const Weights& gradient, int64_t input, int64_t output, int vectors,
                          const float* points, int64_t point_pitch, float* scratch) {
  const auto [depth, height, width] = axes;
  const auto along = [](const Axis& axis) { return line_transform<Combine>(axis.taps, axis.points); };
  const int taps = depth.taps * height.taps * width.taps, row = whole_vectors(taps), item = vectors * kLanes;
  float *const rows = scratch, *const by_tap = rows + kLanes * row, *const planes = by_tap + row * item;
  float* const lines = planes + depth.points * height.taps * width.taps * item;
  for (int z = 0; z < depth.points; ++z, points += height.points * width.points * point_pitch) {
    along(width)({points, point_pitch, width.points * point_pitch}, {lines, item, width.taps * item}, height.points,
                 vectors);
    stage(along(height), lines, planes + z * height.taps * width.taps * item, width.taps * item);
  }
  stage(along(depth), planes, by_tap, height.taps * width.taps * item);
  Ints are_within = ~Ints{};
  for (int vector = 0; vector < vectors; ++vector, output += kLanes) {
    from_lanes(by_tap + vector * kLanes, item, taps, rows, row);
    for (int lane = 0; lane < kLanes && output + lane < gradient.outputs; ++lane) {
      float* const to = gradient.data + (output + lane) * gradient.output_pitch + input * gradient.input_pitch;
      for (int x = 0; x < row; x += kLine) __builtin_prefetch(to + 2 * gradient.input_pitch + x);
      are_within &= write_row(rows + lane * row, taps, 0, __FLT_MAX__, to);
    }
  }
  return !any(~are_within);
}

constexpr Loops kLoops{kLanes,
                       kRows,
                       to_points<Interpolate, true>,
                       to_points<Evaluate, false>,
                       output_from_points,
                       weights_to_points,
                       gradient_from_points,
                       multiply,
                       correlate};

}  // namespace

const Loops* loops(isa::FASTCORE_ISA) { return &kLoops; }

}  // namespace fastcore::winograd
