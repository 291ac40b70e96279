// The part of CUDA's runtime that torch calls. Preloading puts it ahead of the real one.
// Copies are done at once, kernels are only counted, and what a graph's capture forbids fails as it does on a GPU.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "state.h"

std::atomic<long> standin_counters[kCounters];
std::atomic<long> standin_contexts;

namespace {

using Lock = std::lock_guard<std::recursive_mutex>;
using Clock = std::chrono::steady_clock;

struct Allocation {
  size_t bytes;
  int device;  // or kPinned
};

struct Event {
  Clock::time_point recorded;
  bool captured = false;
};

struct State {
  std::recursive_mutex mutex;
  std::map<const char*, Allocation> allocations;
  size_t used[kMaxDevices] = {};
  std::set<cudaStream_t> capturing;  // the stream that began the capture, and those that have waited for it
  cudaStreamCaptureMode capture_mode;
  unsigned long long capture_id = 0;
};

// Never destroyed, since torch frees memory while the process exits.
State& state() {
  static State* const only = new State;
  return *only;
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool began_capture = false;

template <class Value, class Given>
cudaError_t answer(Value* place, Given value) {
  if (place) *place = value;
  return cudaSuccess;
}

bool is_capturing(cudaStream_t stream) {
  const Lock lock(state().mutex);
  return state().capturing.count(stream);
}

// Whether this thread may not allocate or poll now. A capture in the global mode binds the other threads too.
bool capture_forbids() {
  const Lock lock(state().mutex);
  if (state().capturing.empty() || thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (began_capture) return state().capture_mode != cudaStreamCaptureModeRelaxed;
  return state().capture_mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t poll(bool captured) {
  return captured || capture_forbids() ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t wait(bool captured) {
  ++standin_counters[kSyncs];
  return poll(captured);
}

cudaError_t allocate(void** address, size_t bytes, int device) {
  if (capture_forbids()) return cudaErrorStreamCaptureUnsupported;
  const Lock lock(state().mutex);
  create_context(current_device);
  bytes = std::max<size_t>(bytes, 1);
  if (device != kPinned && bytes > kMemoryBytes - state().used[device]) return cudaErrorMemoryAllocation;
  // A page takes no memory until it is written.
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  state().allocations[static_cast<char*>(*address)] = {bytes, device};
  if (device != kPinned) state().used[device] += bytes;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  const Lock lock(state().mutex);
  const auto entry = state().allocations.extract(static_cast<char*>(address));
  if (!entry) return address ? cudaErrorInvalidValue : cudaSuccess;
  munmap(address, entry.mapped().bytes);
  if (entry.mapped().device != kPinned) state().used[entry.mapped().device] -= entry.mapped().bytes;
  return cudaSuccess;
}

cudaError_t launch() {
  create_context(current_device);
  ++standin_counters[kLaunches];
  return cudaSuccess;
}

Event* event_of(cudaEvent_t event) { return reinterpret_cast<Event*>(event); }

}  // namespace

extern "C" {

int standin_device_of(const void* address) {
  const Lock lock(state().mutex);
  const char* byte = static_cast<const char*>(address);
  auto entry = state().allocations.upper_bound(byte);
  if (entry == state().allocations.begin()) return kPageable;
  --entry;
  return byte < entry->first + entry->second.bytes ? entry->second.device : kPageable;
}

// For a kernel whose results Python works out.
int standin_launch(cudaStream_t stream) {
  return on_current_device(stream) ? launch() : cudaErrorInvalidResourceHandle;
}
int standin_is_capturing(cudaStream_t stream) { return is_capturing(stream); }

// Devices

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int* count) {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return answer(count, 1);
  *count = *list ? std::min<int>(1 + std::count(list, list + std::strlen(list), ','), kMaxDevices) : 0;
  return *count ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  int count;
  cudaGetDeviceCount(&count);
  if (device < 0 || device >= count) return cudaErrorInvalidDevice;
  create_context(device);  // as it has done since CUDA 12
  return answer(&current_device, device);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  std::strcpy(device->name, "stand-in (not a GPU)");
  device->major = kMajor;
  device->totalGlobalMem = kMemoryBytes;
  device->l2CacheSize = 50 << 20;
  device->multiProcessorCount = kProcessors;
  device->warpSize = kWarp;
  device->maxThreadsPerBlock = kBlockThreads;
  device->maxThreadsPerMultiProcessor = 2 * kBlockThreads;
  device->maxBlocksPerMultiProcessor = 32;
  device->regsPerBlock = device->regsPerMultiprocessor = kRegisters;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = kSharedBytes;
  std::fill_n(device->maxThreadsDim, 3, kBlockThreads);
  std::fill_n(device->maxGridSize, 3, 65535);
  device->maxGridSize[0] = INT32_MAX;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceSynchronize() {
  const Lock lock(state().mutex);
  create_context(current_device);
  return wait(!state().capturing.empty());
}

// Memory

cudaError_t cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, current_device); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) { return allocate(address, bytes, kPinned); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock(state().mutex);
  create_context(current_device);
  *total = kMemoryBytes;
  return answer(free, kMemoryBytes - state().used[current_device]);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const int device = standin_device_of(address);
  *found = {};
  found->type = device >= 0         ? cudaMemoryTypeDevice
                : device == kPinned ? cudaMemoryTypeHost
                                    : cudaMemoryTypeUnregistered;
  return answer(&found->device, device == kPinned ? 0 : device);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  const int source = standin_device_of(from), target = standin_device_of(to);
  if (source < 0 && target >= 0) {
    ++standin_counters[kUploads];
    standin_counters[kUploadedBytes] += bytes;
  } else if (source >= 0 && target < 0) {
    ++standin_counters[kDownloads];
    standin_counters[kDownloadedBytes] += bytes;
  } else if (source >= 0 && source != target) {
    ++standin_counters[kPeerCopies];
  }
  if (!is_capturing(stream)) std::memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait(false);
}
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  if (!is_capturing(stream)) std::memset(address, value, bytes);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new_handle<cudaStream_t>());
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return poll(is_capturing(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait(is_capturing(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Lock lock(state().mutex);
  if (event_of(event)->captured && !state().capturing.empty()) state().capturing.insert(stream);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  create_context(current_device);
  return answer(event, reinterpret_cast<cudaEvent_t>(new Event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event_of(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return answer(event_of(event), Event{Clock::now(), is_capturing(stream)});
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return poll(event_of(event)->captured); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait(event_of(event)->captured); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = event_of(end)->recorded - event_of(start)->recorded;
  return answer(ms, elapsed.count());
}

// Graphs. launches.py records and replays their work.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Lock lock(state().mutex);
  state().capturing = {stream};
  state().capture_mode = mode;
  ++state().capture_id;
  return answer(&began_capture, true);
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  const Lock lock(state().mutex);
  state().capturing.clear();
  began_capture = false;
  return answer(graph, new_handle<cudaGraph_t>());
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  const Lock lock(state().mutex);
  answer(id, state().capture_id);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  return answer(executable, new_handle<cudaGraphExec_t>());
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return launch(); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels. nvcc turns `kernel<<<...>>>(...)` into the four calls with underscores.

int __cudaPushCallConfiguration() { return cudaSuccess; }
int __cudaPopCallConfiguration() { return cudaSuccess; }
int __cudaGetKernel(cudaKernel_t* kernel) { return answer(kernel, new_handle<cudaKernel_t>()); }
int __cudaLaunchKernel() { return launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launch(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->ptxVersion = kernel->binaryVersion = 10 * kMajor;
  return answer(&kernel->maxThreadsPerBlock, kBlockThreads);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return answer(blocks, 4);
}

// torch looks up many of the driver's functions at once. Those that it calls here need only succeed.
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  answer(result, cudaDriverEntryPointSuccess);
  return answer(function, reinterpret_cast<void*>(cudaGetLastError));
}

}  // extern "C"
