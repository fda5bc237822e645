/* Plans the taps of a pass, and moves pixels and weights between its tensors and a task's own memory. */
#include "convolutions/patches.h"

/* Lists the taps that lead to one phase. An adjoint goes through the kernel backwards, so that the shifts rise. */
static void list_taps(const Pass *pass, const Window *window, Phase *phase, int axis, Tap tap) {
  if (axis == SPATIAL) {
    phase->taps[phase->tap_count++] = tap;
    return;
  }
  const int64_t size = window->kernel[axis], stride = window->strides[axis], outer = tap.element * size;
  for (int64_t turn = 0; turn < size; turn++) {
    const int64_t element = pass->is_adjoint ? size - 1 - turn : turn;
    const int64_t reach = element * window->dilations[axis] - window->pads_before[axis], back = phase->remainders[axis] - reach;
    if (pass->is_adjoint && back % stride) continue;
    tap.shifts[axis] = pass->is_adjoint ? back / stride : reach;
    tap.element = outer + element;
    list_taps(pass, window, phase, axis + 1, tap);
  }
}

static int plan_phases(Call *call, Pass *pass, const Window *window) {
  pass->is_pointwise = pass->phase_count = 1;
  for (int axis = 0; axis < SPATIAL; axis++) {
    pass->is_pointwise &= window->kernel[axis] == 1 && window->strides[axis] == 1 && !window->pads_before[axis] &&
                          pass->from.sizes[axis] == pass->to.sizes[axis];
    pass->phase_count *= pass->phase_counts[axis] = least(pass->target_steps[axis], pass->to.sizes[axis]);
  }
  if (pass->is_pointwise) /* one long line */
    for (int axis = 0; axis < SPATIAL; axis++) pass->from.sizes[axis] = pass->to.sizes[axis] = axis == SPATIAL - 1 ? pass->to.plane : 1;
  Tap *taps = temporary(call, pass->elements, sizeof(Tap));
  if (!taps || !(pass->phases = temporary(call, pass->phase_count, sizeof(Phase)))) return 0;
  for (int64_t index = 0; index < pass->phase_count; index++) {
    Phase *phase = &pass->phases[index];
    *phase = (Phase){.positions = pass->to.batch, .taps = taps};
    for (int64_t axis = SPATIAL - 1, rest = index; axis >= 0; rest /= pass->phase_counts[axis--]) {
      phase->remainders[axis] = rest % pass->phase_counts[axis];
      phase->positions *= phase->counts[axis] = count_ranges(pass->to.sizes[axis] - phase->remainders[axis], pass->target_steps[axis]);
    }
    list_taps(pass, window, phase, 0, (Tap){{0}});
    taps += phase->tap_count;
  }
  return 1;
}

int plan_forward(Call *call, Pass *pass, const Window *window) {
  for (int axis = 0; axis < SPATIAL; axis++) pass->steps[axis] = window->strides[axis], pass->target_steps[axis] = 1;
  return plan_phases(call, pass, window);
}

int plan_adjoint(Call *call, Pass *pass, const Window *window) {
  pass->is_adjoint = 1;
  for (int axis = 0; axis < SPATIAL; axis++) pass->steps[axis] = 1, pass->target_steps[axis] = window->strides[axis];
  return plan_phases(call, pass, window);
}

VECTORIZED static void clear_pixels(float *to, int64_t stride, int64_t count, int64_t width) {
  for (; count > 0; count--, to += stride) {
    if (width < LANES) {
      for (int i = 0; i < LANES; i++)
        if (i < width) to[i] = 0;
    } else {
      for (int64_t at = 0; at < width; at += LANES) memset(to + least(at, width - LANES), 0, LANES * sizeof(float));
    }
  }
}

/* The first pixel of a line of the source, or NULL if the line lies outside. */
INLINE float *source_line(const Pass *pass, int64_t sample, const int64_t *start) {
  const int64_t *sizes = pass->from.sizes;
  if (start[0] < 0 || start[0] >= sizes[0] || start[1] < 0 || start[1] >= sizes[1]) return NULL;
  return pass->source + ((sample * sizes[0] + start[0]) * sizes[1] + start[1]) * sizes[2] * pass->from.channels;
}

void read_line(const Pass *pass, int64_t sample, const int64_t *start, int64_t step, int64_t count, Range channels, Matrix to) {
  float *line = source_line(pass, sample, start);
  const Span inside = line ? steps_inside(start[2], step, count, pass->from.sizes[2]) : (Span){0};
  if (inside.begin) clear_pixels(to.data, to.stride, inside.begin, channels.count);
  if (inside.begin < inside.end) {
    const Matrix from = {line + (start[2] + inside.begin * step) * pass->from.channels + channels.first, step * pass->from.channels};
    map_pixels(&pass->map, sample, channels.first, part_of(to, inside.begin, 0), from, inside.end - inside.begin, channels.count);
  }
  if (inside.end < count) clear_pixels(row_of(to, inside.end), to.stride, count - inside.end, channels.count);
}

/* Consecutive positions of a phase along its last axis. */
typedef struct {
  int64_t sample, position[SPATIAL], count;
} Stretch;

