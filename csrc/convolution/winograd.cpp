// The output of a convolution by Winograd's method, which also gives the input's gradient, and the weight's gradient.
//
// Each function returns false if its result is not finite or has an outlier, and the caller computes it another way:
// the transforms spread a NaN or an infinity over a whole tile. The order of every sum follows from the shapes alone.
#include "../prologue_argument.h"
#include "winograd_sampling.h"
#include "winograd_tiling.h"

namespace fastcore::winograd {
namespace {

constexpr int64_t kSteps = 64;        // channels in one running sum. Longer sums would round more
constexpr int64_t kSmallTile = 1024;  // floats at the points. More such tiles fit in the cache
constexpr int64_t kCachedWeights =
    1 << 20;  // floats. More of them are read from further away, so each serves more tiles

struct Layer {
  const Tiling& tiling;
  const Image input, output;
  Weights weights;
  Epilogue epilogue;
  int threads;
  const Loops& loops = tiling.loops;
  int64_t lanes = loops.lanes, inputs = round_up(weights.inputs, 4);
  int64_t input_vectors = divide_up(inputs, lanes), output_vectors = divide_up(weights.outputs, lanes);
  int64_t pairs = divide_up(output_vectors, 2);  // of vectors of output channels

  int vectors_of(int64_t pair) const { return std::min<int64_t>(2, output_vectors - 2 * pair); }

  // Takes some input channels of a pair's weights to the points, one depth at a time. `target(depth)` says where, as
  // (point, input, vector, lane), and `then(depth)` follows.
  template <class Target, class F>
  void transform_weights(int64_t pair, int64_t first, int count, float* memory, float* scratch, int64_t pitch,
                         Target target, F then) const {
    const int vectors = vectors_of(pair);
    const Planes planes[] = {{memory, count}, {memory + tiling.planes(count), count}};
    for (int i = 0; i < vectors; ++i)
      loops.weights_to_planes(tiling.axes, weights, first, (2 * pair + i) * lanes, planes[i], scratch);
    for (int depth = 0; depth < tiling.axes[0].points; then(depth++))
      for (int i = 0; i < vectors; ++i)
        loops.planes_to_points(tiling.axes, planes[i], depth, {target(depth) + i * lanes, pitch, vectors * lanes});
  }

  // Adds `count` input channels from `first` on to the sums of one pair, at one point.
  void multiply(int64_t point, int64_t pair, int64_t first, int64_t count, int64_t tiles, const Points& from,
                const float* by, const float* next_by, float* sums, int64_t sums_pitch, Upcoming& upcoming) const {
    const float* const left = from.data + point * from.point_pitch + first / lanes * from.vector_pitch;
    loops.multiply({left, by, sums, from.vector_pitch, 0, sums_pitch, int(tiles), int(count), vectors_of(pair),
                    tiling.scales[point], first == 0, next_by, left + from.point_pitch, &upcoming.prefetch});
  }

  bool write(int64_t first, int64_t end, int64_t vector, int64_t vectors, const Points& sums, float* scratch) const {
    bool is_finite = true;
    tiling.each_run(first, end, [&](const Run& run, int64_t tile) {
      const Points from{sums.data + tile * lanes, sums.point_pitch, sums.vector_pitch};
      is_finite &= loops.output_from_points(tiling.axes, output, run, vector * lanes, vectors, from, epilogue, scratch);
    });
    return is_finite;
  }

