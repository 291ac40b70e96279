// Convolutions of three taps and stride 1, and their weight gradients, by Winograd's F(2, 3) along depth and height.
//
// A strip is two planes by two rows of the output. Its four by four rows of input become 16 "points", each a row that
// takes a plain convolution of three taps. That is 48 multiplications in place of 108, or in 2-D 12 in place of 18. The
// transforms only add whole rows, so they need no shuffles, and they round about as much as the shorter sums save.
// They suit layers with too few channels to fill the vectors of the larger tiles in winograd.h.
//
// A sum of infinities can be NaN where the plain convolution is infinite. So these functions report a result that is
// not finite, and the caller computes it again without them.
#include "strips.h"

#include "tiles.h"

namespace fastcore::convolution {
namespace {

constexpr int64_t kPositions = 192;        // of the strips that are transformed at once
constexpr int64_t kCachedFloats = 300000;  // that stay in the L2 cache

// A plain convolution, cut into strips. Long rows are cut into sections.
struct Strips {
  const Batch &input, &output;
  Triple padding;
  const ConvolutionLoops& loops = current_loops();
  bool is_deep;
  const StripLoops& transforms = *dispatch([&](auto isa) { return strip_loops(isa, is_deep); });
  int64_t points = is_deep ? 16 : 4;
  int64_t slabs = divide_up(output.size[1], is_deep ? 2 : 1), pairs = divide_up(output.size[2], 2);
  int64_t count = output.size[0] * slabs * pairs;  // in each section
  int64_t width = round_up(even_part(output.size[3], 192), loops.lanes), sections = divide_up(output.size[3], width);

  Strips(const Batch& input, const Batch& output, const Triple& padding, bool is_deep)
      : input(input), output(output), padding(padding), is_deep(is_deep) {}

  // `side` rows of `side` planes, from `before` ahead of the strip.
  StripRows rows(const Batch& image, int64_t strip, int side, const Triple& before, Channels channels, int64_t column,
                 int64_t length) const {
    const int64_t depth = strip / pairs % slabs * (is_deep ? 2 : 1) - before[0], height = strip % pairs * 2 - before[1];
    float* const first = image.at(strip / pairs / slabs, channels.first) + column;
    StripRows found{{}, image.voxels(), static_cast<int>(channels.count), static_cast<int>(length)};
    for (int64_t i = 0, d = depth; d < depth + (is_deep ? side : 1); ++d)
      for (int64_t h = height; h < height + side; ++h, ++i)
        if (d >= 0 && d < image.size[1] && h >= 0 && h < image.size[2])
          found.rows[i] = first + (d * image.size[2] + h) * image.size[3];
    return found;
  }
};

// Lays the points of a few strips of one section end to end, with the zeros of the padding between them.
class Section {
 public:
  int64_t length, strip_pitch, strips_at_once, pitch;

  // Of about `positions` at once.
  Section(const Strips& strips, int64_t index, int64_t positions, Channels inputs, Buffer& buffer)
      : strips_(strips), column_(index * strips.width), inputs_(inputs) {
    const int64_t lanes = strips.loops.lanes;
    length = std::min(strips.width, strips.output.size[3] - column_);
    zeros_before_ = std::max<int64_t>(strips.padding[2] - column_, 0);
    zeros_after_ = std::max<int64_t>(column_ + length + 2 - strips.padding[2] - strips.input.size[3], 0);
    strip_pitch = length + 2 - std::min(zeros_before_, zeros_after_);
    if (round_up(length, lanes) <= strip_pitch) strip_pitch = round_up(strip_pitch, lanes);
    strips_at_once = std::clamp<int64_t>(positions / length, 1, strips.count);
    pitch = channel_pitch(strips_at_once * strip_pitch + 2 * lanes);
    point_pitch_ = channel_pitch(inputs.count * pitch);
    points_ = buffer.reserve(strips.points * point_pitch_);
    std::fill_n(points_, strips.points * point_pitch_, 0.f);
    points_ += lanes - zeros_before_;  // so that the transform's stores are aligned
  }

  const float* point(int64_t index) const { return points_ + index * point_pitch_; }

  void transform_input(int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; ++i)
      strips_.transforms.transform_input(
          strips_.rows(strips_.input, first + i, 4, strips_.padding, inputs_,
                       column_ - strips_.padding[2] + zeros_before_, length + 2 - zeros_before_ - zeros_after_),
          {points_ + i * strip_pitch + zeros_before_, point_pitch_, pitch});
  }

  StripRows output_rows(int64_t strip, Channels outputs) const {
    return strips_.rows(strips_.output, strip, 2, {}, outputs, column_, length);
  }

