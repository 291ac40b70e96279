// Attention that stores no scores: checks and threads.
#include "attention.h"

#include "tensor.h"
#include "workspace.h"

namespace fastcore::attention {
namespace {

// A (batch, token, head, depth) tensor.
struct Heads {
  float* data;
  int64_t shape[4], strides[3];

  explicit Heads(py::handle tensor) {
    const Tensor t(tensor);
    require(t.on_cpu && t.dtype == Dtype::f32 && t.aligned() && t.ndim == 4 && t.numel > 0,
            "attention takes float32 CPU tensors with four axes, none of them empty");
    require(t.strides[3] == 1 || t.shape[3] == 1, "each token of a head must be contiguous");
    data = reinterpret_cast<float*>(t.data);
    std::copy_n(t.shape, 4, shape), std::copy_n(t.strides, 3, strides);
  }

  Tokens of(int64_t sample, int64_t head) const { return {data + sample * strides[0] + head * strides[2], strides[1]}; }
};

struct Problem {
  const Heads query, key, value, output;
  const int64_t batch = query.shape[0], queries = query.shape[1], heads = query.shape[2], depth = query.shape[3];
  const int64_t keys = key.shape[1], scores = queries * keys, width = round_up(depth, kWidest);
  int64_t masks = 1;
  const float *bias = nullptr, *mask = nullptr;
  float *statistics, scale;

  // The tensors are the query, key, value, bias, mask, output and statistics.
  Problem(const py::tuple& tensors, float scale)
      : query(tensors[0]), key(tensors[1]), value(tensors[2]), output(tensors[5]), scale(scale) {
    check(key, batch, keys), check(value, batch, keys), check(output, batch, queries);
    if (!tensors[3].is_none()) bias = floats(tensors[3], heads * scores, "the bias");
    if (!tensors[4].is_none()) {
      masks = std::max<int64_t>(1, Tensor(tensors[4]).numel / scores);
      mask = floats(tensors[4], masks * scores, "the mask");
    }
    statistics = floats(tensors[6], batch * heads * queries * 2, "the statistics");
  }

  void check(const Heads& tensor, int64_t samples, int64_t tokens) const {
    const int64_t shape[] = {samples, tokens, heads, depth};
    require(std::equal(shape, shape + 4, tensor.shape), "the shapes of attention's tensors do not fit each other");
  }

  Head at(int64_t sample, int64_t head) const {
    return {queries,
            keys,
            depth,
            scale,
            query.of(sample, head),
            key.of(sample, head),
            value.of(sample, head),
            output.of(sample, head),
            bias ? bias + head * scores : nullptr,
            mask ? mask + sample % masks * scores : nullptr,
            statistics + (sample * heads + head) * queries * 2};
  }
};

Loops chosen_loops() {
  return dispatch([](auto isa) { return loops(isa); });
}

void forward(const py::tuple& tensors, float scale, int threads) {
  const Problem p(tensors, scale);
  const int64_t blocks = divide_up(p.queries, kQueries);
  const int64_t memory = 2 * p.width * (round_up(p.keys, kWidest) + kQueries) + kQueries * round_up(p.keys, kKeys);
  const auto loop = chosen_loops().forward;
  const py::gil_scoped_release unlocked;
  parallel_with_memory(p.batch * p.heads * blocks, memory, threads, [&](int64_t task, float* own, int64_t previous) {
    const int64_t head = task / blocks;
    loop(p.at(head / p.heads, head % p.heads), task % blocks * kQueries, own,
         previous >= 0 && previous / blocks == head);
  });
}

// The keys are split into ranges, and the batch into groups. The query's gradient has a batch for each range, and the
// bias's has a part for each group. The caller adds those up.
void backward(const py::tuple& tensors, float scale, const py::tuple& gradients, int64_t range, int64_t groups,
              int threads) {
  const Problem p(tensors, scale);
  require(range > 0 && groups > 0 && groups <= p.batch, "each task must have some keys and samples");
  const int64_t ranges = divide_up(p.keys, range);
  const Heads upstream(gradients[0]), of_query(gradients[1]), of_key(gradients[2]), of_value(gradients[3]);
  p.check(upstream, p.batch, p.queries), p.check(of_query, ranges * p.batch, p.queries);
  p.check(of_key, p.batch, p.keys), p.check(of_value, p.batch, p.keys);
  float* const of_bias =
      gradients[4].is_none() ? nullptr : floats(gradients[4], groups * p.heads * p.scores, "the bias's gradient");
  const int64_t memory = p.width * (6 * kKeys + 3 * kQueries) + 2 * kQueries * kKeys;
  const auto loop = chosen_loops().backward;
  const py::gil_scoped_release unlocked;
  parallel_with_memory(groups * ranges * p.heads, memory, threads, [&](int64_t task, float* own, int64_t) {
    const int64_t head = task % p.heads, part = task / p.heads % ranges, group = task / p.heads / ranges;
    for (int64_t sample = group; sample < p.batch; sample += groups) {
      const Gradients of{upstream.of(sample, head),
                         of_query.of(part * p.batch + sample, head),
                         of_key.of(sample, head),
                         of_value.of(sample, head),
                         of_bias ? of_bias + (group * p.heads + head) * p.scores : nullptr,
                         sample > group};
      loop(p.at(sample, head), of, part * range, std::min(p.keys, (part + 1) * range), own);
    }
  });
}

const Binding binding([](py::module_& m) {
  m.def("attention", forward);
  m.def("attention_gradients", backward);
});

}  // namespace
}  // namespace fastcore::attention
