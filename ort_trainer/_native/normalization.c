/* Layer normalization, and its and softmax's gradients, a row at a time while it is in cache. */
#include "kernel.h"

typedef struct {
  const float *grad, *y;
  float *result;
  int64_t width;
} Softmax;

VECTORIZED static void softmax_rows(void *opaque, int64_t begin, int64_t end) {
  const Softmax job = *(Softmax *)opaque;
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * job.width, *y = job.y + row * job.width;
    float *result = job.result + row * job.width, mean;
    SUM(mean, i, job.width, grad[i] * y[i]);
    SIMD for (int64_t i = 0; i < job.width; i++) result[i] = (grad[i] - mean) * y[i];
  }
}

/* gradient, y */
const char *softmax_grad(Call *call) {
  const Tensor *grad = &call->inputs[0], *y = &call->inputs[1];
  if (!y->rank || grad->size != y->size) return BAD_SHAPES;
  Softmax job = {grad->data, y->data, output_like(call, 0, y), y->dims[y->rank - 1]};
  if (!job.result) return NO_MEMORY;
  if (y->size) for_ranges(call, y->size / job.width, rows_per_task(job.width), softmax_rows, &job);
  return NULL;
}

typedef struct {
  const float *x, *scale, *bias;
  float *y, *mean, *inverse_deviation, epsilon;
  int64_t width;
} Normalization;

VECTORIZED static void normalize_rows(void *opaque, int64_t begin, int64_t end) {
  const Normalization job = *(Normalization *)opaque;
  const int64_t width = job.width;
  for (int64_t row = begin; row < end; row++) {
    const float *x = job.x + row * width;
    float *y = job.y + row * width, total, squares;
    SUM(total, i, width, x[i]);
    const float mean = job.mean[row] = total / (float)width;
    SUM(squares, i, width, (x[i] - mean) * (x[i] - mean));
    const float inverse = job.inverse_deviation[row] = 1 / sqrtf(squares / (float)width + job.epsilon);
    SIMD for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * inverse * job.scale[i] + (job.bias ? job.bias[i] : 0);
  }
}

/* x, scale, an optional bias -> y, each row's mean, its inverse deviation. Settings: the first axis of a row, epsilon. */
const char *layer_norm(Call *call) {
  const Tensor *x = call->inputs, *scale = x + 1, *bias = x + 2;
  if (call->ints[0] < 0 || call->ints[0] >= (int64_t)x->rank) return BAD_SETTINGS;
  Tensor column = *x;
  int64_t width = 1;
  for (size_t axis = (size_t)call->ints[0]; axis < x->rank; axis++) width *= x->dims[axis], column.dims[axis] = 1;
  if (!width || scale->size != width || !is_absent_or(bias, width)) return BAD_SHAPES;
  Normalization job = {x->data, scale->data, optional(bias), .epsilon = call->floats[0], .width = width};
  if (!(job.y = output_like(call, 0, x)) || !(job.mean = output_like(call, 1, &column)) ||
      !(job.inverse_deviation = output_like(call, 2, &column)))
    return NO_MEMORY;
  for_ranges(call, x->size / width, rows_per_task(2 * width), normalize_rows, &job);
  return NULL;
}

typedef struct {
  const float *grad, *x, *scale, *mean, *inverse_deviation;
  float *grad_x, *partial; /* for each task, its share of the scale's gradient and then of the bias's */
  int64_t width, step;
  Finish finish;
} LayerNorm;

VECTORIZED static void layer_norm_rows(void *opaque, int64_t begin, int64_t end) {
  const LayerNorm job = *(LayerNorm *)opaque;
  const int64_t width = job.width;
  float *grad_scale = job.partial + begin / job.step * 2 * width, *grad_bias = grad_scale + width;
  memset(grad_scale, 0, 2 * (size_t)width * sizeof(float));
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * width, *x = job.x + row * width;
    const float mean = job.mean[row], inverse = job.inverse_deviation[row];
    float *grad_x = job.grad_x + row * width, offset, slope;
    if (is_all_zero(grad, width)) {
      memset(grad_x, 0, (size_t)width * sizeof(float));
      finish_run(job.finish, job.grad_x, row * width, width);
      continue;
    }
    SUM(offset, i, width, grad[i] * job.scale[i]);
    SUM(slope, i, width, grad[i] * job.scale[i] * (x[i] - mean));
    offset /= (float)width;
    slope *= inverse / (float)width;
    SIMD for (int64_t i = 0; i < width; i++) {
      const float normal = (x[i] - mean) * inverse;
      grad_x[i] = (grad[i] * job.scale[i] - offset - normal * slope) * inverse;
      grad_scale[i] += grad[i] * normal;
      grad_bias[i] += grad[i];
    }
    finish_run(job.finish, job.grad_x, row * width, width);
  }
}

/* gradient, x, scale, each row's mean, its inverse deviation, the finish -> the gradients of x, scale and bias */
const char *layer_norm_grad(Call *call) {
  const Tensor *in = call->inputs;
  const int64_t width = in[2].size, rows = in[3].size;
  if (in[0].size != rows * width || in[1].size != rows * width || in[4].size != rows) return BAD_SHAPES;
  /* Enough rows a task that the partial sums stay small beside the input. */
  const int64_t step = rows_per_task(width) < 32 ? 32 : rows_per_task(width), tasks = count_ranges(rows, step);
  float *grad_x = output_like(call, 0, &in[1]);
  float *totals[] = {output_like(call, 1, &in[2]), output_like(call, 2, &in[2])};
  if (!grad_x || !totals[0] || !totals[1]) return NO_MEMORY;
  float *partial = temporary(call, tasks * 2 * width, sizeof(float));
  if (!partial) return NO_MEMORY;
  LayerNorm job = {in[0].data, in[1].data, in[2].data, in[3].data, in[4].data, grad_x, partial, width, step};
  if (!read_finish(call, in->size, &job.finish)) return BAD_SHAPES;
  if (width) for_ranges(call, rows, step, layer_norm_rows, &job);
  for (int which = 0; which < 2; which++) {
    memset(totals[which], 0, (size_t)width * sizeof(float));
    for (int64_t task = 0; task < tasks; task++)
      for (int64_t i = 0; i < width; i++) totals[which][i] += partial[(task * 2 + which) * width + i];
  }
  return NULL;
}
