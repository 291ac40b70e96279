// The output of a convolution by Winograd's method, which also gives the input's gradient, and the weight's gradient.
//
// Each function returns false if its result is not finite or has an outlier, and the caller computes it another way:
// the transforms spread a NaN or an infinity over a whole tile. The order of every sum follows from the shapes alone.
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
  const py::function& allocate;
  int threads;
  const Loops& loops = tiling.loops;
  int64_t lanes = loops.lanes, inputs = round_up(weights.inputs, kWeightChannels);
  int64_t input_vectors = ceil_div(inputs, lanes), output_vectors = ceil_div(weights.outputs, lanes);
  int64_t pairs = ceil_div(output_vectors, 2);  // of vectors of output channels

  int vectors_of(int64_t pair) const { return std::min<int64_t>(2, output_vectors - 2 * pair); }

  void transform_weights(int64_t pair, int64_t first, int64_t count, float* to, int64_t pitch, float* scratch) const {
    for (int64_t i = 0; i < count; i += kWeightChannels)
      loops.weights_to_points(tiling.axes, weights, first + i, 2 * pair * lanes, vectors_of(pair),
                              to + i * vectors_of(pair) * lanes, pitch, scratch);
  }

  // Adds `count` input channels from `first` on to the sums of one pair, at one point.
  void multiply(int64_t point, int64_t pair, int64_t first, int64_t count, int64_t tiles, const Points& from,
                const float* by, const float* next_by, float* sums, int64_t sums_pitch) const {
    const float* const left = from.data + point * from.point_pitch + first / lanes * from.vector_pitch;
    loops.multiply({left, by, sums, from.vector_pitch, 0, sums_pitch, int(tiles), int(count), vectors_of(pair),
                    tiling.scales[point], first == 0, next_by, left + from.point_pitch});
  }

  bool write(int64_t first, int64_t end, int64_t vector, int64_t vectors, const Points& sums, float* scratch) const {
    bool is_finite = true;
    tiling.each_run(first, end, [&](const Run& run, int64_t tile) {
      for (int64_t i = 0; i < vectors; ++i)
        is_finite &= loops.output_from_points(tiling.axes, output, run, (vector + i) * lanes,
                                              sums.data + i * sums.vector_pitch + tile * lanes, sums.point_pitch,
                                              epilogue, scratch);
    });
    return is_finite;
  }

  // For a large image. The weights are transformed once, and a task is a block of tiles.
  bool sharing_weights() const {
    const int64_t pair_pitch = inputs * 2 * lanes, weights_pitch = point_pitch(pairs * pair_pitch);
    const bool are_tiles_small = tiling.points * std::max(inputs, weights.outputs) <= kSmallTile;
    const int64_t wanted = are_tiles_small || tiling.points * weights_pitch > kCachedWeights ? 48 : 24;
    const int64_t block = tiling.block_of(std::min(wanted, ceil_div(tiling.tiles(), threads)));
    const int64_t blocks = ceil_div(tiling.groups, block), vector_pitch = block * tiling.tiles_per_group * lanes;
    const int64_t pitch = point_pitch(std::max(input_vectors, output_vectors) * vector_pitch);
    const Workspace space(allocate, tiling.points * weights_pitch, tiling.scratch() + (tiling.points + 1) * pitch,
                          blocks, threads);
    const py::gil_scoped_release unlocked;
    const int64_t chunks = ceil_div(inputs, 16);
    space.run(pairs * chunks, [&](int64_t task, float* scratch) {
      const int64_t pair = task / chunks, first = task % chunks * 16;
      float* const to = space.shared + pair * pair_pitch + first * vectors_of(pair) * lanes;
      return transform_weights(pair, first, std::min<int64_t>(16, inputs - first), to, weights_pitch, scratch), true;
    });
    return space.run(blocks, [&](int64_t task, float* scratch) {
      const int64_t first = task * block, end = std::min(first + block, tiling.groups);
      // Each point's sums take the place of the point before, which has been used.
      const Points sums{scratch + tiling.scratch(), pitch, vector_pitch},
          points{sums.data + pitch, pitch, vector_pitch};
      tiling.to_points(loops.input_to_points, input, first, end, 0, input_vectors, points, scratch);
      for (int64_t point = 0; point < tiling.points; ++point)
        for (int64_t pair = 0; pair < pairs; ++pair)
          for (int64_t c = 0; c < inputs; c += kSteps) {
            const int64_t count = std::min(kSteps, inputs - c), width = vectors_of(pair) * lanes;
            const float* const by = space.shared + point * weights_pitch + pair * pair_pitch + c * width;
            multiply(point, pair, c, count, (end - first) * tiling.tiles_per_group, points, by, by + count * width,
                     sums.data + point * pitch + 2 * pair * vector_pitch, vector_pitch);
          }
      return write(first, end, 0, output_vectors, sums, scratch);
    });
  }

  // For a small image. It is transformed once, and a task is a pair, whose weights never leave the cache.
  bool sharing_input() const {
    const int64_t tiles = tiling.tiles(), vector_pitch = tiles * lanes;
    const int64_t input_pitch = point_pitch(input_vectors * vector_pitch), sums_pitch = point_pitch(2 * vector_pitch);
    const int64_t weights_pitch = point_pitch(kSteps * 2 * lanes);
    const int64_t block = even_part(tiling.groups, std::max(tiling.groups * pairs / threads, tiling.block_of(24)));
    const int64_t blocks = ceil_div(tiling.groups, block);
    const Workspace space(allocate, tiling.points * input_pitch,
                          tiling.scratch() + tiling.points * (sums_pitch + weights_pitch),
                          std::max(input_vectors, pairs * blocks), threads);
    const py::gil_scoped_release unlocked;
    space.run(input_vectors, [&](int64_t vector, float* scratch) {
      const Points to{space.shared + vector * vector_pitch, input_pitch, vector_pitch};
      return tiling.to_points(loops.input_to_points, input, 0, tiling.groups, vector * lanes, 1, to, scratch), true;
    });
    return space.run(pairs * blocks, [&](int64_t task, float* scratch) {
      const int64_t pair = task / blocks, first = task % blocks * block, end = std::min(first + block, tiling.groups);
      const Points points{space.shared + first * tiling.tiles_per_group * lanes, input_pitch, vector_pitch};
      const Points sums{scratch + tiling.scratch(), sums_pitch, vector_pitch};
      float* const by = sums.data + tiling.points * sums_pitch;
      for (int64_t c = 0; c < inputs; c += kSteps) {
        const int64_t count = std::min(kSteps, inputs - c);
        transform_weights(pair, c, count, by, weights_pitch, scratch);
        for (int64_t point = 0; point < tiling.points; ++point)
          multiply(point, pair, c, count, (end - first) * tiling.tiles_per_group, points, by + point * weights_pitch,
                   by + (point + 1) * weights_pitch, sums.data + point * sums_pitch, vector_pitch);
      }
      return write(first, end, 2 * pair, vectors_of(pair), sums, scratch);
    });
  }
};