  // Lists the rows that some strips add to those of the strip before.
  Prefetch* look_ahead(int64_t first, int64_t count, Channels outputs, Lookahead& lookahead) const {
    Prefetch* const prefetch = lookahead.restart();
    const int64_t planes = strips_.is_deep ? 2 : 1;
    for (int64_t strip = first, pairs; strip < first + count; strip += pairs) {
      pairs = std::min(first + count - strip, strips_.pairs - strip % strips_.pairs);
      const Extent start{strip / strips_.pairs / strips_.slabs, strip / strips_.pairs % strips_.slabs * planes,
                         strip % strips_.pairs * 2, column_};
      const auto& [depth, height, width] = strips_.padding;
      lookahead.add(strips_.input,
                    box_of(strips_.input, {start[0], start[1] - depth, start[2] + 2 - height, column_ - width},
                           {1, planes * planes, 2 * pairs, length + 2}),
                    inputs_);
      lookahead.add(strips_.output, box_of(strips_.output, start, {1, planes, 2 * pairs, length}), outputs);
    }
    return prefetch;
  }

  // The positions of `count` strips that hold no padding.
  void list_voxels(int64_t count, Table& offsets) const {
    list_positions({1, 1, count, length + 2 - zeros_before_ - zeros_after_}, 1, {0, 0, strip_pitch, 1}, offsets);
    for (int32_t& offset : offsets) offset += zeros_before_;
  }

  // Vectors that cover `count` strips. One may span several.
  void list_vectors(int64_t count, Table& starts) const {
    starts.clear();
    for (int64_t i = 0, next = 0; i < count; ++i)
      for (next = std::max(next, i * strip_pitch); next < i * strip_pitch + length; next += strips_.loops.lanes)
        starts.push_back(next);
  }

 private:
  const Strips& strips_;
  int64_t column_, zeros_before_, zeros_after_, point_pitch_;
  Channels inputs_;
  float* points_;
};

struct Forward {
  const Strips& strips;
  const Batch& weights;
  const float* bias;
  bool transposed;

  // To (point, vector of output channels, input channel, tap, lane).
  void transform_weights(Channels outputs, float* points, int64_t point_pitch) const {
    const int64_t lanes = strips.loops.lanes, inputs = strips.input.channels, taps = weights.voxels();
    const int64_t input_pitch = transposed ? weights.channels * taps : taps;
    const int64_t output_pitch = transposed ? taps : weights.channels * taps;
    int32_t slots[27];
    for (int i = 0; i < taps; ++i) slots[i] = transposed ? taps - 1 - i : i;
    alignas(64) float packed[27 * 16];
    for (int64_t near = 0; near < inputs; near += 8)  // reads runs of memory, whichever channel comes first
      for (int64_t k = 0; k < outputs.count; k += lanes)
        for (int64_t c = near; c < std::min(near + 8, inputs); ++c) {
          strips.loops.pack_weights(weights.data + (outputs.first + k) * output_pitch + c * input_pitch, output_pitch,
                                    taps, slots, std::min(lanes, outputs.count - k), lanes, packed);
          strips.transforms.transform_weights(packed, points + (k * inputs + c * lanes) * 3, point_pitch);
        }
  }

  // Shorter sums round less. torch takes the input's gradient of one small image in sums as short as a kernel.
  int64_t most_inputs_at_once() const {
    const Extent& size = strips.output.size;
    return transposed && size[0] == 1 && strips.output.channels * size[1] * size[2] <= 20480 ? 8 : 32;
  }

  bool compute(int64_t section_index, int64_t first, int64_t end, Channels outputs, Scratch& scratch) const {
    const int64_t lanes = strips.loops.lanes, inputs = strips.input.channels,
                  chunk = even_part(inputs, most_inputs_at_once());
    const Section section(strips, section_index, kPositions, {0, inputs}, scratch.image);
    const int64_t weights_pitch = channel_pitch(round_up(outputs.count, lanes) * inputs * 3);
    float* const factors = scratch.factors.reserve(strips.points * weights_pitch);
    transform_weights(outputs, factors, weights_pitch);
    const int64_t sums_pitch = channel_pitch(outputs.count * section.pitch);
    float* const sums = scratch.sums.reserve(strips.points * sums_pitch);

    const bool is_cached = strips.points * (inputs * section.pitch + sums_pitch + weights_pitch) <= kCachedFloats;

    RowProduct product{};
    product.pitch = section.pitch, product.outputs = outputs.count, product.weights_pitch = inputs * 3 * lanes;
    bool is_finite = true;
    for (const int64_t most = even_part(end - first, section.strips_at_once); first < end; first += most) {
      const int64_t count = std::min(most, end - first);
      section.transform_input(first, count);
      section.list_vectors(count, scratch.starts);
      if (is_cached)
        product.prefetch =
            section.look_ahead(first + count, std::min(most, end - first - count), outputs, scratch.lookahead);
      product.starts = scratch.starts.data(), product.count = scratch.starts.size();
      for (int64_t point = 0; point < strips.points; ++point) {
        if (!is_cached) {
          const int64_t next = (point + 1) % strips.points;
          product.prefetch = scratch.lookahead.restart();
          scratch.lookahead.add(section.point(next), inputs * section.pitch);
          scratch.lookahead.add(sums + next * sums_pitch, sums_pitch);
          scratch.lookahead.add(factors + next * weights_pitch, weights_pitch);
        }
        for (int64_t c = 0; c < inputs; c += chunk) {
          product.image = section.point(point) + c * section.pitch;
          product.weights = factors + point * weights_pitch + c * 3 * lanes;
          product.sums = sums + point * sums_pitch;
          product.inputs = std::min(chunk, inputs - c), product.is_first = c == 0;
          strips.transforms.multiply(product);
        }
      }
      for (int64_t i = 0; i < count; ++i)
        is_finite &= strips.transforms.restore_output({sums + i * section.strip_pitch, sums_pitch, section.pitch},
                                                      bias ? bias + outputs.first : nullptr,
                                                      section.output_rows(first + i, outputs));
    }
    return is_finite;
  }

