/* Stands in for NVIDIA's libraries, so that TensorFlow takes its GPU code path.
 *
 * Memory and copies are real, and are counted. Kernels do nothing. Every function
 * that is neither here nor in mock_cudnn.c is a stub that reports success.
 * mock_cuda.py sets the variables.
 */
#include <driver_types.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mock_cuda.h"

enum { MAX_GPUS = 8, PAGE = 4096, GRANULE = 2 << 20 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, DRIVER_MISMATCH = 803 };
enum { CONTEXT_OF = 1, DEVICE_OF = 9 }; /* Attributes of a pointer. */

static Counts *counts; /* By card, in a file that is named after the process. */
static int cards[MAX_GPUS], visible; /* The card behind each of TensorFlow's numbers. */
static _Thread_local intptr_t context; /* The current device's number, plus one. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define DEVICE (context ? context - 1 : 0)

Counts *current_counts(void) { return &counts[cards[DEVICE]]; }
#define CURRENT (*current_counts())

static int64_t setting(const char *name) { return atoll(getenv(name)); }
static int64_t capacity(void) { return setting("MOCK_CUDA_MEGABYTES") << 20; }

__attribute__((constructor)) static void start(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", getenv("MOCK_CUDA_COUNTS"), getpid());
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, MAX_GPUS * sizeof *counts)) abort();
  counts = mmap(0, MAX_GPUS * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

/* Devices. */

int cuInit(unsigned flags) {
  if (setting("MOCK_CUDA_INIT")) return setting("MOCK_CUDA_INIT");
  char *listed = getenv("CUDA_VISIBLE_DEVICES"), *end;
  int found = 0;
  for (; found < setting("MOCK_CUDA_GPUS"); found++) {
    cards[found] = listed ? strtol(listed, &end, 10) : found;
    if (!listed) continue;
    if (end == listed || cards[found] < 0 || cards[found] >= setting("MOCK_CUDA_GPUS")) break;
    listed = end + (*end == ',');
  }
  return (visible = found) ? 0 : NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
  *name = code == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
          : code == DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                                    : "CUDA_ERROR_UNKNOWN";
  return 0;
}
int cuGetErrorString(int code, const char **text) { return *text = "says the mock", 0; }
const char *cudaGetErrorString(int code) { return "says the mock runtime"; }
const char *cudaGetErrorName(int code) { return "cudaErrorUnknown"; }

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return *version = 12050, 0; }
int cuDeviceGetCount(int *count) { return *count = visible, 0; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "Mock GPU"), 0;
}
int cuDeviceGetPCIBusId(char *id, int size, int device) {
  return snprintf(id, size, "ffff:ff:%02x.0", cards[device]), 0;
}
int cuDeviceComputeCapability(int *major, int *minor, int device) {
  return *major = 7, *minor = 0, 0;
}
int cuDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor   ? setting("MOCK_CUDA_MAJOR")
           : attribute == cudaDevAttrComputeCapabilityMinor ? 0
           : attribute == cudaDevAttrWarpSize               ? 32
           : attribute == cudaDevAttrMultiProcessorCount    ? 80
                                                            : 1024;
  return 0;
}
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *found, int device) {
  *found = (struct cudaDeviceProp){
      .name = "Mock GPU", .major = 7, .totalGlobalMem = capacity(), .warpSize = 32,
      .multiProcessorCount = 80, .maxThreadsPerBlock = 1024, .sharedMemPerBlock = 49152,
      .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}, .clockRate = 1000000};
  return 0;
}

/* Contexts, streams and events. Work is done by the time that its call returns. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *flags = *active = 0;
}
int cuDevicePrimaryCtxRetain(intptr_t *made, int device) {
  if (setting("MOCK_CUDA_CONTEXT")) return setting("MOCK_CUDA_CONTEXT");
  return counts[cards[device]].contexts++, *made = device + 1, 0;
}
int cuCtxSetCurrent(intptr_t chosen) { return context = chosen, 0; }
int cuCtxGetCurrent(intptr_t *found) { return *found = context, 0; }
int cuCtxGetDevice(int *device) { return *device = DEVICE, 0; }
int cudaGetDevice(int *device) { return cuCtxGetDevice(device); }
int cudaSetDevice(int device) { return cuCtxSetCurrent(device + 1); }

typedef struct { _Atomic int has_run_a_kernel; } Handle;
static int make(Handle **made) { return *made = calloc(1, sizeof(Handle)), 0; }
int cuStreamCreate(Handle **made) { return make(made); }
int cuStreamCreateWithPriority(Handle **made) { return make(made); }
int cuEventCreate(void **made) { return *made = &lock, 0; }
int cuEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }
int cublasCreate_v2(Handle **made) { return make(made); }
int cublasLtCreate(Handle **made) { return make(made); }
int cuModuleLoadFatBinary(Handle **made) { return make(made); }
int cuModuleLoadData(Handle **made) { return make(made); }
int cuModuleLoadDataEx(Handle **made) { return make(made); }
int cuModuleGetFunction(Handle **made) { return make(made); }
int cuLaunchHostFunc(Handle *stream, void (*call)(void *), void *data) {
  return call(data), 0;
}

/* Memory. TensorFlow creates a block, reserves addresses and maps the one to the other.
 * Pages that nobody touches cost nothing. */

