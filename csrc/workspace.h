// Tasks that each need working memory of their thread's own.
#pragma once

#include <memory>

#include "parallel.h"

namespace fastcore {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// Floats that start on a cache line, and are not cleared.
class Workspace {
 public:
  explicit Workspace(int64_t floats) : lines_(new Line[divide_up(floats, 16)]) {}
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// Calls body(task, memory, previous), where `previous` is the last task that had that memory, or -1.
template <class F>
void parallel_with_memory(int64_t tasks, int64_t floats, int threads, F body) {
  const int64_t workers = std::clamp<int64_t>(tasks, 1, std::max(threads, 1)), pitch = round_up(floats, 16);
  const int64_t grain = std::max<int64_t>(1, tasks / (16 * workers));
  const Workspace memory(workers * pitch);
  std::atomic<int64_t> next_worker{0}, next{0};
  const auto work = [&] {
    const int64_t worker = next_worker++;
    for (int64_t first, previous = -1; worker < workers && (first = next.fetch_add(grain)) < tasks;)
      for (int64_t i = first; i < std::min(first + grain, tasks); previous = i++)
        body(i, memory.data() + worker * pitch, previous);
  };
  workers > 1 ? on_each_thread(threads, work) : work();
}

}  // namespace fastcore
