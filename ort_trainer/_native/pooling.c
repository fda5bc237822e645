/* The gradient of max pooling. It finds each window's winner again, which is cheaper than storing it. */
#include "window.h"

typedef struct {
  Window window;
  Images x, y;
  const float *grad, *inputs, *maxima;
  float *result;
  int64_t taps, planes_per_task;
} Pooling;

/* Lists, for each window of a line, the offsets of its elements. One in the padding repeats its nearest neighbour. */
static void list_line(const Pooling *job, int64_t line, int32_t *offsets) {
  const Window *window = &job->window;
  for (int64_t column = 0; column < job->y.sizes[2]; column++, offsets += job->taps) {
    const int64_t position[SPATIAL] = {line / job->y.sizes[1], line % job->y.sizes[1], column};
    int64_t count = 1;
    offsets[0] = 0;
    for (int axis = 0; axis < SPATIAL; axis++) {
      const int64_t size = job->x.sizes[axis], taps = window->kernel[axis], gap = window->dilations[axis];
      const int64_t first = position[axis] * window->strides[axis] - window->pads_before[axis];
      for (int64_t at = count; at-- > 0;)
        for (int64_t tap = taps, outer = offsets[at] * size; tap-- > 0;) {
          int64_t index = first + tap * gap;
          if (index < 0) index += round_up(-index, gap);
          if (index >= size) index = greatest(0, index - round_up(index - size + 1, gap));
          offsets[at * taps + tap] = (int32_t)(outer + index);
        }
      count *= taps;
    }
  }
}

static void route_planes(void *opaque, int64_t index, float *scratch) {
  const Pooling job = *(Pooling *)opaque;
  const int64_t begin = index * job.planes_per_task, end = least(begin + job.planes_per_task, job.x.batch * job.x.channels);
  const int64_t width = job.y.sizes[2];
  int32_t *offsets = (int32_t *)scratch;
  memset(job.result + begin * job.x.plane, 0, (size_t)((end - begin) * job.x.plane) * sizeof(float));
  for (int64_t line = 0; line * width < job.y.plane; line++) {
    list_line(&job, line, offsets);
    for (int64_t plane = begin; plane < end; plane++) {
      const float *x = job.inputs + plane * job.x.plane;
      for (int64_t column = 0, at = plane * job.y.plane + line * width; column < width; column++, at++) {
        const int32_t *window = offsets + column * job.taps;
        int32_t winner = window[job.taps - 1];
        /* The first of equal elements wins. A mask chooses, since a branch here could not be predicted. */
        for (int64_t tap = job.taps - 1; tap-- > 0;)
          winner ^= (winner ^ window[tap]) & ((int32_t)(x[window[tap]] < job.maxima[at]) - 1);
        job.result[plane * job.x.plane + winner] += job.grad[at];
      }
    }
  }
}

const char *max_pool_grad_kernel(Call *call, const MaxPoolGradArgs *args) {
  const Tensor *grad = args->grad, *x = args->x, *y = args->y;
  Pooling job = {args->window, .grad = grad->data, .inputs = x->data, .maxima = y->data};
  if (!is_valid_window(&job.window)) return BAD_ATTRIBUTES;
  if (!read_images(x->dims, x->rank, &job.x) || !read_images(y->dims, y->rank, &job.y) || grad->size != y->size ||
      job.x.batch != job.y.batch || job.x.channels != job.y.channels || job.x.plane > INT32_MAX)
    return BAD_SHAPES;
  if (!(job.result = output_like(call, MAX_POOL_GRAD_GRAD_X, x))) return NO_MEMORY;
  job.taps = job.window.kernel[0] * job.window.kernel[1] * job.window.kernel[2];
  job.planes_per_task = greatest(8, rows_per_task(job.x.plane));
  const int64_t tasks = x->size ? count_ranges(job.x.batch * job.x.channels, job.planes_per_task) : 0;
  for_tasks(call, tasks, job.y.sizes[2] * job.taps, route_planes, &job);
  return NULL;
}
