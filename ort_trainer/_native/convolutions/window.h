/* The geometry of a convolution or pooling, always in three spatial axes: missing ones come first and have size 1.
 * Tensors have their channels last. */
#ifndef ORT_TRAINER_WINDOW_H
#define ORT_TRAINER_WINDOW_H

#include "kernel.h"

typedef struct {
  int64_t batch, channels, sizes[SPATIAL], plane;
} Images;

/* Sizes beyond 2^20 are refused too, so that their products cannot overflow. */
INLINE int all_at_least(int64_t lowest, const int64_t *sizes) {
  for (int axis = 0; axis < SPATIAL; axis++)
    if (sizes[axis] < lowest || sizes[axis] > 1 << 20) return 0;
  return 1;
}

INLINE int is_valid_window(const Window *window) {
  return all_at_least(1, window->kernel) && all_at_least(1, window->strides) && all_at_least(1, window->dilations) &&
         all_at_least(0, window->pads_before) && all_at_least(0, window->pads_after);
}

INLINE int read_images(const int64_t *dims, size_t rank, Images *images) {
  if (rank < 3 || rank > 2 + SPATIAL) return 0;
  *images = (Images){dims[0], dims[rank - 1], {1, 1, 1}, 1};
  for (size_t axis = 1; axis + 1 < rank; axis++) images->plane *= images->sizes[axis + 1 + SPATIAL - rank] = dims[axis];
  for (size_t axis = 0; axis < rank; axis++)
    if (dims[axis] < 0) return 0;
  return 1;
}

/* From a tensor that lists the batch, the channels and then the sizes. */
INLINE int read_listed_images(const Tensor *list, Images *images) {
  const size_t rank = (size_t)list->size;
  const int64_t *listed = list->data;
  int64_t dims[2 + SPATIAL];
  if (rank < 3 || rank > 2 + SPATIAL) return 0;
  for (size_t axis = 0; axis < rank; axis++) dims[axis] = listed[!axis ? 0 : axis + 1 < rank ? axis + 1 : 1];
  return read_images(dims, rank, images);
}

INLINE int64_t size_of(const Images *images) { return images->batch * images->plane * images->channels; }

INLINE float *new_images(Call *call, size_t index, const Images *images, size_t rank) {
  int64_t dims[2 + SPATIAL] = {images->batch};
  for (size_t axis = 1; axis + 1 < rank; axis++) dims[axis] = images->sizes[axis + 1 + SPATIAL - rank];
  dims[rank - 1] = images->channels;
  return new_output(call, index, dims, rank);
}

/* The window does nothing along the axes that a tensor of this rank lacks. */
INLINE int suits_rank(const Window *window, size_t rank) {
  for (size_t axis = 0; axis + rank < 2 + SPATIAL; axis++)
    if (window->kernel[axis] != 1 || window->pads_before[axis] || window->pads_after[axis]) return 0;
  return 1;
}

/* The steps i < count for which 0 <= first + i * step < size. */
typedef struct {
  int64_t begin, end;
} Span;

INLINE Span steps_inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  const int64_t begin = first < 0 ? least(count, count_ranges(-first, step)) : 0;
  const int64_t end = first + (count - 1) * step < size ? count : first < size ? count_ranges(size - first, step) : 0;
  return (Span){begin, greatest(begin, end)};
}

/* How many windows fit along an axis of this size. */
INLINE int64_t count_windows(const Window *window, int axis, int64_t size) {
  const int64_t padded = size + window->pads_before[axis] + window->pads_after[axis];
  const int64_t room = padded - (window->kernel[axis] - 1) * window->dilations[axis];
  return room < 1 ? 0 : (room - 1) / window->strides[axis] + 1;
}

#endif
