/* Convolution and its two gradients in up to three dimensions, as products with the patch matrix.
 *
 * Their settings, after the finish's, are the number of groups and the window. */
#include "patches.h"

enum { BLOCK_DEPTH = 576, BLOCK_WIDTH = 64 };

typedef struct {
  Window window;
  Images x, y;
  int64_t groups, inputs, outputs, elements; /* channels are counted within one group */
} Layer;

/* Reads the layer from the dimensions of its input, and from its number of outputs. */
static const char *read_layer(const int64_t *settings, const int64_t *dims, size_t rank, int64_t outputs, Layer *layer) {
  if ((layer->groups = settings[0]) < 1 || !read_window(settings + 1, &layer->window)) return BAD_SETTINGS;
  if (!read_images(dims, rank, &layer->x) || layer->x.channels % layer->groups || outputs % layer->groups) return BAD_SHAPES;
  layer->inputs = layer->x.channels / layer->groups;
  layer->outputs = outputs / layer->groups;
  layer->y = (Images){layer->x.batch, outputs, .plane = 1};
  layer->elements = 1;
  for (int axis = 0; axis < SPATIAL; axis++) {
    layer->y.plane *= layer->y.sizes[axis] = count_windows(&layer->window, axis, layer->x.sizes[axis]);
    layer->elements *= layer->window.kernel[axis];
    if (axis + rank < 2 + SPATIAL && (layer->y.sizes[axis] != 1 || layer->window.kernel[axis] != 1)) return BAD_SETTINGS;
  }
  return layer->y.plane && layer->inputs && layer->outputs ? NULL : BAD_SHAPES;
}

static Tensor shape_of(int64_t first, int64_t second, const int64_t *sizes, size_t rank) {
  Tensor shape = {.rank = rank, .dims = {first, second}};
  for (size_t axis = 2; axis < rank; axis++) shape.dims[axis] = sizes[axis + SPATIAL - rank];
  return shape;
}
static Tensor weight_shape(const Layer *layer, size_t rank) {
  return shape_of(layer->y.channels, layer->inputs, layer->window.kernel, rank);
}
static Tensor result_shape(const Layer *layer, size_t rank) {
  return shape_of(layer->y.batch, layer->y.channels, layer->y.sizes, rank);
}
static int has_shape(const Tensor *tensor, Tensor shape) {
  return tensor->rank == shape.rank && !memcmp(tensor->dims, shape.dims, shape.rank * sizeof *shape.dims);
}

static int64_t useful_threads(const Call *call, const Layer *layer) {
  const Images *y = &layer->y;
  return least(call->threads, 1 + y->batch * y->channels * y->plane * layer->inputs * layer->elements / THREAD_WORK);
}

/* The forward convolution, or one set of remainders of its adjoint. */
typedef struct {
  Patches patches;
  const float *source, *weight, *bias;
  float *target, *packed;
  int64_t groups, reads, writes; /* the channels of a group on either side */
  int64_t read_stride, write_stride, group_stride; /* in the weight */
  int64_t *taps, *elements;
  Finish finish;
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
  const Finish finish = pass->finish;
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
      for (int64_t one = 0; one < count; one++) finish_run(finish, target, at + one * plane, length);
    }
  }
}

INLINE int64_t box_scratch(const Patches *patches, int64_t channels) {
  return 2 * round_up(2 * patches->box_positions, PANEL) + channels * patches->staged_plane;
}
INLINE Box take_box(float **scratch, const Patches *patches) {
  Box box = {.sources = take_offsets(scratch, patches->box_positions)};
  box.targets = take_offsets(scratch, patches->box_positions);
  return box;
}
INLINE int64_t sums_stride(int64_t channels) { return skewed(least(channels, BLOCK_WIDTH)); }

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
  for_ranges(call, pass->groups * count_ranges(pass->writes, PANEL), rows_per_task(4 * PANEL * depth_of(pass)), pack_weights, pass);
  const int64_t scratch = box_scratch(patches, pass->reads) + patches->box_positions * sums_stride(pass->writes);
  for_tasks(call, pass->groups * patches->boxes, scratch, convolve_box, pass);
}

