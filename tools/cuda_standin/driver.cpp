// The part of CUDA's driver that Triton and torch call. A launch is checked and counted, and runs nothing.
#include <cuda.h>

#include "state.h"

namespace {

CUresult launch(CUfunction function, CUstream stream, unsigned x, unsigned y, unsigned z) {
  if (!on_current_device(function) || !on_current_device(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (x < 1 || y < 1 || z < 1 || x > INT32_MAX || y > 65535 || z > 65535) return CUDA_ERROR_INVALID_VALUE;
  ++standin_counters[kLaunches];
  return CUDA_SUCCESS;
}

template <class Value, class Given>
CUresult answer(Value* place, Given value) {
  *place = value;
  return CUDA_SUCCESS;
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(std::uintptr_t{kMaxDevices} + device); }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) {
  if (error == CUDA_ERROR_INVALID_HANDLE) return answer(text, "the kernel or the stream is another device's");
  return answer(text, "invalid argument");
}

// Devices and contexts

CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return answer(value, kSharedBytes);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return answer(value, kRegisters);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, kProcessors);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return answer(value, kWarp);
    default:
      return answer(value, kBlockThreads);
  }
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, standin_contexts >> device & 1);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  create_context(device);
  return answer(context, context_of(device));
}
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, context_of(current_device)); }
CUresult cuCtxSetCurrent(CUcontext context) {
  return answer(&current_device, reinterpret_cast<std::uintptr_t>(context) % kMaxDevices);
}
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

// Kernels

CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return answer(function, reinterpret_cast<CUfunction>(module));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kBlockThreads : 0);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Launchers ask only for the address that a kernel would use. Pageable memory has none.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  if (standin_device_of(reinterpret_cast<void*>(address)) == kPageable) return CUDA_ERROR_INVALID_VALUE;
  return answer(static_cast<CUdeviceptr*>(value), address);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  return launch(function, config->hStream, config->gridDimX, config->gridDimY, config->gridDimZ);
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return launch(function, stream, x, y, z);
}

}  // extern "C"
