/* Winograd's algorithm for 3 x 3 kernels, which takes 36 products for a tile of 4 x 4 results instead of 144.
 *
 * Tiles of inputs and the weights are transformed to a square of points, each point has a matrix product over the
 * channels, and the sums are transformed back. With tiles of 2 x 2, a result depends on its own patch alone. With 4 x 4,
 * it gets rounding errors from the whole tile, so a patch of zeros need not give the exact zero at which a ReLU is shut.
 *
 * For bfloat16, the inputs, weights and results are rounded, and all between them is float32. */
#ifndef ORT_TRAINER_WINOGRAD_H
#define ORT_TRAINER_WINOGRAD_H

#include "convolutions/patches.h"

enum { POINTS = 6 }; /* along one axis, at most */
enum { FROM_INPUTS, FROM_OUTPUTS, TO_OUTPUTS, TO_WEIGHTS, ONTO_WEIGHTS }; /* the transforms; the last one adds */
enum { RUN = 8 }; /* so many tiles are copied at once */
enum { BLOCK_READS = 128, TILE_WIDTH = 4 * PANEL };

/* Squares of pixels, points or taps, by the strides between two squares, their rows and columns, and panels of channels. */
typedef struct {
  float *data;
  int64_t next, row, column, panel;
} Squares;

INLINE float *place_of(Squares squares, int64_t index, int64_t channel) {
  return squares.data + index * squares.next + (uint64_t)channel / PANEL * squares.panel + (uint64_t)channel % PANEL;
}

typedef struct {
  int side, points; /* along one axis, and in all */
  int64_t down, across, count;
} Tiling;

INLINE Tiling tiling_of(const Pass *pass, int side) {
  Tiling tiling = {side, (side + 2) * (side + 2), count_ranges(pass->to.sizes[1], side), count_ranges(pass->to.sizes[2], side)};
  tiling.count = pass->to.batch * tiling.down * tiling.across;
  return tiling;
}

/* A matrix for each point, with a row for each tile. */
INLINE int64_t matrices_size(Tiling tiling, int64_t rows, int64_t width) { return tiling.points * skewed(rows * skewed(width)); }
INLINE Squares matrices_at(float *data, Tiling tiling, int64_t rows, int64_t width) {
  const int64_t size = skewed(rows * skewed(width));
  return (Squares){data, skewed(width), (tiling.side + 2) * size, size, PANEL};
}
INLINE Matrix matrix_of(Squares squares, int point) { return (Matrix){squares.data + point * squares.column, squares.next}; }

/* The same as the right factors of products. */
INLINE int64_t point_panels_size(int64_t depth, int64_t width) { return skewed(panels_size(depth, width)); }
INLINE Squares point_panels_at(float *data, Tiling tiling, int64_t depth, int64_t width) {
  const int64_t size = point_panels_size(depth, width);
  return (Squares){data, PANEL, (tiling.side + 2) * size, size, panels_at(data, depth).stride};
}
INLINE Panels panels_of(Squares squares, int point) { return (Panels){squares.data + point * squares.column, squares.panel}; }

/* A task's copy of the pixels of a run. Channels that fill up a vector stay zero. */
INLINE int64_t pixels_size(int64_t width) { return POINTS * (4 * RUN + 2) * pixel_stride(width); }
INLINE Squares take_pixels(float **scratch, const Pass *pass, Tiling tiling, int64_t width) {
  const int64_t stride = pixel_stride(width);
  float *data = take(scratch, pixels_size(width));
  if (pass->reads % PANEL || pass->writes % PANEL) memset(data, 0, (size_t)pixels_size(width) * sizeof(float));
  return (Squares){data, tiling.side * stride, (tiling.side * RUN + 2) * stride, stride, PANEL};
}

void transform(int kind, int side, Squares to, Squares from, int64_t count, int64_t width);

/* Gives one row of the points, from panels to panels. */
void transform_weights(int side, int row, Squares to, Squares from, int64_t depth, int64_t width);

/* Transforms tiles of the source, which for FROM_OUTPUTS do not overlap. */
void read_tiles(const Pass *, Tiling, int kind, Range tiles, Range channels, Squares pixels, Squares to);
void write_tiles(const Pass *, Tiling, int64_t slot, Range tiles, Range channels, Squares pixels, Squares from);

#endif
