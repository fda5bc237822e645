/* Where a recurrent layer's weights lie in cuDNN's one buffer: all matrices, then all biases. Callers copy them there. */
#include "descriptors.h"

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t input_mode, cudnnDataType_t type, cudnnDataType_t precision,
                                       cudnnMathType_t math, int32_t inputs, int32_t hidden, int32_t projection,
                                       int32_t layers, cudnnDropoutDescriptor_t dropout, uint32_t flags) {
    static const int gates[] = {[CUDNN_RNN_RELU] = 1, [CUDNN_RNN_TANH] = 1, [CUDNN_LSTM] = 4, [CUDNN_GRU] = 3};
    *rnn = (struct cudnnRNNStruct){gates[cell], 1 + (direction == CUDNN_BIDIRECTIONAL), inputs, hidden, layers};
    return CUDNN_STATUS_SUCCESS;
}

/* Each direction of each layer has a matrix for each gate on its input, then one for each gate on its state. */
static int matrix_count(cudnnRNNDescriptor_t rnn) { return rnn->layers * rnn->directions * 2 * rnn->gates; }

static int columns(cudnnRNNDescriptor_t rnn, int matrix) {
    if (matrix / rnn->gates % 2) return rnn->hidden;
    return matrix < rnn->directions * 2 * rnn->gates ? rnn->inputs : rnn->hidden * rnn->directions;
}

static size_t matrix_start(cudnnRNNDescriptor_t rnn, int matrix) {
    size_t start = 0;
    for (int earlier = 0; earlier < matrix; earlier++) start += (size_t)rnn->hidden * columns(rnn, earlier);
    return start;
}

static size_t bias_start(cudnnRNNDescriptor_t rnn, int matrix) {
    return matrix_start(rnn, matrix_count(rnn)) + (size_t)matrix * rnn->hidden;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, size_t *size) {
    *size = sizeof(float) * bias_start(rnn, matrix_count(rnn));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer, size_t size,
                                      const void *weights, int32_t index, cudnnTensorDescriptor_t matrix_shape,
                                      void **matrix_address, cudnnTensorDescriptor_t bias_shape, void **bias_address) {
    int matrix = layer * 2 * rnn->gates + index;
    if (matrix_shape) *matrix_shape = (struct cudnnTensorStruct){.rank = 3, {1, rnn->hidden, columns(rnn, matrix)}};
    if (matrix_address) *matrix_address = (float *)weights + matrix_start(rnn, matrix);
    if (bias_shape) *bias_shape = (struct cudnnTensorStruct){.rank = 3, {1, rnn->hidden, 1}};
    if (bias_address) *bias_address = (float *)weights + bias_start(rnn, matrix);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t input, size_t *workspace, size_t *reserve) {
    *workspace = 256;
    if (reserve) *reserve = 256;
    return CUDNN_STATUS_SUCCESS;
}