bool convolve(py::handle input_in, py::handle weights_in, py::handle bias, py::handle output_in, bool is_flipped,
              bool centres, Triple tile, Triple dilation, const py::function& allocate, int threads) {
  const Batch input(input_in, "the input"), output(output_in, "the output"), kernel(weights_in, "the weight");
  require(kernel.size[0] == (is_flipped ? input : output).channels &&
              kernel.channels == (is_flipped ? output : input).channels,
          "a convolution's weight must match the channels of its input and output");
  const Tiling tiling(input, output, kernel, tile, dilation);
  Weights weights{kernel.data, input.channels, output.channels, tiling.taps, kernel.channels * tiling.taps, is_flipped};
  if (is_flipped) std::swap(weights.input_pitch, weights.output_pitch);
  Epilogue epilogue{bias.is_none() ? nullptr : floats(bias, output.channels, "the bias"),
                    largest_output(input, kernel)};
  require(!(centres && is_flipped), "only a layer's input can be centred");
  std::optional<Centring> centring;
  if (centres) epilogue.bias = centring.emplace(input, kernel, epilogue.bias, threads).bias.data();
  if (centres) epilogue.bias_pitch = output.channels;
  prepare_output(Tensor(output_in));
  const Layer layer{tiling,
                    image_of(input, centring ? centring->means.data() : nullptr),
                    image_of(output),
                    weights,
                    epilogue,
                    allocate,
                    std::max(threads, 1)};
  return tiling.tiles() * 2 <= output.channels ? layer.sharing_input() : layer.sharing_weights();
}

