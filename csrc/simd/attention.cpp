// Attention, a block of scores at a time. A vector's lanes are keys, so the bias and the mask are read as they lie.
#include "../attention.h"

#include "lanes.h"
#include "panels.h"

namespace fastcore::attention {
namespace {

constexpr int kBlock = kQueries * kKeys;

// Hands out a task's memory. The driver counts what each pass takes.
struct Memory {
  float* next;
  float* take(int64_t count) { return (next += count) - count; }
};

int64_t padded(int64_t count, int64_t size) { return (count + size - 1) / size * size; }

void pack_tokens(Panels to, Tokens from, int64_t first, int64_t count, int64_t depth) {
  pack(to, from.data + first * from.pitch, Every{from.pitch}, count, Every{1}, depth);
}

void pack_transposed(Panels to, Tokens from, int64_t first, int64_t count, int64_t depth) {
  pack(to, from.data + first * from.pitch, Every{1}, depth, Every{from.pitch}, count);
}

// Turns one query's products with the keys into its scores.
struct Scores {
  float scale;
  const float *bias, *mask;

  Scores(const Head& head, int64_t query, int64_t key)
      : scale(head.scale),
        bias(head.bias ? head.bias + query * head.keys + key : nullptr),
        mask(head.mask ? head.mask + query * head.keys + key : nullptr) {}

