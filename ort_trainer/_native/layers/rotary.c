/* Rotary embeddings and their gradient: x * cos + partners(x) * sin, where the table of sines carries the signs.
 *
 * The tables may have fewer features than x, whose others stay as they are. A feature's partner is its neighbour, or
 * else the one in the other half of those that turn. */
#include "kernel.h"

enum { AXES = 3 }; /* before the features */

typedef struct {
  const float *data;
  int64_t strides[AXES];
} Table;

typedef struct {
  const float *x;
  float *y;
  Table cos, sin;
  int64_t dims[AXES], width, turned;
  int is_interleaved;
} Rotary;

INLINE int64_t dim_of(const Tensor *tensor, int axis) {
  const int64_t at = axis + (int64_t)tensor->rank - 1 - AXES;
  return at < 0 ? 1 : tensor->dims[at];
}

static int read_table(const Tensor *tensor, const Rotary *job, Table *table) {
  int64_t stride = job->turned;
  table->data = tensor->data;
  for (int axis = AXES - 1; axis >= 0; axis--) {
    const int64_t dim = dim_of(tensor, axis);
    if (dim != 1 && dim != job->dims[axis]) return 0;
    table->strides[axis] = dim == 1 ? 0 : stride;
    stride *= dim;
  }
  return dim_of(tensor, AXES) == job->turned;
}

INLINE void turn_row(const Rotary *job, const float *x, const float *cos, const float *sin, float *y) {
  const int64_t half = job->turned / 2;
  if (job->is_interleaved) SIMD for (int64_t pair = 0; pair < half; pair++) {
    const int64_t even = 2 * pair, odd = even + 1;
    y[even] = x[even] * cos[even] + x[odd] * sin[even];
    y[odd] = x[odd] * cos[odd] + x[even] * sin[odd];
  }
  else SIMD for (int64_t i = 0; i < half; i++) {
    y[i] = x[i] * cos[i] + x[half + i] * sin[i];
    y[half + i] = x[half + i] * cos[half + i] + x[i] * sin[half + i];
  }
  SIMD for (int64_t i = job->turned; i < job->width; i++) y[i] = x[i];
}

/* Takes a range of the first two axes together. */
VECTORIZED static void turn_rows(void *opaque, int64_t begin, int64_t end) {
  const Rotary job = *(Rotary *)opaque;
  for (int64_t outer = begin; outer < end; outer++) {
    const int64_t first = outer / job.dims[1], second = outer % job.dims[1];
    const float *cos = job.cos.data + first * job.cos.strides[0] + second * job.cos.strides[1];
    const float *sin = job.sin.data + first * job.sin.strides[0] + second * job.sin.strides[1];
    for (int64_t row = outer * job.dims[2]; row < (outer + 1) * job.dims[2]; row++, cos += job.cos.strides[2], sin += job.sin.strides[2])
      turn_row(&job, job.x + row * job.width, cos, sin, job.y + row * job.width);
  }
}

const char *rotary_kernel(Call *call, const RotaryArgs *args) {
  const Tensor *x = args->x;
  if (!x->rank || x->rank > AXES + 1 || args->cos->rank > x->rank || args->sin->rank > x->rank) return BAD_SHAPES;
  Rotary job = {x->data, .dims = {dim_of(x, 0), dim_of(x, 1), dim_of(x, 2)}, .width = dim_of(x, AXES),
                .turned = dim_of(args->cos, AXES), .is_interleaved = args->is_interleaved != 0};
  if (job.turned % 2 || job.turned > job.width || !read_table(args->cos, &job, &job.cos) || !read_table(args->sin, &job, &job.sin))
    return BAD_SHAPES;
  if (!(job.y = output_like(call, ROTARY_Y, x))) return NO_MEMORY;
  if (x->size) for_ranges(call, job.dims[0] * job.dims[1], rows_per_task(job.dims[2] * job.width), turn_rows, &job);
  return NULL;
}
