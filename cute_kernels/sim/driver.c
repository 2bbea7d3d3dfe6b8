/* The CUDA entry points that an exported DSL object calls. Launches and tensor maps go to driver.py. */
#include <stdint.h>
#include <string.h>

enum { SUCCESS = 0, MAX_SHARED_PER_SM = 81, MAX_SHARED_PER_BLOCK = 97 };

int (*on_launch)(const void *config, const char *kernel, void **arguments);
int (*on_encode)(void *map, int type, uint32_t rank, void *address, const uint64_t *shape,
                 const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                 int swizzle, int promotion, int fill);

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **arguments) {
  return on_launch(config, kernel, arguments);
}

int _cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address, const uint64_t *shape,
                            const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                            int interleave, int swizzle, int promotion, int fill) {
  return on_encode(map, type, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill);
}

int cuda_dialect_init_library_once(void **library, int (*init)(void **), int (*load)(void **, int)) {
  return *library ? SUCCESS : init(library) || load(library, 0);
}

int _cudaLibraryLoadData(void **library, void *binary) {
  *library = binary;
  return SUCCESS;
}

/* The handle of a kernel is its name. */
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) {
  *kernel = strdup(name);
  return SUCCESS;
}

int _cudaGetDevice(int *device) {
  *device = 0;
  return SUCCESS;
}

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == MAX_SHARED_PER_BLOCK ? 227 * 1024 : attribute == MAX_SHARED_PER_SM ? 228 * 1024 : 1;
  return SUCCESS;
}

int _cuKernelGetAttribute(int *value, int attribute, void *kernel, int device) {
  *value = 0;
  return SUCCESS;
}

/* There is one device, and driver.py checks a launch's resources itself. */
int _cudaSetDevice(int device) { return SUCCESS; }
int _cudaFuncSetAttribute(void *kernel, int attribute, int value) { return SUCCESS; }
int _cudaKernelSetAttributeForDevice(void *kernel, int attribute, int value, int device) { return SUCCESS; }
void cuda_dialect_unload_library_once(void **library) {}

/* Only the two hooks fail, and driver.py raises their error once the launcher has returned. */
void cuda_dialect_assert_success(int status) {}
void CuteDSLRT_TVMFFISetRaisedCudaError(int status) {}
