/* The answers that callers need from cuDNN. What it computes are stubs, which are recorded. */
#include <cudnn.h>
#include <stdlib.h>

#include "descriptors.h"

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int *value) {
    *value = (int[]){[MAJOR_VERSION] = CUDNN_MAJOR, [MINOR_VERSION] = CUDNN_MINOR, [PATCH_LEVEL] = 0}[type];
    return CUDNN_STATUS_SUCCESS;
}

const char *cudnnGetErrorString(cudnnStatus_t status) { return "an error of the mock"; }

void cudnnGetLastErrorString(char *message, size_t size) { *message = '\0'; }

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    *stream = NULL;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor) {
    *descriptor = malloc(1);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

/* Every operation has one engine, which needs no workspace. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t requested, int64_t *count,
                                       void *values) {
    int64_t found = 0;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE) {
        found = 1;
    } else if (requested && type == CUDNN_TYPE_INT64) {
        *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
        found = 1;
    } else if (requested && type == CUDNN_TYPE_INT32) {
        *(int32_t *)values = 0;
        found = 1;
    }
    if (count) *count = found;
    return CUDNN_STATUS_SUCCESS;
}

/* Refuses an empty tensor, as cuDNN does. */
cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type, int rank,
                                         const int dims[], const int strides[]) {
    if (rank > CUDNN_DIM_MAX) return CUDNN_STATUS_NOT_SUPPORTED;
    *tensor = (struct cudnnTensorStruct){type, rank};
    for (int axis = 0; axis < rank; axis++) {
        if (dims[axis] <= 0) return CUDNN_STATUS_BAD_PARAM;
        tensor->dims[axis] = dims[axis];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int requested, cudnnDataType_t *type,
                                         int *rank, int dims[], int strides[]) {
    *type = tensor->type;
    *rank = tensor->rank;
    int stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (axis < requested) {
            dims[axis] = tensor->dims[axis];
            strides[axis] = stride;
        }
        stride *= tensor->dims[axis];
    }
    return CUDNN_STATUS_SUCCESS;
}
