/* Max and average pooling and their gradients. Windows are cut to the image, so their size costs nothing beyond it. */
#include "convolutions/window.h"

typedef struct {
  Window window;
  Images x, y;
  int takes_maximum, counts_pads;
  int channels_first; /* each plane is then an image of one channel */
  const float *inputs, *maxima, *grad;
  float *result;
  int64_t block_width, blocks, blocks_per_task; /* of channels, for the gradient */
} Pooling;

static int read_pooled(const Pooling *job, const Tensor *tensor, Images *images) {
  if (!job->channels_first) return read_images(tensor->dims, tensor->rank, images);
  return read_listed_images(&(Tensor){(void *)tensor->dims, (int64_t)tensor->rank}, images);
}

/* Makes the output, after which planes count as images. */
static int start_result(Call *call, Pooling *job, const Images *images, size_t rank) {
  int64_t dims[2 + SPATIAL] = {images->batch, images->channels};
  for (size_t axis = 2; axis < rank; axis++) dims[axis] = images->sizes[axis + SPATIAL - rank];
  job->result = job->channels_first ? new_output(call, 0, dims, rank) : new_images(call, 0, images, rank);
  if (job->channels_first) {
    job->x.batch = job->y.batch = dims[0] * dims[1];
    job->x.channels = job->y.channels = 1;
  }
  return job->result != NULL;
}

/* The part of one window that lies in the image. */
typedef struct {
  int64_t first, counts[SPATIAL], steps[SPATIAL]; /* in elements of one sample */
  float divisor;
} Footprint;

INLINE Footprint footprint_at(const Pooling *job, const int64_t *position) {
  const Window *window = &job->window;
  Footprint found = {.divisor = 1};
  int64_t stride = job->x.channels;
  for (int axis = SPATIAL - 1; axis >= 0; axis--) {
    const int64_t size = job->x.sizes[axis], gap = window->dilations[axis], taps = window->kernel[axis];
    const int64_t before = window->pads_before[axis], start = position[axis] * window->strides[axis];
    const Span inside = steps_inside(start - before, gap, taps, size);
    found.first += (start - before + inside.begin * gap) * stride;
    found.counts[axis] = inside.end - inside.begin;
    found.steps[axis] = gap * stride;
    found.divisor *= (float)(job->counts_pads ? steps_inside(start, gap, taps, before + size + window->pads_after[axis]).end : found.counts[axis]);
    stride *= size;
  }
  if (found.steps[2] == 1 && found.steps[1] == found.counts[2]) { /* whole lines of one channel are one run */
    found.counts[2] *= found.counts[1];
    found.counts[1] = 1;
  }
  return found;
}

#define FOR_PIXELS(footprint, at)                                                                          \
  for (int64_t d_ = 0; d_ < (footprint).counts[0]; d_++)                                                   \
    for (int64_t h_ = 0; h_ < (footprint).counts[1]; h_++)                                                 \
      for (int64_t w_ = 0, at = (footprint).first + d_ * (footprint).steps[0] + h_ * (footprint).steps[1]; \
           w_ < (footprint).counts[2]; w_++, at += (footprint).steps[2])

/* Returns 1 when it has gone round. */
INLINE int advance(int64_t *position, const int64_t *sizes) {
  for (int axis = SPATIAL - 1; axis >= 0; axis--) {
    if (++position[axis] < sizes[axis]) return 0;
    position[axis] = 0;
  }
  return 1;
}

enum { LONG_SUM = 256, PIECE = 256 };

INLINE void average_in_float64(float *y, const float *x, const Footprint *footprint, int64_t channels) {
  for (int64_t first = 0; first < channels; first += PIECE) {
    const int64_t width = least(PIECE, channels - first);
    double sums[PIECE] = {0};
    FOR_PIXELS(*footprint, at) SIMD for (int64_t i = 0; i < width; i++) sums[i] += x[at + first + i];
    SIMD for (int64_t i = 0; i < width; i++) y[first + i] = (float)sums[i] / footprint->divisor;
  }
}

/* With one channel, vectors lie along the lines of a window instead, if those have no gaps. */
#define FOR_LINES(footprint, at)                         \
  for (int64_t d_ = 0; d_ < (footprint).counts[0]; d_++) \
    for (int64_t h_ = 0, at = (footprint).first + d_ * (footprint).steps[0]; h_ < (footprint).counts[1]; h_++, at += (footprint).steps[1])

INLINE float larger_or_nan(float most, float next) { return (next > most) | (next != next) ? next : most; }

