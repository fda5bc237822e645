/* Gradients of softmax and layer normalization over the last axes, a row at a time while it is in cache. */
#include <stdlib.h>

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
  const float *grad, *x, *scale, *mean, *inverse_deviation;
  float *grad_x, *partial; /* for each task, its share of the scale's gradient and then of the bias's */
  int64_t width, step;
} LayerNorm;

VECTORIZED static void layer_norm_rows(void *opaque, int64_t begin, int64_t end) {
  const LayerNorm job = *(LayerNorm *)opaque;
  const int64_t width = job.width;
  float *grad_scale = job.partial + begin / job.step * 2 * width, *grad_bias = grad_scale + width;
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * width, *x = job.x + row * width;
    const float mean = job.mean[row], inverse = job.inverse_deviation[row];
    float *grad_x = job.grad_x + row * width, offset, slope;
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
  }
}

/* gradient, x, scale, each row's mean, its inverse deviation -> the gradients of x, scale and bias */
const char *layer_norm_grad(Call *call) {
  const Tensor *in = call->inputs;
  const int64_t width = in[2].size, rows = in[3].size;
  if (in[0].size != rows * width || in[1].size != rows * width || in[4].size != rows) return BAD_SHAPES;
  /* Enough rows a task that the partial sums stay small beside the input. */
  const int64_t step = rows_per_task(width) < 32 ? 32 : rows_per_task(width), tasks = count_ranges(rows, step);
  float *grad_x = output_like(call, 0, &in[1]);
  float *totals[] = {output_like(call, 1, &in[2]), output_like(call, 2, &in[2])};
  if (!grad_x || !totals[0] || !totals[1]) return NO_MEMORY;
  float *partial = calloc((size_t)(tasks * 2 * width) + 1, sizeof(float));
  if (!partial) return NO_MEMORY;
  LayerNorm job = {in[0].data, in[1].data, in[2].data, in[3].data, in[4].data, grad_x, partial, width, step};
  if (width) for_ranges(call, rows, step, layer_norm_rows, &job);
  for (int which = 0; which < 2; which++) {
    memset(totals[which], 0, (size_t)width * sizeof(float));
    for (int64_t task = 0; task < tasks; task++)
      for (int64_t i = 0; i < width; i++) totals[which][i] += partial[(task * 2 + which) * width + i];
  }
  free(partial);
  return NULL;
}
