/* Interpolation at the points of a grid, in images and volumes with their channels first, and its gradients.
 *
 * The corners around a block of points are found once, and then serve every channel. */
#include "kernel.h"

enum { POINTS = 128, TAPS = 4, CORNERS = 16, OUTSIDE = -1 };

typedef struct {
  const SamplingArgs *args;
  const float *grad;
  float *result;
  int64_t rank, batch, channels, area, points, blocks;
  int taps, corners; /* the neighbours of a point along one axis, and in all */
  int64_t groups; /* of channels, for the image's gradient */
} Sampling;

/* Along one axis, the neighbours of each point. */
typedef struct {
  int32_t offsets[TAPS][POINTS];
  float weights[TAPS][POINTS], slopes[TAPS][POINTS]; /* the slopes are those of the weights */
} Axis;

typedef struct {
  int64_t count;
  Axis axes[SPATIAL]; /* in the grid's order, from the image's last axis on */
  int32_t offsets[CORNERS][POINTS];
  float weights[CORNERS][POINTS];
} Block;

INLINE int tap_of(const Sampling *job, int corner, int axis) { return corner >> axis * job->args->mode & (job->taps - 1); }

INLINE void reflect(const SamplingArgs *args, float *x, float *slopes, int64_t count, float last) {
  const float margin = args->aligns_corners ? 0 : 0.5f, span = args->aligns_corners ? larger(last, 1) : last + 1;
  SIMD for (int64_t i = 0; i < count; i++) {
    const float shifted = x[i] + margin, period = 2 * span;
    const float distance = fabsf(shifted) - floorf(fabsf(shifted) / period) * period;
    slopes[i] = (shifted < 0) == (distance < span) ? -slopes[i] : slopes[i];
    x[i] = (distance < span ? distance : period - distance) - margin;
  }
}

/* A point at or beyond a bound has no slope. */
INLINE void clamp(float *x, float *slopes, int64_t count, float low, float high) {
  SIMD for (int64_t i = 0; i < count; i++) {
    const float raised = x[i] < low ? low : x[i];
    slopes[i] = (x[i] <= low) | (x[i] >= high) ? 0 : slopes[i];
    x[i] = raised > high ? high : raised;
  }
}

INLINE void move_inside(const SamplingArgs *args, float *x, float *slopes, int64_t count, float last) {
  if (args->padding == PADDING_REFLECTION) reflect(args, x, slopes, count, last);
  clamp(x, slopes, count, 0, last);
}

/* Gives the weight of one neighbour, and its slope. */
INLINE void weigh(int64_t mode, int tap, const float *x, const float *slopes, int64_t count, Axis *axis) {
  const float cubic = -0.75f; /* the coefficient of cubic convolution */
  const int is_above = 2 * tap >= 1 << mode, is_far = mode == INTERPOLATION_CUBIC && (tap == 0 || tap == 3);
  SIMD for (int64_t i = 0; i < count; i++) {
    const float fraction = x[i] - floorf(x[i]);
    const float gap = is_above ? 1 - fraction : fraction, rest = is_above ? fraction : 1 - fraction;
    float weight = mode == INTERPOLATION_NEAREST ? 1 + 0 * x[i] : rest, slope = mode == INTERPOLATION_NEAREST ? 0 : -1;
    if (is_far) {
      weight = cubic * gap * rest * rest;
      slope = cubic * rest * (1 - 3 * gap);
    } else if (mode == INTERPOLATION_CUBIC) {
      weight = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1;
      slope = (3 * (cubic + 2) * gap - 2 * (cubic + 3)) * gap;
    }
    axis->weights[tap][i] = weight;
    axis->slopes[tap][i] = (is_above ? -slope : slope) * slopes[i];
  }
}

INLINE void find_neighbours(const SamplingArgs *args, int mode, float *x, int64_t count, int32_t size, int32_t stride, Axis *axis) {
  const float last = (float)(size - 1), scale = (args->aligns_corners ? last : (float)size) / 2;
  float slopes[POINTS], places[POINTS];
  /* These round as PyTorch does, since a point on a pixel gets the slope of the side that it is rounded to. */
  if (args->aligns_corners) SIMD for (int64_t i = 0; i < count; i++) x[i] = (x[i] + 1) * scale;
  else SIMD for (int64_t i = 0; i < count; i++) x[i] = (float)((double)(x[i] + 1) * scale - 0.5);
  SIMD for (int64_t i = 0; i < count; i++) slopes[i] = scale;
  if (args->padding == PADDING_ZEROS) clamp(x, slopes, count, -TAPS, last + TAPS);
  else if (mode != INTERPOLATION_CUBIC) move_inside(args, x, slopes, count, last);
  for (int tap = 0; tap < 1 << mode; tap++) weigh(mode, tap, x, slopes, count, axis);
  for (int tap = 0; tap < 1 << mode; tap++) {
    const float step = (float)(tap - (mode == INTERPOLATION_CUBIC));
    SIMD for (int64_t i = 0; i < count; i++) places[i] = mode == INTERPOLATION_NEAREST ? nearbyintf(x[i]) : floorf(x[i]) + step;
    if (mode == INTERPOLATION_CUBIC && args->padding != PADDING_ZEROS) move_inside(args, places, slopes, count, last);
    SIMD for (int64_t i = 0; i < count; i++) {
      const int32_t index = (int32_t)larger(places[i], -1); /* a NaN stays in the weights alone */
      axis->offsets[tap][i] = (index >= 0) & (index < size) ? index * stride : OUTSIDE;
    }
  }
}

