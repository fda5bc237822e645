/* The geometry of a convolution or pooling, always in three spatial axes: missing ones come first and have size 1. */
#ifndef ORT_TRAINER_WINDOW_H
#define ORT_TRAINER_WINDOW_H

#include "kernel.h"

enum { SPATIAL = 3, WINDOW_SETTINGS = 5 * SPATIAL };

typedef struct {
  int64_t kernel[SPATIAL], strides[SPATIAL], dilations[SPATIAL], before[SPATIAL], after[SPATIAL];
} Window;

typedef struct {
  int64_t batch, channels, sizes[SPATIAL], plane;
} Images;

INLINE int read_window(const int64_t *settings, Window *window) {
  memcpy(window, settings, sizeof *window);
  for (int index = 0; index < WINDOW_SETTINGS; index++)
    if (settings[index] < (index < 3 * SPATIAL) || settings[index] > 1 << 20) return 0;
  return 1;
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
  const int64_t room = size + window->before[axis] + window->after[axis] - (window->kernel[axis] - 1) * window->dilations[axis];
  return room < 1 ? 0 : (room - 1) / window->strides[axis] + 1;
}

#endif
