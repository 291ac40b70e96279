// Takes images and weights to Winograd's points, and back.
//
// A vector's worth of voxels in each of as many channels is transposed into *cells*, each of which is one voxel of all
// those channels, and transformed along the depth. Each plane of cells is then transformed in registers, a tile at a
// time. The way back is the reverse. Interleaved channels are cells already.
#include "lanes.h"
#include "prologue.h"
#include "transpose.h"
#include "winograd_lines.h"
#include "winograd_products.h"

namespace fastcore::winograd {
namespace {

constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) { return x < low ? low : x > high ? high : x; }

using Square = Vec[kLanes];

FASTCORE_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The same span of several channels. The lanes beyond them repeat the last.
FASTCORE_INLINE void read_square(Span span, const float* from, int64_t pitch, int channels, Square& v) {
#pragma GCC unroll 16
  for (int c = 0; c < kLanes; ++c) v[c] = span.read(from), advance(from, c + 1 < channels ? pitch : 0);
  transpose_square(v);
}

FASTCORE_INLINE void write_square(Square& v, Span span, float* to, int64_t pitch, int channels) {
  transpose_square(v);
#pragma GCC unroll 16
  for (int c = 0; c < kLanes; ++c)
    if (c < channels) span.write(to, v[c]), advance(to, pitch);
}

// Finds values beyond a limit, or NaN, whose bits are larger than any number's.
class Largest {
 public:
  FASTCORE_INLINE Vec seen(Vec x) {
    const Ints bits = (Ints)abs(x), before = bits_;
    bits_ = bits > before ? bits : before;
    return x;
  }
  bool is_within(float limit) const { return !any(~((Vec)bits_ <= limit)); }

 private:
  Ints bits_{};
};

// The part of an image under a run. Each of its planes is the same spans of memory, and a grid of cells.
struct Box {
  int height, width, plane;                        // the last in floats
  int down, across;                                // from tile to tile
  int64_t offsets[kMostPoints], corner, row_step;  // in voxels: of each plane, of its first cell, and from row to row
  bool exists[kMostPoints];
  int top, bottom, left, right;  // the cells that lie in the image
  int count = 0;
  Span spans[kMostCells / kLanes + 2 * kMostPoints];
  int32_t cells[kMostCells + 2 * (kMostPoints + 1) * kLanes];  // in floats, for each lane of each span

  // The lanes beyond a span have its first cell, and come before that.
  Box(const Axes& axes, const Image& image, const Run& run, bool is_input) {
    const Reach reach[] = {reach_of(axes, 0, run, is_input), reach_of(axes, 1, run, is_input),
                           reach_of(axes, 2, run, is_input)};
    const int64_t start[] = {reach[0].first, reach[1].first, reach[2].first};
    height = reach[1].count, width = reach[2].count * axes[2].dilation;
    down = is_input ? axes[1].step : axes[1].tile, across = is_input ? axes[2].step : axes[2].tile;
    plane = (height * width | 1) * kLanes;
    corner = start[1] * image.size[2] + start[2], row_step = axes[1].dilation * image.size[2];
    for (int i = 0; i < reach[0].count; ++i) {
      const int64_t z = start[0] + i * axes[0].dilation;
      exists[i] = z >= 0 && z < image.size[0], offsets[i] = z * image.size[1] * image.size[2];
    }
    const auto rows_before = [&](int64_t y) { return (y - start[1] + axes[1].dilation - 1) / axes[1].dilation; };
    top = clamp(rows_before(0), 0, height), bottom = clamp(rows_before(image.size[1]), top, height);
    left = clamp(-start[2], 0, width), right = clamp(image.size[2] - start[2], left, width);
    const bool is_joined = right - left == image.size[2] && axes[1].dilation == 1;  // each row to the next
    for (int y = top, rows = is_joined ? bottom - top : 1; y < bottom && image.pitch.voxel == 1; y += rows) {
      int32_t* next = cells + count * kLanes;
      for (int i = y; i < y + rows; ++i, next += right - left)
        for (int x = 0; x < right - left; x += kLanes)
          store(next + x, (lane_numbers() + i * width + left + x) * kLanes);
      const int64_t offset = corner + y * row_step + left;
      for (int done = 0, length = rows * (right - left); done < length; done += kLanes)
        spans[count++] = {offset + done, 0, int(clamp(length - done, 0, kLanes))};
      if (count) store(next, Ints{} + cells[(count - 1) * kLanes]);
    }
  }