VECTORIZED static void find_corners(const Sampling *job, int64_t sample, int64_t first, Block *block) {
  const int64_t rank = job->rank, count = block->count = least(POINTS, job->points - first);
  const float *grid = (const float *)job->args->grid->data + (sample * job->points + first) * rank;
  int32_t stride = 1;
  for (int64_t axis = 0; axis < rank; axis++) {
    const int32_t size = (int32_t)job->args->image->dims[rank + 1 - axis];
    float x[POINTS];
    if (rank == 2) SIMD for (int64_t i = 0; i < count; i++) x[i] = grid[i * 2 + axis];
    else SIMD for (int64_t i = 0; i < count; i++) x[i] = grid[i * 3 + axis];
    Axis *found = &block->axes[axis];
    switch (job->args->mode) { /* so that each has its own loops */
    case INTERPOLATION_NEAREST: find_neighbours(job->args, INTERPOLATION_NEAREST, x, count, size, stride, found); break;
    case INTERPOLATION_LINEAR: find_neighbours(job->args, INTERPOLATION_LINEAR, x, count, size, stride, found); break;
    default: find_neighbours(job->args, INTERPOLATION_CUBIC, x, count, size, stride, found);
    }
    stride *= size;
  }
  for (int corner = 0; corner < job->corners; corner++) {
    int32_t *offsets = block->offsets[corner];
    float *weights = block->weights[corner];
    memcpy(offsets, block->axes[0].offsets[tap_of(job, corner, 0)], (size_t)count * sizeof(int32_t));
    memcpy(weights, block->axes[0].weights[tap_of(job, corner, 0)], (size_t)count * sizeof(float));
    for (int axis = 1; axis < rank; axis++) {
      const int32_t *steps = block->axes[axis].offsets[tap_of(job, corner, axis)];
      const float *factors = block->axes[axis].weights[tap_of(job, corner, axis)];
      SIMD for (int64_t i = 0; i < count; i++) {
        offsets[i] = (offsets[i] | steps[i]) < 0 ? OUTSIDE : offsets[i] + steps[i];
        weights[i] *= factors[i];
      }
    }
  }
}

INLINE const float *plane_of(const Sampling *job, int64_t plane) {
  return (const float *)job->args->image->data + plane * job->area;
}

/* Adds to each sum its factor times its pixel, which is 0 outside the image. */
INLINE void add_pixels(float *sums, const float *factors, const float *plane, const int32_t *offsets, int64_t count) {
  SIMD for (int64_t i = 0; i < count; i++) {
    union { float number; int32_t bits; } pixel = {plane[offsets[i] < 0 ? 0 : offsets[i]]};
    pixel.bits &= -(offsets[i] >= 0); /* a condition would keep the loop from being vectorized */
    sums[i] += factors[i] * pixel.number;
  }
}

VECTORIZED static void interpolate(void *opaque, int64_t begin, int64_t end) {
  const Sampling *job = opaque;
  Block block;
  for (int64_t task = begin; task < end; task++) {
    const int64_t sample = task / job->blocks, first = task % job->blocks * POINTS;
    find_corners(job, sample, first, &block);
    for (int64_t plane = sample * job->channels; plane < (sample + 1) * job->channels; plane++) {
      float *y = job->result + plane * job->points + first;
      memset(y, 0, (size_t)block.count * sizeof(float));
      for (int corner = 0; corner < job->corners; corner++)
        add_pixels(y, block.weights[corner], plane_of(job, plane), block.offsets[corner], block.count);
    }
  }
}

