// Scans a label for the voxels of each class, into one bit each. fastcore/_ops/voxel_bits.py defines the result.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "parallel.h"
#include "tensor.h"

namespace fastcore {
namespace {

constexpr int64_t kBlock = 4096;  // voxels for each count; BLOCK in Python
constexpr int kWord = 64, kWordsPerBlock = kBlock / kWord;
constexpr uint64_t kAll = ~uint64_t{0};

// A bit for each of `n` voxels that passes the test. In each byte the highest bit comes first, as in numpy.packbits.
template <class T, class Test>
uint64_t word_of(const T* values, int n, Test test) {
  uint8_t flags[kWord] = {};
  if (n == kWord)  // a constant length lets the loop be vectorised
    for (int i = 0; i < kWord; ++i) flags[i] = test(values[i]);
  else
    for (int i = 0; i < n; ++i) flags[i] = test(values[i]);
  uint64_t word = 0;
  for (int i = 0; i < kWord; i += 8) {
    uint64_t eight;
    std::memcpy(&eight, flags + i, 8);
    word |= (eight * 0x8040201008040201 >> 56) << i;
  }
  return word;
}

// Most of a label is zero, which its bytes show as fast as memory delivers them.
template <class T>
bool is_blank(const T* values, int n) {
  if (n < kWord) return false;
  uint64_t seen = 0;
  for (size_t i = 0; i < kWord * sizeof(T); i += 8) {
    uint64_t part;
    std::memcpy(&part, reinterpret_cast<const char*>(values) + i, 8);
    seen |= part;
  }
  return !seen;
}

template <class T>
uint64_t nonzero_word(const T* values, int n) {
  return is_blank(values, n) ? 0 : word_of(values, n, [](T value) { return value != 0; });
}

struct Scan {
  int64_t channels, voxels, classes, words, blocks;
  bool by_class;
  const uint8_t* allowed;  // or null
  uint8_t* bits;           // (classes, 8 * words), all zero at first
  int64_t* before;         // (classes, blocks + 1), all zero at first

  void put(int64_t row, int64_t word, uint64_t value) const {
    if (!value) return;
    std::memcpy(bits + 8 * (row * words + word), &value, 8);
    before[row * (blocks + 1) + word / kWordsPerBlock + 1] += value == kAll ? kWord : __builtin_popcountll(value);
  }

  template <class T>
  void block(const T* label, int64_t number) const {
    const int64_t first = number * kWordsPerBlock, start = number * kBlock;
    const int count = std::min<int64_t>(kWordsPerBlock, words - first);
    const auto length = [&](int w) { return static_cast<int>(std::min<int64_t>(kWord, voxels - start - w * kWord)); };
    const auto at = [&](int64_t channel, int w) { return label + channel * voxels + start + w * kWord; };
    uint64_t open[kWordsPerBlock];  // the voxels that may count as background or as a class
    for (int w = 0; w < count; ++w) {
      if (allowed)
        open[w] = nonzero_word(allowed + start + w * kWord, length(w));
      else
        open[w] = length(w) == kWord ? kAll : word_of(at(0, w), length(w), [](T) { return true; });
    }

    if (!by_class) {
      uint64_t found[kWordsPerBlock] = {};
      for (int64_t channel = channels > 1; channel < channels; ++channel)
        for (int w = 0; w < count; ++w)
          if (found[w] != kAll) found[w] |= nonzero_word(at(channel, w), length(w));
      for (int w = 0; w < count; ++w) put(0, first + w, found[w]), put(1, first + w, open[w] & ~found[w]);
    } else if (channels > 1) {
      for (int64_t channel = 0; channel < channels; ++channel)
        for (int w = 0; w < count; ++w)
          if (open[w]) put(channel, first + w, open[w] & nonzero_word(at(channel, w), length(w)));
    } else {
      for (int w = 0; w < count; ++w) put_classes(at(0, w), length(w), first + w, open[w]);
    }
  }

  template <class T>
  void put_classes(const T* values, int n, int64_t word, uint64_t left) const {
    if (left && is_blank(values, n)) return put(0, word, left);
    while (left) {  // once for each distinct value
      const T value = values[__builtin_ctzll(left) ^ 7];
      const uint64_t equal = left & word_of(values, n, [=](T other) { return other == value; });
      const double number = value;
      if (number >= 0 && number < classes && number == static_cast<int64_t>(number))
        put(static_cast<int64_t>(number), word, equal);
      left &= (left - 1) & ~equal;  // NaN does not equal itself
    }
  }

  template <class T>
  void run(const char* label, int threads) const {
    parallel_for(blocks, channels * voxels, threads, [&](int64_t b) { block(reinterpret_cast<const T*>(label), b); });
    for (int64_t* row = before; row < before + classes * (blocks + 1); row += blocks + 1)
      std::partial_sum(row, row + blocks + 1, row);
  }
};

bool is_plain(const Tensor& tensor) { return tensor.on_cpu && tensor.contiguous() && tensor.aligned(); }

void scan_label(py::handle label_in, bool by_class, py::handle allowed_in, py::handle bits_out, py::handle before_out,
                int threads) {
  const Tensor label(label_in), bits(bits_out), before(before_out);
  require(is_plain(label) && label.ndim > 1 && label.numel > 0, "the label must be a contiguous CPU image");
  require(is_plain(bits) && bits.dtype == Dtype::u8 && bits.ndim == 2 && bits.shape[0] > 0,
          "bits must be a contiguous uint8 CPU tensor with a row for each class");
  const int64_t channels = label.shape[0], voxels = label.numel / channels, classes = bits.shape[0];
  const int64_t words = (voxels + kWord - 1) / kWord, blocks = (voxels + kBlock - 1) / kBlock;
  require(bits.shape[1] == 8 * words && (by_class ? channels == 1 || classes == channels : classes == 2),
          "bits does not fit the label");
  require(is_plain(before) && before.dtype == Dtype::i64 && before.numel == classes * (blocks + 1),
          "the counts must be a contiguous int64 CPU tensor of shape (classes, blocks + 1)");
  Scan scan{channels, voxels, classes, words, blocks, by_class, nullptr, nullptr, nullptr};
  scan.bits = reinterpret_cast<uint8_t*>(bits.data), scan.before = reinterpret_cast<int64_t*>(before.data);
  if (!allowed_in.is_none()) {
    const Tensor allowed(allowed_in);
    require(is_plain(allowed) && allowed.dtype == Dtype::u8 && allowed.numel == voxels,
            "allowed must be a contiguous bool CPU tensor of the label's spatial size");
    scan.allowed = reinterpret_cast<const uint8_t*>(allowed.data);
  }
  const py::gil_scoped_release unlocked;
  switch (label.dtype) {
    case Dtype::f32:
      return scan.run<float>(label.data, threads);
    case Dtype::f64:
      return scan.run<double>(label.data, threads);
    case Dtype::u8:
      return scan.run<uint8_t>(label.data, threads);
    case Dtype::i8:
      return scan.run<int8_t>(label.data, threads);
    case Dtype::i16:
      return scan.run<int16_t>(label.data, threads);
    case Dtype::i32:
      return scan.run<int32_t>(label.data, threads);
    case Dtype::i64:
      return scan.run<int64_t>(label.data, threads);
    default:
      throw py::value_error("the label must be bool, uint8, a signed integer, float32 or float64");
  }
}

}  // namespace

const Binding binding([](py::module_& m) { m.def("scan_label", scan_label); });

}  // namespace fastcore