// A task is a slab of the tiles, for a block of the input's channels and one of the output's. Given the bias's
// gradient, it centres the input, and adds each mean's share of the gradient at the end.
bool weight_gradient(py::handle input_in, py::handle upstream_in, py::handle gradient_in, py::handle of_bias_in,
                     Triple tile, Triple dilation, const py::function& allocate, int threads) {
  const Batch input(input_in, "the input"), upstream(upstream_in, "the output's gradient"),
      gradient(gradient_in, "the weight's gradient");
  require(gradient.size[0] == upstream.channels && gradient.channels == input.channels,
          "a convolution's weight must match the channels of its input and output");
  const Tiling tiling(input, upstream, gradient, tile, dilation);
  const float* of_bias = of_bias_in.is_none() ? nullptr : floats(of_bias_in, upstream.channels, "the bias's gradient");
  std::vector<float> means = of_bias ? rough_means(input) : std::vector<float>();
  for (size_t c = input.channels; c < means.size(); ++c)  // the samples add up, so they can share their average
    means[c % input.channels] += (means[c] - means[c % input.channels]) / (c / input.channels + 1);
  for (size_t c = input.channels; c < means.size(); ++c) means[c] = means[c % input.channels];
  const Image image = image_of(input, of_bias ? means.data() : nullptr);
  const Loops& loops = tiling.loops;
  const int64_t lanes = loops.lanes, most_vectors = (tiling.points > 64 ? 64 : 128) / lanes;
  const int64_t input_vectors = ceil_div(input.channels, lanes), output_vectors = ceil_div(upstream.channels, lanes);
  const int64_t rows = even_part(input_vectors, most_vectors), columns = even_part(output_vectors, most_vectors);
  const int64_t row_blocks = ceil_div(input_vectors, rows), column_blocks = ceil_div(output_vectors, columns);
  const bool are_tiles_large = tiling.points * (rows + columns) * lanes > 16 * kSmallTile;
  const int64_t block = tiling.block_of(are_tiles_large ? 24 : 48),
                vector_pitch = block * tiling.tiles_per_group * lanes;
  // Enough tasks for 64 threads, unless the slabs would be so thin that restoring each one's gradient would show.
  const int64_t wanted_slabs = std::min(ceil_div(128, row_blocks * column_blocks), ceil_div(tiling.tiles(), 192));
  const int64_t slab = round_up(ceil_div(tiling.groups, wanted_slabs), block), slabs = ceil_div(tiling.groups, slab);
  const int64_t pitch = point_pitch((rows + columns) * vector_pitch),
                sums_pitch = point_pitch(rows * columns * lanes * lanes);
  const int64_t tasks = slabs * row_blocks * column_blocks, size = gradient.numel();
  const Workspace space(allocate, (slabs - 1) * size, tiling.scratch() + tiling.points * (pitch + sums_pitch), tasks,
                        threads);
  const py::gil_scoped_release unlocked;
  const bool is_finite = space.run(tasks, [&](int64_t task, float* scratch) {
    const int64_t part = task / (row_blocks * column_blocks), slab_end = std::min((part + 1) * slab, tiling.groups);
    const int64_t c = task % row_blocks * rows * lanes, k = task / row_blocks % column_blocks * columns * lanes;
    const int inputs = std::min(rows * lanes, input.channels - c),
              vectors = std::min(columns, output_vectors - k / lanes);
    const Points left{scratch + tiling.scratch(), pitch, vector_pitch},
        right{left.data + rows * vector_pitch, pitch, vector_pitch};
    float* const sums = left.data + tiling.points * pitch;
    for (int64_t first = part * slab; first < slab_end; first += block) {
      const int64_t end = std::min(first + block, slab_end);
      tiling.to_points(loops.input_to_points, image, first, end, c, ceil_div(inputs, lanes), left, scratch);
      tiling.to_points(loops.upstream_to_points, image_of(upstream), first, end, k, vectors, right, scratch);
      for (int64_t point = 0; point < tiling.points; ++point)
        loops.correlate({left.data + point * pitch, right.data + point * pitch, sums + point * sums_pitch, vector_pitch,
                         vector_pitch, vectors * lanes, inputs, int((end - first) * tiling.tiles_per_group), vectors,
                         tiling.scales[point], first == part * slab, sums + (point + 1) * sums_pitch,
                         left.data + (point + 1) * pitch});
    }
    const Weights to{part ? space.shared + (part - 1) * size : gradient.data,
                     input.channels,
                     upstream.channels,
                     tiling.taps,
                     input.channels * tiling.taps,
                     false};
    bool is_finite = true;
    for (int i = 0; i < inputs; ++i)
      is_finite &= loops.gradient_from_points(tiling.axes, to, c + i, k, vectors, sums + i * vectors * lanes,
                                              sums_pitch, scratch);
    return is_finite;
  });
  constexpr int64_t kChunk = 1024;
  parallel_for(is_finite && (slabs > 1 || of_bias) ? ceil_div(size, kChunk) : 0, slabs * size, threads,
               [&](int64_t chunk) {
                 const int64_t first = chunk * kChunk, count = std::min(kChunk, size - first);
                 double totals[kChunk];
                 std::copy_n(gradient.data + first, count, totals);
                 for (int64_t part = 1; part < slabs; ++part)
                   for (int64_t i = 0; i < count; ++i) totals[i] += space.shared[(part - 1) * size + first + i];
                 for (int64_t i = 0; of_bias && i < count; ++i) {
                   const int64_t kernel = (first + i) / tiling.taps;
                   totals[i] += double(means[kernel % input.channels]) * of_bias[kernel / input.channels];
                 }
                 std::copy_n(totals, count, gradient.data + first);
               });
  return is_finite;
}

const Binding binding([](py::module_& m) {
  m.def("is_dense_and_centred", [](py::handle image) {
    const Sample sample(Batch(image, "the image"));
    return std::pair(sample.is_dense(), sample.is_centred());
  });
  m.def("looks_learned", [](py::handle weights) { return Sample(Batch(weights, "the weight")).looks_learned(); });
  m.def("winograd_convolve", convolve);
  m.def("winograd_weight_gradient", weight_gradient);
});

}  // namespace
}  // namespace fastcore::winograd
