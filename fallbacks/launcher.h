// Launches a Triton or Gluon cubin. This one text is built as C for Python wrappers and pasted into C++ wrappers.
// It opens the driver at run time and declares the little that it uses, so it needs no CUDA toolkit.
#ifndef FLEXIND_LAUNCHER_H
#define FLEXIND_LAUNCHER_H

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { FLEXIND_MAX_DEVICES = 64, FLEXIND_MAX_VALUES = 512, FLEXIND_MAX_MAPS = 32, FLEXIND_MAX_RANK = 5 };
enum { FLEXIND_WORD, FLEXIND_INT32, FLEXIND_FLOAT32, FLEXIND_ALIGNED_POINTER, FLEXIND_TENSOR_MAP };

// An argument: an address, an int64_t or a double.
typedef union {
  int64_t integer;
  double real;
} flexind_word;

typedef struct {
  int32_t kind;
  int32_t element_type, element_bytes, swizzle, rank, box[FLEXIND_MAX_RANK];  // of a tensor map
} flexind_parameter;

typedef struct {
  const char* name;
  const void* cubin;
  const flexind_parameter* parameters;
  int32_t parameter_count, arch, threads, shared_bytes, cluster, cooperative, dependent;
  void* functions[FLEXIND_MAX_DEVICES];
} flexind_kernel;

// CUtensorMap, CUlaunchAttribute and CUlaunchConfig.
typedef struct __attribute__((aligned(128))) {
  uint64_t opaque[16];
} flexind_tensor_map;

typedef struct __attribute__((aligned(8))) {
  int32_t id, padding;
  uint32_t value[16];
} flexind_attribute;

typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  flexind_attribute* attributes;
  uint32_t attribute_count;
} flexind_config;

enum {
  FLEXIND_DEVICE_MAJOR = 75,
  FLEXIND_DEVICE_MINOR = 76,
  FLEXIND_DEVICE_SHARED_BYTES = 97,
  FLEXIND_FUNCTION_SHARED_BYTES = 8,
  FLEXIND_PREFER_SHARED = 1,
  FLEXIND_LAUNCH_COOPERATIVE = 2,
  FLEXIND_LAUNCH_CLUSTER = 4,
  FLEXIND_LAUNCH_DEPENDENT = 6,
  FLEXIND_L2_PROMOTION_128B = 2,
};

static struct {
  int (*cuGetErrorString)(int, const char**);
  int (*cuDriverGetVersion)(int*);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxSetCurrent)(void*);
  int (*cuDevicePrimaryCtxRetain)(void**, int);
  int (*cuDeviceGetAttribute)(int*, int, int);
  int (*cuModuleLoadData)(void**, const void*);
  int (*cuModuleGetFunction)(void**, void*, const char*);
  int (*cuFuncSetAttribute)(void*, int, int);
  int (*cuFuncSetCacheConfig)(void*, int);
  int (*cuTensorMapEncodeTiled)(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                const uint32_t*, int, int, int, int);
  int (*cuLaunchKernelEx)(const flexind_config*, void*, void**, void**);
  const char* missing;
  int version;
} flexind_driver;

static pthread_once_t flexind_driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t flexind_load_lock = PTHREAD_MUTEX_INITIALIZER;
static __thread char flexind_message[512];

static void flexind_open_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    flexind_driver.missing = "libcuda.so.1";
    return;
  }
