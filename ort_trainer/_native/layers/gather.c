/* The gradient of Gather, and so of embeddings. Each task owns some rows of the result, and adds to them in order. */
#include "kernel.h"

typedef struct {
  const float *grad, *start;
  const int64_t *indices;
  float *result;
  int64_t count, rows, width;
} Scatter;

VECTORIZED static void add_rows(void *opaque, int64_t begin, int64_t end) {
  const Scatter job = *(Scatter *)opaque;
  const size_t bytes = (size_t)((end - begin) * job.width) * sizeof(float);
  if (!job.start) memset(job.result + begin * job.width, 0, bytes);
  else if (job.start != job.result) memcpy(job.result + begin * job.width, job.start + begin * job.width, bytes);
  for (int64_t table = begin / job.rows; table * job.rows < end; table++)
    for (int64_t at = 0; at < job.count; at++) {
      const int64_t row = table * job.rows + job.indices[at] + (job.indices[at] < 0 ? job.rows : 0);
      if (row < begin || row >= end) continue;
      const float *from = job.grad + (table * job.count + at) * job.width;
      float *to = job.result + row * job.width;
      SIMD for (int64_t i = 0; i < job.width; i++) to[i] += from[i];
    }
}

/* It adds to `start`, if there is one. Where the result has the same memory, only the gathered rows are touched. */
const char *gather_grad_kernel(Call *call, const GatherGradArgs *args) {
  const Tensor *grad = args->grad, *indices = args->indices;
  const int64_t *dims = args->x_shape->data, rank = args->x_shape->size, axis = args->axis;
  if (rank != (int64_t)grad->rank || axis < 0 || axis >= rank) return BAD_SHAPES;
  Scatter job = {grad->data, optional(args->start), indices->data, NULL, indices->size, dims[axis], 1};
  int64_t tables = 1;
  for (int64_t at = 0; at < rank; at++) {
    if (grad->dims[at] != (at == axis ? job.count : dims[at])) return BAD_SHAPES;
    if (at < axis) tables *= dims[at];
    if (at > axis) job.width *= dims[at];
  }
  if (!is_absent_or(args->start, tables * job.rows * job.width)) return BAD_SHAPES;
  for (int64_t at = 0; at < job.count; at++)
    if (job.indices[at] < -job.rows || job.indices[at] >= job.rows) return "an index is out of range";
  if (!(job.result = new_output(call, GATHER_GRAD_GRAD_X, dims, (size_t)rank))) return NO_MEMORY;
  /* Every task reads all indices, so there are only a few tasks. */
  const int64_t rows = tables * job.rows, tasks = least(4 * call->threads, 1 + (rows * job.width + grad->size) / TASK_ELEMENTS);
  if (rows && job.width) for_ranges(call, rows, count_ranges(rows, tasks), add_rows, &job);
  return NULL;
}