  // No sum depends on the tasks, so they may depend on the number of threads.
  bool run(int threads) const {
    const int64_t outputs = strips.output.channels, positions = strips.count * strips.width;
    // A task transforms the input anew for its group of outputs, and keeps their weights in six megabytes.
    int64_t group = std::clamp<int64_t>(32768 / strips.input.channels, 32, 128);
    while (group >= 64 && divide_up(outputs, group) * divide_up(positions, 512) < threads) group /= 2;
    group = round_up(even_part(outputs, group), strips.loops.lanes);
    const int64_t groups = divide_up(outputs, group);
    const int64_t parts = groups * strips.sections;
    // Each task transforms its weights, which costs as much as some dozens of positions.
    int64_t runs = std::clamp<int64_t>(positions / 2048, 1, divide_up(8 * threads, parts));
    while (runs * parts % threads && runs * parts < 4 * threads && positions >= 48 * (runs + 1)) ++runs;
    runs = std::min(runs, strips.count);
    std::atomic<bool> is_finite = true;
    run_tasks(runs * parts, 1. * volume(strips.output.size) * weights.numel(), threads,
              [&](int64_t task, Scratch& scratch) {
                const int64_t run = task / parts, k = task % groups * group;
                if (!compute(task % parts / groups, strips.count * run / runs, strips.count * (run + 1) / runs,
                             {k, std::min(group, outputs - k)}, scratch))
                  is_finite = false;
              });
    return is_finite;
  }
};

struct WeightGradient {
  const Strips& strips;
  const Batch& result;
  int64_t block = strips.loops.lanes;  // output channels of one product

  // The sums are (block, point, input channel, tap, channel).
  void add_strips(int64_t section_index, int64_t first, int64_t end, Channels inputs, Channels outputs, float* sums,
                  int64_t sums_pitch, Scratch& scratch) const {
    const Section section(strips, section_index, kPositions, inputs, scratch.image);
    scratch.starts.clear(), scratch.targets.clear();
    for (int64_t c = 0; c < inputs.count; ++c)
      scratch.starts.push_back(c * section.pitch), scratch.targets.push_back(c * 3 * block);
    section.list_voxels(section.strips_at_once, scratch.offsets);
    // The taps reach up to two positions beyond each strip, which stay zero.
    const int64_t factors_pitch = channel_pitch((section.strips_at_once * section.strip_pitch + 4) * block);
    float* const factors = scratch.factors.reserve(strips.points * factors_pitch) + 2 * block;
    std::fill_n(factors - 2 * block, strips.points * factors_pitch, 0.f);
    float* const rows = scratch.planar.reserve(4 * strips.width * block);

    Product product{};
    product.starts = scratch.starts.data(), product.targets = scratch.targets.data();
    product.count = scratch.starts.size();
    product.sums_pitch = strips.loops.lanes;
    for (const int64_t most = even_part(end - first, section.strips_at_once); first < end; first += most) {
      const int64_t count = std::min(most, end - first);
      section.transform_input(first, count);
      product.prefetch =
          section.look_ahead(first + count, std::min(most, end - first - count), outputs, scratch.lookahead);
      // Winograd's sums cancel each other in part, so they are kept short. On few voxels, so are torch's.
      const int64_t steps = scratch.offsets.size() / section.strips_at_once * count,
                    steps_at_once = even_part(steps, volume(strips.output.size) < 2048 ? 24 : 56);
      for (int64_t k = 0; k < outputs.count; k += block) {
        for (int64_t i = 0; i < count; ++i)
          strips.transforms.transform_upstream(
              section.output_rows(first + i, {outputs.first + k, std::min(block, outputs.count - k)}), rows,
              factors + i * section.strip_pitch * block, factors_pitch);
        for (int64_t point = 0; point < strips.points; ++point) {
          product.image = section.point(point), product.factors = factors + point * factors_pitch;
          product.sums = sums + (k / block * strips.points + point) * sums_pitch;
          for (int64_t step = 0; step < steps; step += steps_at_once) {
            product.offsets = scratch.offsets.data() + step, product.steps = std::min(steps_at_once, steps - step);
            strips.loops.three_taps(product);
          }
        }
      }
    }
  }

