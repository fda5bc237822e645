/* Works out the factors of a ChannelMap and applies them: BatchNorm, GroupNorm, and scales of channels. */
#include "convolutions/channel_map.h"

INLINE int is_per_channel(const Tensor *factors, int64_t samples, int64_t channels) {
  return is_absent_or(factors, channels) || factors->size == samples * channels;
}

VECTORIZED static void fill_factors(const NormArgs *args, const ChannelMap *map, int64_t sample) {
  const int64_t channels = map->channels, first = sample * map->period;
  const float *scale = optional(args->scale), *shift = optional(args->shift);
  const float *mean = optional(args->mean), *variance = optional(args->variance), epsilon = args->epsilon;
  float *center = map->center + first, *gain = map->gain + first, *offset = map->offset + first;
  if (mean && !args->norm_groups) {
    SIMD for (int64_t i = 0; i < channels; i++) center[i] = mean[i], gain[i] = 1 / sqrtf(variance[i] + epsilon);
  } else {
    const int64_t groups = mean ? args->norm_groups : 1, width = channels / groups;
    for (int64_t group = 0; group < groups; group++) {
      const float middle = mean ? mean[sample * groups + group] : 0;
      const float inverse = mean ? 1 / sqrtf(variance[sample * groups + group] + epsilon) : 1;
      for (int64_t i = group * width; i < (group + 1) * width; i++) center[i] = middle, gain[i] = inverse;
    }
  }
  if (scale) {
    scale += place_in(args->scale, channels, sample, 0);
    SIMD for (int64_t i = 0; i < channels; i++) gain[i] *= scale[i];
  }
  if (shift) memcpy(offset, shift + place_in(args->shift, channels, sample, 0), (size_t)channels * sizeof(float));
  else memset(offset, 0, (size_t)channels * sizeof(float));
  for (int64_t i = channels; i < map->period; i++)
    center[i] = center[i - channels], gain[i] = gain[i - channels], offset[i] = offset[i - channels];
}

const char *read_channel_map(Call *call, const NormArgs *args, const Tensor *x, int channels_first, ChannelMap *map) {
  if (args->activation < 0 || args->activation > ACTIVATION_TANH_GELU || args->norm_groups < 0) return BAD_ATTRIBUTES;
  if (x->rank < 2) return BAD_SHAPES;
  const int64_t batch = x->dims[0], channels = channels_of(x, channels_first), groups = args->norm_groups;
  if (!channels || (groups && channels % groups) || !is_per_channel(args->scale, batch, channels) ||
      !is_per_channel(args->shift, batch, channels) || !is_absent_or(args->mean, groups ? batch * groups : channels) ||
      args->variance->size != args->mean->size)
    return BAD_SHAPES;
  const int varies = groups || args->scale->size > channels || args->shift->size > channels;
  *map = (ChannelMap){.samples = varies ? greatest(1, batch) : 1, .channels = channels, .plane = plane_of(x, channels_first),
                      .activation = {(int)args->activation, args->low, args->high}};
  map->period = period_of(channels, map->plane);
  map->pixels = x->size / channels / map->samples;
  if (!args->activation && !args->scale->size && !args->shift->size && !args->mean->size) return NULL;
  const int64_t size = round_up(map->samples * map->period, LANES);
  if (!(map->center = temporary(call, 3 * size, sizeof(float)))) return NO_MEMORY;
  map->gain = map->center + size;
  map->offset = map->gain + size;
  for (int64_t sample = 0; sample < map->samples; sample++) fill_factors(args, map, sample);
  return NULL;
}

/* Rows are short, so a call to memcpy would cost more than the copy. The last piece overlaps the one before. */
INLINE void copy_in_pieces(Matrix to, Matrix from, int64_t count, int64_t width, int64_t piece) {
  for (int64_t row = 0; row < count; row++, to.data += to.stride, from.data += from.stride) {
    for (int64_t at = 0; at + piece < width; at += piece) memcpy(to.data + at, from.data + at, (size_t)piece * sizeof(float));
    memcpy(to.data + width - piece, from.data + width - piece, (size_t)piece * sizeof(float));
  }
}

VECTORIZED static void copy_rows(const Matrix *to, const Matrix *from, int64_t count, int64_t width) {
  if (width >= 16) copy_in_pieces(*to, *from, count, width, 16);
  else if (width >= 8) copy_in_pieces(*to, *from, count, width, 8);
  else if (width >= 4) copy_in_pieces(*to, *from, count, width, 4);
  else if (width >= 2) copy_in_pieces(*to, *from, count, width, 2);
  else if (width) copy_in_pieces(*to, *from, count, 1, 1);
}

