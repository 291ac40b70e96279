// NumPy's legacy normal deviates. One thread draws the next points while the others turn the last ones into deviates.
#include "normal.h"

#include <algorithm>
#include <memory>

#include "parallel.h"
#include "twister_argument.h"

namespace fastcore {
namespace {

constexpr int64_t kRoundPoints = 16384, kTaskPoints = 2048;

// The last point.
Point write_pairs(Twister& twister, int64_t pairs, double mean, double deviation, float* out, int threads) {
  const NormalLoops loops = dispatch([](auto isa) { return normal_loops(isa); });
  const int64_t room = std::min(pairs, kRoundPoints);
  const std::unique_ptr<Point[]> memory(new Point[2 * room]);
  Point *ready = memory.get(), *next = ready + room, last{};
  loops.draw_points(twister, ready, room);
  for (int64_t done = 0; done < pairs; done += room, std::swap(ready, next)) {
    const int64_t count = std::min(room, pairs - done), coming = std::min(room, pairs - done - count);
    parallel_for(1 + (count + kTaskPoints - 1) / kTaskPoints, 8 * count, threads, [&](int64_t task) {
      if (task == 0) return loops.draw_points(twister, next, coming);
      const int64_t first = (task - 1) * kTaskPoints;
      loops.write_deviates(ready + first, std::min(kTaskPoints, count - first), mean, deviation,
                           out + 2 * (done + first));
    });
    last = ready[count - 1];
  }
  return last;
}

// Fills `output` from a RandomState's state. Returns its new key, position, whether it holds a deviate, and that one.
py::tuple normal(const py::bytes& key, int position, bool holds, double held, double mean, double deviation,
                 py::handle output, int threads) {
  Twister twister = twister_of(key, position);
  int64_t n = Tensor(output).numel;
  float* out = floats(output, n, "the output");
  {
    const py::gil_scoped_release unlocked;
    if (holds && n) *out++ = scaled_deviate(held, mean, deviation), --n, holds = false, held = 0;
    write_pairs(twister, n / 2, mean, deviation, out, threads);
    if (n % 2) {
      float pair[2];
      const Point last = write_pairs(twister, 1, mean, deviation, pair, 1);
      out[n - 1] = pair[0], holds = true, held = polar_factor(last) * last.x;
    }
  }
  return py::make_tuple(key_of(twister), twister.position, static_cast<int>(holds), held);
}

const Binding binding([](py::module_& m) { m.def("normal", normal); });

}  // namespace
}  // namespace fastcore
