// Checks one sample's tensors, and packs them on threads.
#include "packed_masks.h"

#include <atomic>
#include <limits>
#include <memory>

namespace fastcore {
namespace {

Rows channels_of(py::handle tensor, int64_t channels, int64_t voxels) {
  const Tensor t(tensor);
  require(t.on_cpu && t.ndim == 2 && t.dtype != Dtype::other, "expected a real (channel, voxel) CPU tensor");
  require(t.shape[0] == channels && t.shape[1] == voxels, "the masks' shapes do not fit each other or the classes");
  return {t.data, t.dtype, channels, t.strides[0], t.strides[1]};
}

Run run_from(const Rows& rows, int64_t channel, int64_t voxel) {
  const int64_t offset = channel * rows.row_stride + voxel * rows.stride;
  return {rows.data + offset * kItemSize[static_cast<int>(rows.dtype)], rows.dtype, rows.stride};
}

}  // namespace

PackedMasks::PackedMasks(const py::tuple& sample) {
  require(sample.size() == 8,
          "expected the prediction, the labels, whether each is a label map, the voxels to keep, "
          "the first class, the number of classes and ignore_index");
  const auto first = sample[5].cast<int64_t>(), end = sample[6].cast<int64_t>();
  require(0 <= first && first < end && end < 1 << 24, "the classes must be exact in float32, and at least one");
  const float ignored = sample[7].is_none() ? std::numeric_limits<float>::quiet_NaN() : sample[7].cast<float>();
  label_map_classes_ = {static_cast<int32_t>(first), static_cast<int32_t>(end), ignored};
  const Tensor prediction(sample[0]);
  require(prediction.ndim == 2 && prediction.numel > 0, "expected a (channel, voxel) tensor with no empty axis");
  classes = end - first, voxels = prediction.shape[1], chunks = (voxels + kVoxelsPerChunk - 1) / kVoxelsPerChunk;
  for (int side = 0; side < 2; ++side) {
    const bool is_label_map = sample[2 + side].cast<bool>();
    sources_[side] = {channels_of(sample[side], is_label_map ? 1 : classes, voxels), is_label_map};
  }
  if (!sample[4].is_none()) keep_ = channels_of(sample[4], 1, voxels);
}

void PackedMasks::pack(int threads) {
  const MaskWordLoops loops = dispatch([](auto isa) { return mask_word_loops(isa); });
  words_.assign(chunks * 2 * classes, {});
  std::atomic<bool> binary = true, valid = true;
  const int64_t elements = voxels * (sources_[0].channels.count + sources_[1].channels.count);
  parallel_for_allocating(chunks, elements, threads, [&](int64_t chunk) {
    thread_local const std::unique_ptr<MaskWord[]> buffer(new MaskWord[kVoxelsPerChunk]);
    MaskWord* const found = buffer.get();
    const int64_t start = chunk * kVoxelsPerChunk, length = std::min(kVoxelsPerChunk, voxels - start);

    uint64_t keep[kVoxelsPerChunk / 64];
    std::fill(std::begin(keep), std::end(keep), keep_.data ? 0 : ~uint64_t{0});
    if (keep_.data) {
      const PackedRun packed = loops.pack_mask(run_from(keep_, 0, start), length, found);
      if (!packed.valid) binary = false;
      for (int64_t i = 0; i < packed.words; ++i) keep[found[i].index] = found[i].bits;
    }

    for (int side = 0; side < 2; ++side) {
      const auto& [channels, is_label_map] = sources_[side];
      std::vector<MaskWord>* const by_class = &words_[(chunk * 2 + side) * classes];
      for (int64_t channel = 0; channel < channels.count; ++channel) {
        const Run run = run_from(channels, channel, start);
        const PackedRun packed = is_label_map ? loops.pack_label_map(run, length, label_map_classes_, found)
                                              : loops.pack_mask(run, length, found);
        if (!packed.valid) (is_label_map ? valid : binary) = false;
        if (!is_label_map) by_class[channel].reserve(packed.words);
        for (int64_t i = 0; i < packed.words; ++i) {
          MaskWord word = found[i];
          word.bits &= keep[word.index];
          if (word.bits) by_class[is_label_map ? word.class_index - label_map_classes_.first : channel].push_back(word);
        }
      }
    }
  });
  masks_are_binary = binary, label_maps_are_valid = valid;
}

}  // namespace fastcore
