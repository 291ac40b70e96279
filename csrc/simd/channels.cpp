// Argmax, one-hot and softmax over one slab, a tile at a time.
#include "../channels.h"

#include "activation.h"
#include "argmax.h"

namespace fastcore {
namespace {

template <class Label>
FASTCORE_INLINE void write_labels(const float* classes, int n, char* labels, int64_t start) {
  Label* __restrict to = reinterpret_cast<Label*>(labels) + start;
  for (int i = 0; i < n; ++i) to[i] = static_cast<Label>(static_cast<int32_t>(classes[i]));
}

template <bool marks_ties>
void argmax_of_slab(const Slab& slab) {
  Arena arena(slab);
  Block values(slab.values, arena);
  alignas(64) float classes[kTile];
  for_each_tile(slab.length, arena.width, [&](int64_t start, int n) {
    values.read(start, n);
    argmax<marks_ties>(values, n, classes);
    switch (slab.labels.dtype) {
      case Dtype::u8:
        return write_labels<uint8_t>(classes, n, slab.labels.data, start);
      case Dtype::i16:
        return write_labels<int16_t>(classes, n, slab.labels.data, start);
      case Dtype::i32:
        return write_labels<int32_t>(classes, n, slab.labels.data, start);
      case Dtype::i64:
        return write_labels<int64_t>(classes, n, slab.labels.data, start);
      default:
        return write_labels<float>(classes, n, slab.labels.data, start);
    }
  });
}

// It writes only the ones, so that a page on which a class is absent is never faulted in.
template <class Item>
bool scatter(const Slab& slab, Item one) {
  const Run labels{slab.labels.data, slab.labels.dtype, slab.labels.stride};
  const float limit = slab.classes;
  const int64_t channel_stride = slab.values.row_stride;
  alignas(64) int32_t classes[kTile];
  Ints invalid{};
  for_each_tile(slab.length, kTile, [&](int64_t start, int n) {
    Tile tile(labels, start, n);
    const float* values = tile.read();
    for (int i = 0; i < n; i += kLanes) {
      const Vec value = load<Vec>(values + i);
      const Ints valid = (value > -1.f) & (value < limit);  // a fraction is cut off, as by Tensor.long
      invalid |= ~valid;
      store(classes + i, __builtin_convertvector(only(valid, value), Ints));
    }
    Item* __restrict masks = reinterpret_cast<Item*>(slab.values.data) + start;
    for (int i = 0; i < n; ++i) masks[classes[i] * channel_stride + i] = one;
  });
  return !any(invalid);
}

bool one_hot(const Slab& slab) {
  switch (slab.values.dtype) {
    case Dtype::f32:
      return scatter<float>(slab, 1);
    case Dtype::f64:
      return scatter<double>(slab, 1);
    case Dtype::f16:
      return scatter<uint16_t>(slab, 0x3c00);
    case Dtype::bf16:
      return scatter<uint16_t>(slab, 0x3f80);
    case Dtype::i16:
      return scatter<uint16_t>(slab, 1);
    case Dtype::i32:
      return scatter<int32_t>(slab, 1);
    case Dtype::i64:
      return scatter<int64_t>(slab, 1);
    default:
      return scatter<uint8_t>(slab, 1);
  }
}

void softmax(const Slab& slab) {
  Arena arena(slab);
  Block logits(slab.values, arena), probabilities(slab.labels, arena);
  float* const exponentials = arena.take(slab.classes);
  alignas(64) float top[kTile], scale[kTile];
  for_each_tile(slab.length, arena.width, [&](int64_t start, int n) {
    logits.read(start, n);
    probabilities.seek(start, n);
    largest_logits(logits, n, top);
    for (int i = 0; i < n; i += kLanes) store(scale + i, Vec{});
    for (int64_t c = 0; c < slab.classes; ++c) {
      const float* x = logits.row(c);
      float* es = exponentials + c * arena.pitch;
      for_each_exponential(
          n, [&](int i) { return load<Vec>(top + i) - load<Vec>(x + i); },
          [&](int i, Vec e) { store(es + i, e), store(scale + i, load<Vec>(scale + i) + e); }, logits.ahead(c));
    }
    for (int i = 0; i < n; i += kLanes) store(scale + i, 1.f / load<Vec>(scale + i));
    for (int64_t c = 0; c < slab.classes; ++c) {
      const float* es = exponentials + c * arena.pitch;
      float* p = probabilities.row(c);
      for (int i = 0; i < n; i += kLanes) store(p + i, load<Vec>(es + i) * load<Vec>(scale + i));
    }
    probabilities.write();
  });
}

}  // namespace

ChannelLoops channel_loops(isa::FASTCORE_ISA) {
  return {{argmax_of_slab<false>, argmax_of_slab<true>}, one_hot, softmax};
}

}  // namespace fastcore
