/* As much of the CUDA driver as Triton needs to load and launch a kernel. It runs nothing, and reports each launch. */
#include <stdint.h>
#include <string.h>

void (*on_launch)(const void *config, uint64_t function, void **parameters);

int cuLaunchKernelEx(const void *config, uint64_t function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}

int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, void *base, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  map[0] = (uint64_t)base;
  map[1] = type | swizzle << 8 | fill << 16;
  for (uint32_t axis = 0; axis < rank; axis++) map[2 + axis] = shape[axis] << 16 | box[axis];
  for (uint32_t axis = 0; axis + 1 < rank; axis++) map[8 + axis] = strides[axis];
  return 0;
}

int cuModuleGetFunction(uint64_t *function, void *module, const char *name) {
  static uint64_t loaded;
  *function = ++loaded;
  return 0;
}

int cuPointerGetAttribute(uint64_t *device_address, int attribute, uint64_t address) {
  *device_address = address;
  return 0;
}

int cuCtxGetCurrent(uint64_t *context) { return *context = 1, 0; }
int cuModuleLoadData(uint64_t *module, const void *image) { return *module = 1, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 232448, 0; }
/* Attribute 0 is the most threads of a block. */
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = attribute ? 0 : 1024, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing)
