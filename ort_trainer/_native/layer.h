/* The sizes of a convolution layer. */
#ifndef ORT_TRAINER_LAYER_H
#define ORT_TRAINER_LAYER_H

#include "patches.h"

enum { BLOCK_DEPTH = 576, BLOCK_WIDTH = 64, DEPTHWISE_GROUPS = 32 };

typedef struct {
  Window window;
  Images x, y;
  int64_t groups, inputs, outputs, elements; /* channels are counted within one group */
} Layer;

/* Reads the layer from the dimensions of its input, and from its number of outputs. */
INLINE const char *read_layer(const LayerArgs *args, const int64_t *dims, size_t rank, int64_t outputs, Layer *layer) {
  if (args->groups < 1 || !is_valid_window(&args->window)) return BAD_ATTRIBUTES;
  layer->groups = args->groups;
  layer->window = args->window;
  if (!read_images(dims, rank, &layer->x) || layer->x.channels % layer->groups || outputs % layer->groups) return BAD_SHAPES;
  layer->inputs = layer->x.channels / layer->groups;
  layer->outputs = outputs / layer->groups;
  layer->y = (Images){layer->x.batch, outputs, .plane = 1};
  layer->elements = 1;
  for (int axis = 0; axis < SPATIAL; axis++) {
    layer->y.plane *= layer->y.sizes[axis] = count_windows(&layer->window, axis, layer->x.sizes[axis]);
    layer->elements *= layer->window.kernel[axis];
    if (axis + rank < 2 + SPATIAL && (layer->y.sizes[axis] != 1 || layer->window.kernel[axis] != 1)) return BAD_ATTRIBUTES;
  }
  return layer->inputs && layer->outputs ? NULL : BAD_SHAPES;
}

/* For the gradients. Theirs may have more or fewer positions than windows fit, as pooling with ceil_mode has. */
INLINE int read_result(const Tensor *grad, size_t rank, Layer *layer) {
  const int64_t channels = layer->y.channels;
  return grad->rank == rank && read_images(grad->dims, rank, &layer->y) && layer->y.batch == layer->x.batch &&
         layer->y.channels == channels;
}

INLINE Tensor shape_of(int64_t first, int64_t second, const int64_t *sizes, size_t rank) {
  Tensor shape = {.rank = rank, .dims = {first, second}};
  for (size_t axis = 2; axis < rank; axis++) shape.dims[axis] = sizes[axis + SPATIAL - rank];
  return shape;
}
INLINE Tensor weight_shape(const Layer *layer, size_t rank) {
  return shape_of(layer->y.channels, layer->inputs, layer->window.kernel, rank);
}
INLINE int has_shape(const Tensor *tensor, Tensor shape) {
  return tensor->rank == shape.rank && !memcmp(tensor->dims, shape.dims, shape.rank * sizeof *shape.dims);
}

INLINE int64_t useful_threads(const Call *call, const Layer *layer) {
  const Images *y = &layer->y;
  return least(call->threads, 1 + y->batch * y->channels * y->plane * layer->inputs * layer->elements / THREAD_WORK);
}

/* Of sums by position or tap, for a block of channels. */
INLINE int64_t sums_stride(int64_t channels) { return skewed(least(channels, BLOCK_WIDTH)); }

/* With one channel a group, vectors lie along the staged plane instead. They also cover its elements between the
 * positions, which is worth it only for small strides. */
INLINE int is_depthwise(const Patches *patches, int64_t reads, int64_t writes) {
  const Axis *axes = patches->axes;
  return reads == 1 && writes == 1 && axes[1].step * axes[2].step * axes[3].step <= 8;
}

#endif
