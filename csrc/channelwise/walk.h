// Cuts an op that treats each channel alone into tasks, and hands each the rows that it reads.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "../batch.h"
#include "../parallel.h"
#include "loops.h"

namespace fastcore::channelwise {

constexpr int64_t kTileBytes = 384 << 10;  // what a task keeps in the L2 cache
constexpr int64_t kLeastTileVoxels = 256;  // below this, a tile is not split only to make more tasks
constexpr int64_t kTasksPerThread = 4;

// Which voxels each output reads along one axis. fastcore/_ops/axes.py makes them.
struct Axis {
  int64_t inputs, outputs;
  std::vector<int32_t> starts;
  std::vector<Entry> entries;
  bool has_gaps = false;     // outputs that read nothing
  int64_t most_entries = 0;  // of an output

  // Each link is an output, an input and a factor, in the order of the outputs.
  Axis(int32_t inputs, int32_t outputs, const std::vector<std::tuple<int32_t, int32_t, float>>& links)
      : inputs(inputs), outputs(outputs) {
    require(inputs > 0 && outputs > 0, "an axis must not be empty");
    for (const auto& [output, input, factor] : links) {
      require(output >= 0 && output + 1 >= int64_t(starts.size()) && output < outputs && input >= 0 && input < inputs,
              "an axis's links must be in order and in range");
      starts.resize(output + 1, entries.size());
      entries.push_back({input, factor});
    }
    starts.resize(outputs + 1, entries.size());
    has_gaps = std::adjacent_find(starts.begin(), starts.end()) != starts.end();
    for (int32_t i = 0; i < outputs; ++i) most_entries = std::max<int64_t>(most_entries, starts[i + 1] - starts[i]);
  }

  const Entry* begin(int64_t output) const { return entries.data() + starts[output]; }
  Columns columns() const { return {starts.data(), entries.data(), inputs, outputs}; }

  // The first input that these outputs read, and how many there are up to the last.
  std::pair<int64_t, int64_t> reach(int64_t first, int64_t end) const {
    if (begin(first) == begin(end)) return {0, 0};
    const auto [low, high] =
        std::minmax_element(begin(first), begin(end), [](Entry a, Entry b) { return a.index < b.index; });
    return {low->index, high->index - low->index + 1};
  }

  int64_t widest_reach(int64_t tile) const {
    int64_t widest = 0;
    for (int64_t first = 0; first < outputs; first += tile)
      widest = std::max(widest, reach(first, std::min(first + tile, outputs)).second);
    return widest;
  }
};

// A batch whose sizes have names.
struct Images : Batch {
  using Batch::Batch;
  int64_t batch = size[0], depth = size[1], height = size[2], width = size[3];
};

// Whole rows of the output, in a vector's worth of one sample's channels.
struct Tile {
  int64_t task, sample, channel;
  int channels;
  int64_t z, z_end, y, y_end;
};

class Walk {
 public:
  const Loops loops = dispatch([](auto isa) { return channelwise_loops(isa); });
  const int64_t lanes = loops.lanes;
  const Images input, output;

  // The input's rows get `before` and `after` zeros.
  Walk(const Images& input, const Images& output, const Axis& depth, const Axis& height, int64_t least_tasks,
       int64_t before = 0, int64_t after = 0)
      : input(input), output(output), depth_(depth), height_(height), before_(before), after_(after) {
    require(input.batch == output.batch && input.channels == output.channels && depth.inputs == input.depth &&
                depth.outputs == output.depth && height.inputs == input.height && height.outputs == output.height,
            "the input and the output must fit each other and the axes");
    require(std::max(input.voxels(), output.voxels()) <= INT32_MAX, "an image must have fewer than 2**31 voxels");
    while (planes_ * rows_ > 1) {
      const bool is_large = (box_vectors() + plane_vectors()) * lanes * int64_t(sizeof(float)) > kTileBytes;
      // Where a few rows already overflow the cache, a smaller tile would only copy its borders more often.
      if (is_large ? planes_ * rows_ <= 4
                   : tasks() >= least_tasks || planes_ * rows_ * output.width <= kLeastTileVoxels)
        break;
      int64_t& longer = planes_ >= rows_ ? planes_ : rows_;
      longer = (longer + 1) / 2;
    }
  }

