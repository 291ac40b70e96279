// Greedy non-maximum suppression. Kept boxes are binned into strips along x, so that a candidate is compared only with
// its neighbours.
#include "nms.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <vector>

#include "tensor.h"

namespace fastcore {
namespace {

// The corners, the area and the label's bits. The area is NaN for a box that can overlap nothing.
struct Candidate {
  float numbers[8];
};

class KeptBoxes {
 public:
  // With a negative threshold even disjoint boxes suppress each other, so there is only one strip.
  KeptBoxes(const std::vector<Candidate>& boxes, int axes, float iou_threshold)
      : axes_(axes),
        planes_(2 * axes + 2),
        iou_threshold_(iou_threshold),
        loop_(dispatch([&](auto i) { return nms_loop(i, axes); })) {
    double right = -INFINITY, widths = 0, count = 0;
    for (const Candidate& box : boxes) {
      if (!is_finite(box)) continue;
      left_ = std::min<double>(left_, box.numbers[0]), right = std::max<double>(right, box.numbers[axes]);
      widths += box.numbers[axes] - box.numbers[0], ++count;
    }
    // A strip is half as wide as the mean box, but wide enough to hold a block of boxes on average.
    if (iou_threshold >= 0 && widths > 0) {
      last_ = std::min(2 * (right - left_) * count / widths, count / kNmsBlock);
      scale_ = last_ / (right - left_);
    }
    start_.assign(last_ + 2, 0), kept_.assign(last_ + 1, 0), earliest_.resize(last_ + 1);
    std::iota(earliest_.begin(), earliest_.end(), 0);
    for (const Candidate& box : boxes)
      if (is_finite(box)) ++start_[strip(box.numbers[0]) + 1];
    for (int64_t s = 1; s <= last_ + 1; ++s)
      start_[s] = start_[s - 1] + (start_[s] + kNmsBlock - 1) / kNmsBlock * kNmsBlock * planes_;
    blocks_.assign(start_.back(), NAN);  // an empty slot overlaps nothing
  }

  // Keeps the box unless a kept one suppresses it.
  bool try_keep(const Candidate& box) {
    if (!is_finite(box)) return true;
    const int64_t first_strip = strip(box.numbers[0]), end = strip(box.numbers[axes_]);
    const auto suppresses = [&](int64_t s) {
      return loop_(box.numbers, blocks_.data() + start_[s], kept_[s], iou_threshold_);
    };
    if (suppresses(first_strip)) return false;  // the likeliest first
    for (int64_t s = earliest_[first_strip]; s <= end; ++s)
      if (s != first_strip && suppresses(s)) return false;
    const int64_t place = kept_[first_strip]++;
    float* to = &blocks_[start_[first_strip] + place / kNmsBlock * kNmsBlock * planes_ + place % kNmsBlock];
    for (int plane = 0; plane < planes_; ++plane) std::memcpy(to + plane * kNmsBlock, box.numbers + plane, 4);
    for (int64_t s = first_strip; s <= end; ++s) earliest_[s] = std::min(earliest_[s], first_strip);
    return true;
  }

 private:
  bool is_finite(const Candidate& box) const { return std::isfinite(box.numbers[2 * axes_]); }
  int64_t strip(float x) const { return std::min<int64_t>((x - left_) * scale_, last_); }

  const int axes_, planes_;
  const float iou_threshold_;
  const NmsLoop loop_;
  double left_ = INFINITY, scale_ = 0;
  int64_t last_ = 0;
  std::vector<int64_t> start_, kept_, earliest_;  // earliest_: the first strip with a box that reaches into this one
  std::vector<float> blocks_;
};

// Highest score first, NaN before any number, and ties by position, as in torch's stable sort.
std::vector<int64_t> order_by_score(const double* scores, int64_t count) {
  std::vector<uint64_t> keys(count);
  uint64_t varying = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double score = scores[i] + 0.0;  // -0.0 ties with 0.0
    uint64_t bits;
    std::memcpy(&bits, &score, 8);
    keys[i] = std::isnan(score) ? 0 : bits >> 63 ? bits : bits ^ (~0ull >> 1);
    varying |= keys[i] ^ keys[0];
  }
  // A radix sort: comparisons would be mispredicted, and take longer than the suppression.
  std::vector<int64_t> order(count), next(count);
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; shift < 64; shift += 8) {
    if (!(varying >> shift & 255)) continue;
    int64_t place[257] = {};
    for (const uint64_t key : keys) ++place[(key >> shift & 255) + 1];
    std::partial_sum(place, place + 257, place);
    for (const int64_t i : order) next[place[keys[i] >> shift & 255]++] = i;
    order.swap(next);
  }
  return order;
}

template <class T>
T* column(py::handle tensor, Dtype dtype, int64_t count) {
  const Tensor t(tensor);
  require(t.on_cpu && t.dtype == dtype && t.numel == count && t.contiguous() && t.aligned(),
          "expected a contiguous CPU tensor with one number for each box: float64 scores, int64 labels and output");
  return reinterpret_cast<T*>(t.data);
}

// Writes the kept boxes' indices to `out`, and returns how many there are, or -1 if a box is inverted.
int64_t suppress(py::handle boxes_in, py::handle scores_in, py::handle labels_in, float iou_threshold, int64_t max_keep,
                 py::handle out) {
  const Tensor t(boxes_in);
  require(t.on_cpu && t.dtype == Dtype::f32 && t.ndim == 2 && (t.shape[1] == 4 || t.shape[1] == 6) && t.aligned() &&
              t.shape[0] <= INT32_MAX,
          "boxes must be a float32 CPU tensor of shape (N, 4) or (N, 6), with N below 2^31");
  const int64_t count = t.shape[0], row_stride = t.strides[0], stride = t.strides[1];
  const int axes = t.shape[1] / 2;
  const auto* scores = column<double>(scores_in, Dtype::f64, count);
  const auto* labels = labels_in.is_none() ? nullptr : column<int64_t>(labels_in, Dtype::i64, count);
  auto* kept = column<int64_t>(out, Dtype::i64, count);
  const py::gil_scoped_release unlocked;

  std::vector<Candidate> boxes(count);
  std::unordered_map<int64_t, int32_t> label_ids;
  for (int64_t i = 0; i < count; ++i) {
    float *box = boxes[i].numbers, area = 1;
    for (int c = 0; c < 2 * axes; ++c) box[c] = reinterpret_cast<const float*>(t.data)[i * row_stride + c * stride];
    bool inverted = false;
    for (int k = 0; k < axes; ++k) inverted |= box[axes + k] < box[k], area *= box[axes + k] - box[k];
    if (inverted && std::all_of(box, box + 2 * axes, [](float x) { return std::isfinite(x); })) return -1;
    box[2 * axes] = area;
    const int32_t label_id = labels ? label_ids.try_emplace(labels[i], label_ids.size()).first->second : 0;
    std::memcpy(box + 2 * axes + 1, &label_id, 4);
  }
  KeptBoxes kept_boxes(boxes, axes, iou_threshold);
  int64_t found = 0;
  for (const int64_t i : order_by_score(scores, count))
    if (found < max_keep && kept_boxes.try_keep(boxes[i])) kept[found++] = i;
  return found;
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("nms", suppress); });

}  // namespace fastcore
