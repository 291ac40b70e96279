// Packs masks and label maps of any dtype and stride into words of 64 voxels.
#include "../mask_words.h"

#include "tile.h"

namespace fastcore {
namespace {

constexpr int kVoxelsPerTile = 256;
constexpr int kStreams = 4;
static_assert(kVoxelsPerChunk <= 64 * kVoxelsPerTile, "a run's tiles must fit the bits of a word");

// Bit i says whether values[i] equals `value`.
FASTCORE_INLINE uint64_t equal_bits(const float* values, float value) {
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += kLanes) {
    const Vec x = load<Vec>(values + i);
#if defined(__AVX512F__)
    const uint64_t lanes = _mm512_cmp_ps_mask(x, splat(value), _CMP_EQ_OQ);
#elif defined(__AVX2__)
    const uint64_t lanes = _mm256_movemask_ps((__m256)(x == value));
#elif defined(__SSE2__)
    const uint64_t lanes = _mm_movemask_ps((__m128)(x == value));
#else
    const Ints weights = (x == value) & Ints{1, 2, 4, 8};
    const uint64_t lanes = weights[0] | weights[1] | weights[2] | weights[3];
#endif
    bits |= lanes << i;
  }
  return bits;
}

// Bit i is clear if tile i is all zero bytes. The last few tiles are not looked at, and their bits are set.
// Memory delivers several streams at once faster than one, even a prefetched one.
FASTCORE_INLINE uint64_t nonzero_tiles(const char* from, int tiles, int64_t tile_bytes) {
  const int tiles_per_stream = tiles / kStreams;
  uint64_t bits = tiles_per_stream * kStreams < 64 ? ~uint64_t{0} << tiles_per_stream * kStreams : 0;
  for (int tile = 0; tile < tiles_per_stream; ++tile) {
    Ints seen[kStreams] = {};
    for (int64_t line = 0; line < tile_bytes; line += 64)
      for (int stream = 0; stream < kStreams; ++stream) {
        const char* at = from + (stream * tiles_per_stream + tile) * tile_bytes + line;
        for (size_t i = 0; i < 64; i += sizeof(Ints)) seen[stream] |= load<Ints>(at + i);
      }
    for (int stream = 0; stream < kStreams; ++stream)
      bits |= uint64_t{any(seen[stream] != 0)} << (stream * tiles_per_stream + tile);
  }
  return bits;
}

// Calls body(values, index, present) for each word, where `present` has a bit for each voxel before the run's end.
template <class F>
FASTCORE_INLINE void for_each_word(const Run& run, int64_t length, bool skip_zeros, F body) {
  alignas(64) float values[kVoxelsPerTile] = {};
  const int64_t tile_bytes = kVoxelsPerTile * kItemSize[static_cast<int>(run.dtype)];
  // Most of a segmentation is zero, which the bytes show without a conversion.
  const uint64_t tiles_to_read =
      skip_zeros && run.stride == 1 ? nonzero_tiles(run.data, length / kVoxelsPerTile, tile_bytes) : ~uint64_t{0};
  for (int64_t start = 0; start < length; start += kVoxelsPerTile) {
    if (!(tiles_to_read >> start / kVoxelsPerTile & 1)) continue;
    const int n = length - start < kVoxelsPerTile ? length - start : kVoxelsPerTile;
    decode(run.dtype, address(run, start), run.stride, n, values);
    for (int i = 0; i < n; i += 64)
      body(values + i, static_cast<int32_t>((start + i) / 64), ~uint64_t{0} >> (n - i < 64 ? 64 - (n - i) : 0));
  }
}

PackedRun pack_mask(const Run& run, int64_t length, MaskWord* words) {
  int64_t count = 0;
  uint64_t others = 0;
  for_each_word(run, length, true, [&](const float* values, int32_t index, uint64_t present) {
    const uint64_t ones = equal_bits(values, 1.f) & present;
    others |= present & ~(ones | equal_bits(values, 0.f));
    words[count] = {ones, index, 0};
    count += ones != 0;
  });
  return {count, others == 0};
}

PackedRun pack_label_map(const Run& run, int64_t length, LabelMapClasses classes, MaskWord* words) {
  PackedRun packed{0, true};
  for_each_word(run, length, classes.first > 0, [&](const float* values, int32_t index, uint64_t remaining) {
    while (remaining) {  // once for each distinct value
      const float value = values[__builtin_ctzll(remaining)];
      const uint64_t bits = equal_bits(values, value) & remaining;
      const int32_t class_index = value >= 0 && value < classes.end ? static_cast<int32_t>(value) : 0;
      if (class_index == value) {
        if (class_index >= classes.first) words[packed.words++] = {bits, index, class_index};
      } else if (value != classes.ignored) {
        packed.valid = false;
        return;
      }
      remaining &= ~bits;
    }
  });
  return packed;
}

}  // namespace

MaskWordLoops mask_word_loops(isa::FASTCORE_ISA) { return {pack_mask, pack_label_map}; }

}  // namespace fastcore
