/* As much of the CUDA driver as Triton needs to load and launch a kernel. It runs nothing, and reports each launch. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };
/* Handles need all 64 bits, so that one cut to 32 is noticed. */
static const uint64_t CONTEXT = 0x7c00000001, FIRST_FUNCTION = 0x7f00000000;
static __thread uint64_t current;

int (*on_launch)(const void *config, uint64_t function, void **parameters);
size_t (*parameter_size)(uint64_t function, size_t index); /* 0 past the last */

int cuLaunchKernelEx(const void *config, uint64_t function, void **parameters, void **extra) {
  if (!current) return INVALID_CONTEXT;
  if (function < FIRST_FUNCTION) return INVALID_HANDLE;
  if (!parameters || extra) return INVALID_VALUE;
  return on_launch ? on_launch(config, function, parameters) : 0;
}

int cuFuncGetParamInfo(uint64_t function, size_t index, size_t *offset, size_t *size) {
  if (function < FIRST_FUNCTION) return INVALID_HANDLE;
  *offset = 0;
  return (*size = parameter_size(function, index)) ? 0 : INVALID_VALUE;
}

int cuTensorMapReplaceAddress(uint64_t *map, uint64_t base) {
  if (!current) return INVALID_CONTEXT;
  if ((uint64_t)map % 64 || base % 16 || !base) return INVALID_VALUE;
  return map[0] = base, 0;
}

int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, void *base, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  map[0] = (uint64_t)base;
  map[1] = type | swizzle << 8 | fill << 16;
  for (uint32_t axis = 0; axis < rank; axis++) map[2 + axis] = shape[axis] << 16 | box[axis];
  for (uint32_t axis = 0; axis + 1 < rank; axis++) map[8 + axis] = strides[axis];
  map[15] = rank;
  return 0;
}

int cuModuleGetFunction(uint64_t *function, void *module, const char *name) {
  static uint64_t loaded;
  *function = FIRST_FUNCTION + loaded++;
  return 0;
}

int cuPointerGetAttribute(uint64_t *device_address, int attribute, uint64_t address) {
  *device_address = address;
  return 0;
}

int cuCtxGetCurrent(uint64_t *context) { return *context = current, 0; }
int cuCtxSetCurrent(uint64_t context) { return context == CONTEXT ? (current = context, 0) : INVALID_CONTEXT; }
int cuDevicePrimaryCtxRetain(uint64_t *context, int device) { return *context = CONTEXT, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "the mock refuses", 0; }
int cuModuleLoadData(uint64_t *module, const void *image) { return *module = 1, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 232448, 0; }
/* Attribute 0 is the most threads of a block. */
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = attribute ? 0 : 1024, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing)
