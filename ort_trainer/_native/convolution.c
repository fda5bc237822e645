/* Convolution and the gradient of its input in up to three dimensions, as products with the patch matrix. */
#include "layer.h"

/* The forward convolution, or one set of remainders of its adjoint. */
typedef struct {
  Patches patches;
  const float *source, *weight, *bias;
  float *target, *packed;
  int64_t groups, reads, writes; /* the channels of a group on either side */
  int64_t read_stride, write_stride, group_stride; /* in the weight */
  int64_t *taps, *elements;
  Epilogue epilogue;
} Pass;

INLINE int64_t depth_of(const Pass *pass) { return pass->reads * pass->patches.taps; }
INLINE Panels weights_of(const Pass *pass, int64_t group) {
  return panels_at(pass->packed + group * panels_size(depth_of(pass), pass->writes), depth_of(pass));
}

static void pack_weights(void *opaque, int64_t begin, int64_t end) {
  const Pass *pass = opaque;
  const int64_t panels = count_ranges(pass->writes, PANEL), stride = pass->write_stride;
  for (int64_t index = begin; index < end; index++) {
    const int64_t group = index / panels, first = index % panels * PANEL, width = least(PANEL, pass->writes - first);
    const float *weight = pass->weight + group * pass->group_stride + first * stride;
    float *to = panels_from(weights_of(pass, group), 0, first).data;
    if (width < PANEL) memset(to, 0, (size_t)depth_of(pass) * PANEL * sizeof(float));
    for (int64_t read = 0; read < pass->reads; read++)
      for (int64_t tap = 0; tap < pass->patches.taps; tap++, to += PANEL) {
        const float *from = weight + read * pass->read_stride + pass->elements[tap];
        for (int64_t i = 0; i < width; i++) to[i] = from[i * stride];
      }
  }
}

/* Moves sums by position and channel to the target, whose channels start at `first`. */
VECTORIZED static void store_box(const Pass *pass, const Box *box, Matrix sums, int64_t first, int64_t channels) {
  const int64_t plane = pass->patches.target_plane;
  const Epilogue epilogue = pass->epilogue;
  float *target = pass->target;
  if (pass->patches.axes[AXES - 1].target_step > 1) {
    for (int64_t channel = 0; channel < channels; channel++)
      for (int64_t i = 0; i < box->positions; i++)
        target[(first + channel) * plane + box->targets[i]] = sums.data[i * sums.stride + channel];
    return;
  }
  for (int64_t i = 0, length; i < box->positions; i += length) {
    length = run_length(box, i);
    for (int64_t channel = 0; channel < channels; channel += 8) {
      const int64_t at = (first + channel) * plane + box->targets[i], count = least(8, channels - channel);
      transpose((Matrix){target + at, plane}, part_of(sums, i, channel), length, count);
      for (int64_t one = 0; one < count; one++) apply_epilogue(epilogue, target, at + one * plane, length);
    }
  }
}

static void convolve_box(void *opaque, int64_t index, float *scratch) {
  const Pass *pass = opaque;
  const Patches *patches = &pass->patches;
  const int64_t group = index / patches->boxes, depth = depth_of(pass);
  Box box = take_box(&scratch, patches);
  const Matrix staged = {take(&scratch, pass->reads * patches->staged_plane), 1, box.sources};
  const Matrix sums = {scratch, sums_stride(pass->writes)};
  locate_box(patches, index % patches->boxes, &box);
  if (depth) stage(patches, &box, pass->source + group * pass->reads * patches->source_plane, pass->reads, staged.data);
  for (int64_t first = 0; first < pass->writes; first += BLOCK_WIDTH) {
    const int64_t width = least(BLOCK_WIDTH, pass->writes - first), channel = group * pass->writes + first;
    const Matrix bias = {pass->bias ? (float *)pass->bias + channel : NULL};
    for (int64_t k = 0; !k || k < depth; k += BLOCK_DEPTH) {
      const Panels weights = panels_from(weights_of(pass, group), k, first);
      multiply(&(Block){staged, weights, sums, k ? sums : bias, box.positions, least(BLOCK_DEPTH, depth - k), width,
                        .columns = pass->taps + k});
    }
    store_box(pass, &box, sums, channel, width);
  }
}

enum { RUN_VECTORS = 6, DEPTHWISE_RUN = 8 * RUN_VECTORS };

VECTORIZED static void convolve_channels(void *opaque, int64_t index, float *scratch) {
  const Pass *pass = opaque;
  const Patches *patches = &pass->patches;
  const int64_t first = index / patches->boxes * DEPTHWISE_GROUPS, size = patches->staged_plane + DEPTHWISE_RUN;
  Box box = take_box(&scratch, patches);
  float *staged = take(&scratch, size), *sums = scratch;
  locate_box(patches, index % patches->boxes, &box);
  memset(staged, 0, (size_t)size * sizeof(float));
  const int64_t width = box.count[AXES - 1], step = patches->axes[AXES - 1].step, apart = patches->axes[AXES - 1].target_step;
  for (int64_t group = first; group < least(first + DEPTHWISE_GROUPS, pass->groups); group++) {
    const float *weight = pass->weight + group * pass->group_stride, bias = pass->bias ? pass->bias[group] : 0;
    if (patches->taps) stage(patches, &box, pass->source + group * patches->source_plane, 1, staged);
    for (int64_t at = 0; at <= box.sources[box.positions - 1]; at += DEPTHWISE_RUN) {
      Eight run[RUN_VECTORS];
      UNROLL for (int i = 0; i < RUN_VECTORS; i++) run[i] = (Eight){0} + bias;
      for (int64_t tap = 0; tap < patches->taps; tap++) {
        const float *x = staged + at + pass->taps[tap], factor = weight[pass->elements[tap]];
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) run[i] += ((const Eight *)x)[i] * factor;
      }
      UNROLL for (int i = 0; i < RUN_VECTORS; i++) ((Eight *)(sums + at))[i] = run[i];
    }
    for (int64_t line = 0; line < box.positions; line += width) {
      const int64_t at = group * patches->target_plane + box.targets[line];
      copy_spaced(pass->target + at, apart, sums + box.sources[line], step, width);
      if (apart == 1) apply_epilogue(pass->epilogue, pass->target, at, width);
    }
  }
}

