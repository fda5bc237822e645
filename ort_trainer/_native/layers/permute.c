/* Transposes any axes. The runtime's own is quick only where one axis moves, and runs on one thread. */
#include "products/tiles.h"

enum { SHORT = 8 };

typedef struct {
  int64_t size, from, to; /* the last two are strides */
} Axis;

/* A part is a piece of a plane, whose two axes are the last of `x` and the last of the result, if those differ. */
typedef struct {
  const float *x;
  float *y;
  int outer_count;
  Axis outer[MAX_RANK], rows, columns; /* the columns are adjacent in `x` */
  int64_t row_step, column_step;
} Permutation;

INLINE void copy_one_by_one(float *y, const float *x, Axis outer, Axis inner) {
  for (int64_t at = 0; at < outer.size; at++)
    for (int64_t i = 0; i < inner.size; i++) y[at * outer.to + i * inner.to] = x[at * outer.from + i * inner.from];
}

static void copy_plane(float *y, const float *x, Axis rows, Axis columns) {
  if (columns.to == 1 && columns.size >= SHORT)
    for (int64_t row = 0; row < rows.size; row++) memcpy(y + row * rows.to, x + row * rows.from, (size_t)columns.size * sizeof(float));
  else if (rows.size >= SHORT && columns.size >= SHORT)
    transpose((Matrix){y, columns.to}, (Matrix){(float *)x, rows.from}, rows.size, columns.size);
  else if (rows.size < columns.size)
    copy_one_by_one(y, x, rows, columns);
  else
    copy_one_by_one(y, x, columns, rows);
}

/* Narrows the axis to the piece that the low digit of `index` names, and takes that digit off. */
INLINE void cut(Axis *axis, int64_t step, int64_t *index, const float **x, float **y) {
  const int64_t pieces = count_ranges(axis->size, step), start = *index % pieces * step;
  *index /= pieces;
  *x += start * axis->from;
  *y += start * axis->to;
  axis->size = least(step, axis->size - start);
}

static void copy_parts(void *opaque, int64_t begin, int64_t end) {
  const Permutation *job = opaque;
  for (int64_t part = begin; part < end; part++) {
    const float *x = job->x;
    float *y = job->y;
    int64_t index = part;
    Axis rows = job->rows, columns = job->columns;
    if (job->row_step < rows.size) cut(&rows, job->row_step, &index, &x, &y);
    if (job->column_step < columns.size) cut(&columns, job->column_step, &index, &x, &y);
    for (int axis = job->outer_count; axis-- > 0; index /= job->outer[axis].size) {
      x += index % job->outer[axis].size * job->outer[axis].from;
      y += index % job->outer[axis].size * job->outer[axis].to;
    }
    copy_plane(y, x, rows, columns);
  }
}

/* Removes an outer axis and returns it: the one that is adjacent in `x`, or else the last. */
static Axis take_axis(Permutation *job, int is_adjacent) {
  if (!job->outer_count) return (Axis){1, 1, 1};
  int found = job->outer_count - 1;
  while (is_adjacent && job->outer[found].from != 1) found--;
  const Axis axis = job->outer[found];
  for (job->outer_count--; found < job->outer_count; found++) job->outer[found] = job->outer[found + 1];
  return axis;
}

const char *permute_kernel(Call *call, const PermuteArgs *args) {
  const Tensor *x = args->x;
  const int64_t *order = args->order->data, rank = (int64_t)x->rank;
  if (args->order->size != rank) return BAD_SHAPES;
  int64_t dims[MAX_RANK], strides[MAX_RANK], stride = 1;
  for (int64_t axis = rank; axis-- > 0; stride *= x->dims[axis]) strides[axis] = stride;
  for (int64_t axis = 0, seen = 0; axis < rank; seen |= 1 << order[axis++]) {
    if (order[axis] < 0 || order[axis] >= rank || seen >> order[axis] & 1) return BAD_ATTRIBUTES;
    dims[axis] = x->dims[order[axis]];
  }
  Permutation job = {x->data, new_output(call, PERMUTE_Y, dims, x->rank)};
  if (!job.y) return NO_MEMORY;
  if (!x->size) return NULL;
  for (int64_t axis = 0, after = x->size; axis < rank; axis++) {
    if (dims[axis] == 1) continue;
    Axis next = {dims[axis], strides[order[axis]], after /= dims[axis]};
    if (job.outer_count && job.outer[job.outer_count - 1].from == next.size * next.from) next.size *= job.outer[--job.outer_count].size;
    job.outer[job.outer_count++] = next;
  }
  job.columns = take_axis(&job, 1);
  job.rows = take_axis(&job, 0);
  job.row_step = least(job.rows.size, greatest(64, 4096 / job.columns.size));
  job.column_step = least(job.columns.size, greatest(64, 16384 / job.row_step / 64 * 64));
  const int64_t pieces = count_ranges(job.rows.size, job.row_step) * count_ranges(job.columns.size, job.column_step);
  const int64_t planes = x->size / (job.rows.size * job.columns.size);
  for_ranges(call, planes * pieces, rows_per_task(job.row_step * job.column_step), copy_parts, &job);
  return NULL;
}
