/* Shows the patches of a convolution to `multiply` as a matrix, without copying each of them.
 *
 * The positions of the result are cut into boxes. The inputs that one box sees are staged with their padding, and
 * element (position, tap) of the matrix is then at the sum of two offsets, whatever the strides and dilations. */
#ifndef ORT_TRAINER_PATCHES_H
#define ORT_TRAINER_PATCHES_H

#include "tiles.h"
#include "window.h"

enum { AXES = 1 + SPATIAL }; /* the batch, then space */

/* Tap u of position j reads source element first + j * step + u * gap, with kernel element first_tap + u * tap_step.
 * The result belongs at target element first_target + j * target_step. */
typedef struct {
  int64_t positions, step, first, taps, gap, first_tap, tap_step, first_target, target_step;
  int64_t source_size, source_stride, target_stride;
  int64_t box, staged_stride; /* set by plan_boxes */
} Axis;

typedef struct {
  Axis axes[AXES];
  int64_t source_plane, target_plane;
  int64_t taps, positions, box_positions, boxes, staged_plane; /* set by plan_boxes */
} Patches;

typedef struct {
  int64_t begin[AXES], count[AXES], positions;
  int64_t *sources, *targets; /* each position's offset in the staged inputs, and in the target's first channel */
} Box;

/* The convolution from `source` to `target`. */
Patches forward_patches(const Window *, const Images *source, const Images *target);

/* Its adjoint, from the gradient, for the target's elements whose indices leave these remainders by the strides. */
Patches adjoint_patches(const Window *, const Images *source, const Images *target, const int64_t *remainders);

/* Aims at `wanted` boxes at least, each small enough for the cache when it is staged with this many channels. */
void plan_boxes(Patches *, int64_t wanted, int64_t channels);

/* The offset of each tap of each channel in the staged inputs, and of each tap in the kernel. */
void list_taps(const Patches *, int64_t channels, int64_t *offsets);
void list_kernel_elements(const Patches *, const Window *, int64_t *elements);

/* Fills in a box, whose two tables have room for box_positions. */
void locate_box(const Patches *, int64_t index, Box *);
void stage(const Patches *, const Box *, const float *source, int64_t channels, float *staged);

/* Lines are short, so a call to memcpy would cost more than the copy. */
INLINE void copy_line(float *to, const float *from, int64_t count) {
  if (count < 8) {
    for (int i = 0; i < 8; i++)
      if (i < count) to[i] = from[i];
    return;
  }
  for (int64_t at = 0; at < count; at += 8) memcpy(to + least(at, count - 8), from + least(at, count - 8), 8 * sizeof(float));
}

INLINE void copy_spaced(float *to, int64_t to_step, const float *from, int64_t from_step, int64_t count) {
  if (to_step == 1 && from_step == 1) copy_line(to, from, count);
  else for (int64_t i = 0; i < count; i++) to[i * to_step] = from[i * from_step];
}

/* The scratch memory of a box's tables and its staged inputs. */
INLINE int64_t box_scratch(const Patches *patches, int64_t channels) {
  return 2 * round_up(2 * patches->box_positions, PANEL) + channels * patches->staged_plane;
}
INLINE Box take_box(float **scratch, const Patches *patches) {
  Box box = {.sources = take_offsets(scratch, patches->box_positions)};
  box.targets = take_offsets(scratch, patches->box_positions);
  return box;
}
/* How many of the box's positions, from `first` on, lie side by side in the target. */
INLINE int64_t run_length(const Box *box, int64_t first) {
  int64_t end = first + 1;
  while (end < box->positions && box->targets[end] == box->targets[end - 1] + 1) end++;
  return end - first;
}

#endif
