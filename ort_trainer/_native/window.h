/* The geometry of a convolution or pooling, always in three spatial axes: missing ones come first and have size 1. */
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
  *images = (Images){dims[0], dims[1], {1, 1, 1}, 1};
  for (size_t axis = 2; axis < rank; axis++) images->plane *= images->sizes[axis + SPATIAL - rank] = dims[axis];
  for (size_t axis = 0; axis < rank; axis++)
    if (dims[axis] < 0) return 0;
  return 1;
}

/* How many windows fit along an axis of this size. */
INLINE int64_t count_windows(const Window *window, int axis, int64_t size) {
  const int64_t padded = size + window->pads_before[axis] + window->pads_after[axis];
  const int64_t room = padded - (window->kernel[axis] - 1) * window->dilations[axis];
  return room < 1 ? 0 : (room - 1) / window->strides[axis] + 1;
}

#endif
