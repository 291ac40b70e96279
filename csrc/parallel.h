// Threads, on the OpenMP pool that torch already runs.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fastcore {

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
  [[maybe_unused]] const int64_t grain = std::max<int64_t>(1, tasks / (8 * threads));
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic, grain)
#endif
  for (int64_t i = 0; i < tasks; ++i) body(i);
}

}  // namespace fastcore