INLINE float pool_lines(const Pooling *job, const float *x, const Footprint *footprint) {
  const int64_t count = footprint->counts[2];
  float most = -INFINITY, part;
  double sum = 0;
  FOR_LINES(*footprint, at) {
    if (count < LANES) {
      for (int64_t i = at; i < at + count; i++) sum += x[i], most = larger_or_nan(most, x[i]);
    } else if (job->takes_maximum) {
      FOLD(part, most, larger_or_nan, i, count, x[at + i]);
      most = part;
    } else {
      _Pragma("omp simd reduction(+:sum) simdlen(8)") for (int64_t i = 0; i < count; i++) sum += x[at + i];
    }
  }
  return job->takes_maximum ? most : (float)sum / greatest(1, (int64_t)footprint->divisor);
}

INLINE void spread_lines(const Pooling *job, float *result, int64_t origin, int64_t from, const Footprint *footprint) {
  const int64_t count = footprint->counts[2];
  const float grad = job->grad[from], share = grad / footprint->divisor;
  FOR_LINES(*footprint, at) {
    if (!job->takes_maximum) SIMD for (int64_t i = at; i < at + count; i++) result[i] += share;
    else for (int64_t i = at; i < at + count; i++)
      if (!(job->inputs[origin + i] < job->maxima[from])) return (void)(result[i] += grad);
  }
}

VECTORIZED static void pool_pixels(void *opaque, int64_t begin, int64_t end) {
  const Pooling *job = opaque;
  const int64_t channels = job->x.channels, *sizes = job->y.sizes, pixel = begin % job->y.plane;
  int64_t position[SPATIAL] = {pixel / sizes[2] / sizes[1], pixel / sizes[2] % sizes[1], pixel % sizes[2]};
  const float *x = job->inputs + begin / job->y.plane * job->x.plane * channels;
  Footprint footprint = footprint_at(job, position);
  for (float *y = job->result + begin * channels; begin < end; begin++, y += channels) {
    if (job->y.plane > 1) footprint = footprint_at(job, position);
    if (footprint.steps[2] == 1) {
      *y = pool_lines(job, x, &footprint);
    } else if (job->takes_maximum) {
      SIMD for (int64_t i = 0; i < channels; i++) y[i] = -INFINITY;
      FOR_PIXELS(footprint, at) SIMD for (int64_t i = 0; i < channels; i++) y[i] = larger_or_nan(y[i], x[at + i]);
    } else if (footprint.divisor > LONG_SUM) {
      average_in_float64(y, x, &footprint, channels);
    } else {
      SIMD for (int64_t i = 0; i < channels; i++) y[i] = 0;
      FOR_PIXELS(footprint, at) SIMD for (int64_t i = 0; i < channels; i++) y[i] += x[at + i];
      SIMD for (int64_t i = 0; i < channels; i++) y[i] /= greatest(1, (int64_t)footprint.divisor);
    }
    if (advance(position, sizes)) x += job->x.plane * channels;
  }
}

static const char *pool(Call *call, Pooling *job, const Tensor *x, int64_t ceil_mode) {
  if (!is_valid_window(&job->window)) return BAD_ATTRIBUTES;
  if (!read_pooled(job, x, &job->x) || !suits_rank(&job->window, x->rank)) return BAD_SHAPES;
  job->y = (Images){job->x.batch, job->x.channels, .plane = 1};
  Window overhanging = job->window;
  for (int axis = 0; axis < SPATIAL; axis++) {
    const int64_t stride = overhanging.strides[axis], size = job->x.sizes[axis];
    if (ceil_mode) overhanging.pads_after[axis] += stride - 1;
    int64_t count = count_windows(&overhanging, axis, size);
    if (ceil_mode && (count - 1) * stride >= size + overhanging.pads_before[axis]) count--; /* it would start in the padding */
    job->y.plane *= job->y.sizes[axis] = count;
  }
  if (job->y.plane < 1) return BAD_SHAPES;
  job->inputs = x->data;
  if (!start_result(call, job, &job->y, x->rank)) return NO_MEMORY;
  const int64_t step = rows_per_task(job->x.channels * count_ranges(job->x.plane, job->y.plane));
  for_ranges(call, job->y.batch * job->y.plane, step, pool_pixels, job);
  return NULL;
}

const char *max_pool_kernel(Call *call, const MaxPoolArgs *args) {
  return pool(call, &(Pooling){args->window, .channels_first = args->channels_first != 0, .takes_maximum = 1}, args->x, args->ceil_mode);
}

const char *average_pool_kernel(Call *call, const AveragePoolArgs *args) {
  return pool(call, &(Pooling){args->window, .channels_first = args->channels_first != 0, .counts_pads = args->counts_pads != 0}, args->x, args->ceil_mode);
}