#define FLEXIND_FIND(name) \
  if (!(flexind_driver.name = (__typeof__(flexind_driver.name))dlsym(library, #name))) flexind_driver.missing = #name
  FLEXIND_FIND(cuGetErrorString);
  FLEXIND_FIND(cuDriverGetVersion);
  FLEXIND_FIND(cuCtxGetCurrent);
  FLEXIND_FIND(cuCtxSetCurrent);
  FLEXIND_FIND(cuDevicePrimaryCtxRetain);
  FLEXIND_FIND(cuDeviceGetAttribute);
  FLEXIND_FIND(cuModuleLoadData);
  FLEXIND_FIND(cuModuleGetFunction);
  FLEXIND_FIND(cuFuncSetAttribute);
  FLEXIND_FIND(cuFuncSetCacheConfig);
  FLEXIND_FIND(cuTensorMapEncodeTiled);
  FLEXIND_FIND(cuLaunchKernelEx);
  if (!flexind_driver.missing) flexind_driver.cuDriverGetVersion(&flexind_driver.version);
}

__attribute__((format(printf, 2, 3))) static int32_t flexind_fail(const flexind_kernel* kernel, const char* format,
                                                                  ...) {
  va_list values;
  va_start(values, format);
  int used = snprintf(flexind_message, sizeof flexind_message, "%.128s: ", kernel->name);
  vsnprintf(flexind_message + used, sizeof flexind_message - used, format, values);
  va_end(values);
  return 1;
}

static int32_t flexind_driver_failed(const flexind_kernel* kernel, const char* call, int status) {
  const char* text = NULL;
  flexind_driver.cuGetErrorString(status, &text);
  return flexind_fail(kernel, "%s failed with CUDA error %d: %s", call, status, text ? text : "unknown");
}

#define FLEXIND_DRIVER(call, ...)                                    \
  do {                                                               \
    int status = flexind_driver.call(__VA_ARGS__);                   \
    if (status) return flexind_driver_failed(kernel, #call, status); \
  } while (0)

static int32_t flexind_check_device(const flexind_kernel* kernel, int32_t device) {
  pthread_once(&flexind_driver_once, flexind_open_driver);
  if (flexind_driver.missing)
    return flexind_fail(kernel, "needs an NVIDIA driver for CUDA 12 or later, and finds no %s", flexind_driver.missing);
  int major, minor, shared_bytes;
  FLEXIND_DRIVER(cuDeviceGetAttribute, &major, FLEXIND_DEVICE_MAJOR, device);
  FLEXIND_DRIVER(cuDeviceGetAttribute, &minor, FLEXIND_DEVICE_MINOR, device);
  FLEXIND_DRIVER(cuDeviceGetAttribute, &shared_bytes, FLEXIND_DEVICE_SHARED_BYTES, device);
  // From sm_90 on, Triton uses instructions that belong to one architecture alone.
  int arch = 10 * major + minor;
  if (arch != kernel->arch && !(major == 8 && kernel->arch / 10 == 8 && arch > kernel->arch))
    return flexind_fail(kernel, "compiled for sm_%d, but GPU %d is sm_%d; compile the model on that kind of GPU",
                        kernel->arch, device, arch);
  if (kernel->shared_bytes > shared_bytes)
    return flexind_fail(kernel, "compiled for sm_%d with %d bytes of shared memory, but GPU %d (sm_%d) has %d",
                        kernel->arch, kernel->shared_bytes, device, arch, shared_bytes);
  return 0;
}

// A thread that has made no CUDA call yet, such as autograd's, has no context.
static int32_t flexind_enter_context(const flexind_kernel* kernel, int32_t device) {
  void* context = NULL;
  FLEXIND_DRIVER(cuCtxGetCurrent, &context);
  if (context) return 0;
  FLEXIND_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  FLEXIND_DRIVER(cuCtxSetCurrent, context);
  return 0;
}

static int32_t flexind_load(flexind_kernel* kernel, int32_t device) {
  if (flexind_check_device(kernel, device) || flexind_enter_context(kernel, device)) return 1;
  void *module, *function;
  FLEXIND_DRIVER(cuModuleLoadData, &module, kernel->cubin);
  FLEXIND_DRIVER(cuModuleGetFunction, &function, module, kernel->name);
  if (kernel->shared_bytes > 48 * 1024) {
    FLEXIND_DRIVER(cuFuncSetCacheConfig, function, FLEXIND_PREFER_SHARED);
    FLEXIND_DRIVER(cuFuncSetAttribute, function, FLEXIND_FUNCTION_SHARED_BYTES, kernel->shared_bytes);
  }
  __atomic_store_n(&kernel->functions[device], function, __ATOMIC_RELEASE);
  return 0;
}

// Makes the kernel launchable on this device from this thread.
static int32_t flexind_prepare(flexind_kernel* kernel, int32_t device) {
  if (device < 0 || device >= FLEXIND_MAX_DEVICES)
    return flexind_fail(kernel, "GPU %d is not among the first %d", device, FLEXIND_MAX_DEVICES);
  if (__atomic_load_n(&kernel->functions[device], __ATOMIC_ACQUIRE)) return flexind_enter_context(kernel, device);
  pthread_mutex_lock(&flexind_load_lock);
  int32_t status = kernel->functions[device] ? flexind_enter_context(kernel, device) : flexind_load(kernel, device);
  pthread_mutex_unlock(&flexind_load_lock);
  return status;
}

// `tensor` is an address, the sizes and the strides. The driver lists dimensions from the innermost.
static int32_t flexind_encode(const flexind_kernel* kernel, int index, const flexind_word* tensor,
                              flexind_tensor_map* map) {
  const flexind_parameter* parameter = &kernel->parameters[index];
  const int rank = parameter->rank;
  uint64_t sizes[FLEXIND_MAX_RANK], stride_bytes[FLEXIND_MAX_RANK + 1] = {0}, span_bytes = 1;
  uint32_t box[FLEXIND_MAX_RANK], steps[FLEXIND_MAX_RANK] = {1, 1, 1, 1, 1};
  for (int inner = 0; inner < rank; inner++) {
    const int axis = rank - 1 - inner;
    const int64_t size = tensor[1 + axis].integer, stride = tensor[1 + rank + axis].integer;
    // torch gives a dimension of size 1 any stride, and the driver checks it all the same.
    const int64_t bytes = size == 1 ? 16 : stride * parameter->element_bytes;
    const int legal = inner ? bytes % 16 == 0 && bytes >= 0 && bytes < (1LL << 40) : size == 1 || stride == 1;
    if (size < 1 || size > INT32_MAX || !legal)
      return flexind_fail(kernel, "a tensor map cannot describe dimension %d of parameter %d: size %lld, stride %lld",
                          axis, index, (long long)size, (long long)stride);
    sizes[inner] = size;
    stride_bytes[inner] = bytes;
    box[inner] = parameter->box[axis];
    span_bytes += (size - 1) * stride * parameter->element_bytes;
  }
  FLEXIND_DRIVER(cuTensorMapEncodeTiled, map, parameter->element_type, rank, (void*)tensor[0].integer, sizes,
                 stride_bytes + 1, box, steps, /*interleave=*/0, parameter->swizzle, FLEXIND_L2_PROMOTION_128B,
                 /*fill=*/0);
  // Drivers up to CUDA 13.1 set a bit that tensors under 128 KiB must not have. CUTLASS and Triton clear it too.
  if (flexind_driver.version <= 13010 && span_bytes < 128 * 1024) map->opaque[1] &= ~(1ULL << 21);
  return 0;
}

// The driver reads each value through a pointer. An int32_t is the low half of its little-endian word.
typedef struct {
  flexind_tensor_map maps[FLEXIND_MAX_MAPS];
  float floats[FLEXIND_MAX_VALUES];
  void* values[FLEXIND_MAX_VALUES];
} flexind_frame;

static int32_t flexind_fill(const flexind_kernel* kernel, const flexind_word* word, flexind_frame* frame) {
  static const int64_t no_scratch = 0;
  flexind_tensor_map* map = frame->maps;
  void** value = frame->values;
  for (int index = 0; index < kernel->parameter_count; index++, word++) {
    const int kind = kernel->parameters[index].kind;
    if (kind == FLEXIND_INT32 && word->integer != (int32_t)word->integer)
      return flexind_fail(kernel, "parameter %d is %lld, which exceeds 32 bits", index, (long long)word->integer);
    if ((kind == FLEXIND_ALIGNED_POINTER || kind == FLEXIND_TENSOR_MAP) && word->integer % 16)
      return flexind_fail(kernel, "compiled for parameter %d at a multiple of 16 bytes, but it is not", index);
    if (kind == FLEXIND_TENSOR_MAP) {
      if (flexind_encode(kernel, index, word, map)) return 1;
      *value++ = map++;
      for (int i = 0; i < 2 * kernel->parameters[index].rank; i++) *value++ = (void*)++word;
    } else if (kind == FLEXIND_FLOAT32) {
      frame->floats[index] = (float)word->real;
      *value++ = &frame->floats[index];
    } else {
      *value++ = (void*)word;
    }
  }
  value[0] = value[1] = (void*)&no_scratch;  // Triton ends every signature with two scratch pointers
  return 0;
}

static void flexind_add_attribute(flexind_config* config, int32_t id, uint32_t x, uint32_t y, uint32_t z) {
  const flexind_attribute attribute = {id, 0, {x, y, z}};
  config->attributes[config->attribute_count++] = attribute;
}

// `words` is the grid's three sizes, then the arguments. A status other than 0 leaves its reason in flexind_error().
static int32_t flexind_launch(flexind_kernel* kernel, const flexind_word* words, int32_t device, void* stream) {
  const int64_t x = words[0].integer * kernel->cluster, y = words[1].integer, z = words[2].integer;
  if (x == 0 || y == 0 || z == 0) return 0;
  if (x < 0 || x > INT32_MAX || y < 0 || y > UINT16_MAX || z < 0 || z > UINT16_MAX)
    return flexind_fail(kernel, "the grid (%lld, %lld, %lld) exceeds CUDA's limits", (long long)x, (long long)y,
                        (long long)z);
  flexind_frame frame;
  if (flexind_prepare(kernel, device) || flexind_fill(kernel, words + 3, &frame)) return 1;
  flexind_attribute attributes[3];
  flexind_config config = {{(uint32_t)x, (uint32_t)y, (uint32_t)z}, {(uint32_t)kernel->threads, 1, 1},
                           (uint32_t)kernel->shared_bytes, stream, attributes, 0};
  if (kernel->dependent) flexind_add_attribute(&config, FLEXIND_LAUNCH_DEPENDENT, 1, 0, 0);
  if (kernel->cooperative) flexind_add_attribute(&config, FLEXIND_LAUNCH_COOPERATIVE, 1, 0, 0);
  if (kernel->cluster > 1) flexind_add_attribute(&config, FLEXIND_LAUNCH_CLUSTER, kernel->cluster, 1, 1);
  FLEXIND_DRIVER(cuLaunchKernelEx, &config, kernel->functions[device], frame.values, NULL);
  return 0;
}

static const char* flexind_error(void) { return flexind_message; }

#endif