typedef struct Block {
  size_t size;
  int device;
  char *start; /* Null while it is not mapped. */
  struct Block *next;
} Block;
static Block *blocks;

static Block *block_at(char *address) {
  pthread_mutex_lock(&lock);
  Block *block = blocks;
  while (block && !(block->start && (size_t)(address - block->start) < block->size))
    block = block->next;
  pthread_mutex_unlock(&lock);
  return block;
}
int cuDeviceTotalMem_v2(size_t *total, int device) { return *total = capacity(), 0; }
int cuMemGetInfo_v2(size_t *unused, size_t *total) {
  return *unused = capacity() - CURRENT.allocated, *total = capacity(), 0;
}
int cuMemGetAllocationGranularity(size_t *size) { return *size = GRANULE, 0; }
int cuMemCreate(Block **made, size_t size) {
  pthread_mutex_lock(&lock);
  int fits = CURRENT.allocated + size <= capacity();
  if (fits) {
    *made = malloc(sizeof(Block));
    **made = (Block){.size = size, .device = DEVICE, .next = blocks};
    blocks = *made;
    CURRENT.allocated += size;
  }
  pthread_mutex_unlock(&lock);
  return fits ? 0 : OUT_OF_MEMORY;
}
int cuMemRelease(Block *block) {
  return counts[cards[block->device]].allocated -= block->size, 0;
}
int cuMemAddressReserve(char **start, size_t size) {
  *start = mmap(0, size, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *start == MAP_FAILED ? OUT_OF_MEMORY : 0;
}
int cuMemAddressFree(char *start, size_t size) { return munmap(start, size); }
int cuMemMap(char *start, size_t size, size_t offset, Block *block) {
  return block->start = start, 0;
}
int cuMemUnmap(char *start) { return block_at(start)->start = 0, 0; }
int cuPointerGetAttribute(void *value, int attribute, char *address) {
  Block *block = block_at(address);
  if (!block) return INVALID_VALUE;
  if (attribute == CONTEXT_OF) *(intptr_t *)value = block->device + 1;
  if (attribute == DEVICE_OF) *(int *)value = block->device;
  return 0;
}
int cuMemHostAlloc(void **block, size_t size) { return posix_memalign(block, PAGE, size); }
int cuMemFreeHost(void *block) { return free(block), 0; }

static int copy(void *to, void *from, size_t size) { return memmove(to, from, size), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) {
  return CURRENT.uploads++, CURRENT.uploaded += size, copy(to, from, size);
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) {
  copy(to, from, size);
  /* A predicate that no kernel wrote must still be 0 or 1, or TensorFlow aborts. */
  if (size == 1) *(char *)to = !!*(char *)to;
  return CURRENT.downloads++, CURRENT.downloaded += size, 0;
}
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size) { return copy(to, from, size); }
int cuMemcpyPeerAsync(void *to, void *its, void *from, void *theirs, size_t size) {
  return CURRENT.peer_copies++, copy(to, from, size);
}
int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
  return kind == cudaMemcpyHostToDevice   ? cuMemcpyHtoDAsync_v2(to, from, size)
         : kind == cudaMemcpyDeviceToHost ? cuMemcpyDtoHAsync_v2(to, from, size)
                                          : copy(to, from, size);
}

/* Kernels. */

static int launch(Handle *stream) {
  if (stream && !stream->has_run_a_kernel++) CURRENT.streams++;
  return CURRENT.kernels++, 0;
}
int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz,
                   int shared, Handle *stream) {
  return launch(stream);
}
int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                     Handle *stream) {
  return launch(stream);
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, Handle **stream) {
  return *stream = 0, 0;
}
int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 70};
  return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  return *blocks = 2, 0;
}

/* Products of matrices. TensorFlow picks one of these by the shapes and the dtype. */

static int multiply(void) { return CURRENT.products++, 0; }
int cublasSgemm_v2(void) { return multiply(); }
int cublasSgemv_v2(void) { return multiply(); }
int cublasGemmEx(void) { return multiply(); }
int cublasSgemmStridedBatched(void) { return multiply(); }
int cublasGemmStridedBatchedEx(void) { return multiply(); }
int cublasLtMatmul(void) { return multiply(); }