  template <class Vector>
  FASTCORE_INLINE Vec at(const float* products, int64_t i, Vector vector) const {
    const Vec score = load<Vec>(products + i) * scale + (bias ? vector.read(bias + i) : Vec{});
    return vector.padded(mask ? score + vector.read(mask + i) : score, -__builtin_inff());
  }
};

// Replaces each score by factor * e^(score - largest), and returns their sums.
FASTCORE_INLINE Vec exponentiate(float* scores, int64_t vectors, Vec largest, float factor) {
  Vec total{};
  for (; vectors >= 4; vectors -= 4, scores += 4 * kLanes) {
    Vec x[4];
    for (int j = 0; j < 4; ++j) x[j] = largest - load<Vec>(scores + j * kLanes);
    exp_neg(x);
    for (int j = 0; j < 4; ++j) store(scores + j * kLanes, x[j] * factor);
    total += (x[0] + x[1]) + (x[2] + x[3]);
  }
  for (; vectors > 0; --vectors, scores += kLanes) {
    const Vec x = exp_neg(largest - load<Vec>(scores));
    store(scores, x * factor), total += x;
  }
  return total;
}

void forward(const Head& head, int64_t first, float* workspace, bool is_packed) {
  [[maybe_unused]] const FlushSubnormals flushing;
  const int64_t depth = head.depth, width = padded(depth, kPanel), rows = least(kQueries, head.queries - first);
  Memory memory{workspace};
  const Panels keys = Panels::packed(memory.take(padded(head.keys, kPanel) * depth), depth);
  const Panels values = Panels::packed(memory.take(head.keys * width), head.keys);
  const Panels queries{memory.take(depth * kQueries), kQueries}, outputs{memory.take(kQueries * width), width};
  const auto block = [&](int64_t key) { return Panels{memory.next + key * kQueries, kKeys}; };
  const auto each_block = [&](auto body) {
    for (int64_t key = 0; key < head.keys; key += kKeys) body(key, least(kKeys, head.keys - key));
  };
  if (!is_packed) {
    pack_transposed(keys, head.key, 0, head.keys, depth);
    pack_tokens(values, head.value, 0, head.keys, depth);
  }
  pack_transposed(queries, head.query, first, rows, depth);
  each_block([&](int64_t key, int64_t count) {
    multiply<1>(
        {queries.data, kQueries, keys.from(0, key / kLanes), block(key), rows, vectors_in(count), depth, false});
  });
  float* const statistics = head.statistics + 2 * first;
  for (int64_t row = 0; row < rows; ++row) {
    Vec largest = splat(-__builtin_inff()), total{};
    each_block([&](int64_t key, int64_t count) {
      const Scores scores(head, first + row, key);
      float* const line = block(key).at(row);
      along_row(count, [&](int64_t i, auto vector) {
        const Vec score = scores.at(line, i, vector);
        store(line + i, score), largest = max(score, largest);
      });
    });
    largest = across_lanes(largest, [](Vec a, Vec b) { return max(a, b); });
    each_block(
        [&](int64_t key, int64_t count) { total += exponentiate(block(key).at(row), vectors_in(count), largest, 1); });
    statistics[2 * row] = largest[0], statistics[2 * row + 1] = 1 / sum_of_lanes(total)[0];
  }
  each_block([&](int64_t key, int64_t count) {
    multiply<kKeys>({block(key).data, 1, values.from(key), outputs, rows, vectors_in(depth), count, key > 0});
  });
  for (int64_t row = 0; row < rows; ++row) {
    float* const out = head.output.data + (first + row) * head.output.pitch;
    along_row(depth, [&](int64_t i, auto vector) {
      vector.write(out + i, load<Vec>(outputs.at(row) + i) * statistics[2 * row + 1]);
    });
  }
}

// Writes rows of `depth` floats, times a factor, to the tokens from `first` on.
void write_tokens(Tokens to, int64_t first, Panels from, int64_t count, int64_t depth, float factor, bool adds) {
  for (int64_t row = 0; row < count; ++row) {
    float* const out = to.data + (first + row) * to.pitch;
    along_row(depth, [&](int64_t i, auto vector) {
      vector.write(out + i, load<Vec>(from.at(row) + i) * factor + (adds ? vector.read(out + i) : Vec{}));
    });
  }
}

void backward(const Head& head, const Gradients& of, int64_t first_key, int64_t end_key, float* workspace) {
  [[maybe_unused]] const FlushSubnormals flushing;
  const int64_t depth = head.depth, width = padded(depth, kPanel);
  Memory memory{workspace};
  const auto for_keys = [&] { return Panels::packed(memory.take(kKeys * depth), depth); };
  const auto for_queries = [&] { return Panels{memory.take(kQueries * depth), kQueries}; };
  // All of these are transposed: they have a column for each token.
  const Panels keys = for_keys(), values = for_keys(), queries = for_queries(), upstream = for_queries();
  const Panels outputs = for_queries(), of_keys{for_keys().data, kKeys}, of_values{for_keys().data, kKeys};
  const Panels key_rows = Panels::packed(memory.take(kKeys * width), kKeys), results{memory.take(kKeys * width), width};
  const Panels weights{memory.take(kBlock), kKeys}, of_scores{memory.take(kBlock), kKeys};
  for (int64_t key = first_key; key < end_key; key += kKeys) {
    const int64_t count = least(kKeys, end_key - key), vectors = vectors_in(count);
    pack_transposed(keys, head.key, key, count, depth);
    pack_transposed(values, head.value, key, count, depth);
    pack_tokens(key_rows, head.key, key, count, depth);
    for (int64_t first = 0; first < head.queries; first += kQueries) {
      const int64_t rows = least(kQueries, head.queries - first);
      pack_transposed(queries, head.query, first, rows, depth);
      pack_transposed(upstream, of.output, first, rows, depth);
      pack_transposed(outputs, head.output, first, rows, depth);
      // The weighted mean of the weights' gradients, which softmax's gradient subtracts, is upstream . output.
      float means[kQueries];
      for (int64_t v = 0; v < vectors_in(rows); ++v) {
        Vec mean{};
        for (int64_t d = 0; d < depth; ++d) mean += load<Vec>(upstream.at(d, v)) * load<Vec>(outputs.at(d, v));
        store(means + v * kLanes, mean);
      }
      multiply<1>({queries.data, kQueries, keys, weights, rows, vectors, depth, false});
      multiply<1>({upstream.data, kQueries, values, of_scores, rows, vectors, depth, false});
      for (int64_t row = 0; row < rows; ++row) {
        const Scores scores(head, first + row, key);
        const float *const statistics = head.statistics + 2 * (first + row), mean = means[row];
        float *const weight = weights.at(row), *const of_score = of_scores.at(row);
        float* const of_bias = of.bias ? of.bias + (first + row) * head.keys + key : nullptr;
        const bool adds = of.adds_to_bias;
        along_row(count, [&](int64_t i, auto vector) { store(weight + i, scores.at(weight, i, vector)); });
        exponentiate(weight, vectors, splat(statistics[0]), statistics[1]);
        along_row(count, [&](int64_t i, auto vector) {
          const Vec gradient = load<Vec>(weight + i) * (load<Vec>(of_score + i) - mean);
          store(of_score + i, gradient);
          if (of_bias) vector.write(of_bias + i, adds ? gradient + vector.read(of_bias + i) : gradient);
        });
      }
      multiply<kQueries>({upstream.data, 1, weights, of_values, depth, vectors, rows, first > 0});
      multiply<kQueries>({queries.data, 1, of_scores, of_keys, depth, vectors, rows, first > 0});
      multiply<kKeys>({of_scores.data, 1, key_rows, results, rows, vectors_in(depth), count, false});
      write_tokens(of.query, first, results, rows, depth, head.scale, key > first_key);
    }
    pack_transposed(results, {of_keys.data, kKeys}, 0, depth, count);
    write_tokens(of.key, key, results, count, depth, head.scale, false);
    pack_transposed(results, {of_values.data, kKeys}, 0, depth, count);
    write_tokens(of.value, key, results, count, depth, 1, false);
  }
}

}  // namespace

Loops loops(isa::FASTCORE_ISA) { return {forward, backward}; }

}  // namespace fastcore::attention
