// A stand-in for libcuda.so.1 that runs nothing and writes down what it is asked. Built against the real cuda.h.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char mock_log[1 << 16];
int mock_parameter_bytes[512];  // of the next launch, ending in 0
int mock_arch = 90;
static __thread CUcontext current;

#define LOG(...) snprintf(mock_log + strlen(mock_log), sizeof mock_log - strlen(mock_log), __VA_ARGS__)
#define SUCCEEDS(name) \
  int stub_##name(void) __asm__(#name); \
  int stub_##name(void) { return 0; }

SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuOccupancyMaxActiveClusters) SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)

CUresult cuDriverGetVersion(int* version) { return *version = 13020, 0; }
CUresult cuGetErrorString(CUresult status, const char** text) { return *text = "mock error", 0; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (void*)(device + 1L), 0; }
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute _, CUdeviceptr at) { return *(CUdeviceptr*)out = at, 0; }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule _, const char* name) { return *out = (void*)strdup(name), 0; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? mock_arch / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? mock_arch % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448
                                                                                : 1;
  return 0;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  LOG("load in context %p\n", current);
  return !current ? CUDA_ERROR_INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

static int allowed_shared_bytes = 48 * 1024;

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) allowed_shared_bytes = value;
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || (size_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  LOG("map %p type %d modes %d %d %d %d", address, type, interleave, swizzle, promotion, fill);
  for (cuuint32_t i = 0; i < rank; i++) {
    if (!sizes[i] || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    LOG(" [%lu %lu %u %u]", sizes[i], i && sizes[i] > 1 ? strides[i - 1] : 0, box[i], steps[i]);
  }
  LOG("\n");
  memset(map, 0, sizeof *map);
  memcpy(map, &address, sizeof address);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values, void** extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->sharedMemBytes > allowed_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  LOG("launch %s grid %u %u %u block %u %u %u shared %u stream %p", (char*)function, config->gridDimX, config->gridDimY,
      config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes,
      config->hStream);
  for (unsigned i = 0; i < config->numAttrs; i++)
    LOG(" attribute %d=%d", config->attrs[i].id, config->attrs[i].value.cooperative);
  for (int i = 0; mock_parameter_bytes[i]; i++) {
    unsigned long value = 0;
    memcpy(&value, values[i], mock_parameter_bytes[i] < 8 ? mock_parameter_bytes[i] : 8);
    LOG(" %lx", value);
  }
  LOG("\n");
  return 0;
}
