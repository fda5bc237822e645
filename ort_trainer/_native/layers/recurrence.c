/* The part of an LSTM, GRU or RNN that goes step by step, and its gradient. Products over all steps are left to the
 * graph. Sequences are [length, batch, width], and gates are in ONNX's order. */
#include "products/tiles.h"

/* Recurrent weights up to this size stay in each thread's cache, so threads take whole samples and never wait. */
enum { CACHED_WEIGHTS = 96 << 10, BLOCK_UNITS = 64, BLOCK_DEPTH = 512 };

typedef struct Recurrence Recurrence;

/* Handles one step for samples up to `end_sample` and units up to `end_unit`. */
typedef void Step(const Recurrence *, int64_t step, int64_t sample, int64_t end_sample, int64_t unit, int64_t end_unit);

struct Recurrence {
  int64_t kind, is_reversed, length, batch, units, gate_count;
  const float *weight, *bias, *projected, *first_hidden, *first_cell, *grad;
  /* The activated gates; an LSTM's cells, or what a GRU's state adds to its candidate; the state before each step. */
  float *outputs, *gates, *memory, *previous;
  float *grad_projected, *grad_recurrent, *grad_hidden, *grad_cell;
  float *packed;
  Step *advance;
  int64_t steps, step;
};

INLINE float sigmoid(float x) {
  const float decayed = exp_of_negative(-fabsf(x)), high = 1 / (1 + decayed);
  return x < 0 ? decayed * high : high;
}

INLINE float squash(float x) {
  const float decayed = exp_of_negative(-2 * fabsf(x)), square = x * x;
  /* Near zero the difference below would cancel, so the series replaces it. */
  const float series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
  return square < 0.0625f ? series : copysignf((1 - decayed) / (1 + decayed), x);
}

/* The row that a sample has in a sequence, at the step'th step taken. */
INLINE int64_t row_at(const Recurrence *job, int64_t step, int64_t sample) {
  return (job->is_reversed ? job->length - 1 - step : step) * job->batch + sample;
}
INLINE const float *before(const Recurrence *job, const float *sequence, const float *first, int64_t step, int64_t sample) {
  return step ? sequence + row_at(job, step - 1, sample) * job->units : first + sample * job->units;
}
INLINE Panels gate_weights(const Recurrence *job, int64_t gate) {
  return panels_at(job->packed + gate * panels_size(job->units, job->units), job->units);
}

static void multiply_in_blocks(Matrix left, Panels right, Matrix result, Matrix start, int64_t rows, int64_t depth, int64_t width) {
  for (int64_t column = 0; column < width; column += BLOCK_UNITS)
    for (int64_t k = 0; k < depth; k += BLOCK_DEPTH) {
      const Matrix part = part_of(result, 0, column), first = start.data ? part_of(start, 0, column) : start;
      multiply(&(Block){part_of(left, 0, k), panels_from(right, k, column), part, k ? part : first, rows,
                        least(BLOCK_DEPTH, depth - k), least(BLOCK_UNITS, width - column), 1});
    }
}

VECTORIZED static void forward_step(const Recurrence *job, int64_t step, int64_t sample, int64_t end_sample, int64_t begin, int64_t end) {
  const int64_t units = job->units, wide = job->gate_count * units;
  const Matrix states = {(float *)before(job, job->outputs, job->first_hidden, step, sample), units};
  for (int64_t gate = 0, column = begin; gate < job->gate_count; gate++, column += units)
    multiply_in_blocks(states, panels_from(gate_weights(job, gate), 0, begin),
                       (Matrix){job->gates + row_at(job, step, sample) * wide + column, wide},
                       (Matrix){(float *)job->bias + column}, end_sample - sample, units, end - begin);
  for (; sample < end_sample; sample++) {
    const int64_t row = row_at(job, step, sample);
    const float *x = job->projected + row * wide, *hidden = before(job, job->outputs, job->first_hidden, step, sample);
    float *gates = job->gates + row * wide, *y = job->outputs + row * units, *memory = job->memory + row * units;
    memcpy(job->previous + row * units + begin, hidden + begin, (size_t)(end - begin) * sizeof(float));
    const int64_t sigmoid_gates = job->gate_count - 1, last = sigmoid_gates * units;
    for (int64_t at = 0; at < last; at += units)
      SIMD for (int64_t i = at + begin; i < at + end; i++) gates[i] = sigmoid(gates[i] + x[i]);
    if (job->kind == CELL_LSTM) { /* admit, emit, forget, candidate */
      const float *cell = before(job, job->memory, job->first_cell, step, sample);
      SIMD for (int64_t i = begin; i < end; i++) gates[last + i] = squash(gates[last + i] + x[last + i]);
      SIMD for (int64_t i = begin; i < end; i++) {
        memory[i] = gates[2 * units + i] * cell[i] + gates[i] * gates[last + i];
        y[i] = gates[units + i] * squash(memory[i]);
      }
    } else if (job->kind == CELL_GRU) { /* update, reset, candidate */
      SIMD for (int64_t i = begin; i < end; i++) {
        memory[i] = gates[last + i];
        const float candidate = gates[last + i] = squash(x[last + i] + gates[units + i] * memory[i]);
        y[i] = candidate + gates[i] * (hidden[i] - candidate);
      }
    } else {
      const int uses_tanh = job->kind == CELL_TANH;
      SIMD for (int64_t i = begin; i < end; i++) {
        const float sum = gates[i] + x[i];
        y[i] = gates[i] = memory[i] = uses_tanh ? squash(sum) : sum < 0 ? 0 : sum;
      }
    }
  }
}