void copy_pixels(Matrix to, Matrix from, int64_t count, int64_t width) {
  if (to.stride == width && from.stride == width) width *= count, count = 1;
  copy_rows(&to, &from, count, width);
}

INLINE void map_loop(int kind, const ChannelMap *map, int64_t first, Matrix to, Matrix from, int64_t count, int64_t width) {
  const float *center = map->center + first, *gain = map->gain + first, *offset = map->offset + first;
  const Activation activation = map->activation;
  for (int64_t row = 0; row < count; row++, to.data += to.stride, from.data += from.stride)
    SIMD for (int64_t i = 0; i < width; i++)
      to.data[i] = activate(kind, activation, (from.data[i] - center[i]) * gain[i] + offset[i]);
}

VECTORIZED static void map_rows(const ChannelMap *map, int64_t first, const Matrix *to, const Matrix *from, int64_t count, int64_t width) {
  WITH_ACTIVATION(map->activation.kind, map_loop, map, first, *to, *from, count, width)
}

void map_pixels(const ChannelMap *map, int64_t sample, int64_t channel, Matrix to, Matrix from, int64_t count, int64_t width) {
  if (!map->center) return copy_pixels(to, from, count, width);
  const int64_t first = (map->samples > 1 ? sample * map->period : 0) + channel, period = map->period;
  if (width < period && width == map->channels && to.stride == width && from.stride == width) {
    const int64_t whole = count * width / period;
    map_rows(map, first, &(Matrix){to.data, period}, &(Matrix){from.data, period}, whole, period);
    to.data += whole * period;
    from.data += whole * period;
    width = count * width - whole * period;
    count = 1;
  }
  map_rows(map, first, &to, &from, count, width);
}

typedef struct {
  ChannelMap map;
  Periods periods;
  float *x, *y;
  Epilogue epilogue;
} Normalization;

VECTORIZED static void normalize_part(void *opaque, int64_t index, int64_t _) {
  const Normalization *job = opaque;
  const int64_t period = job->periods.period, sample = index / job->periods.parts;
  const int64_t begin = part_begin(job->periods, index), end = begin + part_size(job->periods, index);
  for (int64_t at = begin; at < end; at += period) {
    const int64_t width = least(period, end - at);
    fetch_run(job->x + at + FETCH_DISTANCE, width);
    fetch_run(job->y + at + FETCH_DISTANCE, width);
    fetch_epilogue(job->epilogue, at + FETCH_DISTANCE, width);
    map_pixels(&job->map, sample, 0, (Matrix){job->y + at}, (Matrix){job->x + at}, 1, width);
    apply_epilogue(job->epilogue, job->y, at, width);
  }
}

INLINE void plane_loop(int kind, const ChannelMap *map, int64_t place, float *y, const float *x) {
  const float center = map->center[place], gain = map->gain[place], offset = map->offset[place];
  const Activation activation = map->activation;
  SIMD for (int64_t i = 0; i < map->plane; i++) y[i] = activate(kind, activation, (x[i] - center) * gain + offset);
}

VECTORIZED static void normalize_planes(void *opaque, int64_t begin, int64_t end) {
  const Normalization job = *(Normalization *)opaque;
  for (Plane plane = plane_at(&job.map, begin); plane.index < end; plane = next_plane(&job.map, plane)) {
    const int64_t at = plane.index * job.map.plane;
    WITH_ACTIVATION(job.map.activation.kind, plane_loop, &job.map, factors_of_plane(&job.map, plane), job.y + at, job.x + at)
    apply_epilogue(job.epilogue, job.y, at, job.map.plane);
  }
}

const char *normalize_kernel(Call *call, const NormalizeArgs *args) {
  Normalization job = {.x = args->x->data};
  const ChannelMap *map = &job.map;
  const char *problem = read_channel_map(call, &args->norm, args->x, args->channels_first != 0, &job.map);
  if (problem) return problem;
  if (!read_epilogue(&args->epilogue, args->x->size, &job.epilogue)) return BAD_SHAPES;
  if (args->x->size && !map->center) return BAD_ATTRIBUTES;
  if (!(job.y = output_like(call, NORMALIZE_Y, args->x))) return NO_MEMORY;
  job.periods = plan_map(call, map);
  if (map->plane > 1) for_ranges(call, args->x->size / map->plane, rows_per_task(map->plane), normalize_planes, &job);
  else for_ranges(call, map->samples * job.periods.parts, 1, normalize_part, &job);
  return NULL;
}
