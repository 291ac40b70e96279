// Instance, group and batch norm with an activation: checks, threads, and the small tables between the passes.
#include "norm.h"

#include <cmath>
#include <memory>

#include "tensor.h"
#include "workspace.h"

namespace fastcore {
namespace {

// The most of one image in a piece. Smaller images join up to the same size, or to the second if nothing is summed.
constexpr int64_t kChunkElements = 16384, kStreamedElements = 256;
constexpr int64_t kMinChunkVoxels = 256;  // keeps the partial sums of many interleaved channels small
constexpr int64_t kGroupsPerThread = 4;

NormLoops loops() {
  return dispatch([](auto isa) { return norm_loops(isa); });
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

// One call. A *group* of channels shares a mean and a variance, within a *set* of samples: each one, or the whole
// batch. A set's values in one channel are cut into *pieces*, each of which is a chunk or, if channels-last, a part of
// one.
class Norm {
 public:
  // `spec` is a NormSpec, and the statistics have shape (1 or batch, groups, 3).
  Norm(py::handle input_in, py::handle statistics_in, const py::tuple& spec, int64_t joined = kChunkElements)
      : input_(input_in) {
    require(input_.on_cpu && input_.dtype <= Dtype::bf16 && input_.aligned(),
            "the input must be an aligned float32, float16 or bfloat16 CPU tensor");
    require(input_.ndim > 2 && input_.numel > 0, "the input must have shape (batch, channel, ...) and not be empty");
    is_planar_ = has_contiguous_samples(input_);
    require(is_planar_ || is_channels_last(input_), "the input must be contiguous or channels-last");
    batch_ = input_.shape[0], channels_ = input_.shape[1], voxels_ = input_.numel / (batch_ * channels_);
    groups_ = spec[0].cast<int64_t>();
    require(groups_ > 0 && channels_ % groups_ == 0, "the groups must divide the channels");
    sets_ = spec[1].cast<bool>() ? 1 : batch_, members_ = batch_ / sets_;
    fixed_ = spec[2].cast<bool>();
    eps_ = spec[3].cast<double>();
    activation_ = static_cast<NormActivation>(spec[4].cast<int>());
    negative_slope_ = spec[5].cast<float>();
    statistics_ = floats(statistics_in, sets_ * groups_ * 3, "the statistics");
    group_size_ = channels_ / groups_;
    input_stride_ = sample_stride(input_);
    piece_voxels_ = is_planar_ ? kChunkElements : std::max(kChunkElements / channels_, kMinChunkVoxels);
    piece_samples_ = is_planar_ ? std::max<int64_t>(joined / voxels_, 1) : 1;
    splits_ = divide_up(voxels_, piece_voxels_), pieces_ = splits_ * divide_up(members_, piece_samples_);
    sums_.reset(new double[sets_ * pieces_ * channels_ * 3]);
    coefficients_.reset(new float[sets_ * kNormCoefficients * channels_]);
  }

  void measure(py::handle running_mean_in, py::handle running_var_in, double momentum, int threads) {
    float* running_mean = optional_floats(running_mean_in, groups_, "the running mean");
    float* running_var = optional_floats(running_var_in, groups_, "the running variance");
    require(!running_mean == !running_var, "give both running statistics, or neither");
    require(!fixed_ || (running_mean && sets_ == 1), "fixed statistics are the running ones, for the whole batch");
    const py::gil_scoped_release unlocked;
    if (fixed_) {
      for (int64_t group = 0; group < groups_; ++group)
        set_statistics(0, group, running_mean[group], running_var[group]);
      return;
    }
    run(loops().moments, [&](int64_t set, int64_t group) { finish_moments(set, group); }, nullptr, threads);
    for (int64_t group = 0; running_mean && group < groups_; ++group) {
      const double means = total_of_sets(group * group_size_, 0), variances = total_of_sets(group * group_size_, 1);
      running_mean[group] = (1 - momentum) * running_mean[group] + momentum * means / sets_;
      running_var[group] = (1 - momentum) * running_var[group] + momentum * variances / sets_;
    }
  }

  void normalize(const py::tuple& parameters, py::handle shortcut, bool adds_last, py::handle output, int threads) {
    set_parameters(parameters);
    set_shortcut(shortcut);
    adds_last_ = adds_last;
    output_ = like_input(output).data;
    const py::gil_scoped_release unlocked;
    set_coefficients();
    for_each_chunk(loops().normalize, threads);
  }

  // What a `Prologue` reads.
  void export_coefficients(const py::tuple& parameters, py::handle table_in) {
    set_parameters(parameters);
    require(activation_ <= NormActivation::leaky, "a prologue's activation is a ReLU of some kind, or none");
    if (activation_ == NormActivation::none) negative_slope_ = 1;
    const int64_t size = (kSlope + 1) * channels_;
    float* const table = floats(table_in, sets_ * size, "the coefficients");
    set_coefficients();
    for (int64_t set = 0; set < sets_; ++set) std::copy_n(&coefficient(set, kCentre, 0), size, table + set * size);
  }

  // Each of `gradients` is a tensor to fill, or None: the input's, the weight's, the bias's and the slope's. If a
  // shortcut was added before a ReLU, `sum` has the activation's output, and a tensor to fill with the sum's gradient.
  void backward(const py::tuple& parameters, py::handle grad_output, py::handle shortcut, const py::tuple& gradients,
                const py::tuple& sum, int threads) {
    set_parameters(parameters);
    set_shortcut(shortcut);
    grad_output_ = like_input(grad_output).data;
    if (!gradients[0].is_none()) output_ = like_input(gradients[0]).data;
    if (!sum.empty()) {
      require(
          input_.dtype == Dtype::f32 && (activation_ == NormActivation::relu || activation_ == NormActivation::leaky),
          "only a ReLU of some kind in float32 is differentiated from its output");
      gate_ = like_input(sum[0]).data, parked_ = like_input(sum[1]).data;
    }
    float* grad_weight = optional_floats(gradients[1], channels_, "the weight's gradient");
    float* grad_bias = optional_floats(gradients[2], channels_, "the bias's gradient");
    float* grad_slope = optional_floats(gradients[3], slopes_, "the slope's gradient");
    const py::gil_scoped_release unlocked;
    set_coefficients();
    const Loop last = output_ ? loops().input_gradient : nullptr;
    if (fixed_ && !gate_ && !grad_weight && !grad_bias && !grad_slope) return for_each_chunk(last, threads);
    // A smooth activation's derivative costs more to compute again than to store.
    const bool is_smooth = activation_ >= NormActivation::elu && activation_ < NormActivation::relu6;
    if (is_smooth && input_.dtype == Dtype::f32) parked_ = output_;
    run(loops().gradient_sums, [&](int64_t set, int64_t group) { finish_gradient_sums(set, group); }, last, threads);
    double slope_total = 0;
    for (int64_t channel = 0; channel < channels_; ++channel) {
      if (grad_bias) grad_bias[channel] = total_of_sets(channel, 0);
      if (grad_weight) grad_weight[channel] = total_of_sets(channel, 1);
      if (grad_slope && slopes_ > 1) grad_slope[channel] = total_of_sets(channel, 2);
      if (grad_slope) slope_total += total_of_sets(channel, 2);
    }
    if (grad_slope && slopes_ == 1) *grad_slope = slope_total;
  }

 private:
  using Loop = void (*)(const NormChunk&);

  double count() const { return double(members_) * group_size_ * voxels_; }
  float* statistics(int64_t set, int64_t group) { return statistics_ + (set * groups_ + group) * 3; }
  double* sums(int64_t set, int64_t piece, int64_t channel) {
    return &sums_[((set * pieces_ + piece) * channels_ + channel) * 3];
  }
  float& coefficient(int64_t set, NormCoefficient which, int64_t channel) {
    return coefficients_[(set * kNormCoefficients + which) * channels_ + channel];
  }

  // Adds the later pieces' sums to the first one's, in order. Columns before `first_sum` are not sums.
  double* added_up(int64_t set, int64_t channel, int first_sum) {
    double* const totals = sums(set, 0, channel);
    for (int64_t piece = 1; piece < pieces_; ++piece)
      for (int which = first_sum; which < 3; ++which) totals[which] += sums(set, piece, channel)[which];
    return totals;
  }

  double total_of_sets(int64_t channel, int which) {
    double total = 0;
    for (int64_t set = 0; set < sets_; ++set) total += sums(set, 0, channel)[which];
    return total;
  }

  void set_statistics(int64_t set, int64_t group, double mean, double variance) {
    float* out = statistics(set, group);
    out[0] = mean, out[1] = mean - out[0], out[2] = 1 / std::sqrt(variance + eps_);
  }

  // Leaves the mean and the unbiased variance in the first channel's sums.
  void finish_moments(int64_t set, int64_t group) {
    // Each channel's sums are about its own first value. Move them all to the first channel's.
    double* const first = sums(set, 0, group * group_size_);
    double sum = 0, squares = 0;
    for (int64_t channel = group * group_size_; channel < (group + 1) * group_size_; ++channel) {
      const double* const row = added_up(set, channel, 1);
      const double offset = row[0] - first[0], moved = row[1] + members_ * voxels_ * offset;
      sum += moved, squares += row[2] + offset * (row[1] + moved);
    }
    const double mean = sum / count(), variance = std::max(squares / count() - mean * mean, 0.0);
    set_statistics(set, group, first[0] += mean, variance);
    first[1] = variance * count() / (count() - 1);
  }

  // Sets the coefficients of the input's gradient, and leaves the parameters' gradients in each channel's sums.
  void finish_gradient_sums(int64_t set, int64_t group) {
    const double remainder = statistics(set, group)[1], inverse_std = statistics(set, group)[2];
    double sum = 0, products = 0;
    for (int64_t channel = group * group_size_; channel < (group + 1) * group_size_; ++channel) {
      double* const row = added_up(set, channel, 0);
      const double weight = weight_ ? weight_[channel] : 1;
      row[1] = (row[1] - remainder * row[0]) * inverse_std;
      sum += weight * row[0], products += weight * row[1];
    }
    const double grad_scale = -inverse_std * inverse_std * products / count();
    for (int64_t channel = group * group_size_; channel < (group + 1) * group_size_; ++channel) {
      coefficient(set, kGradScale, channel) = grad_scale;
      coefficient(set, kGradShift, channel) = -inverse_std * sum / count() - grad_scale * remainder;
    }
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

  void set_parameters(const py::tuple& parameters) {
    weight_ = optional_floats(parameters[0], channels_, "the weight");
    bias_ = optional_floats(parameters[1], channels_, "the bias");
    slopes_ = parameters[2].is_none() || Tensor(parameters[2]).numel == 1 ? 1 : channels_;
    slope_ = optional_floats(parameters[2], slopes_, "the slope");
  }

  void set_coefficients() {
    for (int64_t set = 0; set < sets_; ++set)
      for (int64_t group = 0, channel = 0; group < groups_; ++group)
        for (const float* measured = statistics(set, group); channel < (group + 1) * group_size_; ++channel) {
          const float scale = measured[2] * (weight_ ? weight_[channel] : 1.f);
          coefficient(set, kCentre, channel) = measured[0];
          coefficient(set, kScale, channel) = scale;
          coefficient(set, kShift, channel) = (bias_ ? bias_[channel] : 0.f) - measured[1] * scale;
          coefficient(set, kSlope, channel) = slope_ ? slope_[slopes_ > 1 ? channel : 0] : negative_slope_;
          coefficient(set, kGradScale, channel) = coefficient(set, kGradShift, channel) = 0;
        }
  }

  // A piece of one channel or, if they are interleaved, of all.
  NormChunk chunk(int64_t set, int64_t piece, int64_t channel) {
    const int64_t item = kItemSize[static_cast<int>(input_.dtype)], dense = channels_ * voxels_;
    const int64_t member = piece ? piece / splits_ * piece_samples_ : 0,
                  voxel = piece ? piece % splits_ * piece_voxels_ : 0;
    const int64_t voxels = std::min(piece_voxels_, voxels_ - voxel);
    const auto rows = [&](char* data, int64_t stride) {
      const int64_t start = (set + member) * stride + (is_planar_ ? channel * voxels_ + voxel : voxel * channels_);
      return NormRows{data ? data + start * item : nullptr, is_planar_ ? stride : channels_};
    };
    return {rows(input_.data, input_stride_),
            rows(grad_output_, dense),
            rows(shortcut_, shortcut_stride_),
            rows(output_, dense),
            rows(gate_, dense),
            rows(parked_, dense),
            is_planar_ ? std::min(piece_samples_, members_ - member) : voxels,
            is_planar_ ? voxels : channels_,
            !is_planar_,
            adds_last_,
            input_.dtype,
            activation_,
            fixed_,
            &coefficient(set, kCentre, channel),
            channels_,
            input_.data + (set * input_stride_ + channel * voxels_) * item,
            sums(set, piece, channel)};
  }

  // In the order of memory. The loop may be null.
  void for_each_chunk(Loop loop, int threads) {
    const int64_t planes = is_planar_ ? channels_ : 1, parts = pieces_ / splits_;
    parallel_for(loop ? sets_ * planes * pieces_ : 0, input_.numel, threads, [&](int64_t task) {
      const int64_t plane = task / splits_, part = plane / planes;
      loop(chunk(part / parts, part % parts * splits_ + task % splits_, plane % planes));
    });
  }

  // Runs `first` on each chunk, finish(set, group) on each group, and then any `last` on each chunk.
  // With enough groups, a thread takes each through all three while it is in the cache. That changes no bit.
  template <class F>
  void run(Loop first, F finish, Loop last, int threads) {
    if (is_planar_ && sets_ * groups_ >= kGroupsPerThread * threads)
      return parallel_for(sets_ * groups_, input_.numel, threads, [&](int64_t task) {
        const int64_t set = task / groups_, group = task % groups_;
        const auto each_chunk = [&](Loop loop) {
          for (int64_t channel = group * group_size_; loop && channel < (group + 1) * group_size_; ++channel)
            for (int64_t piece = 0; piece < pieces_; ++piece) loop(chunk(set, piece, channel));
        };
        each_chunk(first), finish(set, group), each_chunk(last);
      });
    for_each_chunk(first, threads);
    for (int64_t set = 0; set < sets_; ++set)
      for (int64_t group = 0; group < groups_; ++group) finish(set, group);
    for_each_chunk(last, threads);
  }

  const Tensor input_;
  char *grad_output_ = nullptr, *shortcut_ = nullptr, *output_ = nullptr, *gate_ = nullptr, *parked_ = nullptr;
  int64_t batch_, channels_, voxels_, groups_, group_size_, sets_, members_, slopes_ = 1;
  int64_t piece_samples_, piece_voxels_, splits_, pieces_;  // `splits_` is how many pieces an image has
  int64_t input_stride_, shortcut_stride_ = 0;
  bool fixed_, is_planar_, adds_last_ = false;
  double eps_;
  NormActivation activation_;
  float negative_slope_;
  float* statistics_;
  const float *weight_ = nullptr, *bias_ = nullptr, *slope_ = nullptr;
  std::unique_ptr<float[]> coefficients_;  // (sets, kNormCoefficients, channels)
  std::unique_ptr<double[]> sums_;         // (sets, pieces, channels, 3)
};

void measure(py::handle input, py::handle statistics, const py::tuple& spec, py::handle running_mean,
             py::handle running_var, double momentum, int threads) {
  Norm(input, statistics, spec).measure(running_mean, running_var, momentum, threads);
}

void normalize(py::handle input, py::handle statistics, const py::tuple& spec, const py::tuple& parameters,
               py::handle shortcut, bool adds_last, py::handle output, int threads) {
  Norm(input, statistics, spec, kStreamedElements).normalize(parameters, shortcut, adds_last, output, threads);
}

void coefficients(py::handle input, py::handle statistics, const py::tuple& spec, const py::tuple& parameters,
                  py::handle table) {
  Norm(input, statistics, spec).export_coefficients(parameters, table);
}

void backward(py::handle input, py::handle statistics, const py::tuple& spec, const py::tuple& parameters,
              py::handle grad_output, py::handle shortcut, const py::tuple& gradients, const py::tuple& sum,
              int threads) {
  Norm(input, statistics, spec).backward(parameters, grad_output, shortcut, gradients, sum, threads);
}

}  // namespace

const Binding binding([](py::module_& m) {
  m.def("norm_measure", measure);
  m.def("norm_normalize", normalize);
  m.def("norm_coefficients", coefficients);
  m.def("norm_backward", backward);
});

}  // namespace fastcore
