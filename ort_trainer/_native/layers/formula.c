/* Runs a chain of elementwise operations in one pass, a block at a time, so that its inner values stay in cache.
 *
 * Each instruction has an `Operation` and three operands, and its result is known by its position. Each rounds on its
 * own, as a node does. A boolean is 0 or 1. The inputs broadcast. */
#include "kernel.h"

enum { BLOCK = 256, FIELDS = 4, INPUTS = FORMULA_TENSORS + FORMULA_MASKS };

/* An input as the result's elements see it: its axes, joined where they can be, from the last one outwards. */
typedef struct {
  const void *data;
  int rank;
  int64_t dims[MAX_RANK], strides[MAX_RANK];
} Spread;

typedef struct {
  const int64_t *program;
  int64_t length, size;
  Spread inputs[INPUTS];
  float *result;
} Formula;

INLINE float power_of_two(int32_t exponent) {
  union { uint32_t bits; float number; } power = {(uint32_t)(exponent + 127) << 23};
  return power.number;
}

/* exp(r) - 1, for r within ln 2 / 2 of zero. */
INLINE float exp_series(float r) {
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}

/* Unlike `exp_of_negative`, it overflows, and has the results below the normal range. */
INLINE float exponential(float x) {
  x = x < -105.0f ? -105.0f : x > 90.0f ? 90.0f : x;
  union { float number; int32_t bits; } shifted = {x * 1.44269504f + 12582912.0f}; /* its low bits are round(x / ln 2) */
  const float n = shifted.number - 12582912.0f, r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const int32_t whole = shifted.bits - 0x4b400000;
  return (1 + exp_series(r)) * power_of_two(whole >> 1) * power_of_two(whole - (whole >> 1));
}

INLINE float exponential_minus_one(float x) { return fabsf(x) < 0.34f ? exp_series(x) : exponential(x) - 1; }

INLINE float softplus(float x) {
  /* log(1 + u) is twice the inverse tanh of s. */
  const float u = exponential(-fabsf(x)), ratio = 2 / (2 + u), s = 0.5f * u * ratio, t = s * s;
  const float tail = 1.0f / 7 + t * (1.0f / 9 + t * (1.0f / 11 + t * (1.0f / 13)));
  return (x > 0 ? x : 0) + u * ratio * (1 + t * (1.0f / 3 + t * (0.2f + t * tail)));
}

/* Copies `count` elements from `start` on. */
INLINE void spread_out(const Spread *input, int is_mask, int64_t start, int64_t count, float *y) {
  int64_t places[MAX_RANK], offset = 0;
  for (int axis = 0; axis < input->rank; start /= input->dims[axis++])
    offset += (places[axis] = start % input->dims[axis]) * input->strides[axis];
  for (int64_t run; count; count -= run, y += run) {
    run = least(count, input->dims[0] - places[0]);
    const uint8_t *mask = is_mask ? (const uint8_t *)input->data + offset : NULL;
    const float *x = is_mask ? NULL : (const float *)input->data + offset;
    if (!input->strides[0]) {
      const float value = is_mask ? *mask != 0 : *x;
      SIMD for (int64_t i = 0; i < run; i++) y[i] = value;
    } else if (is_mask) {
      _Pragma("omp simd simdlen(16)") for (int64_t i = 0; i < run; i++) y[i] = mask[i] != 0;
    } else {
      SIMD for (int64_t i = 0; i < run; i++) y[i] = x[i];
    }
    offset -= places[0] * input->strides[0];
    places[0] = 0;
    for (int axis = 1; axis < input->rank; axis++) {
      offset += input->strides[axis];
      if (++places[axis] < input->dims[axis]) break;
      offset -= places[axis] * input->strides[axis];
      places[axis] = 0;
    }
  }
}

#define EACH(value)                                        \
  SIMD for (int64_t i = 0; i < count; i++) y[i] = (value); \
  break

INLINE void compute(int64_t operation, const float *a, const float *b, const float *c, float *y, int64_t count) {
  switch (operation) {
  case OPERATION_ADD: EACH(a[i] + b[i]);
  case OPERATION_SUBTRACT: EACH(a[i] - b[i]);
  case OPERATION_MULTIPLY: EACH(a[i] * b[i]);
  case OPERATION_DIVIDE: EACH(a[i] / b[i]);
  case OPERATION_MAXIMUM: EACH((a[i] < b[i]) | (b[i] != b[i]) ? b[i] : a[i]);
  case OPERATION_MINIMUM: EACH((a[i] > b[i]) | (b[i] != b[i]) ? b[i] : a[i]);
  case OPERATION_LESS: EACH(a[i] < b[i] ? 1.0f : 0.0f);
  case OPERATION_AT_MOST: EACH(a[i] <= b[i] ? 1.0f : 0.0f);
  case OPERATION_EQUAL: EACH(a[i] == b[i] ? 1.0f : 0.0f);
  case OPERATION_NEGATE: EACH(-a[i]);
  case OPERATION_ABSOLUTE: EACH(fabsf(a[i]));
  case OPERATION_ROOT: EACH(sqrtf(a[i]));
  case OPERATION_EXP: EACH(exponential(a[i]));
  case OPERATION_EXP_MINUS_ONE: EACH(exponential_minus_one(a[i]));
  case OPERATION_SOFTPLUS: EACH(softplus(a[i]));
  default:
    SIMD for (int64_t i = 0; i < count; i++) {
      const float if_true = b[i], if_false = c[i];
      y[i] = a[i] != 0 ? if_true : if_false;
    }
  }
}

