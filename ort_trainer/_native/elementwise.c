/* Dropout, activations and their gradients, in one pass each. Runs of zeros, as padding leaves them, are skipped. */
#include "dropout.h"

enum { RUN = 128 };

typedef struct {
  const float *x, *grad;
  float *result;
  int uses_tanh;
  Dropout dropout;
  Finish finish;
} Elementwise;

static const char *run_over(Call *call, Elementwise *job, int64_t step, void (*body)(void *, int64_t, int64_t)) {
  if (!(job->result = output_like(call, 0, call->inputs))) return NO_MEMORY;
  for_ranges(call, call->inputs->size, step, body, job);
  return NULL;
}

VECTORIZED static void finish_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  for (int64_t at = begin; at < end; at += 8 * RUN) {
    const int64_t count = least(8 * RUN, end - at);
    memcpy(job.result + at, job.x + at, (size_t)count * sizeof(float));
    finish_run(job.finish, job.result, at, count);
  }
}

/* x, the finish */
const char *finish_alone(Call *call) {
  Elementwise job = {call->inputs->data};
  return read_finish(call, call->inputs->size, &job.finish) ? run_over(call, &job, TASK_ELEMENTS, finish_range) : BAD_SHAPES;
}

/* GELU is x * share. */
typedef struct {
  float share, slope;
} Gelu;

INLINE Gelu erf_gelu(float x) {
  /* The normal tail as density times a polynomial: Abramowitz and Stegun 26.2.17, within 7.5e-8. */
  const float density = 0.398942280f * exp_of_negative(-0.5f * x * x), t = 1 / (1 + 0.2316419f * fabsf(x));
  const float higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  const float tail = density * t * (0.319381530f + t * (-0.356563782f + t * higher)), share = x < 0 ? tail : 1 - tail;
  return (Gelu){share, share + x * density};
}

INLINE Gelu tanh_gelu(float x) {
  /* The share is sigmoid(u), whose slope is sigmoid(u) * sigmoid(-u). */
  const float linear = 1.59576912f, cubic = 0.044715f * linear, square = x * x, u = x * (linear + cubic * square);
  const float decayed = exp_of_negative(-fabsf(u)), high = 1 / (1 + decayed), low = decayed * high;
  const float share = u < 0 ? low : high;
  return (Gelu){share, share + high * low * x * (linear + 3 * cubic * square)};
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

/* x. Settings: whether the tanh approximation is meant. */
const char *gelu(Call *call) {
  return run_over(call, &(Elementwise){call->inputs->data, .uses_tanh = call->ints[0] != 0}, TASK_ELEMENTS / 4, gelu_range);
}

/* gradient, x. The same settings. */
const char *gelu_grad(Call *call) {
  const Tensor *grad = call->inputs, *x = grad + 1;
  Elementwise job = {x->data, grad->data, .uses_tanh = call->ints[0] != 0};
  return grad->size == x->size ? run_over(call, &job, TASK_ELEMENTS / 4, gelu_range) : BAD_SHAPES;
}

VECTORIZED static void drop_range(void *opaque, int64_t begin, int64_t end) {
  const Elementwise job = *(Elementwise *)opaque;
  float room[RUN + FACTORS_SPARE];
  for (int64_t at = begin; at < end; at += RUN) {
    const int64_t count = least(RUN, end - at);
    if (is_all_zero(job.x + at, count)) {
      memset(job.result + at, 0, (size_t)count * sizeof(float));
    } else {
      const float *factors = draw_factors(job.dropout, at, count, room);
      SIMD for (int64_t i = 0; i < count; i++) job.result[at + i] = job.x[at + i] * factors[i];
    }
    finish_run(job.finish, job.result, at, count);
  }
}

/* x, every site's key, the finish. Settings: the site, the threshold, the factor of the elements kept. */
const char *drop(Call *call) {
  Elementwise job = {call->inputs->data};
  if (!read_dropout(call->inputs + 1, call->ints + 1, call->floats[0], &job.dropout)) return BAD_SETTINGS;
  return read_finish(call, call->inputs->size, &job.finish) ? run_over(call, &job, TASK_ELEMENTS, drop_range) : BAD_SHAPES;
}