/* `taken` counts from the last step back. One more than the length carries the gradient into the first state. */
VECTORIZED static void backward_step(const Recurrence *job, int64_t taken, int64_t sample, int64_t end_sample, int64_t begin, int64_t end) {
  const int64_t units = job->units, wide = job->gate_count * units, step = job->length - 1 - taken;
  const Matrix carried = {job->grad_hidden + sample * units + begin, units};
  if (taken)
    multiply_in_blocks((Matrix){job->grad_recurrent + row_at(job, step + 1, sample) * wide, wide},
                       panels_from(panels_at(job->packed, wide), 0, begin), carried, carried, end_sample - sample, wide, end - begin);
  for (; sample < end_sample && step >= 0; sample++) {
    const int64_t row = row_at(job, step, sample);
    const float *gates = job->gates + row * wide, *memory = job->memory + row * units, *grad = job->grad + row * units;
    float *hidden = job->grad_hidden + sample * units, *result = job->grad_projected + row * wide;
    if (job->kind == CELL_LSTM) {
      const float *old_cell = before(job, job->memory, job->first_cell, step, sample);
      float *cell = job->grad_cell + sample * units;
      SIMD for (int64_t i = begin; i < end; i++) {
        const float admit = gates[i], emit = gates[units + i], forget = gates[2 * units + i], candidate = gates[3 * units + i];
        const float total = hidden[i] + grad[i], squashed = squash(memory[i]);
        const float into_cell = cell[i] + total * emit * (1 - squashed * squashed);
        result[i] = into_cell * candidate * admit * (1 - admit);
        result[units + i] = total * squashed * emit * (1 - emit);
        result[2 * units + i] = into_cell * old_cell[i] * forget * (1 - forget);
        result[3 * units + i] = into_cell * admit * (1 - candidate * candidate);
        cell[i] = into_cell * forget;
        hidden[i] = 0;
      }
    } else if (job->kind == CELL_GRU) {
      const float *old_hidden = job->previous + row * units;
      float *recurrent = job->grad_recurrent + row * wide;
      SIMD for (int64_t i = begin; i < end; i++) {
        const float update = gates[i], reset = gates[units + i], candidate = gates[2 * units + i], total = hidden[i] + grad[i];
        const float into_candidate = total * (1 - update) * (1 - candidate * candidate);
        recurrent[i] = result[i] = total * (old_hidden[i] - candidate) * update * (1 - update);
        recurrent[units + i] = result[units + i] = into_candidate * memory[i] * reset * (1 - reset);
        result[2 * units + i] = into_candidate;
        recurrent[2 * units + i] = into_candidate * reset;
        hidden[i] = total * update;
      }
    } else {
      const int uses_tanh = job->kind == CELL_TANH;
      SIMD for (int64_t i = begin; i < end; i++) {
        const float total = hidden[i] + grad[i];
        result[i] = uses_tanh ? total * (1 - gates[i] * gates[i]) : gates[i] <= 0 ? 0 : total;
        hidden[i] = 0;
      }
    }
  }
}

static void all_steps_of_samples(void *opaque, int64_t begin, int64_t end) {
  const Recurrence *job = opaque;
  for (int64_t step = 0; step < job->steps; step++) job->advance(job, step, begin, end, 0, job->units);
}

static void one_step_of_units(void *opaque, int64_t begin, int64_t end) {
  const Recurrence *job = opaque;
  job->advance(job, job->step, 0, job->batch, begin, end);
}

static void run_steps(Call *call, Recurrence *job) {
  const int64_t weights = job->gate_count * job->units * job->units;
  const int64_t threads = least(call->threads, 1 + job->steps * job->batch * (weights + 256 * job->units) / THREAD_WORK);
  if (!job->batch) return;
  if (weights <= CACHED_WEIGHTS) {
    for_ranges(call, job->batch, count_ranges(job->batch, threads), all_steps_of_samples, job);
    return;
  }
  for (job->step = 0; job->step < job->steps; job->step++)
    for_ranges(call, job->units, round_up(count_ranges(job->units, threads), PANEL), one_step_of_units, job);
}

