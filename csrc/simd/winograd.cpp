// Takes images and weights to Winograd's points, and back.
//
// An image is transformed along its height and depth one channel at a time, with vectors along its rows. Each row is
// then transposed with those of the next channels, and transformed along the width. An output is transposed last.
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

// The part of an image under a run.
struct Box {
  int size[3];
  int64_t offsets[6][6];  // of each row's start in its channel, which may lie in the padding
  bool exists[6][6];
  int before, end;  // along the width: where the image starts, and where it ends
  int64_t voxels;

  Box(const Axes& axes, const Image& image, const Run& run, bool is_input) {
    int64_t start[3];
    for (int i = 0; i < 3; ++i)
      size[i] = is_input ? axes[i].points : axes[i].tile, start[i] = run.origin[i] - (is_input ? axes[i].padding : 0);
    size[2] = ((run.groups - 1) * axes[2].tile + size[2]) * axes[2].dilation;
    voxels = image.size[0] * image.size[1] * image.size[2];
    before = clamp(-start[2], 0, size[2]), end = clamp(image.size[2] - start[2], before, size[2]);
    for (int i = 0; i < size[0]; ++i)
      for (int j = 0; j < size[1]; ++j) {
        const int64_t z = start[0] + i * axes[0].dilation, y = start[1] + j * axes[1].dilation;
        exists[i][j] = z >= 0 && z < image.size[0] && y >= 0 && y < image.size[1];
        offsets[i][j] = (z * image.size[1] + y) * image.size[2] + start[2];
      }
  }
};

// Reads one plane of the box in each of some channels, and transforms it along the height.
template <class Transform>
struct ReadPlanes {
  static void run(const Box& box, int z, const float* channel, const float* means, int channels, float* to, int row,
                  int pitch) {
    static constexpr float kZeros[kMostRowFloats * 2] = {};
    const float* rows[Transform::kFrom];
    int64_t steps[Transform::kFrom];
    for (int i = 0; i < Transform::kFrom; ++i)
      rows[i] = box.exists[z][i] ? channel + box.offsets[z][i] : kZeros, steps[i] = box.exists[z][i] ? box.voxels : 0;
    for (int c = 0; c < channels; ++c, to += pitch) {
      for (int x = 0; x < row; x += kLanes) {
        const Ints inside = first_lanes(box.end - x) & ~first_lanes(box.before - x);
        Vec from[Transform::kFrom], result[Transform::kTo];
#pragma GCC unroll 6
        for (int i = 0; i < Transform::kFrom; ++i) {
          from[i] = load_where(inside, rows[i] + x);
          __builtin_prefetch(rows[i] + x + steps[i]);
        }
        if (means)
#pragma GCC unroll 6
          for (int i = 0; i < Transform::kFrom; ++i) from[i] -= means[c];
        Transform::apply(from, result);
#pragma GCC unroll 6
        for (int i = 0; i < Transform::kTo; ++i) store(to + i * row + x, result[i]);
      }
#pragma GCC unroll 6
      for (int i = 0; i < Transform::kFrom; ++i) rows[i] += steps[i];
    }
  }
};

// Transposes a row of each lane's channel, and transforms it along the width, for undilated tiles of four.
template <class Transform>
FASTCORE_INLINE void fours_to_points(const float* rows, int64_t pitch, int tiles, float* points, int64_t point_pitch) {
  const auto read = [&](Vec(&quad)[4]) {
    for (int i = 0; i < 4; ++i) quad[i] = load_quads(rows + i * pitch, 4 * pitch);
    transpose_quads(quad), rows += 4;
  };
  Vec quad[4], from[6], result[6];
  if constexpr (Transform::kFrom == 6) read(quad);
  for (; tiles > 0; --tiles, points += kLanes) {
    if constexpr (Transform::kFrom == 4) read(quad);
    for (int i = 0; i < 4; ++i) from[i] = quad[i];
    if constexpr (Transform::kFrom == 6) read(quad), from[4] = quad[0], from[5] = quad[1];
    Transform::apply(from, result);
    for (int i = 0; i < 6; ++i) store(points + i * point_pitch, result[i]);
  }
}

template <template <int, int> class Kind, bool kIsInput>
void to_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, float* points,
               int64_t point_pitch, float* scratch) {
  const Box box(axes, image, run, kIsInput);
  const auto [depth, height, width] = axes;
  const auto terms = [](const Axis& axis) { return kIsInput ? 2 : axis.tile; };
  // Each channel's copy is (point along the depth, point along the height, width).
  const int row = whole_vectors(box.size[2]), plane = height.points * row;
  const int pitch = (depth.points * plane + 31) / 32 * 32 + 16, channels = clamp(image.channels - channel, 0, kLanes);
  const int64_t first = run.sample * image.channels + channel;
  const auto read = with_transform<ReadPlanes, Kind>(terms(height), height.points);
  for (int z = 0; z < box.size[0]; ++z)
    read(box, z, image.data + first * box.voxels, image.means ? image.means + first : nullptr, channels,
         scratch + z * plane, row, pitch);
  if (depth.points > 1)
    line_transform<Kind>(terms(depth), depth.points)({scratch, plane, pitch}, {scratch, plane, pitch}, channels,
                                                     plane / kLanes);
  for (int x = channels * pitch; x < kLanes * pitch; x += kLanes) store(scratch + x, Vec{});
  float* const line = scratch + kLanes * pitch;
  const int64_t group = width.dilation * kLanes;
  const LineTransform along_width = line_transform<Kind>(terms(width), width.points);
  for (int i = 0; i < depth.points * height.points; ++i, points += width.points * point_pitch)
    if (width.tile == 4 && width.dilation == 1) {
      fours_to_points<Kind<4, 6>>(scratch + i * row, pitch, run.groups, points, point_pitch);
    } else {
      to_lanes(scratch + i * row, pitch, box.size[2], line, kLanes);
      along_width({line, group, width.tile * group}, {points, point_pitch, group}, run.groups, width.dilation);
    }
}