  // For that many interleaved channels: calls visit(cell, its offset in a plane, vector) for each that is in the image.
  template <class F>
  FASTCORE_INLINE void each_cell(float* first, int64_t voxel_pitch, int channels, F visit) const {
    const auto walk = [&, columns = right - left](auto vector) __attribute__((always_inline)) {
      for (int y = top; y < bottom; ++y) {
        float* cell = first + (y * width + left) * kLanes;
        int64_t offset = (corner + y * row_step + left) * voxel_pitch;
        for (int x = columns; x > 0; --x, cell += kLanes, offset += voxel_pitch) visit(cell, offset, vector);
      }
    };
    channels == kLanes ? walk(WholeVector{}) : walk(PartVector{channels});
  }

  void fill_padding(float* to, Vec value) const {
    const auto fill = [&](int first, int end) {
      for (; first < end; ++first) store(to + first * kLanes, in_register(value));
    };
    int first = 0;
    for (int y = top; y < bottom; ++y) fill(first, y * width + left), first = y * width + right;
    fill(first, height * width);
  }

  // Calls visit(cells, points, count) for each line of tiles, at one point along the depth.
  template <class F>
  FASTCORE_INLINE void each_line(const Axes& axes, const Run& run, int depth, float* cells, Points points,
                                 F visit) const {
    const int64_t group = axes[2].dilation * kLanes, pitch = points.point_pitch;
    points.data += depth * axes[1].points * axes[2].points * pitch;
    for (int y = 0; y < run.rows; ++y)
      for (int64_t x = 0; x < group; x += kLanes)
        visit(Grids{cells + y * down * width * kLanes + x, width * kLanes, group, across * group},
              Grids{points.data + y * run.groups * group + x, axes[2].points * pitch, pitch, group}, run.groups);
  }
};

// `span_at(k)` says where each span lies, and each cell is given to `map`.
template <class F, class Map>
void read_cells(const Box& box, F span_at, const float* from, int64_t pitch, int channels, Map map, float* to) {
  for (int k = 0; k < box.count; ++k) {
    const int32_t* const cells = box.cells + k * kLanes;
    Square v;
    read_square(span_at(k), from, pitch, channels, v);
#pragma GCC unroll 16
    for (int i = kLanes - 1; i >= 0; --i) store(to + cells[i], map(v[i]));
  }
}

// Transforms one channel along the depth, into a row of spans for each point. Its memory is thus read in order.
template <class Depth, class Map>
void read_planes(const Box& box, const float* channel, Map map, float mean, float* to, int64_t pitch) {
  const float* planes[Depth::kFrom];
  bool exists[Depth::kFrom];
  for (int z = 0; z < Depth::kFrom; ++z) planes[z] = channel + box.offsets[z], exists[z] = box.exists[z];
  for (int k = 0; k < box.count; ++k, to += kLanes) {
    const Span span = box.spans[k];
    Vec x[Depth::kFrom], y[Depth::kTo];
#pragma GCC unroll 6
    for (int z = 0; z < Depth::kFrom; ++z) x[z] = (exists[z] ? map(span.read(planes[z])) : Vec{}) - mean;
    Depth::apply(x, y);
#pragma GCC unroll 6
    for (int z = 0; z < Depth::kTo; ++z) store(to + z * pitch, y[z]);
  }
}

// Transforms interleaved channels along the depth, into a plane of cells for each point.
template <class Depth, class Map>
void read_interleaved(const Box& box, const float* from, int64_t voxel_pitch, int channels, Map map, Vec means,
                      float* to) {
  const float* planes[Depth::kFrom];
  bool exists[Depth::kFrom];
  for (int z = 0; z < Depth::kFrom; ++z) planes[z] = from + box.offsets[z] * voxel_pitch, exists[z] = box.exists[z];
  const auto read = [&, pitch = box.plane](float* cell, int64_t offset, auto vector) __attribute__((always_inline)) {
    Vec x[Depth::kFrom], y[Depth::kTo];
#pragma GCC unroll 6
    for (int z = 0; z < Depth::kFrom; ++z)
      x[z] = (Depth::kFrom == 1 || exists[z] ? map(vector.read(planes[z] + offset)) : Vec{}) - means;
    Depth::apply(x, y);
#pragma GCC unroll 6
    for (int z = 0; z < Depth::kTo; ++z) store(cell + z * pitch, y[z]);
  };
  box.each_cell(to, voxel_pitch, channels, read);
}

constexpr auto kUnchanged = [](Vec x) { return x; };
constexpr auto kInOrder = [](int k) { return Span{k * kLanes, 0, kLanes}; };

template <class Depth>
void vector_to_points(const Axes& axes, const Image& image, const Box& box, const Run& run, int64_t channel,
                      PlaneTransform* transform, Points points, float* cells) {
  const int64_t index = run.sample * image.channels + channel, channels = clamp(image.channels - channel, 0, kLanes);
  const Vec means = image.means ? load_where(first_lanes(channels), image.means + index) : Vec{};
  const float* const first = image.data + run.sample * image.pitch.sample + channel * image.pitch.channel;
  Vec outside[Depth::kFrom], padding[Depth::kTo];
  for (Vec& each : outside) each = 0.f - means;
  Depth::apply(outside, padding);
  const auto finish_plane = [&](int z, float* plane) {
    box.fill_padding(plane, padding[z]);
    box.each_line(axes, run, z, plane, points, transform);
  };
  const auto across_channels = [&](auto read) {
    image.prologue.coefficients ? read(Normalizing::across(image.prologue, run.sample, channel)) : read(kUnchanged);
  };
  if (image.pitch.voxel > 1) {
    across_channels(
        [&](auto map) { read_interleaved<Depth>(box, first, image.pitch.voxel, channels, map, means, cells); });
    for (int z = 0; z < Depth::kTo; ++z) finish_plane(z, cells + z * box.plane);
    return;
  }
  if constexpr (Depth::kTo == 1) {
    across_channels([&](auto map) {
      const auto span_at = [&](int k) { return box.spans[k]; };
      read_cells(
          box, span_at, first + box.offsets[0], image.pitch.channel, channels, [=](Vec x) { return map(x) - means; },
          cells);
    });
    return finish_plane(0, cells);
  }
  float* const rows = cells + box.plane;
  const int64_t row = (box.count | 1) * kLanes, plane = (row + 1) * kLanes;
  for (int c = 0; c < channels; ++c) {
    const auto read = [&](auto map) {
      read_planes<Depth>(box, first + c * image.pitch.channel, map, means[c], rows + c * row, plane);
    };
    image.prologue.coefficients ? read(Normalizing(image.prologue, run.sample, channel + c)) : read(kUnchanged);
  }
  for (int z = 0; z < Depth::kTo; ++z) {
    read_cells(box, kInOrder, rows + z * plane, row, channels, kUnchanged, cells);
    finish_plane(z, cells);
  }
}

template <template <class> class Kind, bool kIsInput>
void to_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, int vectors, Points points,
               float* scratch) {
  const Box box(axes, image, run, kIsInput);
  const auto transform = along<Kind>(axes[0], [](auto depth) { return &vector_to_points<decltype(depth)>; });
  for (int i = 0; i < vectors; ++i, channel += kLanes, points.data += points.vector_pitch)
    transform(axes, image, box, run, channel, in_plane<Kind>(axes), points, scratch);
}