/* `sequence` is as wide as all gates. */
static const char *read_recurrence(const Tensor *sequence, const CellArgs *args, Recurrence *job) {
  const Tensor *weight = args->weight, *cell = args->first_cell;
  const int64_t kind = args->cell;
  if (kind < CELL_LSTM || kind > CELL_RELU) return BAD_ATTRIBUTES;
  if (sequence->rank != 3 || weight->rank != 2) return BAD_SHAPES;
  *job = (Recurrence){kind, args->reverse, sequence->dims[0], sequence->dims[1], weight->dims[1],
                      kind == CELL_LSTM ? 4 : kind == CELL_GRU ? 3 : 1, weight->data, .first_cell = cell->data};
  const int64_t wide = job->gate_count * job->units, cells = kind == CELL_LSTM ? job->batch * job->units : 0;
  return wide && weight->dims[0] == wide && sequence->dims[2] == wide && cell->size == cells ? NULL : BAD_SHAPES;
}

static float *new_state(Call *call, size_t index, const Recurrence *job, const float *values) {
  float *state = new_output(call, index, (int64_t[]){job->batch, job->units}, 2);
  const size_t bytes = (size_t)(job->batch * job->units) * sizeof(float);
  if (state && bytes) values ? memcpy(state, values, bytes) : memset(state, 0, bytes);
  return state;
}

static void pack_gates(void *opaque, int64_t begin, int64_t end) {
  const Recurrence *job = opaque;
  for (int64_t gate = begin, units = job->units; gate < end; gate++)
    pack_transposed(gate_weights(job, gate), (Matrix){(float *)job->weight + gate * units * units, units}, units, units);
}

/* The gates, the memory and the previous states are outputs for the gradient's sake. */
const char *recurrence_kernel(Call *call, const RecurrenceArgs *args) {
  const Tensor *projected = args->projected, *hidden = args->first_hidden, *bias = args->bias;
  Recurrence job;
  const char *problem = read_recurrence(projected, &args->layer, &job);
  if (problem) return problem;
  if (hidden->size != job.batch * job.units || bias->size != job.gate_count * job.units) return BAD_SHAPES;
  const int64_t dims[] = {job.length, job.batch, job.units};
  job.projected = projected->data;
  job.first_hidden = hidden->data;
  job.bias = bias->data;
  if (!(job.outputs = new_output(call, RECURRENCE_STATES, dims, 3)) ||
      !(job.gates = output_like(call, RECURRENCE_GATES, projected)) ||
      !(job.memory = new_output(call, RECURRENCE_MEMORY, dims, 3)) ||
      !(job.previous = new_output(call, RECURRENCE_PREVIOUS, dims, 3)) ||
      !(job.packed = temporary(call, job.gate_count * panels_size(job.units, job.units), sizeof(float))))
    return NO_MEMORY;
  for_ranges(call, job.gate_count, rows_per_task(job.units * job.units), pack_gates, &job);
  job.advance = forward_step;
  job.steps = job.length;
  run_steps(call, &job);
  const float *cell = job.kind == CELL_LSTM ? before(&job, job.memory, job.first_cell, job.length, 0) : NULL;
  const float *state = before(&job, job.outputs, job.first_hidden, job.length, 0);
  if (!new_state(call, RECURRENCE_LAST_HIDDEN, &job, state)) return NO_MEMORY;
  return new_state(call, RECURRENCE_LAST_CELL, &job, cell) ? NULL : NO_MEMORY;
}

/* Only a GRU has the output `grad_recurrent`, for the state's projection. In other cells, it equals `grad_projected`. */
const char *recurrence_grad_kernel(Call *call, const RecurrenceGradArgs *args) {
  const Tensor *gates = args->gates;
  Recurrence job;
  const char *problem = read_recurrence(gates, &args->layer, &job);
  if (problem) return problem;
  const int64_t states = job.batch * job.units, size = job.length * states, wide = job.gate_count * job.units;
  if (args->memory->size != size || args->previous->size != size || args->grad_states->size != size ||
      args->grad_last_hidden->size != states || args->grad_last_cell->size != args->layer.first_cell->size)
    return BAD_SHAPES;
  job.gates = gates->data;
  job.memory = args->memory->data;
  job.previous = args->previous->data;
  job.grad = args->grad_states->data;
  if (!(job.grad_projected = output_like(call, RECURRENCE_GRAD_GRAD_PROJECTED, gates)) ||
      !(job.grad_hidden = new_state(call, RECURRENCE_GRAD_GRAD_FIRST_HIDDEN, &job, args->grad_last_hidden->data)) ||
      !(job.grad_cell = new_state(call, RECURRENCE_GRAD_GRAD_FIRST_CELL, &job, optional(args->grad_last_cell))) ||
      !(job.grad_recurrent = job.kind == CELL_GRU ? output_like(call, RECURRENCE_GRAD_GRAD_RECURRENT, gates) : job.grad_projected) ||
      !(job.packed = temporary(call, panels_size(wide, job.units), sizeof(float))))
    return NO_MEMORY;
  pack(panels_at(job.packed, wide), (Matrix){(float *)job.weight, job.units}, wide, job.units);
  job.advance = backward_step;
  job.steps = job.length + 1;
  run_steps(call, &job);
  return NULL;
}
