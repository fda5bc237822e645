#include "patches.h"

enum { BOX_POSITIONS = 1024, FEWEST_BOX_POSITIONS = 96, STAGED_FLOATS = 1 << 17 };

/* Every combination of four indices below count[0] to count[3], the last one changing fastest. */
#define FOR_INDICES(i, count)                          \
  for (int64_t i[AXES] = {0}; i[0] < (count)[0]; i[0]++) \
    for (i[1] = 0; i[1] < (count)[1]; i[1]++)          \
      for (i[2] = 0; i[2] < (count)[2]; i[2]++)        \
        for (i[3] = 0; i[3] < (count)[3]; i[3]++)

/* Each element of the target reads the source's element in the same place. */
static Patches plain_patches(const Images *source, const Images *target) {
  Patches patches = {.source_plane = source->plane, .target_plane = target->plane};
  int64_t source_stride = 1, target_stride = 1;
  for (int index = AXES; index-- > 0;) {
    Axis *axis = &patches.axes[index];
    *axis = (Axis){.step = 1, .taps = 1, .gap = 1, .tap_step = 1, .target_step = 1};
    axis->positions = index ? target->sizes[index - 1] : target->batch;
    axis->source_size = index ? source->sizes[index - 1] : source->batch;
    axis->source_stride = source_stride * (index ? 1 : source->channels);
    axis->target_stride = target_stride * (index ? 1 : target->channels);
    source_stride *= axis->source_size;
    target_stride *= axis->positions;
  }
  return patches;
}

Patches forward_patches(const Window *window, const Images *source, const Images *target) {
  Patches patches = plain_patches(source, target);
  for (int index = 0; index < SPATIAL; index++) {
    Axis *axis = &patches.axes[1 + index];
    axis->step = window->strides[index];
    axis->first = -window->pads_before[index];
    axis->taps = window->kernel[index];
    axis->gap = window->dilations[index];
  }
  return patches;
}

Patches adjoint_patches(const Window *window, const Images *source, const Images *target, const int64_t *remainders) {
  Patches patches = plain_patches(source, target);
  for (int index = 0; index < SPATIAL; index++) {
    Axis *axis = &patches.axes[1 + index];
    const int64_t stride = axis->target_step = window->strides[index];
    axis->first_target = remainders[index];
    axis->positions = greatest(0, count_ranges(axis->positions - remainders[index], stride));
    axis->taps = 0;
    /* The kernel elements that reach these targets are evenly spaced. The last of them reads furthest back. */
    for (int64_t tap = window->kernel[index]; tap-- > 0;) {
      const int64_t distance = remainders[index] + window->pads_before[index] - tap * window->dilations[index];
      if (distance % stride) continue;
      if (axis->taps == 0) axis->first = distance / stride, axis->first_tap = tap;
      if (axis->taps++ == 1) axis->gap = distance / stride - axis->first, axis->tap_step = tap - axis->first_tap;
    }
  }
  return patches;
}

INLINE int64_t span(const Axis *axis, int64_t positions) {
  return (positions - 1) * axis->step + greatest(axis->taps - 1, 0) * axis->gap + 1;
}

static void cut_boxes(Patches *patches, int64_t budget) {
  int64_t staged = 1;
  patches->box_positions = patches->boxes = 1;
  for (Axis *axis = patches->axes + AXES; axis-- > patches->axes;) {
    const int64_t pieces = count_ranges(axis->positions, budget);
    axis->box = count_ranges(axis->positions, pieces);
    axis->staged_stride = staged;
    budget = pieces > 1 ? 1 : budget / axis->box;
    staged *= span(axis, axis->box);
    patches->box_positions *= axis->box;
    patches->boxes *= count_ranges(axis->positions, axis->box);
  }
  patches->staged_plane = skewed(staged);
}

void plan_boxes(Patches *patches, int64_t wanted, int64_t channels) {
  patches->taps = patches->positions = 1;
  for (int index = 0; index < AXES; index++) {
    patches->taps *= patches->axes[index].taps;
    patches->positions *= patches->axes[index].positions;
  }
  if (!patches->positions) return;
  int64_t budget = least(BOX_POSITIONS, count_ranges(patches->positions, wanted));
  do cut_boxes(patches, budget);
  while (patches->staged_plane * channels > STAGED_FLOATS && (budget /= 2) >= FEWEST_BOX_POSITIONS);
}

