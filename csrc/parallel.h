// Threads, on the OpenMP pool that torch already runs.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#ifdef __linux__
// What GCC makes of `#pragma omp parallel`. Clang would make a call to LLVM's runtime, whose threads would be a second
// pool beside that of torch's libgomp, and each pool's idle threads would spin on the cores that the other needs.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
#endif

namespace fastcore {

// Runs body() once on each thread of a team. A team within a team has one thread.
#ifdef __linux__
constexpr bool kHasThreads = true;
template <class F>
void on_each_thread(int threads, F body) {
  GOMP_parallel([](void* data) noexcept { (*static_cast<F*>(data))(); }, &body, threads, 0);
}
#else  // On macOS a second OpenMP runtime would abort.
constexpr bool kHasThreads = false;
template <class F>
void on_each_thread(int, F body) {
  body();
}
#endif

// Waking a thread costs about as much as this many elements of a streaming loop.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(i) for each i below `tasks`. Which thread runs a task must not affect its result.
template <class F>
void parallel_for(int64_t tasks, int64_t elements, int threads, F body) {
  if (threads < 2 || tasks < 2 || elements < 2 * kElementsPerThread) {
    for (int64_t i = 0; i < tasks; ++i) body(i);
    return;
  }
  // The team is always torch's size, since libgomp ends and respawns threads when the size changes.
  // Tasks are scheduled in about eight chunks per thread, so that a core busy with the loader delays no other.
  const int64_t grain = std::max<int64_t>(1, tasks / (8 * threads));
  std::atomic<int64_t> next{0};
  on_each_thread(threads, [&] {
    for (int64_t first; (first = next.fetch_add(grain, std::memory_order_relaxed)) < tasks;) {
      for (int64_t i = first; i < std::min(first + grain, tasks); ++i) body(i);
    }
  });
}

}  // namespace fastcore
