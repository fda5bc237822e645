/* Kernels compute nothing. Each launch is recorded by name, and its shape is held to a GPU's limits. */
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#include "mock.h"

/* A hash table, from the address of a kernel's host function to its mangled name. */
#define SLOT_BITS 19
typedef struct {
    const void *function;
    const char *name;
} Kernel;
static Kernel kernels[1 << SLOT_BITS];

typedef struct {
    dim3 grid, block;
    size_t shared_memory;
    void *stream;
} Configuration;
static __thread Configuration pushed;
static __thread cudaError_t last_error;

static Kernel *slot_of(const void *function) {
    size_t index = (uintptr_t)function * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS);
    while (kernels[index].function && kernels[index].function != function) index = (index + 1) % (1 << SLOT_BITS);
    return &kernels[index];
}

/* The code that nvcc generates calls the functions with two underscores, which no public header declares. */

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **binary, const char *function, char *device_function, const char *name) {
    *slot_of(function) = (Kernel){function, name};
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void *stream) {
    pushed = (Configuration){grid, block, shared_memory, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_memory, void **stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_memory = pushed.shared_memory;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_memory,
                               cudaStream_t stream) {
    const char *name = slot_of(function)->name ?: "an unregistered kernel";
    mock_record("kernel", name);
    unsigned threads = block.x * block.y * block.z;
    bool is_empty = !grid.x || !grid.y || !grid.z || !threads;
    if (!is_empty && grid.y <= 65535 && grid.z <= 65535 && threads <= 1024) return cudaSuccess;
    mock_fault("invalid launch of %u x %u x %u blocks of %u threads: %s", grid.x, grid.y, grid.z, threads, name);
    return last_error = cudaErrorInvalidConfiguration;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_memory,
                             cudaStream_t stream) {
    return __cudaLaunchKernel(function, grid, block, arguments, shared_memory, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return __cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    default: return "an error of the mock";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){
        .ptxVersion = 80, .binaryVersion = 80, .maxThreadsPerBlock = 1024, .numRegs = 32};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function, int threads,
                                                          size_t shared_memory) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_memory, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_memory);
}
