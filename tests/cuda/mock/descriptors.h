/* What the mock keeps behind cuDNN's opaque descriptors. The stubs that create them allocate 128 bytes. */
#pragma once
#include <cudnn.h>

struct cudnnTensorStruct {
    cudnnDataType_t type;
    int rank;
    int dims[CUDNN_DIM_MAX];
};

struct cudnnRNNStruct {
    int gates, directions, inputs, hidden, layers;
};
