/* What normalization does to each element once the statistics are known, together with the activation behind it.
 *
 * A convolution applies the map as it reads its input, so the mapped tensor need never be stored. */
#ifndef ORT_TRAINER_CHANNEL_MAP_H
#define ORT_TRAINER_CHANNEL_MAP_H

#include "layers/activations.h"
#include "products/tiles.h"

typedef struct {
  int kind;
  float low, high; /* the bounds, or in `low` the slope of a leaky ReLU */
} Activation;

/* y = activation((x - center) * gain + offset) */
typedef struct {
  float *center, *gain, *offset; /* all NULL if y is x */
  int64_t samples, pixels, channels; /* samples that share their factors count as one */
  int64_t period; /* a sample's factors repeat up to this length, so that few channels still fill the vectors */
  int64_t plane;  /* the elements that a channel has side by side, which is 1 if the channels come last */
  Activation activation;
} ChannelMap;

const char *read_channel_map(Call *, const NormArgs *, const Tensor *x, int channels_first, ChannelMap *);

/* Maps so many pixels of one sample, from this channel on. */
void map_pixels(const ChannelMap *, int64_t sample, int64_t channel, Matrix to, Matrix from, int64_t count, int64_t width);
void copy_pixels(Matrix to, Matrix from, int64_t count, int64_t width);

/* Where a channel of a sample has its place in the scale or the shift. */
INLINE int64_t place_in(const Tensor *factors, int64_t channels, int64_t sample, int64_t channel) {
  return factors->size > channels ? sample * channels + channel : channel;
}

INLINE int64_t channels_of(const Tensor *x, int channels_first) { return x->rank < 2 ? 0 : x->dims[channels_first ? 1 : x->rank - 1]; }
INLINE int64_t plane_of(const Tensor *x, int channels_first) { return channels_first && x->size ? x->size / x->dims[0] / x->dims[1] : 1; }

INLINE int64_t period_of(int64_t channels, int64_t plane) {
  int64_t period = channels;
  while (plane == 1 && channels < 8 * LANES && (period < 8 * LANES || period % LANES)) period += channels;
  return period;
}

/* Each sample's elements as rows of one period, of which the last may be shorter, in parts for the threads. */
typedef struct {
  int64_t size, period, rows, parts;
} Periods;

INLINE Periods plan_periods(const Call *call, int64_t samples, int64_t size, int64_t period) {
  enum { MOST_ROWS = 512 }; /* that are summed in float32 */
  const int64_t share = count_ranges(samples * count_ranges(size, period), 4 * call->threads);
  const int64_t rows = least(MOST_ROWS, greatest(share, rows_per_task(period)));
  return (Periods){size, period, rows, count_ranges(size, rows * period)};
}
/* With the channels first, each sample of the batch is a part, and the threads share the planes. */
INLINE Periods plan_planes(int64_t size, int64_t channels, int64_t plane) {
  return (Periods){size, channels, plane, size / channels / plane};
}

INLINE int64_t part_begin(Periods periods, int64_t index) {
  return index / periods.parts * periods.size + index % periods.parts * periods.rows * periods.period;
}
INLINE int64_t part_size(Periods periods, int64_t index) {
  return least(periods.rows * periods.period, periods.size - index % periods.parts * periods.rows * periods.period);
}

INLINE Periods plan_map(const Call *call, const ChannelMap *map) {
  const int64_t size = map->pixels * map->channels;
  return map->plane > 1 ? plan_planes(size, map->channels, map->plane) : plan_periods(call, map->samples, size, map->period);
}

/* A plane of the batch. Walking from one to the next spares small ones the divisions. */
typedef struct {
  int64_t index, channel;
} Plane;

INLINE Plane plane_at(const ChannelMap *map, int64_t index) { return (Plane){index, index % map->channels}; }
INLINE Plane next_plane(const ChannelMap *map, Plane plane) {
  return (Plane){plane.index + 1, plane.channel + 1 < map->channels ? plane.channel + 1 : 0};
}
INLINE int64_t factors_of_plane(const ChannelMap *map, Plane plane) { return map->samples > 1 ? plane.index : plane.channel; }

/* Asks for what a walk through memory reaches a little later. The processor's own foresight ends with each page. */
enum { FETCH_DISTANCE = 512 };
INLINE void fetch_run(const float *x, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) __builtin_prefetch(x + i);
}
INLINE void fetch_epilogue(Epilogue epilogue, int64_t at, int64_t count) {
  if (epilogue.addend) fetch_run(epilogue.addend + at, count);
  if (epilogue.gate) fetch_run(epilogue.gate + at, count);
}

/* With a constant `kind`, these two vectorize. NaN passes through, and the slope at each kink is PyTorch's. */
INLINE float activate(int kind, Activation given, float x) {
  switch (kind) {
    case ACTIVATION_RELU: return x < 0 ? 0 : x;
    case ACTIVATION_HARDTANH:
    case ACTIVATION_CLIP: return x = given.low > x ? given.low : x, given.high < x ? given.high : x;
    case ACTIVATION_LEAKY_RELU: return x > 0 ? x : x * given.low;
    case ACTIVATION_HARDSWISH: return x * (x <= -3 ? 0 : x >= 3 ? 1 : x * (1.0f / 6) + 0.5f);
    case ACTIVATION_SILU: return x * silu(x).share;
    case ACTIVATION_GELU: return x * erf_gelu(x).share;
    case ACTIVATION_TANH_GELU: return x * tanh_gelu(x).share;
    default: return x;
  }
}

INLINE float pass_back(int kind, Activation given, float x, float grad) {
  switch (kind) {
    case ACTIVATION_RELU: return x <= 0 ? 0 : grad;
    case ACTIVATION_HARDTANH: return (x > given.low) & (x < given.high) ? grad : 0;
    case ACTIVATION_CLIP: return (x >= given.low) & (x <= given.high) ? grad : 0;
    case ACTIVATION_LEAKY_RELU: return x > 0 ? grad : grad * given.low;
    case ACTIVATION_HARDSWISH: return grad * (x <= -3 ? 0 : x >= 3 ? 1 : x * (1.0f / 3) + 0.5f);
    case ACTIVATION_SILU: return grad * silu(x).slope;
    case ACTIVATION_GELU: return grad * erf_gelu(x).slope;
    case ACTIVATION_TANH_GELU: return grad * tanh_gelu(x).slope;
    default: return grad;
  }
}

/* Calls loop(kind, ...) with the kind as a constant. */
#define WITH_ACTIVATION(kind, loop, ...)                                        \
  switch (kind) {                                                               \
    case ACTIVATION_RELU: loop(ACTIVATION_RELU, __VA_ARGS__); break;            \
    case ACTIVATION_HARDTANH: loop(ACTIVATION_HARDTANH, __VA_ARGS__); break;    \
    case ACTIVATION_CLIP: loop(ACTIVATION_CLIP, __VA_ARGS__); break;            \
    case ACTIVATION_LEAKY_RELU: loop(ACTIVATION_LEAKY_RELU, __VA_ARGS__); break; \
    case ACTIVATION_HARDSWISH: loop(ACTIVATION_HARDSWISH, __VA_ARGS__); break;  \
    case ACTIVATION_SILU: loop(ACTIVATION_SILU, __VA_ARGS__); break;            \
    case ACTIVATION_GELU: loop(ACTIVATION_GELU, __VA_ARGS__); break;            \
    case ACTIVATION_TANH_GELU: loop(ACTIVATION_TANH_GELU, __VA_ARGS__); break;  \
    default: loop(ACTIVATION_NONE, __VA_ARGS__);                                \
  }

#endif