  bool add_run(int64_t first, int64_t end, Channels inputs, Channels outputs, float* gradient, Scratch& scratch) const {
    const int64_t sums_pitch = channel_pitch(inputs.count * 3 * block);
    const int64_t floats = divide_up(outputs.count, block) * strips.points * sums_pitch;
    float* const sums = scratch.sums.reserve(floats);
    std::fill_n(sums, floats, 0.f);
    for (int64_t section = 0; section < strips.sections; ++section)
      add_strips(section, first, end, inputs, outputs, sums, sums_pitch, scratch);

    const int64_t count = inputs.count * result.voxels(), pitch = channel_pitch(count);
    float *const taps = scratch.factors.reserve(pitch * block), *const planar = scratch.planar.reserve(pitch * block);
    bool is_finite = true;
    for (int64_t k = 0; k < outputs.count; ++k) {
      if (k % block == 0) {
        is_finite &= strips.transforms.restore_gradient(sums + k / block * strips.points * sums_pitch, sums_pitch,
                                                        inputs.count, taps);
        strips.loops.to_planar(taps, block, count, planar, pitch);
      }
      std::copy_n(planar + k % block * pitch, count,
                  gradient + ((outputs.first + k) * result.channels + inputs.first) * result.voxels());
    }
    return is_finite;
  }

  bool run(int threads) const {
    const int64_t input_group = round_up(even_part(result.channels, 32), 2);
    const int64_t output_group = round_up(even_part(result.size[0], 128), block);
    const int64_t most_runs = std::clamp<int64_t>(strips.count * strips.output.size[3] / 512, 1, strips.count);
    std::atomic<bool> is_finite = true;
    sum_runs(
        result, input_group, output_group, most_runs, volume(strips.output.size), threads,
        [&](int64_t run, int64_t runs, Channels inputs, Channels outputs, float* gradient, Scratch& scratch) {
          if (!add_run(strips.count * run / runs, strips.count * (run + 1) / runs, inputs, outputs, gradient, scratch))
            is_finite = false;
        });
    return is_finite;
  }
};

// Whether the layer has the right kernel, and enough rows and channels to pay for the transforms.
bool suits(const Batch& weights, const Batch& output, const Triple& stride, const Triple& padding) {
  const int64_t depth = weights.size[1];
  return stride == Triple{1, 1, 1} && (depth == 1 || depth == 3) && weights.size[2] == 3 && weights.size[3] == 3 &&
         padding[0] < depth && padding[1] < 3 && padding[2] < 3 && output.size[1] >= depth && output.size[2] >= 4 &&
         std::min(weights.size[0], weights.channels) >= (depth == 3 ? 4 : 8) &&
         volume(output.size) >= (depth == 3 ? 128 : 512);
}

}  // namespace

bool convolve_by_strips(const Batch& input, const Batch& weights, const float* bias, const Batch& output,
                        const Triple& stride, Triple padding, bool transposed, int threads) {
  if (!suits(weights, output, stride, padding)) return false;
  // The transformed weights of a wide layer leave the cache, which a small image does not make up for.
  if (std::min(input.channels, output.channels) > 64 &&
      volume(output.size) < (current_loops().lanes == 16 ? 1024 : 400))
    return false;
  for (int axis = 0; transposed && axis < 3; ++axis) padding[axis] = weights.size[axis + 1] - 1 - padding[axis];
  const Strips strips(input, output, padding, weights.size[1] == 3);
  return Forward{strips, weights, bias, transposed}.run(threads);
}

bool weight_gradient_by_strips(const Batch& input, const Batch& upstream, const Batch& result, const Triple& stride,
                               const Triple& padding, int threads) {
  if (!suits(result, upstream, stride, padding)) return false;
  const Strips strips(input, upstream, padding, result.size[1] == 3);
  const double fill = 1. * upstream.channels / round_up(upstream.channels, strips.loops.lanes);
  return fill >= (strips.is_deep ? 0.5 : 0.8) && WeightGradient{strips, result}.run(threads);
}

}  // namespace fastcore::convolution