  // For a large image. The weights are transformed once, and a task is a block of tiles.
  bool sharing_weights() const {
    const int64_t pair_pitch = inputs * 2 * lanes, weights_pitch = point_pitch(pairs * pair_pitch);
    const bool are_tiles_small = tiling.points * std::max(inputs, weights.outputs) <= kSmallTile;
    const int64_t wanted = are_tiles_small || tiling.points * weights_pitch > kCachedWeights ? 48 : 24;
    const int64_t block = tiling.block_of(std::min(wanted, divide_up(tiling.tiles(), threads)));
    const int64_t blocks = divide_up(tiling.groups, block), vector_pitch = block * tiling.tiles_per_group * lanes;
    const int64_t pitch = point_pitch(std::max(input_vectors, output_vectors) * vector_pitch);
    const Workspace shared(tiling.points * weights_pitch);
    const int64_t chunks = divide_up(inputs, 16), for_weights = tiling.scratch() + 2 * tiling.planes(16);
    parallel_with_memory(pairs * chunks, for_weights, threads, [&](int64_t task, float* scratch, int64_t) {
      const int64_t pair = task / chunks, first = task % chunks * 16;
      float* const to = shared.data() + pair * pair_pitch + first * vectors_of(pair) * lanes;
      transform_weights(
          pair, first, std::min<int64_t>(16, inputs - first), scratch + tiling.scratch(), scratch, weights_pitch,
          [&](int depth) { return to + depth * tiling.plane_points * weights_pitch; }, [](int) {});
    });
    const int64_t memory = tiling.scratch() + (tiling.points + 1) * pitch;
    return all_succeed(blocks, memory, threads, [&](int64_t task, float* scratch) {
      const int64_t first = task * block, end = std::min(first + block, tiling.groups);
      // Each point's sums take the place of the point before, which has been used.
      const Points sums{scratch + tiling.scratch(), pitch, vector_pitch},
          points{sums.data + pitch, pitch, vector_pitch};
      tiling.to_points(loops.input_to_points, input, first, end, 0, input_vectors, points, scratch);
      Upcoming upcoming;
      tiling.list(upcoming, input, true, end, end + block, 0, input.channels);
      tiling.list(upcoming, output, false, first, end, 0, output.channels);
      for (int64_t point = 0; point < tiling.points; ++point)
        for (int64_t pair = 0; pair < pairs; ++pair)
          for (int64_t c = 0; c < inputs; c += kSteps) {
            const int64_t count = std::min(kSteps, inputs - c), width = vectors_of(pair) * lanes;
            const float* const by = shared.data() + point * weights_pitch + pair * pair_pitch + c * width;
            multiply(point, pair, c, count, (end - first) * tiling.tiles_per_group, points, by, by + count * width,
                     sums.data + point * pitch + 2 * pair * vector_pitch, vector_pitch, upcoming);
          }
      return write(first, end, 0, output_vectors, sums, scratch);
    });
  }

