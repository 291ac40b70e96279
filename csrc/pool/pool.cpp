// Puts the pool of pages.h under torch's CPU allocator, in place of malloc, for large tensors.
//
// torch's own way to set an allocator is a C++ class, which would tie the extension to one release. So the two C
// functions that its libc10 calls are redirected, in that library alone. Tensors stay ordinary in every way.
#include "pool.h"

#include <cstdlib>
#include <new>

#include "../tensor.h"

// glibc's headers define the first. AddressSanitizer could not see beyond the end of a pooled block.
#if defined(__GLIBC__) && defined(__LP64__) && !defined(__SANITIZE_ADDRESS__)
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>

#include "imports.h"
#include "pages.h"

namespace fastcore::pool {
namespace {

constexpr size_t kSmallest = 128 << 10, kLargest = size_t{1} << 46;

// Tensors are freed until the process ends, so this is never destroyed.
Pages& pages = *new Pages;
std::mutex mutex;
bool has_sweeper = false;
std::atomic<bool> serves_all{false};
thread_local bool serves_next = false;

// `ulimit -d` and `-v` count idle pages too, and NumPy's arrays could not take their place. So the pool serves only
// while the process uses less than half of either. Call it with the lock held.
bool is_near_limit() {
  rlimit data, all;
  getrlimit(RLIMIT_DATA, &data), getrlimit(RLIMIT_AS, &all);
  if (data.rlim_cur == RLIM_INFINITY && all.rlim_cur == RLIM_INFINITY) return false;
  static size_t all_pages, data_pages, mapped_then;
  static std::chrono::steady_clock::time_point read_at;
  const auto now = std::chrono::steady_clock::now();
  if (pages.mapped != mapped_then || now - read_at > std::chrono::milliseconds(10)) {
    FILE* const file = std::fopen("/proc/self/statm", "re");
    const bool is_read = file && std::fscanf(file, "%zu %*u %*u %*u %*u %zu", &all_pages, &data_pages) == 2;
    if (file) std::fclose(file);
    if (!is_read) return true;
    mapped_then = pages.mapped, read_at = now;
  }
  return 2 * data_pages * kPage > data.rlim_cur || 2 * all_pages * kPage > all.rlim_cur;
}

// A thread's work, for as long as tensors come and go. It unmaps what the last second had no use for.
void* sweep(void*) {
  for (bool is_busy = true; is_busy;) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    const std::lock_guard lock(mutex);
    is_busy = has_sweeper = pages.recent_peak > pages.used;
    pages.shrink_to(is_busy ? pages.recent_peak + kSlack : 0), pages.recent_peak = pages.used;
  }
  return nullptr;
}

bool start_sweeper() {
  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  const bool is_started = !pthread_create(&thread, nullptr, sweep, nullptr) && !pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return is_started;
}

int allocate(void** block, size_t alignment, size_t bytes) noexcept {
  const bool fits = bytes >= kSmallest && bytes < kLargest && alignment <= kPage;
  if (fits && (std::exchange(serves_next, false) || serves_all)) {
    const std::lock_guard lock(mutex);
    if (!is_near_limit() && (*block = pages.take(bytes))) return 0;
    pages.shrink_to(0);
  }
  return posix_memalign(block, alignment, bytes);
}

void deallocate(void* block) noexcept {
  if (block && reinterpret_cast<Address>(block) % kPage == 0) {
    const std::lock_guard lock(mutex);
    if (pages.give_back(block)) {
      if (is_near_limit() || !(has_sweeper || (has_sweeper = start_sweeper()))) pages.shrink_to(0);
      return;
    }
  }
  free(block);
}

void release() {
  const std::lock_guard lock(mutex);
  pages.shrink_to(0), pages.peak = pages.recent_peak = pages.used;
}

bool is_installed() {
  static const bool is_done = [] {
    // Without idle pages, since the parent would have to copy each one that it then wrote to.
    pthread_atfork([] { mutex.lock(), pages.shrink_to(0); }, [] { mutex.unlock(); },
                   [] { has_sweeper = false, pages.peak = pages.recent_peak = pages.used, mutex.unlock(); });
    const Imports imports("libc10.so");
    return sysconf(_SC_PAGESIZE) == kPage && imports.redirect("free", reinterpret_cast<void*>(deallocate)) &&
           imports.redirect("posix_memalign", reinterpret_cast<void*>(allocate));
  }();
  return is_done;
}

const Binding binding([](py::module_& m) {
  m.def("pool_all", [](bool is_on) { return serves_all.exchange(is_on && is_installed()); });
  m.def("pool_next", [] { serves_next = is_installed(); });
  m.def("pool_release", release);
  m.def("pool_bytes", [] {
    const std::lock_guard lock(mutex);
    return std::pair(pages.used, pages.mapped);
  });
});

int allocate_own(void** block, size_t alignment, size_t bytes) {
  serves_next = bytes >= kSmallest && is_installed();
  return allocate(block, alignment, bytes);
}

}  // namespace
}  // namespace fastcore::pool
#else
namespace fastcore::pool {
constexpr auto allocate_own = posix_memalign;
constexpr auto deallocate = free;
}  // namespace fastcore::pool
#endif

void* fastcore::pool::take(size_t bytes) {
  void* block = nullptr;
  if (allocate_own(&block, 64, bytes)) throw std::bad_alloc();
  return block;
}

void fastcore::pool::give_back(void* block) noexcept { deallocate(block); }
