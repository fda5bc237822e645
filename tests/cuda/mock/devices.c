/* Two GPUs with the limits of an A100, and which of them is current. */
#include <cuda_runtime_api.h>

static const struct cudaDeviceProp properties = {
    .name = "Mock A100",
    .major = 8,
    .totalGlobalMem = 80ULL << 30,
    .l2CacheSize = 40 << 20,
    .unifiedAddressing = 1,
    .warpSize = 32,
    .multiProcessorCount = 108,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 166912,
    .sharedMemPerMultiprocessor = 167936,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
};

static __thread int current;

static cudaError_t answer(int *result, int value) {
    *result = value;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 2); }

cudaError_t cudaGetDevice(int *device) { return answer(device, current); }

cudaError_t cudaSetDevice(int device) { return answer(&current, device); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *result, int device) {
    *result = properties;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, properties.major);
    case cudaDevAttrWarpSize: return answer(value, properties.warpSize);
    case cudaDevAttrMultiProcessorCount: return answer(value, properties.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, properties.maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, properties.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxGridDimX: return answer(value, properties.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, properties.sharedMemPerBlock);
    default: return answer(value, 0);
    }
}