  // For a small image. It is transformed once, and a task is a pair, whose weights never leave the cache.
  bool sharing_input() const {
    const int64_t tiles = tiling.tiles(), vector_pitch = tiles * lanes, steps = tiling.taps > 9 ? 32 : 64;
    const int64_t input_pitch = point_pitch(input_vectors * vector_pitch), sums_pitch = point_pitch(2 * vector_pitch);
    const int64_t weights_pitch = point_pitch(steps * 2 * lanes);
    const int64_t block = even_part(tiling.groups, std::max(tiling.groups * pairs / threads, tiling.block_of(24)));
    const int64_t blocks = divide_up(tiling.groups, block);
    const Workspace shared(tiling.points * input_pitch);
    const int64_t part = even_part(input_vectors, std::min<int64_t>(4, input_vectors / threads));
    parallel_with_memory(divide_up(input_vectors, part), tiling.scratch(), threads,
                         [&](int64_t i, float* scratch, int64_t) {
                           const Points to{shared.data() + i * part * vector_pitch, input_pitch, vector_pitch};
                           tiling.to_points(loops.input_to_points, input, 0, tiling.groups, i * part * lanes,
                                            std::min(part, input_vectors - i * part), to, scratch);
                         });
    const int64_t memory =
        tiling.scratch() + tiling.points * sums_pitch + tiling.plane_points * weights_pitch + 2 * tiling.planes(steps);
    return all_succeed(pairs * blocks, memory, threads, [&](int64_t task, float* scratch) {
      const int64_t pair = task / blocks, first = task % blocks * block, end = std::min(first + block, tiling.groups);
      const Points points{shared.data() + first * tiling.tiles_per_group * lanes, input_pitch, vector_pitch};
      const Points sums{scratch + tiling.scratch(), sums_pitch, vector_pitch};
      float *const by = sums.data + tiling.points * sums_pitch, *const planes =
                                                                    by + tiling.plane_points * weights_pitch;
      Upcoming upcoming;
      for (int64_t c = 0; c < inputs; c += steps) {
        const int64_t count = std::min(steps, inputs - c);
        upcoming.clear();
        if (c + steps < inputs)
          upcoming.add(weights, tiling.taps, c + steps, steps, 2 * pair * lanes, 2 * lanes);
        else
          tiling.list(upcoming, output, false, first, end, 2 * pair * lanes, 2 * lanes);
        const auto multiply_plane = [&](int depth) {
          for (int64_t i = 0, point = depth * tiling.plane_points; i < tiling.plane_points; ++i, ++point)
            multiply(point, pair, c, count, (end - first) * tiling.tiles_per_group, points, by + i * weights_pitch,
                     by + (i + 1) * weights_pitch, sums.data + point * sums_pitch, vector_pitch, upcoming);
        };
        transform_weights(pair, c, count, planes, scratch, weights_pitch, [&](int) { return by; }, multiply_plane);
      }
      return write(first, end, 2 * pair, vectors_of(pair), sums, scratch);
    });
  }
};

// A prologue's coefficients are those of a whole layer.
Prologue prologue_for(py::handle given, const Batch& input, int64_t groups) {
  require(given.is_none() || groups == 1, "a grouped convolution takes no prologue");
  return prologue_of(given, input.size[0], input.channels);
}

bool convolve(py::handle input_in, py::handle weights_in, py::handle bias, py::handle output_in, bool is_flipped,
              bool centres, py::handle prologue_in, const Options& options, int threads) {
  const Batch inputs(input_in, "the input"), outputs(output_in, "the output"), kernels(weights_in, "the weight");
  const int64_t groups = is_flipped ? count_groups(outputs, inputs, kernels) : count_groups(inputs, outputs, kernels);
  const Tiling tiling(inputs, outputs, kernels, options, is_flipped);
  const Prologue prologue = prologue_for(prologue_in, inputs, groups);
  const float* const biases = optional_floats(bias, outputs.channels, "the bias");
  const float limit = largest_output(inputs, prologue, kernels, outputs.channels);
  require(!(centres && is_flipped), "only a layer's input can be centred");
  const py::gil_scoped_release unlocked;
  return for_each_group(groups, std::max(threads, 1), [&](int64_t group, int team) {
    const Batch input = inputs.group(group, groups), output = outputs.group(group, groups);
    const Batch kernel = kernels.group_of_weights(group, groups);
    Epilogue epilogue{biases ? biases + group * output.channels : nullptr, limit};
    std::optional<Centring> centring;
    if (centres) epilogue.bias = centring.emplace(input, prologue, kernel, epilogue.bias, team).bias.data();
    if (centres) epilogue.bias_pitch = output.channels;
    const Layer layer{tiling,           image_of(input, prologue, centring ? centring->means.data() : nullptr),
                      image_of(output), weights_of(kernel, is_flipped),
                      epilogue,         team};
    return tiling.tiles() * 2 <= output.channels ? layer.sharing_input() : layer.sharing_weights();
  });
}

// A task is a slab of the tiles, for a block of the input's channels and one of the output's.
struct WeightGradient {
  const Tiling& tiling;
  const Image input, upstream;
  const Loops& loops = tiling.loops;
  int64_t lanes = loops.lanes, most_vectors = (tiling.points > 64 ? 64 : 128) / lanes;
  int64_t input_vectors = divide_up(input.channels, lanes), output_vectors = divide_up(upstream.channels, lanes);
  // Few tiles are better shared by channels than in slabs.
  int64_t most_rows =
      tiling.tiles() <= 192 && output_vectors <= most_vectors ? divide_up(input_vectors, 2) : most_vectors;
  int64_t rows = even_part(input_vectors, std::min(most_rows, most_vectors));
  int64_t columns = even_part(output_vectors, most_vectors);
  int64_t row_blocks = divide_up(input_vectors, rows), blocks = row_blocks * divide_up(output_vectors, columns);
  // The groups that are transformed at once.
  int64_t step = tiling.tiles() <= 72
                     ? tiling.groups
                     : tiling.block_of(tiling.points * (rows + columns) * lanes > 16 * kSmallTile ? 24 : 48);
  int64_t steps = divide_up(tiling.groups, step), slabs = count_slabs();
  // If one step is all, each plane of points is summed and at once restored, for a vector of input channels at a time.
  bool is_brief = steps == 1;
  int64_t rows_at_once = (is_brief ? 1 : rows) * lanes, vector_pitch = step * tiling.tiles_per_group * lanes;
  int64_t pitch = point_pitch((rows + columns) * vector_pitch),
          sums_pitch = point_pitch(rows_at_once * columns * lanes);
  int64_t sums_size = (is_brief ? tiling.plane_points : tiling.points) * sums_pitch;

