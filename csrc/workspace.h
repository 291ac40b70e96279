// Tasks that each need working memory of their thread's own.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include "parallel.h"
#include "pool/pool.h"

namespace fastcore {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// Floats that start on a cache line, and are not cleared.
class Workspace {
 public:
  explicit Workspace(int64_t floats) : data_(floats ? pool::take(floats * sizeof(float)) : nullptr, pool::give_back) {}
  float* data() const { return static_cast<float*>(data_.get()); }

 private:
  std::unique_ptr<void, void (*)(void*)> data_;
};

#ifdef __SANITIZE_ADDRESS__  // which would not see beyond the end of what a call asked for
constexpr int64_t kMostKept = 0;
#else
constexpr int64_t kMostKept = 1 << 20;  // floats
#endif

// A thread's own memory, which stays in its cache from call to call. Null if there is none of that size.
inline float* kept_memory(int64_t floats) {
  thread_local std::unique_ptr<float, void (*)(void*)> memory{nullptr, std::free};
  thread_local int64_t size = 0;
  if (size < floats) {
    memory.reset(static_cast<float*>(std::aligned_alloc(64, floats * sizeof(float))));
    size = memory ? floats : 0;
  }
  return memory.get();
}

// Calls body(task, memory, previous), where `previous` is the last task that had that memory, or -1.
template <class F>
void parallel_with_memory(int64_t tasks, int64_t floats, int threads, F body) {
  const int64_t workers = std::clamp<int64_t>(tasks, 1, std::max(threads, 1)), pitch = round_up(floats + 1, 16);
  const Workspace large(pitch > kMostKept ? workers * pitch : 0);
  Shares shares(tasks, workers);
  std::atomic<bool> lacks_memory{false};
  const auto work = [&](int thread) {
    if (thread >= workers) return;
    float* const memory = large.data() ? large.data() + thread * pitch : kept_memory(pitch);
    if (!memory) return lacks_memory.store(true);
    int64_t previous = -1;
    shares.work(thread, [&](int64_t task) { body(task, memory, std::exchange(previous, task)); });
  };
  workers > 1 ? on_each_thread(threads, work) : work(0);
  if (lacks_memory) throw std::bad_alloc();
}

// Calls body(task, memory) for each task, until one returns false. Returns whether none did.
template <class F>
bool all_succeed(int64_t tasks, int64_t floats, int threads, F body) {
  std::atomic<bool> succeeded{true};
  parallel_with_memory(tasks, floats, threads, [&](int64_t task, float* memory, int64_t) {
    if (succeeded && !body(task, memory)) succeeded = false;
  });
  return succeeded;
}

}  // namespace fastcore