/* x, the weight, an optional bias, the finish */
const char *convolution(Call *call) {
  const Tensor *x = call->inputs, *weight = x + 1, *bias = x + 2;
  Layer layer;
  const char *problem = weight->rank ? read_layer(call->ints + 1, x->dims, x->rank, weight->dims[0], &layer) : BAD_SHAPES;
  if (problem) return problem;
  Pass pass = {forward_patches(&layer.window, &layer.x, &layer.y), x->data, weight->data, optional(bias),
               .reads = layer.inputs, .read_stride = layer.elements,
               .writes = layer.outputs, .write_stride = layer.inputs * layer.elements};
  if (!has_shape(weight, weight_shape(&layer, x->rank)) || !is_absent_or(bias, layer.y.channels) ||
      !read_finish(call, layer.y.batch * layer.y.channels * layer.y.plane, &pass.finish))
    return BAD_SHAPES;
  const Tensor shape = result_shape(&layer, x->rank);
  if (!(pass.target = output_like(call, 0, &shape)) || !prepare_pass(call, &layer, &pass)) return NO_MEMORY;
  run_pass(call, &layer, &pass);
  return NULL;
}

VECTORIZED static void finish_range(void *opaque, int64_t begin, int64_t end) {
  const Pass *pass = opaque;
  finish_run(pass->finish, pass->target, begin, end - begin);
}

/* gradient, the weight, the dimensions of x, the finish */
const char *convolution_input_grad(Call *call) {
  const Tensor *grad = call->inputs, *weight = grad + 1, *dims = grad + 2;
  const size_t rank = (size_t)dims->size;
  Layer layer;
  const char *problem = weight->rank ? read_layer(call->ints + 1, dims->data, rank, weight->dims[0], &layer) : BAD_SHAPES;
  if (problem) return problem;
  Pass pass = {.source = grad->data, .weight = weight->data,
               .reads = layer.outputs, .read_stride = layer.inputs * layer.elements,
               .writes = layer.inputs, .write_stride = layer.elements};
  const int64_t size = layer.x.batch * layer.x.channels * layer.x.plane, *strides = layer.window.strides;
  if (!has_shape(weight, weight_shape(&layer, rank)) || !has_shape(grad, result_shape(&layer, rank)) ||
      !read_finish(call, size, &pass.finish))
    return BAD_SHAPES;
  if (!(pass.target = new_output(call, 0, dims->data, rank)) || !prepare_pass(call, &layer, &pass)) return NO_MEMORY;
  for (int64_t index = 0; index < strides[0] * strides[1] * strides[2]; index++) {
    const int64_t remainders[] = {index / strides[2] / strides[1], index / strides[2] % strides[1], index % strides[2]};
    pass.patches = adjoint_patches(&layer.window, &layer.y, &layer.x, remainders);
    run_pass(call, &layer, &pass);
  }
  if (strides[2] > 1) for_ranges(call, size, TASK_ELEMENTS, finish_range, &pass); /* there were no runs to finish */
  return NULL;
}

/* A task sums one block of the weight's gradient over one share of the boxes. */
typedef struct {
  Layer layer;
  Patches patches;
  const float *grad, *x;
  float *result, *others; /* the sums of the first share, and of the rest */
  int64_t block_inputs, input_blocks, output_blocks, shares, size;
  int64_t *taps;
} WeightGrad;

static void pack_gradient(Panels panels, const Box *box, Matrix planes, int64_t channels) {
  if (channels % PANEL)
    memset(panels_from(panels, 0, channels / PANEL * PANEL).data, 0, (size_t)box->positions * PANEL * sizeof(float));
  for (int64_t i = 0, length; i < box->positions; i += length) {
    length = run_length(box, i);
    for (int64_t first = 0; first < channels; first += PANEL)
      transpose((Matrix){panels_from(panels, i, first).data, PANEL}, part_of(planes, first, box->targets[i]),
                least(PANEL, channels - first), length);
  }
}