  // Enough tasks for 64 threads, unless the slabs would be so thin that restoring each one's gradient would show. A
  // power of two shares out best.
  int64_t count_slabs() const {
    const int64_t most = std::min({divide_up(128, blocks), divide_up(tiling.tiles(), 192), steps});
    int64_t count = blocks % 2 && steps > 1 ? 2 : 1;
    while (2 * count <= most) count *= 2;
    return count;
  }

  int64_t memory() const {
    return tiling.scratch() + tiling.points * pitch + sums_size + columns * tiling.planes(rows_at_once);
  }

  bool compute(int64_t slab, int64_t block, const Weights& to, float* scratch) const {
    const int64_t c = block % row_blocks * rows * lanes, k = block / row_blocks * columns * lanes;
    const int inputs = std::min(rows * lanes, input.channels - c),
              vectors = std::min(columns, output_vectors - k / lanes);
    const Points left{scratch + tiling.scratch(), pitch, vector_pitch},
        right{left.data + rows * vector_pitch, pitch, vector_pitch};
    float* const sums = left.data + tiling.points * pitch;
    const int64_t first_step = steps * slab / slabs, end_step = steps * (slab + 1) / slabs;
    Upcoming upcoming;
    bool is_finite = true;
    for (int64_t i = first_step; i < end_step; ++i) {
      const int64_t first = i * step, end = std::min(first + step, tiling.groups);
      const bool is_last = i + 1 == end_step;
      tiling.to_points(loops.input_to_points, input, first, end, c, divide_up(inputs, lanes), left, scratch);
      tiling.to_points(loops.upstream_to_points, upstream, first, end, k, vectors, right, scratch);
      for (int row = 0; row < inputs; row += rows_at_once) {
        const int count = std::min<int>(rows_at_once, inputs - row), tiles = (end - first) * tiling.tiles_per_group;
        const auto planes = [&](int j) { return Planes{sums + sums_size + j * tiling.planes(count), count}; };
        upcoming.clear();
        if (is_last) {
          upcoming.add(to, tiling.taps, c + row, count, k, vectors * lanes);
        } else {
          tiling.list(upcoming, input, true, end, end + step, c, inputs);
          tiling.list(upcoming, upstream, false, end, end + step, k, vectors * lanes);
        }
        for (int64_t depth = 0, point = 0; depth < tiling.axes[0].points; ++depth) {
          float* const plane = sums + (is_brief ? 0 : point * sums_pitch);
          for (int64_t j = 0; j < tiling.plane_points; ++j, ++point) {
            const float* const from = left.data + point * pitch + row / lanes * vector_pitch;
            loops.correlate({from, right.data + point * pitch, plane + j * sums_pitch, vector_pitch, vector_pitch,
                             vectors * lanes, count, tiles, vectors, tiling.scales[point], i == first_step,
                             plane + (j + 1) * sums_pitch, from + pitch, &upcoming.prefetch});
          }
          for (int j = 0; is_last && j < vectors; ++j)
            loops.planes_from_points(tiling.axes, planes(j), depth, {plane + j * lanes, sums_pitch, vectors * lanes});
        }
        for (int j = 0; is_last && j < vectors; ++j)
          is_finite &= loops.gradient_from_planes(tiling.axes, to, c + row, k + j * lanes, planes(j), scratch);
      }
    }
    return is_finite;
  }
};

// Given the bias's gradient, it centres the input, and adds each mean's share of the gradient at the end.
bool gradient_of_group(const Tiling& tiling, const Batch& input, const Batch& upstream, const Batch& gradient,
                       const float* of_bias, const Prologue& prologue, int threads) {
  std::vector<float> means = of_bias ? rough_means(input, prologue, threads) : std::vector<float>();
  for (size_t c = input.channels; c < means.size(); ++c)  // the samples add up, so they can share their average
    means[c % input.channels] += (means[c] - means[c % input.channels]) / (c / input.channels + 1);
  for (size_t c = input.channels; c < means.size(); ++c) means[c] = means[c % input.channels];
  const Image image = image_of(input, prologue, of_bias ? means.data() : nullptr);
  const WeightGradient layer{tiling, image, image_of(upstream)};
  const int64_t slabs = layer.slabs, size = gradient.numel();
  const Workspace shared((slabs - 1) * size);
  const bool is_finite = all_succeed(slabs * layer.blocks, layer.memory(), threads, [&](int64_t task, float* scratch) {
    const int64_t slab = task / layer.blocks;
    Weights to = weights_of(gradient, false);
    if (slab) to.data = shared.data() + (slab - 1) * size;
    return layer.compute(slab, task % layer.blocks, to, scratch);
  });
  constexpr int64_t kChunk = 1024;
  parallel_for(is_finite && (slabs > 1 || of_bias) ? divide_up(size, kChunk) : 0, slabs * size, threads,
               [&](int64_t chunk) {
                 const int64_t first = chunk * kChunk, count = std::min(kChunk, size - first);
                 double totals[kChunk];
                 std::copy_n(gradient.data + first, count, totals);
                 for (int64_t part = 1; part < slabs; ++part)
                   for (int64_t i = 0; i < count; ++i) totals[i] += shared.data()[(part - 1) * size + first + i];
                 for (int64_t i = 0; of_bias && i < count; ++i) {
                   const int64_t channel = (first + i) / gradient.pitch.channel % input.channels;
                   totals[i] += double(means[channel]) * of_bias[(first + i) / gradient.pitch.sample];
                 }
                 std::copy_n(totals, count, gradient.data + first);
               });
  return is_finite;
}

bool weight_gradient(py::handle input_in, py::handle upstream_in, py::handle gradient_in, py::handle of_bias_in,
                     py::handle prologue_in, const Options& options, int threads) {
  const Batch input(input_in, "the input"), upstream(upstream_in, "the output's gradient"),
      gradient(gradient_in, "the weight's gradient");
  const int64_t groups = count_groups(input, upstream, gradient);
  const Tiling tiling(input, upstream, gradient, options, false);
  const float* of_bias = optional_floats(of_bias_in, upstream.channels, "the bias's gradient");
  const Prologue prologue = prologue_for(prologue_in, input, groups);
  const py::gil_scoped_release unlocked;
  return for_each_group(groups, std::max(threads, 1), [&](int64_t group, int team) {
    return gradient_of_group(tiling, input.group(group, groups), upstream.group(group, groups),
                             gradient.group_of_weights(group, groups),
                             of_bias ? of_bias + upstream.channels / groups * group : nullptr, prologue, team);
  });
}

const Binding binding([](py::module_& m) {
  m.def("is_dense_and_centred", [](py::handle image_in, py::handle prologue) {
    const Batch image(image_in, "the image");
    const Sample sample(image, prologue_of(prologue, image.size[0], image.channels));
    return std::pair(sample.is_dense(), sample.is_centred());
  });
  m.def("looks_learned", [](py::handle weights) { return Sample(Batch(weights, "the weight")).looks_learned(); });
  m.def("winograd_convolve", convolve);
  m.def("winograd_weight_gradient", weight_gradient);
});

}  // namespace
}  // namespace fastcore::winograd