template <class Depth>
bool write_cells(const Box& box, float* from, Vec bias, float limit, float* channel, int channels, Pitches pitch) {
  const int64_t plane = box.plane;
  for (int i = 0; Depth::kFrom > 1 && i < box.height * box.width; ++i)
    transform_line<Depth>(from + i * kLanes, plane, from + i * kLanes, plane);
  Largest largest;
  for (int z = 0; z < Depth::kTo && box.exists[z]; ++z, from += plane) {
    float* const to = channel + box.offsets[z] * pitch.voxel;
    if (pitch.voxel > 1)
      box.each_cell(from, pitch.voxel, channels, [&](const float* cell, int64_t offset, auto vector) {
        vector.write(to + offset, largest.seen(load<Vec>(cell)) + bias);
      });
    for (int k = 0; k < box.count; ++k) {
      const int32_t* const cells = box.cells + k * kLanes;
      Square v;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) v[i] = largest.seen(load<Vec>(from + cells[i])) + bias;
      write_square(v, box.spans[k], to, pitch.channel, channels);
    }
  }
  return largest.is_within(limit);
}

bool output_from_points(const Axes& axes, const Image& image, const Run& run, int64_t channel, int vectors,
                        Points points, const Epilogue& epilogue, float* scratch) {
  const Box box(axes, image, run, false);
  const auto transform = in_plane<OfOutput>(axes);
  const auto write = along<OfOutput>(axes[0], [](auto depth) { return &write_cells<decltype(depth)>; });
  bool is_within = true;
  for (int i = 0; i < vectors; ++i, channel += kLanes, points.data += points.vector_pitch) {
    for (int z = 0; z < axes[0].points; ++z)
      box.each_line(axes, run, z, scratch + z * box.plane, points,
                    [&](Grids cells, Grids sums, int count) { transform(sums, cells, count); });
    const int channels = clamp(image.channels - channel, 0, kLanes);
    const Vec bias = epilogue.bias
                         ? load_where(first_lanes(channels), epilogue.bias + run.sample * epilogue.bias_pitch + channel)
                         : Vec{};
    is_within &=
        write(box, scratch, bias, epilogue.limit,
              image.data + run.sample * image.pitch.sample + channel * image.pitch.channel, channels, image.pitch);
  }
  return is_within;
}