static void sum_block(void *opaque, int64_t index, float *scratch) {
  const WeightGrad *job = opaque;
  const Layer *layer = &job->layer;
  const Patches *patches = &job->patches;
  const int64_t share = index % job->shares, block = index / job->shares;
  const int64_t input = block % job->input_blocks * job->block_inputs;
  const int64_t output = block / job->input_blocks % job->output_blocks * BLOCK_WIDTH;
  const int64_t group = block / job->input_blocks / job->output_blocks, channel = group * layer->outputs + output;
  const int64_t inputs = least(job->block_inputs, layer->inputs - input), outputs = least(BLOCK_WIDTH, layer->outputs - output);
  const int64_t rows = inputs * layer->elements, first_box = patches->boxes * share / job->shares;
  Box box = take_box(&scratch, patches);
  const Matrix staged = {take(&scratch, job->block_inputs * patches->staged_plane), 1, job->taps};
  const Panels grad = panels_at(take(&scratch, panels_size(patches->box_positions, outputs)), patches->box_positions);
  const Matrix sums = {scratch, sums_stride(layer->outputs)};
  for (int64_t at = first_box; at < patches->boxes * (share + 1) / job->shares; at++) {
    locate_box(patches, at, &box);
    stage(patches, &box, job->x + (group * layer->inputs + input) * layer->x.plane, inputs, staged.data);
    pack_gradient(grad, &box, (Matrix){(float *)job->grad + channel * layer->y.plane, layer->y.plane}, outputs);
    multiply(&(Block){staged, grad, sums, at > first_box ? sums : (Matrix){0}, rows, box.positions, outputs,
                      .columns = box.sources});
  }
  const Matrix result = {share ? job->others + (share - 1) * job->size : job->result, layer->inputs * layer->elements};
  transpose(part_of(result, channel, input * layer->elements), sums, rows, outputs);
}

VECTORIZED static void add_shares(void *opaque, int64_t begin, int64_t end) {
  const WeightGrad *job = opaque;
  for (int64_t share = 1; share < job->shares; share++)
    finish_run((Finish){job->others + (share - 1) * job->size}, job->result, begin, end - begin);
}

/* gradient, x */
const char *convolution_weight_grad(Call *call) {
  const Tensor *grad = call->inputs, *x = grad + 1;
  WeightGrad job = {.grad = grad->data, .x = x->data};
  const Layer *layer = &job.layer;
  const char *problem = grad->rank > 1 ? read_layer(call->ints, x->dims, x->rank, grad->dims[1], &job.layer) : BAD_SHAPES;
  if (problem) return problem;
  if (!has_shape(grad, result_shape(layer, x->rank))) return BAD_SHAPES;
  const Tensor shape = weight_shape(layer, x->rank);
  if (!(job.result = output_like(call, 0, &shape))) return NO_MEMORY;
  job.size = layer->y.channels * layer->inputs * layer->elements;
  if (!grad->size) return memset(job.result, 0, (size_t)job.size * sizeof(float)), NULL;
  const int64_t most_inputs = greatest(1, least(BLOCK_DEPTH / layer->elements, 128));
  job.block_inputs = count_ranges(layer->inputs, count_ranges(layer->inputs, most_inputs));
  job.input_blocks = count_ranges(layer->inputs, job.block_inputs);
  job.output_blocks = count_ranges(layer->outputs, BLOCK_WIDTH);
  const int64_t blocks = layer->groups * job.input_blocks * job.output_blocks, threads = useful_threads(call, layer);
  const int64_t wanted = threads > 1 ? count_ranges(4 * threads, blocks) : 1;
  job.patches = forward_patches(&layer->window, &layer->x, &layer->y);
  plan_boxes(&job.patches, count_ranges(threads, blocks), job.block_inputs);
  job.shares = least(wanted, job.patches.boxes);
  job.taps = temporary(call, job.block_inputs * layer->elements, sizeof(int64_t));
  if (!job.taps || !(job.others = temporary(call, (job.shares - 1) * job.size, sizeof(float)))) return NO_MEMORY;
  list_taps(&job.patches, job.block_inputs, job.taps);
  const int64_t packed = panels_size(job.patches.box_positions, least(layer->outputs, BLOCK_WIDTH));
  const int64_t sums = job.block_inputs * layer->elements * sums_stride(layer->outputs);
  for_tasks(call, blocks * job.shares, box_scratch(&job.patches, job.block_inputs) + packed + sums, sum_block, &job);
  if (job.shares > 1) for_ranges(call, job.size, TASK_ELEMENTS / 4, add_shares, &job);
  return NULL;
}
