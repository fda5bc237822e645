/* Dropout, activations and their gradients, in one pass each. Runs of zeros, as padding leaves them, are skipped. */
#include "layers/activations.h"
#include "layers/dropout.h"

enum { RUN = 128 };

typedef struct {
  const float *x, *grad;
  float *result, *y; /* `y` is the activation's own result, beside its gradient */
  int uses_tanh;
  Dropout dropout;
  Epilogue epilogue;
} Elementwise;

/* The kernel has one output, which is shaped like `x`. */
static const char *run_over(Call *call, const Tensor *x, Elementwise *job, int64_t step, void (*body)(void *, int64_t, int64_t)) {
  job->x = x->data;
  if (!(job->result = output_like(call, 0, x))) return NO_MEMORY;
  for_ranges(call, x->size, step, body, job);
  return NULL;
}

VECTORIZED static void gate_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  for (int64_t at = begin; at < end; at += 8 * RUN) {
    const int64_t count = least(8 * RUN, end - at);
    memcpy(job.result + at, job.x + at, (size_t)count * sizeof(float));
    apply_epilogue(job.epilogue, job.result, at, count);
  }
}

const char *relu_grad_kernel(Call *call, const ReluGradArgs *args) {
  if (args->grad->size != args->y->size) return BAD_SHAPES;
  return run_over(call, args->grad, &(Elementwise){.epilogue.gate = args->y->data}, TASK_ELEMENTS, gate_range);
}

VECTORIZED static void gelu_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  for (int64_t at = begin; at < end; at += RUN) {
    const int64_t count = least(RUN, end - at);
    const float *x = job.x + at, *grad = job.grad ? job.grad + at : NULL;
    float *y = job.result + at;
    if (is_all_zero(grad ? grad : x, count)) memset(y, 0, (size_t)count * sizeof(float));
    else if (grad && job.uses_tanh) SIMD for (int64_t i = 0; i < count; i++) y[i] = grad[i] * tanh_gelu(x[i]).slope;
    else if (grad) SIMD for (int64_t i = 0; i < count; i++) y[i] = grad[i] * erf_gelu(x[i]).slope;
    else if (job.uses_tanh) SIMD for (int64_t i = 0; i < count; i++) y[i] = x[i] * tanh_gelu(x[i]).share;
    else SIMD for (int64_t i = 0; i < count; i++) y[i] = x[i] * erf_gelu(x[i]).share;
  }
}

const char *gelu_kernel(Call *call, const GeluArgs *args) {
  return run_over(call, args->x, &(Elementwise){.uses_tanh = args->uses_tanh != 0}, TASK_ELEMENTS / 4, gelu_range);
}

const char *gelu_grad_kernel(Call *call, const GeluGradArgs *args) {
  if (args->grad->size != args->x->size) return BAD_SHAPES;
  Elementwise job = {.grad = args->grad->data, .uses_tanh = args->uses_tanh != 0};
  return run_over(call, args->x, &job, TASK_ELEMENTS / 4, gelu_range);
}

VECTORIZED static void gelu_and_grad_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  for (int64_t at = begin; at < end; at += RUN) {
    const int64_t count = least(RUN, end - at);
    const float *x = job.x + at, *grad = job.grad + at;
    float *grad_x = job.result + at, *y = job.y + at;
    const int has_grad = !is_all_zero(grad, count);
    if (!has_grad && is_all_zero(x, count)) {
      memset(y, 0, (size_t)count * sizeof(float));
    } else if (job.uses_tanh) {
      SIMD for (int64_t i = 0; i < count; i++) {
        const Curve curve = tanh_gelu(x[i]);
        y[i] = x[i] * curve.share, grad_x[i] = grad[i] * curve.slope;
      }
    } else {
      SIMD for (int64_t i = 0; i < count; i++) {
        const Curve curve = erf_gelu(x[i]);
        y[i] = x[i] * curve.share, grad_x[i] = grad[i] * curve.slope;
      }
    }
    if (!has_grad) memset(grad_x, 0, (size_t)count * sizeof(float));
  }
}

const char *gelu_and_grad_kernel(Call *call, const GeluAndGradArgs *args) {
  if (args->grad->size != args->x->size) return BAD_SHAPES;
  Elementwise job = {.grad = args->grad->data, .uses_tanh = args->uses_tanh != 0};
  if (!(job.y = output_like(call, GELU_AND_GRAD_Y, args->x))) return NO_MEMORY;
  return run_over(call, args->x, &job, TASK_ELEMENTS / 4, gelu_and_grad_range);
}

VECTORIZED static void dropout_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  for (int64_t at = begin; at < end; at += DROPOUT_RUN) {
    const int64_t count = least(DROPOUT_RUN, end - at);
    if (is_all_zero(job.x + at, count)) memset(job.result + at, 0, (size_t)count * sizeof(float));
    else drop_run(job.dropout, at, count, job.x + at, job.result + at);
    apply_epilogue(job.epilogue, job.result, at, count);
  }
}

const char *dropout_kernel(Call *call, const DropoutArgs *args) {
  Elementwise job = {0};
  if (!read_dropout(&args->draws, &job.dropout)) return BAD_ATTRIBUTES;
  if (!read_epilogue(&args->epilogue, args->x->size, &job.epilogue)) return BAD_SHAPES;
  return run_over(call, args->x, &job, TASK_ELEMENTS, dropout_range);
}
