// Instance, group and batch norm with an activation: checks, threads, and the small tables between the passes.
#include "norm.h"

#include <cmath>
#include <vector>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kChunkElements = 16384;
constexpr int64_t kMinChunkVoxels = 256;  // keeps the partial sums of many interleaved channels small
constexpr int64_t kMaxFoldedVoxels = 64, kFoldedChunkChannels = 256;

NormLoops loops() {
  return dispatch([](auto isa) { return norm_loops(isa); });
}

float* optional_floats(py::handle tensor, int64_t numel, const char* name) {
  return tensor.is_none() ? nullptr : floats(tensor, numel, name);
}

bool is_channels_last(const Tensor& x) {
  int64_t expected = x.shape[1];
  for (int axis = x.ndim - 1; axis > 1; expected *= x.shape[axis--])
    if (x.shape[axis] > 1 && x.strides[axis] != expected) return false;
  return x.strides[1] == 1 && (x.shape[0] == 1 || x.strides[0] == expected);
}

// Whether each sample is contiguous. They may lie apart, as the first channels of a wider tensor do.
bool has_contiguous_samples(const Tensor& x) {
  int64_t expected = 1;
  for (int axis = x.ndim - 1; axis > 0; expected *= x.shape[axis--])
    if (x.shape[axis] > 1 && x.strides[axis] != expected) return false;
  return x.shape[0] == 1 || x.strides[0] >= expected;
}

// One call: the input cut into chunks, and its channels into groups that share a mean and a variance.
//
// A batch norm's small images would not fill the vectors. They are folded: the batch is read as one channels-last
// image, in which each sample is a voxel and each of a sample's values is a channel.
class Norm {
 public:
  // `spec` is a NormSpec, and the statistics have shape (1 or batch, groups, 3).
  Norm(py::handle input_in, py::handle statistics_in, const py::tuple& spec) : input_(input_in) {
    require(input_.on_cpu && input_.dtype <= Dtype::bf16 && input_.aligned(),
            "the input must be an aligned float32, float16 or bfloat16 CPU tensor");
    require(input_.ndim > 2 && input_.numel > 0, "the input must have shape (batch, channel, ...) and not be empty");
    is_planar_ = has_contiguous_samples(input_);
    require(is_planar_ || is_channels_last(input_), "the input must be contiguous or channels-last");
    batch_ = input_.shape[0], channels_ = input_.shape[1], voxels_ = input_.numel / (batch_ * channels_);
    groups_ = spec[0].cast<int64_t>();
    require(groups_ > 0 && channels_ % groups_ == 0, "the groups must divide the channels");
    samples_ = spec[1].cast<bool>() ? 1 : batch_;
    fixed_ = spec[2].cast<bool>();
    eps_ = spec[3].cast<double>();
    activation_ = static_cast<NormActivation>(spec[4].cast<int>());
    negative_slope_ = spec[5].cast<float>();
    statistics_ = floats(statistics_in, samples_ * groups_ * 3, "the statistics");
    group_size_ = channels_ / groups_;
    parameters_ = channels_;
    input_stride_ = sample_stride(input_);
    is_folded_ = is_planar_ && samples_ < batch_ && group_size_ == 1 && voxels_ > 1 &&
                 voxels_ <= std::min(kMaxFoldedVoxels, 2 * batch_);
    if (is_folded_) group_size_ = voxels_, channels_ *= voxels_, voxels_ = batch_, batch_ = 1;
    interleaved_ = is_folded_ ? std::min(channels_, kFoldedChunkChannels) : is_planar_ ? 1 : channels_;
    chunk_voxels_ = std::max(kChunkElements / interleaved_, kMinChunkVoxels);
    splits_ = (voxels_ + chunk_voxels_ - 1) / chunk_voxels_;
  }