INLINE Stretch stretch_at(const Phase *phase, int64_t index, int64_t end) {
  const int64_t line = index / phase->counts[2], plane = line / phase->counts[1], column = index - line * phase->counts[2];
  return (Stretch){plane / phase->counts[0], {plane % phase->counts[0], line - plane * phase->counts[1], column},
                   least(end - index, phase->counts[2] - column)};
}

/* Copies neighbours in one piece where none of them lies outside, which matters with few channels. */
static void read_neighbours(const Pass *pass, Stretch stretch, const int64_t *start, int64_t taps, Range channels, Matrix to) {
  const int64_t step = pass->steps[2], width = channels.count;
  float *line = source_line(pass, stretch.sample, start);
  if (!line) return clear_pixels(to.data, to.stride, stretch.count, taps * width);
  const Span whole = steps_inside(start[2], step, stretch.count, pass->from.sizes[2] - taps + 1);
  if (whole.begin < whole.end)
    copy_pixels(part_of(to, whole.begin, 0), (Matrix){line + (start[2] + whole.begin * step) * width, step * width},
                whole.end - whole.begin, taps * width);
  for (int64_t row = whole.begin ? 0 : whole.end; row < stretch.count; row = row + 1 == whole.begin ? whole.end : row + 1) {
    const int64_t edge[SPATIAL] = {start[0], start[1], start[2] + row * step};
    read_line(pass, stretch.sample, edge, 1, taps, channels, (Matrix){row_of(to, row), width});
  }
}

Matrix read_patches(const Pass *pass, const Phase *phase, Range positions, Range channels, Matrix room) {
  if (pass->is_pointwise && !pass->map.center) return part_of((Matrix){pass->source, pass->from.channels}, positions.first, channels.first);
  const int may_join = channels.count == pass->from.channels && !pass->map.center;
  const Tap *end = phase->taps + phase->tap_count;
  for (int64_t row = 0; row < positions.count;) {
    const Stretch stretch = stretch_at(phase, positions.first + row, end_of(positions));
    for (const Tap *tap = phase->taps; tap < end;) {
      const int64_t taps = may_join ? count_neighbours(tap, end) : 1;
      const Matrix to = part_of(room, row, (tap - phase->taps) * channels.count);
      int64_t start[SPATIAL];
      for (int axis = 0; axis < SPATIAL; axis++) start[axis] = stretch.position[axis] * pass->steps[axis] + tap->shifts[axis];
      if (taps > 1) read_neighbours(pass, stretch, start, taps, channels, to);
      else read_line(pass, stretch.sample, start, pass->steps[2], stretch.count, channels, to);
      tap += taps;
    }
    row += stretch.count;
  }
  return room;
}

Matrix target_rows(const Pass *pass, const Phase *phase, Range positions, int64_t channel, int64_t *picks) {
  const Matrix all = {pass->target + channel, pass->to.channels};
  if (pass->phase_count == 1) return part_of(all, positions.first, 0);
  for (int64_t row = 0; row < positions.count;) {
    const Stretch stretch = stretch_at(phase, positions.first + row, end_of(positions));
    int64_t pixel = stretch.sample;
    for (int axis = 0; axis < SPATIAL; axis++)
      pixel = pixel * pass->to.sizes[axis] + stretch.position[axis] * pass->target_steps[axis] + phase->remainders[axis];
    for (int64_t i = 0; i < stretch.count; i++) picks[row++] = pixel + i * pass->target_steps[2];
  }
  return (Matrix){all.data, all.stride, picks};
}

VECTORIZED static void apply_epilogue_to_rows(const Pass *pass, const Matrix *rows, int64_t count, int64_t width) {
  const Epilogue epilogue = pass->epilogue;
  const int64_t joined = !rows->picks && width == rows->stride ? count_ranges(16 * LANES, width) : 1;
  for (int64_t row = 0; row < count; row += joined)
    apply_epilogue(epilogue, pass->target, row_of(*rows, row) - pass->target, least(joined, count - row) * width);
}

void finish_rows(const Pass *pass, int64_t slot, Matrix rows, int64_t count, Range channels) {
  if (pass->epilogue.addend || pass->epilogue.gate || pass->epilogue.relu) apply_epilogue_to_rows(pass, &rows, count, channels.count);
  if (pass->measures) add_moments(pass->moments, slot, channels.first, rows, count, channels.count);
}

VECTORIZED static void add_bias(const Matrix *to, const Matrix *from, const float *bias, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; row++) {
    float *y = to->data + row * to->stride, *x = from->data + row * from->stride;
    SIMD for (int64_t i = 0; i < width; i++) y[i] = x[i] + bias[i];
  }
}

void write_line(const Pass *pass, int64_t slot, int64_t pixel, int64_t count, Range channels, Matrix sums) {
  const Matrix rows = part_of((Matrix){pass->target, pass->to.channels}, pixel, channels.first);
  if (pass->bias) add_bias(&rows, &sums, pass->bias + channels.first, count, channels.count);
  else copy_pixels(rows, sums, count, channels.count);
  if (pass->bfloat16) round_rows(rows, count, channels.count);
  finish_rows(pass, slot, rows, count, channels);
}
