// What the stand-in's runtime and driver share. Handles are numbers, whose low bits name their device.
#pragma once

#include <atomic>
#include <cstdint>

enum Counter { kLaunches, kSyncs, kUploads, kUploadedBytes, kDownloads, kDownloadedBytes, kPeerCopies, kCounters };

// An H100's figures, since they decide how kernels are compiled and launched.
constexpr int kMajor = 9, kProcessors = 132, kWarp = 32, kBlockThreads = 1024, kRegisters = 65536;
constexpr int kSharedBytes = 227 << 10;
constexpr std::size_t kMemoryBytes = std::size_t{80} << 30;
constexpr int kMaxDevices = 8;

extern "C" {
extern std::atomic<long> standin_counters[kCounters];
extern std::atomic<long> standin_contexts;   // a bit for each device
int standin_device_of(const void* address);  // or one of the two below
}
constexpr int kPinned = -1, kPageable = -2;

inline thread_local int current_device = 0;

inline void create_context(int device) { standin_contexts |= 1L << device; }

// A handle on the current device.
template <class Handle>
Handle new_handle() {
  static std::atomic<std::uintptr_t> serial{1};
  create_context(current_device);
  return reinterpret_cast<Handle>(serial++ * kMaxDevices + current_device);
}

// The null stream belongs to whichever device is current.
inline bool on_current_device(const void* handle) {
  return !handle || static_cast<int>(reinterpret_cast<std::uintptr_t>(handle) % kMaxDevices) == current_device;
}