  void measure(py::handle running_mean_in, py::handle running_var_in, double momentum, int threads) {
    float* running_mean = optional_floats(running_mean_in, groups_, "the running mean");
    float* running_var = optional_floats(running_var_in, groups_, "the running variance");
    require(!running_mean == !running_var, "give both running statistics, or neither");
    require(!fixed_ || (running_mean && samples_ == 1), "fixed statistics are the running ones, for the whole batch");
    const py::gil_scoped_release unlocked;
    if (fixed_) {
      for (int64_t group = 0; group < groups_; ++group)
        set_statistics(0, group, running_mean[group], running_var[group]);
      return;
    }
    add_up(loops().moments, 1, threads);
    for (int64_t group = 0; group < groups_; ++group) {
      double means = 0, variances = 0;
      for (int64_t sample = 0; sample < samples_; ++sample) {
        // Each row's sums are about its own first value. Move them all to the first row's.
        const double origin = sums(sample, group * group_size_)[0];
        double sum = 0, squares = 0;
        for_each_member(sample, group, [&](int64_t, const double* row) {
          const double offset = row[0] - origin, moved = row[1] + voxels_ * offset;
          sum += moved, squares += row[2] + offset * (row[1] + moved);
        });
        const double mean = sum / count(), variance = std::max(squares / count() - mean * mean, 0.0);
        set_statistics(sample, group, origin + mean, variance);
        means += origin + mean, variances += variance * count() / (count() - 1);
      }
      if (!running_mean) continue;
      running_mean[group] = (1 - momentum) * running_mean[group] + momentum * means / samples_;
      running_var[group] = (1 - momentum) * running_var[group] + momentum * variances / samples_;
    }
  }

  void normalize(const py::tuple& parameters, py::handle shortcut, bool adds_last, py::handle output, int threads) {
    set_coefficients(parameters);
    set_shortcut(shortcut);
    adds_last_ = adds_last;
    set_output(output);
    const py::gil_scoped_release unlocked;
    for_each_chunk(loops().normalize, threads);
  }

  // Each of `gradients` is a tensor to fill, or None: the input's, the weight's, the bias's and the slope's.
  void backward(const py::tuple& parameters, py::handle grad_output, py::handle shortcut, const py::tuple& gradients,
                int threads) {
    set_coefficients(parameters);
    set_shortcut(shortcut);
    grad_output_ = like_input(grad_output).data;
    if (!gradients[0].is_none()) set_output(gradients[0]);
    float* grad_weight = optional_floats(gradients[1], parameters_, "the weight's gradient");
    float* grad_bias = optional_floats(gradients[2], parameters_, "the bias's gradient");
    float* grad_slope = optional_floats(gradients[3], slopes_, "the slope's gradient");
    const py::gil_scoped_release unlocked;
    if (!fixed_ || grad_weight || grad_bias || grad_slope) {
      add_up(loops().gradient_sums, 0, threads);
      std::vector<double> totals(3 * parameters_);
      for (int64_t sample = 0; sample < samples_; ++sample)
        for (int64_t group = 0; group < groups_; ++group) finish_gradient_sums(sample, group, totals.data());
      double slope_total = 0;
      for (int64_t channel = 0; channel < parameters_; ++channel) {
        if (grad_bias) grad_bias[channel] = totals[3 * channel];
        if (grad_weight) grad_weight[channel] = totals[3 * channel + 1];
        if (grad_slope && slopes_ > 1) grad_slope[channel] = totals[3 * channel + 2];
        slope_total += totals[3 * channel + 2];
      }
      if (grad_slope && slopes_ == 1) *grad_slope = slope_total;
    }
    if (output_) for_each_chunk(loops().input_gradient, threads);
  }

 private:
  double count() const { return double(batch_ / samples_) * group_size_ * voxels_; }
  int64_t parameter(int64_t group, int64_t channel) const { return is_folded_ ? group : channel; }
  float* statistics(int64_t sample, int64_t group) { return statistics_ + (sample * groups_ + group) * 3; }
  double* sums(int64_t sample, int64_t channel) { return &sums_[(sample * channels_ + channel) * 3]; }
  float& coefficient(int64_t sample, NormCoefficient which, int64_t channel) {
    return coefficients_[(sample * kNormCoefficients + which) * channels_ + channel];
  }