/* Without this, one instruction of each block would wait for memory, and memory would idle during the others. */
INLINE void fetch_next_block(const float *block) {
  for (int at = BLOCK; at < 2 * BLOCK; at += LANES) __builtin_prefetch((const void *)((uintptr_t)block + at * sizeof(float)));
}

VECTORIZED static void run_formula(void *opaque, int64_t task, float *scratch) {
  const Formula *job = opaque;
  const int64_t begin = task * TASK_ELEMENTS, end = least(begin + TASK_ELEMENTS, job->size);
  const float *values[FORMULA_LENGTH];
  for (int64_t start = begin; start < end; start += BLOCK) {
    const int64_t count = least(BLOCK, end - start);
    for (int64_t at = 0; at < job->length; at++) {
      const int64_t operation = job->program[FIELDS * at], *operands = job->program + FIELDS * at + 1;
      float *y = at == job->length - 1 ? job->result + start : scratch + at * BLOCK;
      values[at] = y;
      if (operation == OPERATION_CONSTANT) {
        union { uint32_t bits; float number; } constant = {(uint32_t)operands[0]};
        if (start == begin) SIMD for (int64_t i = 0; i < count; i++) y[i] = constant.number;
      } else if (operation == OPERATION_INPUT) {
        const Spread *input = &job->inputs[operands[0]];
        const int is_mask = operands[0] >= FORMULA_TENSORS, is_one_run = input->rank == 1;
        if (is_one_run && input->strides[0] && !is_mask) fetch_next_block(values[at] = (const float *)input->data + start);
        else if (!is_one_run || input->strides[0] || start == begin) spread_out(input, is_mask, start, count, y);
      } else {
        compute(operation, values[operands[0]], values[operands[1]], values[operands[2]], y, count);
      }
    }
    fetch_next_block(job->result + start);
  }
}

static int64_t size_from_end(const Tensor *tensor, size_t axis) {
  return axis < tensor->rank ? tensor->dims[tensor->rank - 1 - axis] : 1;
}

/* Returns whether the tensor's shape broadcasts with the one so far, whose axes are at the end of `dims`. */
static int widen(int64_t *dims, size_t *rank, const Tensor *tensor) {
  for (size_t axis = 0; axis < tensor->rank; axis++) {
    int64_t *size = &dims[MAX_RANK - 1 - axis];
    if (axis >= *rank || *size == 1) *size = size_from_end(tensor, axis);
    else if (size_from_end(tensor, axis) != 1 && size_from_end(tensor, axis) != *size) return 0;
  }
  if (tensor->rank > *rank) *rank = tensor->rank;
  return 1;
}

static void describe(Spread *input, const Tensor *tensor, const int64_t *dims, size_t rank) {
  input->data = tensor->data;
  input->rank = 0;
  input->dims[0] = 1;
  input->strides[0] = 0;
  int64_t stride = 1;
  for (size_t axis = 0; axis < rank; stride *= size_from_end(tensor, axis++)) {
    const int64_t size = dims[MAX_RANK - 1 - axis], own = size_from_end(tensor, axis) == 1 ? 0 : stride;
    if (size == 1) continue;
    if (input->rank && !own == !input->strides[input->rank - 1]) {
      input->dims[input->rank - 1] *= size;
    } else {
      input->dims[input->rank] = size;
      input->strides[input->rank++] = own;
    }
  }
  if (!input->rank) input->rank = 1;
}

static int is_valid(const int64_t *instruction, int64_t at, int64_t length) {
  const int64_t operation = instruction[0];
  if (operation == OPERATION_CONSTANT) return at < length - 1;
  if (operation == OPERATION_INPUT) return at < length - 1 && instruction[1] >= 0 && instruction[1] < INPUTS;
  for (int field = 1; field < FIELDS; field++)
    if (instruction[field] < 0 || instruction[field] >= at) return 0;
  return operation >= 0 && operation <= OPERATION_SELECT;
}

const char *formula_kernel(Call *call, const FormulaArgs *args) {
  const Tensor *inputs[INPUTS] = {args->x0, args->x1, args->x2, args->x3, args->x4, args->x5, args->mask0, args->mask1};
  Formula job;
  job.program = args->program->data;
  job.length = args->program->size / FIELDS;
  if (!job.length || job.length > FORMULA_LENGTH || args->program->size % FIELDS) return BAD_ATTRIBUTES;
  int64_t dims[MAX_RANK];
  size_t rank = 0;
  unsigned is_read = 0;
  for (int64_t at = 0; at < job.length; at++) {
    const int64_t *instruction = job.program + FIELDS * at;
    if (!is_valid(instruction, at, job.length)) return BAD_ATTRIBUTES;
    if (instruction[0] != OPERATION_INPUT) continue;
    if (!widen(dims, &rank, inputs[instruction[1]])) return BAD_SHAPES;
    is_read |= 1u << instruction[1];
  }
  if (!(job.result = new_output(call, FORMULA_Y, dims + MAX_RANK - rank, rank))) return NO_MEMORY;
  job.size = 1;
  for (size_t axis = 0; axis < rank; axis++) job.size *= dims[MAX_RANK - 1 - axis];
  for (int index = 0; index < INPUTS; index++)
    if (is_read >> index & 1) describe(&job.inputs[index], inputs[index], dims, rank);
  for_tasks(call, count_ranges(job.size, TASK_ELEMENTS), job.length * BLOCK, run_formula, &job);
  return NULL;
}