constexpr float kNoBias[kLanes] = {};

// From `count` vectors that lie `step` apart, to the rows of the first `channels` lanes. Returns the lanes in which all
// were within the limit, which NaN is not.
FASTCORE_INLINE Ints write_lanes(const float* vectors, int64_t step, int count, int channels, const float* bias,
                                 float limit, float* rows, int64_t pitch) {
  Ints are_within = ~Ints{};
  for (int x = 0; x < count; x += kLanes) {
    const Ints inside = first_lanes(count - x);
    for (int quad = 0; quad < channels; quad += 4) {
      Vec v[4];
      for (int i = 0; i < 4; ++i) v[i] = load_quads(vectors + (x + i) * step + quad, 4 * step);
      transpose_quads(v);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        if (quad + i == channels) break;
        float* const to = rows + (quad + i) * pitch + x;
        are_within &= (abs(v[i]) <= limit) | ~inside;
        x + kLanes <= count ? store(to, v[i] + bias[quad + i]) : store_first(to, v[i] + bias[quad + i], count - x);
      }
    }
  }
  return are_within;
}

// The depth and the height come first, as they leave less to transpose.
bool output_from_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, const float* points,
                        int64_t point_pitch, const Epilogue& epilogue, float* scratch) {
  const Box box(axes, image, run, false);
  const auto [depth, height, width] = axes;
  const auto along = [](const Axis& axis) { return line_transform<Combine>(axis.tile, axis.points); };
  const int tiles = run.groups * width.dilation, channels = clamp(image.channels - channel, 0, kLanes);
  const int64_t each = tiles * kLanes, row = width.points * each, plane = height.tile * row;
  // `rows` is (depth, height, point along the width, tile), and `planes` (depth, point along the height, tile).
  float *const rows = scratch, *const planes = rows + depth.tile * plane;
  float* const line = planes + depth.tile * height.points * each;
  for (int x = 0; x < width.points; ++x, points += point_pitch) {
    Lines<const float> from{points, width.points * point_pitch, 0};
    if (depth.points > 1) {
      along(depth)({points, height.points * from.pitch, from.pitch}, {planes, height.points * each, each},
                   height.points, tiles);
      from = {planes, each, height.points * each};
    }
    along(height)(from, {rows + x * each, row, plane}, depth.tile, tiles);
  }
  const float* const bias = epilogue.bias ? epilogue.bias + run.sample * epilogue.bias_pitch + channel : kNoBias;
  float* const first = image.data + (run.sample * image.channels + channel) * box.voxels;
  const int64_t group = width.dilation * kLanes;
  Ints are_within = ~Ints{};
  for (int z = 0; z < depth.tile; ++z)
    for (int y = 0; y < height.tile; ++y) {
      if (!box.exists[z][y]) continue;
      along(width)({rows + z * plane + y * row, each, group}, {line, group, width.tile * group}, run.groups,
                   width.dilation);
      are_within &=
          write_lanes(line, kLanes, box.end, channels, bias, epilogue.limit, first + box.offsets[z][y], box.voxels);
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
  float *const by_tap = scratch, *const planes = by_tap + row * item;
  float* const lines = planes + depth.points * height.taps * width.taps * item;
  for (int z = 0; z < depth.points; ++z, points += height.points * width.points * point_pitch) {
    along(width)({points, point_pitch, width.points * point_pitch}, {lines, item, width.taps * item}, height.points,
                 vectors);
    stage(along(height), lines, planes + z * height.taps * width.taps * item, width.taps * item);
  }
  stage(along(depth), planes, by_tap, height.taps * width.taps * item);
  Ints are_within = ~Ints{};
  for (int vector = 0; vector < vectors; ++vector, output += kLanes) {
    const int channels = clamp(gradient.outputs - output, 0, kLanes);
    float* const to = gradient.data + output * gradient.output_pitch + input * gradient.input_pitch;
    for (int lane = 0; lane < channels; ++lane)
      for (int x = 0; x < row; x += kLine)
        __builtin_prefetch(to + lane * gradient.output_pitch + 2 * gradient.input_pitch + x);
    are_within &=
        write_lanes(by_tap + vector * kLanes, item, taps, channels, kNoBias, __FLT_MAX__, to, gradient.output_pitch);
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