  void set_statistics(int64_t sample, int64_t group, double mean, double variance) {
    float* out = statistics(sample, group);
    out[0] = mean, out[1] = mean - out[0], out[2] = 1 / std::sqrt(variance + eps_);
  }

  Tensor like_input(py::handle tensor) const {
    const Tensor other(tensor);
    const bool fits = is_planar_ ? other.same_shape(input_) && other.contiguous() : other.same_layout(input_);
    require(other.on_cpu && other.dtype == input_.dtype && other.aligned() && fits,
            "the output and the gradients must have the input's device, dtype, shape and layout");
    return other;
  }

  static int64_t sample_stride(const Tensor& x) { return x.shape[0] > 1 ? x.strides[0] : x.numel; }

  void set_shortcut(py::handle tensor) {
    if (tensor.is_none()) return;
    const Tensor other(tensor);
    const bool fits =
        is_planar_ ? other.same_shape(input_) && has_contiguous_samples(other) : other.same_layout(input_);
    require(other.on_cpu && other.dtype == input_.dtype && other.aligned() && fits,
            "the shortcut must have the input's device, dtype, shape and layout");
    shortcut_ = other.data, shortcut_stride_ = sample_stride(other);
  }

  void set_output(py::handle tensor) {
    const Tensor output = like_input(tensor);
    prepare_output(output);
    output_ = output.data;
  }

  void set_coefficients(const py::tuple& parameters) {
    weight_ = optional_floats(parameters[0], parameters_, "the weight");
    const float* bias = optional_floats(parameters[1], parameters_, "the bias");
    slopes_ = parameters[2].is_none() || Tensor(parameters[2]).numel == 1 ? 1 : parameters_;
    const float* slope = optional_floats(parameters[2], slopes_, "the slope");
    coefficients_.resize(samples_ * kNormCoefficients * channels_);
    for (int64_t sample = 0; sample < samples_; ++sample)
      for (int64_t group = 0, channel = 0; group < groups_; ++group)
        for (const float* measured = statistics(sample, group); channel < (group + 1) * group_size_; ++channel) {
          const int64_t index = parameter(group, channel);
          const float scale = measured[2] * (weight_ ? weight_[index] : 1.f);
          coefficient(sample, kCentre, channel) = measured[0];
          coefficient(sample, kScale, channel) = scale;
          coefficient(sample, kShift, channel) = (bias ? bias[index] : 0.f) - measured[1] * scale;
          coefficient(sample, kSlope, channel) = slope ? slope[slopes_ > 1 ? index : 0] : negative_slope_;
        }
  }

  // Adds a group's share to the parameters' gradients, and sets the coefficients of the input's gradient.
  void finish_gradient_sums(int64_t sample, int64_t group, double* totals) {
    const double remainder = statistics(sample, group)[1], inverse_std = statistics(sample, group)[2];
    double sum = 0, products = 0;
    for_each_member(sample, group, [&](int64_t channel, const double* row) {
      const double standardized = (row[1] - remainder * row[0]) * inverse_std;
      const int64_t index = parameter(group, channel);
      const double weight = weight_ ? weight_[index] : 1;
      totals[3 * index] += row[0], totals[3 * index + 1] += standardized, totals[3 * index + 2] += row[2];
      sum += weight * row[0], products += weight * standardized;
    });
    const double grad_scale = -inverse_std * inverse_std * products / count();
    for (int64_t channel = group * group_size_; channel < (group + 1) * group_size_; ++channel) {
      coefficient(sample, kGradScale, channel) = grad_scale;
      coefficient(sample, kGradShift, channel) = -inverse_std * sum / count() - grad_scale * remainder;
    }
  }

  // Calls body(channel, sums) for each row, a channel of a sample, that shares these statistics.
  template <class F>
  void for_each_member(int64_t sample, int64_t group, F body) {
    for (int64_t member = sample; member < sample + batch_ / samples_; ++member)
      for (int64_t channel = group * group_size_; channel < (group + 1) * group_size_; ++channel)
        body(channel, sums(member, channel));
  }