  int64_t groups() const { return parts(input.channels, lanes); }
  int64_t tiles() const { return input.batch * parts(output.depth, planes_) * parts(output.height, rows_); }
  int64_t tasks() const { return groups() * tiles(); }  // those of a group are consecutive
  int64_t plane_vectors() const { return rows_ * output.width + kOvershoot; }

  // Calls body(tile, box, plane, spare) for each tile. `box` has its input, and `plane` room for one of its planes.
  template <class F>
  void for_each_tile(int64_t spare_vectors, int64_t work_per_voxel, int threads, F body) const {
    const int64_t box = box_vectors() * lanes, plane = plane_vectors() * lanes;
    parallel_for(tasks(), std::max(input.numel(), output.numel()) * work_per_voxel, threads, [&](int64_t task) {
      float* const memory = scratch(box + plane + spare_vectors * lanes);
      const Tile tile = tile_of(task);
      body(tile, pack(tile, memory), memory + box, memory + box + plane);
    });
  }

  struct Box {
    const float* data;  // the first voxel, after its row's zeros
    int64_t z, y, rows;
  };

  // Calls body(row) for each of a tile's rows in plane z. The taps are those of a convolution's kernel.
  template <class F>
  void for_each_row(const Tile& tile, const Box& box, int64_t z, float* plane, F body, int kernel_height = 0,
                    int kernel_width = 0) const {
    static thread_local std::vector<Source> kept;
    const Entry *const first = depth_.begin(z), *const end = depth_.begin(z + 1);
    kept.resize(std::max<size_t>(kept.size(), (end - first) * height_.most_entries));
    Source* const sources = kept.data();
    const int64_t step = pitch() * lanes;
    for (int64_t y = tile.y; y < tile.y_end; ++y) {
      Source* next = sources;
      for (const Entry* a = first; a != end; ++a)
        for (const Entry *b = height_.begin(y), *const last = height_.begin(y + 1); b != last; ++b)
          *next++ = {box.data + ((a->index - box.z) * box.rows + b->index - box.y) * step,
                     int32_t((a->index * input.height + b->index) * input.width),
                     int32_t((a->factor * kernel_height + b->factor) * kernel_width), a->factor * b->factor};
      body(Row{sources, next - sources, plane + (y - tile.y) * output.width * lanes});
    }
  }

  // Where a tile's part of plane z starts in the output, and its voxels.
  float* start(const Tile& tile, int64_t z) const {
    return output.at(tile.sample, tile.channel, (z * output.height + tile.y) * output.width);
  }
  int64_t voxels(const Tile& tile) const { return (tile.y_end - tile.y) * output.width; }

  void write(const Tile& tile, int64_t z, const float* plane) const {
    loops.from_lanes(plane, voxels(tile), tile.channels, start(tile, z), output.pitch);
  }

 private:
  static int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }

  static float* scratch(size_t count) {
    static thread_local std::vector<float> memory;
    if (memory.size() < count + 16) memory.assign(count + 16, 0);
    return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(float);
  }

  int64_t pitch() const { return before_ + input.width + after_; }
  int64_t box_vectors() const {
    return depth_.widest_reach(planes_) * height_.widest_reach(rows_) * pitch() + kOvershoot;
  }

  Tile tile_of(int64_t task) const {
    const int64_t down = parts(output.height, rows_), deep = parts(output.depth, planes_), index = task % tiles();
    const int64_t channel = task / tiles() * lanes, y = index % down * rows_, z = index / down % deep * planes_;
    const int channels = std::min(lanes, input.channels - channel);
    return {task,    index / down / deep,
            channel, channels,
            z,       std::min(z + planes_, output.depth),
            y,       std::min(y + rows_, output.height)};
  }

  Box pack(const Tile& tile, float* memory) const {
    const auto [z, planes] = depth_.reach(tile.z, tile.z_end);
    const auto [y, rows] = height_.reach(tile.y, tile.y_end);
    for (int64_t i = 0; i < planes; ++i) {
      float* const plane = memory + i * rows * pitch() * lanes;
      loops.to_lanes(input.at(tile.sample, tile.channel, ((z + i) * input.height + y) * input.width), input.pitch,
                     tile.channels, rows * input.width, plane);
      if (before_ + after_) loops.pad_rows(plane, rows, before_, input.width, after_);
    }
    return {memory + before_ * lanes, z, y, rows};
  }

  const Axis &depth_, &height_;
  const int64_t before_, after_;
  int64_t planes_ = output.depth, rows_ = output.height;  // of a tile
};

}  // namespace fastcore::channelwise