VECTORIZED static void find_slopes(void *opaque, int64_t begin, int64_t end) {
  const Sampling *job = opaque;
  const int rank = (int)job->rank;
  Block block;
  for (int64_t task = begin; task < end; task++) {
    const int64_t sample = task / job->blocks, first = task % job->blocks * POINTS;
    find_corners(job, sample, first, &block);
    float pulls[CORNERS][POINTS]; /* the gradient of each corner's weight */
    memset(pulls, 0, sizeof pulls[0] * (size_t)job->corners);
    for (int64_t plane = sample * job->channels; plane < (sample + 1) * job->channels; plane++)
      for (int corner = 0; corner < job->corners; corner++)
        add_pixels(pulls[corner], job->grad + plane * job->points + first, plane_of(job, plane), block.offsets[corner], block.count);
    float *result = job->result + (sample * job->points + first) * rank;
    for (int axis = 0; axis < rank; axis++) {
      float sums[POINTS] = {0}, terms[POINTS];
      for (int corner = 0; corner < job->corners; corner++) {
        const float *slopes = block.axes[axis].slopes[tap_of(job, corner, axis)];
        SIMD for (int64_t i = 0; i < block.count; i++) terms[i] = pulls[corner][i] * slopes[i];
        for (int other = 0; other < rank; other++)
          if (other != axis) SIMD for (int64_t i = 0; i < block.count; i++) terms[i] *= block.axes[other].weights[tap_of(job, corner, other)][i];
        SIMD for (int64_t i = 0; i < block.count; i++) sums[i] += terms[i];
      }
      for (int64_t i = 0; i < block.count; i++) result[i * rank + axis] = sums[i];
    }
  }
}

/* Each task owns some planes of one sample, and adds to them in order. */
VECTORIZED static void spread(void *opaque, int64_t begin, int64_t end) {
  const Sampling *job = opaque;
  Block block;
  for (int64_t task = begin; task < end; task++) {
    const int64_t sample = task / job->groups;
    const int64_t start = task * job->channels / job->groups, stop = (task + 1) * job->channels / job->groups;
    memset(job->result + start * job->area, 0, (size_t)((stop - start) * job->area) * sizeof(float));
    for (int64_t first = 0; first < job->points; first += POINTS) {
      find_corners(job, sample, first, &block);
      for (int64_t plane = start; plane < stop; plane++) {
        const float *grad = job->grad + plane * job->points + first;
        float *sums = job->result + plane * job->area;
        for (int corner = 0; corner < job->corners; corner++)
          for (int64_t i = 0; i < block.count; i++)
            if (block.offsets[corner][i] >= 0) sums[block.offsets[corner][i]] += block.weights[corner][i] * grad[i];
      }
    }
  }
}

static const char *prepare(const SamplingArgs *args, const Tensor *grad, Sampling *job) {
  const Tensor *image = args->image, *grid = args->grid;
  const int64_t rank = (int64_t)image->rank - 2;
  if (args->padding < PADDING_ZEROS || args->padding > PADDING_REFLECTION) return BAD_ATTRIBUTES;
  if (args->mode < 0 || args->mode > (rank == 2 ? INTERPOLATION_CUBIC : INTERPOLATION_LINEAR)) return BAD_ATTRIBUTES;
  if (rank < 2 || rank > SPATIAL || grid->rank != image->rank) return BAD_SHAPES;
  if (grid->dims[0] != image->dims[0] || grid->dims[rank + 1] != rank) return BAD_SHAPES;
  *job = (Sampling){args, grad ? grad->data : NULL, NULL, rank, image->dims[0], image->dims[1], .area = 1, .points = 1};
  for (int64_t axis = 0; axis < rank; axis++) {
    job->area *= image->dims[axis + 2];
    job->points *= grid->dims[axis + 1];
  }
  job->taps = 1 << args->mode;
  job->corners = 1 << args->mode * rank;
  job->blocks = count_ranges(job->points, POINTS);
  if (job->area > 1 << 30) return "an image has over 2^30 pixels";
  return job->area && (!grad || grad->size == job->batch * job->channels * job->points) ? NULL : BAD_SHAPES;
}

static const char *for_blocks(Call *call, Sampling *job, const Tensor *like, void (*body)(void *, int64_t, int64_t)) {
  if (!(job->result = output_like(call, 0, like))) return NO_MEMORY;
  for_ranges(call, job->batch * job->blocks, rows_per_task(POINTS * (job->channels + 1) * job->corners), body, job);
  return NULL;
}

const char *pixel_sample_kernel(Call *call, const PixelSampleArgs *args) {
  Sampling job;
  const char *problem = prepare(&args->sampling, NULL, &job);
  if (problem) return problem;
  Tensor result = *args->sampling.image;
  memcpy(result.dims + 2, args->sampling.grid->dims + 1, (size_t)job.rank * sizeof(int64_t));
  return for_blocks(call, &job, &result, interpolate);
}

const char *pixel_sample_grid_grad_kernel(Call *call, const PixelSampleGridGradArgs *args) {
  Sampling job;
  const char *problem = prepare(&args->sampling, args->grad, &job);
  return problem ? problem : for_blocks(call, &job, args->sampling.grid, find_slopes);
}

const char *pixel_sample_image_grad_kernel(Call *call, const PixelSampleImageGradArgs *args) {
  Sampling job;
  const char *problem = prepare(&args->sampling, args->grad, &job);
  if (problem) return problem;
  if (!(job.result = output_like(call, 0, args->sampling.image))) return NO_MEMORY;
  job.groups = least(job.channels, count_ranges(call->threads, greatest(job.batch, 1)));
  for_ranges(call, job.batch * job.groups, 1, spread, &job);
  return NULL;
}