/* Clears a block's pixels only just before the windows reach them, so that they are still in cache. */
INLINE int64_t clear_up_to(float *result, int64_t cleared, int64_t end, int64_t size, int64_t channels, int64_t width) {
  if (width == channels && cleared < end) {
    end = cleared + round_up(greatest(end - cleared, least(size - cleared, PIECE)), channels);
    memset(result + cleared, 0, (size_t)(end - cleared) * sizeof(float));
    return end;
  }
  for (; cleared < end; cleared += channels) SIMD for (int64_t i = 0; i < width; i++) result[cleared + i] = 0;
  return cleared;
}

/* For a block of one sample's channels. It finds each window's winner again, which is cheaper than storing it. */
INLINE void spread_block(const Pooling *job, int64_t index, const Footprint *first_window, float *share) {
  const int64_t channels = job->x.channels, sample = index / job->blocks, first = index % job->blocks * job->block_width;
  const int64_t width = least(job->block_width, channels - first), size = job->x.plane * channels, origin = sample * size + first;
  float *result = job->result + origin;
  int64_t position[SPATIAL] = {0}, cleared = 0;
  for (int64_t pixel = 0; pixel < job->y.plane; pixel++, advance(position, job->y.sizes)) {
    const Footprint footprint = pixel ? footprint_at(job, position) : *first_window;
    if (!footprint.counts[0] || !footprint.counts[1] || !footprint.counts[2]) continue;
    const int64_t from = (sample * job->y.plane + pixel) * channels + first;
    int64_t last = footprint.first;
    for (int axis = 0; axis < SPATIAL; axis++) last += (footprint.counts[axis] - 1) * footprint.steps[axis];
    cleared = clear_up_to(result, cleared, last + 1, size, channels, width);
    SIMD for (int64_t i = 0; i < width; i++) share[i] = job->grad[from + i];
    if (footprint.steps[2] == 1) {
      spread_lines(job, result, origin, from, &footprint);
    } else if (job->takes_maximum) {
      const float *x = job->inputs + origin, *maxima = job->maxima + from;
      FOR_PIXELS(footprint, at) SIMD for (int64_t i = 0; i < width; i++) { /* the first of equal elements takes all */
        const float left = share[i], taken = x[at + i] < maxima[i] ? 0 : left;
        share[i] = x[at + i] < maxima[i] ? left : 0;
        result[at + i] += taken;
      }
    } else {
      SIMD for (int64_t i = 0; i < width; i++) share[i] /= footprint.divisor;
      FOR_PIXELS(footprint, at) SIMD for (int64_t i = 0; i < width; i++) result[at + i] += share[i];
    }
  }
  clear_up_to(result, cleared, size, size, channels, width);
}

VECTORIZED static void spread_blocks(void *opaque, int64_t task, float *scratch) {
  const Pooling *job = opaque;
  const int64_t end = least((task + 1) * job->blocks_per_task, job->x.batch * job->blocks);
  const Footprint first_window = footprint_at(job, (int64_t[SPATIAL]){0});
  for (int64_t index = task * job->blocks_per_task; index < end; index++) spread_block(job, index, &first_window, scratch);
}

static const char *spread(Call *call, Pooling *job, const Tensor *grad, size_t rank) {
  if (!is_valid_window(&job->window)) return BAD_ATTRIBUTES;
  if (grad->rank != rank || !read_pooled(job, grad, &job->y) || job->x.batch != job->y.batch || job->x.channels != job->y.channels)
    return BAD_SHAPES;
  job->grad = grad->data;
  if (!start_result(call, job, &job->x, rank)) return NO_MEMORY;
  if (!size_of(&job->x)) return NULL;
  job->block_width = round_up(count_ranges(job->x.channels, count_ranges(call->threads, job->x.batch)), LANES);
  job->blocks = count_ranges(job->x.channels, job->block_width);
  job->blocks_per_task = rows_per_task(job->x.plane * job->block_width);
  for_tasks(call, count_ranges(job->x.batch * job->blocks, job->blocks_per_task), job->block_width, spread_blocks, job);
  return NULL;
}

const char *max_pool_grad_kernel(Call *call, const MaxPoolGradArgs *args) {
  const Tensor *x = args->x;
  Pooling job = {args->window, .channels_first = args->channels_first != 0, .takes_maximum = 1, .inputs = x->data, .maxima = args->y->data};
  if (!read_pooled(&job, x, &job.x) || args->grad->size != args->y->size) return BAD_SHAPES;
  return spread(call, &job, args->grad, x->rank);
}

const char *average_pool_grad_kernel(Call *call, const AveragePoolGradArgs *args) {
  Pooling job = {args->window, .channels_first = args->channels_first != 0, .counts_pads = args->counts_pads != 0};
  return read_listed_images(args->x_shape, &job.x) ? spread(call, &job, args->grad, (size_t)args->x_shape->size) : BAD_SHAPES;
}