// From consecutive floats of several channels, to cells that lie `step` apart. It may write whole squares.
FASTCORE_INLINE void read_taps(const float* from, int64_t pitch, int channels, int count, float* to, int step) {
  for (int done = 0; done < count; done += kLanes) {
    if (done + 1 == count) {  // as the last of nine taps is
      for (int c = 0; c < kLanes; ++c) to[c] = from[done], advance(from, c + 1 < channels ? pitch : 0);
      return;
    }
    Square v;
    read_square({done, 0, int(clamp(count - done, 0, kLanes))}, from, pitch, channels, v);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(to, v[i]), advance(to, step);
  }
}

// The same for a channels-last weight, into the cells of that many kernels.
void read_interleaved_taps(const Weights& weights, const float* from, int channels, int kernels, int taps,
                           float* cells) {
  for (int i = 0; weights.is_flipped && i < kernels; ++i)
    for (int tap = 0; tap < taps; ++tap)
      store(cells + ((i + 1) * taps - 1 - tap) * kLanes,
            PartVector{channels}.read(from + i * weights.input_pitch + tap * weights.tap_pitch));
  for (int tap = 0; !weights.is_flipped && tap < taps; ++tap)
    for (int done = 0; done < kernels; done += kLanes) {
      const int count = clamp(kernels - done, 0, kLanes);
      Square v;
      read_square({done, 0, count}, from + tap * weights.tap_pitch, weights.output_pitch, channels, v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (i < count) store(cells + ((done + i) * taps + tap) * kLanes, v[i]);
    }
}

// Calls visit(cell, its place in the first plane) for each line along the depth, of some consecutive kernels.
template <class F>
FASTCORE_INLINE void each_column(const Axes& axes, int kernels, float* cells, float* plane, F visit) {
  const int taps = axes[1].taps * axes[2].taps;
  for (; kernels > 0; --kernels, cells += (axes[0].taps - 1) * taps * kLanes)
    for (int i = 0; i < taps; ++i, cells += kLanes, plane += kLanes) visit(cells, plane);
}

void weights_to_planes(const Axes& axes, const Weights& weights, int64_t input, int64_t output, Planes planes,
                       float* scratch) {
  const int in_plane = axes[1].taps * axes[2].taps * kLanes, taps = axes[0].taps * in_plane / kLanes;
  const int channels = clamp(weights.outputs - output, 0, kLanes), most = kTapCells / taps;
  float* const cells = scratch + kLanes * kLanes;
  for (int first = 0; first < planes.inputs; first += most) {
    const int kernels = clamp(planes.inputs - first, 0, most),
              given = clamp(weights.inputs - input - first, 0, kernels);
    const float* const from = weights.data + output * weights.output_pitch + (input + first) * weights.input_pitch;
    if (weights.tap_pitch > 1)
      read_interleaved_taps(weights, from, channels, given, taps, cells);
    else if (weights.is_flipped)  // each kernel spills into the one before
      for (int i = given - 1; i >= 0; --i)
        read_taps(from + i * weights.input_pitch, taps, channels, taps, cells + ((i + 1) * taps - 1) * kLanes, -kLanes);
    else
      read_taps(from, weights.output_pitch, channels, given * taps, cells, kLanes);
    for (int i = given * taps; i < kernels * taps; ++i) store(cells + i * kLanes, Vec{});
    along<OfWeights>(axes[0], [&](auto depth) {
      each_column(axes, kernels, cells, planes.data + first * in_plane, [&](const float* cell, float* plane) {
        transform_line<decltype(depth)>(cell, in_plane, plane, planes.inputs * in_plane);
      });
    });
  }
}

bool gradient_from_planes(const Axes& axes, const Weights& gradient, int64_t input, int64_t output, Planes planes,
                          float* cells) {
  const int in_plane = axes[1].taps * axes[2].taps * kLanes, taps = axes[0].taps * in_plane / kLanes;
  const int channels = clamp(gradient.outputs - output, 0, kLanes), most = kTapCells / taps;
  Largest largest;
  for (int first = 0; first < planes.inputs; first += most) {
    const int kernels = clamp(planes.inputs - first, 0, most);
    along<OfGradient>(axes[0], [&](auto depth) {
      each_column(axes, kernels, cells, planes.data + first * in_plane, [&](float* cell, const float* plane) {
        transform_line<decltype(depth)>(plane, planes.inputs * in_plane, cell, in_plane);
      });
    });
    // A run of memory has the taps of consecutive kernels or, if it is channels-last, one tap of each.
    const int runs = gradient.tap_pitch > 1 ? taps : 1, length = kernels * taps / runs;
    float* const to = gradient.data + output * gradient.output_pitch + (input + first) * gradient.input_pitch;
    for (int run = 0; run < runs; ++run)
      for (int done = 0; done < length; done += kLanes) {
        const int count = clamp(length - done, 0, kLanes);
        const float* cell = cells + (done * runs + run) * kLanes;
        Square v;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          v[i] = largest.seen(load<Vec>(cell)), advance(cell, i + 1 < count ? runs * kLanes : 0);
        write_square(v, {done, 0, count}, to + run * gradient.tap_pitch, gradient.output_pitch, channels);
      }
  }
  return largest.is_within(__FLT_MAX__);
}

Grids kernels_in(const Axes& axes, Planes planes, int depth) {
  const int64_t row = axes[2].taps * kLanes, kernel = axes[1].taps * row;
  return {planes.data + depth * planes.inputs * kernel, row, kLanes, kernel};
}

Grids kernels_at(const Axes& axes, Points points) {
  return {points.data, axes[2].points * points.point_pitch, points.point_pitch, points.vector_pitch};
}

void planes_to_points(const Axes& axes, Planes planes, int depth, Points points) {
  in_plane<OfWeights>(axes)(kernels_in(axes, planes, depth), kernels_at(axes, points), planes.inputs);
}

void planes_from_points(const Axes& axes, Planes planes, int depth, Points points) {
  in_plane<OfGradient>(axes)(kernels_at(axes, points), kernels_in(axes, planes, depth), planes.inputs);
}

constexpr Loops kLoops{kLanes,
                       to_points<OfInput, true>,
                       to_points<OfUpstream, false>,
                       output_from_points,
                       weights_to_planes,
                       gradient_from_planes,
                       planes_to_points,
                       planes_from_points,
                       multiply,
                       correlate};

}  // namespace

const Loops* loops(isa::FASTCORE_ISA) { return &kLoops; }

}  // namespace fastcore::winograd
