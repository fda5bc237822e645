/* Dropout and the gradients of activations, in one pass each. */
#include "kernel.h"

typedef struct {
  const float *first;
  const void *second;
  float *result;
  int32_t threshold;
  float scale;
} Pair;

static const char *run_pair(Call *call, Pair pair, void (*body)(void *, int64_t, int64_t)) {
  const Tensor *inputs = call->inputs;
  if (inputs[0].size != inputs[1].size) return BAD_SHAPES;
  pair.first = inputs[0].data;
  pair.second = inputs[1].data;
  if (!(pair.result = output_like(call, 0, inputs))) return NO_MEMORY;
  for_ranges(call, inputs[0].size, TASK_ELEMENTS, body, &pair);
  return NULL;
}

VECTORIZED static void relu_range(void *opaque, int64_t begin, int64_t end) {
  const Pair pair = *(Pair *)opaque;
  const float *y = pair.second;
  SIMD for (int64_t i = begin; i < end; i++) {
    const float grad = pair.first[i];
    pair.result[i] = y[i] <= 0 ? 0 : grad;
  }
}

/* gradient, y */
const char *relu_grad(Call *call) { return run_pair(call, (Pair){0}, relu_range); }

VECTORIZED static void erf_gelu_range(void *opaque, int64_t begin, int64_t end) {
  const Pair pair = *(Pair *)opaque;
  const float *x = pair.second;
  SIMD for (int64_t i = begin; i < end; i++) {
    /* The normal tail as density times a polynomial: Abramowitz and Stegun 26.2.17, within 7.5e-8. */
    const float density = 0.398942280f * exp_of_negative(-0.5f * x[i] * x[i]), t = 1 / (1 + 0.2316419f * fabsf(x[i]));
    const float higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const float tail = density * t * (0.319381530f + t * (-0.356563782f + t * higher));
    pair.result[i] = pair.first[i] * ((x[i] < 0 ? tail : 1 - tail) + x[i] * density);
  }
}

VECTORIZED static void tanh_gelu_range(void *opaque, int64_t begin, int64_t end) {
  const Pair pair = *(Pair *)opaque;
  const float *x = pair.second, linear = 1.59576912f, cubic = 0.044715f * linear;
  SIMD for (int64_t i = begin; i < end; i++) {
    /* y = x * sigmoid(u), and sigmoid(u) * sigmoid(-u) is the slope of the sigmoid. */
    const float square = x[i] * x[i], u = x[i] * (linear + cubic * square);
    const float decayed = exp_of_negative(-fabsf(u)), high = 1 / (1 + decayed), low = decayed * high;
    pair.result[i] = pair.first[i] * ((u < 0 ? low : high) + high * low * x[i] * (linear + 3 * cubic * square));
  }
}

/* gradient, x, whether the tanh approximation is meant */
const char *gelu_grad(Call *call) {
  if (call->inputs[2].size != 1) return BAD_SHAPES;
  return run_pair(call, (Pair){0}, *(int64_t *)call->inputs[2].data ? tanh_gelu_range : erf_gelu_range);
}

VECTORIZED static void drop_range(void *opaque, int64_t begin, int64_t end) {
  const Pair pair = *(Pair *)opaque;
  const uint16_t *bits = pair.second;
  SIMD for (int64_t i = begin; i < end; i++) pair.result[i] = pair.first[i] * (bits[i] < pair.threshold ? 0 : pair.scale);
}

/* x, random bits, the least bits that keep an element, the factor for those kept */
const char *drop(Call *call) {
  const Tensor *threshold = &call->inputs[2], *scale = &call->inputs[3];
  if (threshold->size != 1 || scale->size != 1) return BAD_SHAPES;
  return run_pair(call, (Pair){.threshold = (int32_t)*(int64_t *)threshold->data, .scale = *(float *)scale->data}, drop_range);
}