  void for_each_chunk(void (*loop)(const NormChunk&), int threads) {
    const int64_t item = kItemSize[static_cast<int>(input_.dtype)], rows = batch_ * channels_;
    const int64_t parts = rows / interleaved_, dense = input_.numel / (is_folded_ ? voxels_ : batch_);
    const auto step = [&](int64_t sample_stride) { return is_folded_ ? sample_stride : interleaved_; };
    parallel_for(parts * splits_, input_.numel, threads, [&](int64_t task) {
      const int64_t part = task / splits_, split = task % splits_, first = split * chunk_voxels_;
      const int64_t row = part * interleaved_, sample = row / channels_, channel = row % channels_;
      const auto at = [&](auto* data, int64_t stride, int64_t voxel) {
        const int64_t start = sample * stride + (is_folded_ ? channel : channel * voxels_) + voxel * step(stride);
        return data ? data + start * item : nullptr;
      };
      loop({at(input_.data, input_stride_, first), at(grad_output_, dense, first),
            at(shortcut_, shortcut_stride_, first), adds_last_, at(output_, dense, first), input_.dtype,
            std::min(chunk_voxels_, voxels_ - first), part + 1 < parts ? interleaved_ : rows - row, step(dense),
            step(input_stride_), step(shortcut_stride_), activation_, fixed_,
            coefficients_.empty() ? nullptr : &coefficient(samples_ > 1 ? sample : 0, kCentre, channel), channels_,
            at(input_.data, input_stride_, 0), sums_.empty() ? nullptr : &sums_[(split * rows + row) * 3]});
    });
  }

  // Runs a loop that sums, and adds each row's chunks in order. Columns before `first_sum` are not sums.
  void add_up(void (*loop)(const NormChunk&), int first_sum, int threads) {
    const int64_t rows = batch_ * channels_;
    sums_.resize(splits_ * rows * 3);
    for_each_chunk(loop, threads);
    for (int64_t split = 1; split < splits_; ++split)
      for (int64_t row = 0; row < rows; ++row)
        for (int which = first_sum; which < 3; ++which)
          sums_[row * 3 + which] += sums_[(split * rows + row) * 3 + which];
  }

  const Tensor input_;
  const char* grad_output_ = nullptr;
  const char* shortcut_ = nullptr;
  char* output_ = nullptr;
  int64_t batch_, channels_, voxels_, groups_, group_size_, slopes_ = 1;
  int64_t parameters_;   // how many channels there are before folding
  int64_t samples_;      // how many have statistics of their own: all of the batch, or one for it as a whole
  int64_t interleaved_;  // how many channels a chunk holds
  int64_t chunk_voxels_, splits_, input_stride_, shortcut_stride_ = 0;
  bool fixed_, is_planar_, is_folded_, adds_last_ = false;
  double eps_;
  NormActivation activation_;
  float negative_slope_;
  float* statistics_;
  const float* weight_ = nullptr;
  std::vector<float> coefficients_;  // (samples, kNormCoefficients, channels)
  std::vector<double> sums_;         // (splits, batch, channels, 3)
};

void measure(py::handle input, py::handle statistics, const py::tuple& spec, py::handle running_mean,
             py::handle running_var, double momentum, int threads) {
  Norm(input, statistics, spec).measure(running_mean, running_var, momentum, threads);
}

void normalize(py::handle input, py::handle statistics, const py::tuple& spec, const py::tuple& parameters,
               py::handle shortcut, bool adds_last, py::handle output, int threads) {
  Norm(input, statistics, spec).normalize(parameters, shortcut, adds_last, output, threads);
}

void backward(py::handle input, py::handle statistics, const py::tuple& spec, const py::tuple& parameters,
              py::handle grad_output, py::handle shortcut, const py::tuple& gradients, int threads) {
  Norm(input, statistics, spec).backward(parameters, grad_output, shortcut, gradients, threads);
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("norm_measure", measure);
  m.def("norm_normalize", normalize);
  m.def("norm_backward", backward);
});

}  // namespace fastcore
