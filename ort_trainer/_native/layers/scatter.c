/* ONNX's ScatterElements, in the order of the updates. The runtime's takes some ten times as long. */
#include "kernel.h"

typedef struct {
  const Tensor *data, *indices;
  const float *updates;
  float *result;
  int64_t axis, combination, strides[MAX_RANK];
  int64_t slices; /* along the first axis. Each has its own updates, unless that is the axis */
  _Atomic int has_bad_index;
} Scatter;

INLINE float combined(int64_t combination, float old, float update) {
  switch (combination) {
  case COMBINATION_ADD: return old + update;
  case COMBINATION_MUL: return old * update;
  case COMBINATION_MAX: return (old < update) | (update != update) ? update : old;
  case COMBINATION_MIN: return (old > update) | (update != update) ? update : old;
  default: return update;
  }
}

INLINE int are_alike(const int64_t *places, int64_t count) {
  return count >= LANES / 2 && !memcmp(places, places + 1, (size_t)(count - 1) * sizeof *places);
}

INLINE int scatter_rows(const Scatter *job, int64_t combination, int64_t begin, int64_t end) {
  const Tensor *indices = job->indices;
  const int64_t last = (int64_t)indices->rank - 1, width = indices->dims[last];
  const int64_t length = job->data->dims[job->axis], stride = job->strides[job->axis], step = job->axis != last;
  for (int64_t row = begin; row < end; row++) {
    float *result = job->result;
    for (int64_t axis = last, rest = row; axis-- > 0; rest /= indices->dims[axis])
      if (axis != job->axis) result += rest % indices->dims[axis] * job->strides[axis];
    const int64_t *places = (const int64_t *)indices->data + row * width;
    const float *updates = job->updates + row * width;
    if (step && places[0] >= 0 && places[0] < length && are_alike(places, width)) { /* a whole row goes to one place */
      float *target = result + places[0] * stride;
      SIMD for (int64_t i = 0; i < width; i++) target[i] = combined(combination, target[i], updates[i]);
      continue;
    }
    for (int64_t i = 0; i < width; i++) {
      const int64_t place = places[i] < 0 ? places[i] + length : places[i];
      if (place < 0 || place >= length) return 0;
      float *target = result + place * stride + i * step;
      *target = combined(combination, *target, updates[i]);
    }
  }
  return 1;
}

VECTORIZED static void scatter_slices(void *opaque, int64_t begin, int64_t end) {
  Scatter *job = opaque;
  const Tensor *indices = job->indices;
  const int64_t size = job->data->size / job->slices;
  memcpy(job->result + begin * size, (const float *)job->data->data + begin * size, (size_t)((end - begin) * size) * sizeof(float));
  if (!indices->size) return;
  const int64_t updated = job->axis ? indices->dims[0] : 1, rows = indices->size / indices->dims[indices->rank - 1] / updated;
  begin = least(begin, updated) * rows;
  end = least(end, updated) * rows;
  int is_done;
  switch (job->combination) { /* so that each has its own loops */
  case COMBINATION_ADD: is_done = scatter_rows(job, COMBINATION_ADD, begin, end); break;
  case COMBINATION_MUL: is_done = scatter_rows(job, COMBINATION_MUL, begin, end); break;
  case COMBINATION_MAX: is_done = scatter_rows(job, COMBINATION_MAX, begin, end); break;
  case COMBINATION_MIN: is_done = scatter_rows(job, COMBINATION_MIN, begin, end); break;
  default: is_done = scatter_rows(job, COMBINATION_NONE, begin, end);
  }
  if (!is_done) job->has_bad_index = 1;
}

const char *scatter_kernel(Call *call, const ScatterArgs *args) {
  const Tensor *data = args->data, *indices = args->indices, *updates = args->updates;
  if (args->axis < 0 || args->axis >= (int64_t)data->rank) return BAD_ATTRIBUTES;
  if (indices->rank != data->rank || updates->rank != data->rank) return BAD_SHAPES;
  Scatter job = {data, indices, updates->data, output_like(call, SCATTER_Y, data), args->axis, args->combination};
  if (!job.result) return NO_MEMORY;
  for (int64_t axis = (int64_t)data->rank, stride = 1; axis-- > 0; stride *= data->dims[axis]) {
    if (indices->dims[axis] != updates->dims[axis] || (axis != job.axis && indices->dims[axis] > data->dims[axis])) return BAD_SHAPES;
    job.strides[axis] = stride;
  }
  if (!data->size) return indices->size ? "an index is out of range" : NULL;
  job.slices = job.axis ? data->dims[0] : 1;
  for_ranges(call, job.slices, rows_per_task((data->size + indices->size) / job.slices), scatter_slices, &job);
  return job.has_bad_index ? "an index is out of range" : NULL;
}