void list_taps(const Patches *patches, int64_t channels, int64_t *offsets) {
  const Axis *axes = patches->axes;
  const int64_t counts[AXES] = {channels, axes[1].taps, axes[2].taps, axes[3].taps};
  FOR_INDICES(i, counts) {
    *offsets = i[0] * patches->staged_plane;
    for (int index = 1; index < AXES; index++) *offsets += i[index] * axes[index].gap * axes[index].staged_stride;
    offsets++;
  }
}

void list_kernel_elements(const Patches *patches, const Window *window, int64_t *elements) {
  const Axis *axes = patches->axes;
  const int64_t counts[AXES] = {1, axes[1].taps, axes[2].taps, axes[3].taps};
  FOR_INDICES(i, counts) {
    *elements = 0;
    for (int index = 1; index < AXES; index++)
      *elements = *elements * window->kernel[index - 1] + axes[index].first_tap + i[index] * axes[index].tap_step;
    elements++;
  }
}

void locate_box(const Patches *patches, int64_t index, Box *box) {
  int64_t origin = 0, source_steps[AXES], target_steps[AXES], positions = 0;
  for (int at = AXES; at-- > 0;) {
    const Axis *axis = &patches->axes[at];
    const int64_t pieces = count_ranges(axis->positions, axis->box);
    box->begin[at] = index % pieces * axis->box;
    box->count[at] = least(axis->box, axis->positions - box->begin[at]);
    index /= pieces;
    origin += (axis->first_target + box->begin[at] * axis->target_step) * axis->target_stride;
    source_steps[at] = axis->step * axis->staged_stride;
    target_steps[at] = axis->target_step * axis->target_stride;
  }
  const int64_t lines[AXES] = {1, box->count[0], box->count[1], box->count[2]}, width = box->count[3];
  FOR_INDICES(i, lines) {
    const int64_t source = i[1] * source_steps[0] + i[2] * source_steps[1] + i[3] * source_steps[2];
    const int64_t target = i[1] * target_steps[0] + i[2] * target_steps[1] + i[3] * target_steps[2];
    for (int64_t j = 0; j < width; j++) {
      box->sources[positions + j] = source + j * source_steps[3];
      box->targets[positions + j] = origin + target + j * target_steps[3];
    }
    positions += width;
  }
  box->positions = positions;
}

VECTORIZED static void stage_lines(const Patches *patches, const Box *box, const float *source, int64_t channels, float *staged) {
  const Axis *axes = patches->axes;
  int64_t inside[AXES], from = 0, to = 0;
  int has_padding = 0, is_outside = 0;
  for (int at = 0; at < AXES; at++) {
    const int64_t first = axes[at].first + box->begin[at] * axes[at].step, size = span(&axes[at], box->count[at]);
    inside[at] = least(first + size, axes[at].source_size) - greatest(first, 0);
    from += greatest(first, 0) * axes[at].source_stride;
    to += greatest(-first, 0) * axes[at].staged_stride;
    has_padding |= inside[at] < size;
    is_outside |= inside[at] < 1;
  }
  const int64_t lines[AXES] = {1, inside[0], inside[1], 1}, from_step = axes[2].source_stride, to_step = axes[2].staged_stride;
  for (int64_t channel = 0; channel < channels; channel++, from += patches->source_plane, staged += patches->staged_plane) {
    if (has_padding) memset(staged, 0, (size_t)patches->staged_plane * sizeof(float));
    if (is_outside) continue;
    prefetch_run(source + from + patches->source_plane, inside[2] * from_step);
    FOR_INDICES(i, lines) {
      const float *line = source + from + i[1] * axes[0].source_stride + i[2] * axes[1].source_stride;
      float *copy = staged + to + i[1] * axes[0].staged_stride + i[2] * axes[1].staged_stride;
      for (int64_t row = 0; row < inside[2]; row++) copy_line(copy + row * to_step, line + row * from_step, inside[3]);
    }
  }
}

void stage(const Patches *patches, const Box *box, const float *source, int64_t channels, float *staged) {
  stage_lines(patches, box, source, channels, staged);
}
