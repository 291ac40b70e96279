// Threads, on the OpenMP pool that torch already runs.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#ifdef __linux__
// What GCC makes of `#pragma omp parallel`. Clang would make a call to LLVM's runtime, whose threads would be a second
// pool beside that of torch's libgomp, and each pool's idle threads would spin on the cores that the other needs.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num();
#endif

namespace fastcore {

// Runs body(thread) once on each thread of a team. A team within a team has one thread.
#ifdef __linux__
constexpr bool kHasThreads = true;
template <class F>
void on_each_thread(int threads, F body) {
  GOMP_parallel([](void* data) noexcept { (*static_cast<F*>(data))(omp_get_thread_num()); }, &body, threads, 0);
}
#else  // On macOS a second OpenMP runtime would abort.
constexpr bool kHasThreads = false;
template <class F>
void on_each_thread(int, F body) {
  body(0);
}
#endif

// Hands out tasks. Each thread starts on its own share of them, in order, so that op after op it works on the same part
// of a batch, which is then in its own cache. It goes on to what the others have left, so that a core that is busy with
// the loader delays no other.
class Shares {
 public:
  Shares(int64_t tasks, int threads) : count_(std::clamp<int64_t>(std::min<int64_t>(tasks, threads), 1, kMost)) {
    grain_ = std::max<int64_t>(1, tasks / (16 * count_));
    for (int i = 0; i < count_; ++i) shares_[i].next = tasks * i / count_, shares_[i].end = tasks * (i + 1) / count_;
  }

  template <class F>
  void work(int thread, F body) {
    for (int i = 0; i < count_; ++i) {
      Share& share = shares_[(thread + i) % count_];
      for (int64_t first; share.next.load(std::memory_order_relaxed) < share.end &&
                          (first = share.next.fetch_add(grain_, std::memory_order_relaxed)) < share.end;)
        for (int64_t task = first; task < std::min(first + grain_, share.end); ++task) body(task);
    }
  }

 private:
  static constexpr int kMost = 64;
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  } shares_[kMost];
  int count_;
  int64_t grain_;
};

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
  Shares shares(tasks, threads);
  on_each_thread(threads, [&](int thread) { shares.work(thread, body); });
}

}  // namespace fastcore