/* Makes room for the tables and weights of any pass over this layer. */
static int prepare_pass(Call *call, const Layer *layer, Pass *pass) {
  const int64_t depth = pass->reads * layer->elements;
  pass->groups = layer->groups;
  pass->group_stride = layer->outputs * layer->inputs * layer->elements;
  pass->taps = temporary(call, depth, sizeof(int64_t));
  pass->elements = temporary(call, layer->elements, sizeof(int64_t));
  pass->packed = temporary(call, layer->groups * panels_size(depth, pass->writes), sizeof(float));
  return pass->taps && pass->elements && pass->packed;
}

static void run_pass(Call *call, const Layer *layer, Pass *pass) {
  Patches *patches = &pass->patches;
  plan_boxes(patches, count_ranges(useful_threads(call, layer), pass->groups), pass->reads);
  if (!patches->positions) return;
  list_taps(patches, pass->reads, pass->taps);
  list_kernel_elements(patches, &layer->window, pass->elements);
  if (is_depthwise(patches, pass->reads, pass->writes)) {
    const int64_t tasks = count_ranges(pass->groups, DEPTHWISE_GROUPS) * patches->boxes;
    for_tasks(call, tasks, box_scratch(patches, 2) + 2 * DEPTHWISE_RUN, convolve_channels, pass);
    return;
  }
  for_ranges(call, pass->groups * count_ranges(pass->writes, PANEL), rows_per_task(4 * PANEL * depth_of(pass)), pack_weights, pass);
  const int64_t scratch = box_scratch(patches, pass->reads) + patches->box_positions * sums_stride(pass->writes);
  for_tasks(call, pass->groups * patches->boxes, scratch, convolve_box, pass);
}

const char *conv_kernel(Call *call, const ConvArgs *args) {
  const Tensor *x = args->x, *weight = args->weight, *bias = args->bias;
  Layer layer;
  const char *problem = weight->rank ? read_layer(&args->layer, x->dims, x->rank, weight->dims[0], &layer) : BAD_SHAPES;
  if (problem) return problem;
  Pass pass = {forward_patches(&layer.window, &layer.x, &layer.y), x->data, weight->data, optional(bias),
               .reads = layer.inputs, .read_stride = layer.elements,
               .writes = layer.outputs, .write_stride = layer.inputs * layer.elements};
  if (!layer.y.plane || !has_shape(weight, weight_shape(&layer, x->rank)) || !is_absent_or(bias, layer.y.channels) ||
      !read_epilogue(&args->epilogue, layer.y.batch * layer.y.channels * layer.y.plane, &pass.epilogue))
    return BAD_SHAPES;
  const Tensor shape = shape_of(layer.y.batch, layer.y.channels, layer.y.sizes, x->rank);
  if (!(pass.target = output_like(call, CONV_Y, &shape)) || !prepare_pass(call, &layer, &pass)) return NO_MEMORY;
  run_pass(call, &layer, &pass);
  return NULL;
}

VECTORIZED static void epilogue_of_range(void *opaque, int64_t begin, int64_t end) {
  const Pass *pass = opaque;
  apply_epilogue(pass->epilogue, pass->target, begin, end - begin);
}

const char *conv_input_grad_kernel(Call *call, const ConvInputGradArgs *args) {
  const Tensor *grad = args->grad, *weight = args->weight, *dims = args->x_shape, *bias = args->bias;
  const size_t rank = (size_t)dims->size;
  Layer layer;
  const char *problem = weight->rank ? read_layer(&args->layer, dims->data, rank, weight->dims[0], &layer) : BAD_SHAPES;
  if (problem) return problem;
  Pass pass = {.source = grad->data, .weight = weight->data, .bias = optional(bias),
               .reads = layer.outputs, .read_stride = layer.inputs * layer.elements,
               .writes = layer.inputs, .write_stride = layer.elements};
  const int64_t size = layer.x.batch * layer.x.channels * layer.x.plane, *strides = layer.window.strides;
  if (!has_shape(weight, weight_shape(&layer, rank)) || !read_result(grad, rank, &layer) ||
      !is_absent_or(bias, layer.x.channels) || !read_epilogue(&args->epilogue, size, &pass.epilogue))
    return BAD_SHAPES;
  if (!(pass.target = new_output(call, CONV_INPUT_GRAD_GRAD_X, dims->data, rank)) || !prepare_pass(call, &layer, &pass)) return NO_MEMORY;
  for (int64_t index = 0; index < strides[0] * strides[1] * strides[2]; index++) {
    const int64_t remainders[] = {index / strides[2] / strides[1], index / strides[2] % strides[1], index % strides[2]};
    pass.patches = adjoint_patches(&layer.window, &layer.y, &layer.x, remainders);
    run_pass(call, &layer, &pass);
  }
  if (strides[2] > 1) for_ranges(call, size, TASK_ELEMENTS, epilogue_of_range, &pass); /* the results came in no runs */
  return NULL;
}
