/* The gradient of a convolution's weight, as the product of the flipped patch matrix with the result's gradient. */
#include "layer.h"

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

/* With one channel a group. A task takes a few groups, so that they share the work of locating each box. */
VECTORIZED static void sum_channels(void *opaque, int64_t index, float *scratch) {
  const WeightGrad *job = opaque;
  const Patches *patches = &job->patches;
  const int64_t share = index % job->shares, first = index / job->shares * DEPTHWISE_GROUPS, taps = patches->taps;
  const int64_t end = least(first + DEPTHWISE_GROUPS, job->layer.groups), size = patches->staged_plane + LANES;
  float *result = share ? job->others + (share - 1) * job->size : job->result;
  Box box = take_box(&scratch, patches);
  float *staged = take(&scratch, size), *spread = scratch; /* the gradient, laid out as the staged inputs are */
  memset(result + first * taps, 0, (size_t)((end - first) * taps) * sizeof(float));
  for (int64_t at = patches->boxes * share / job->shares; at < patches->boxes * (share + 1) / job->shares; at++) {
    locate_box(patches, at, &box);
    memset(staged, 0, 2 * (size_t)size * sizeof(float));
    const int64_t width = box.count[AXES - 1], count = round_up(box.sources[box.positions - 1] + 1, LANES);
    for (int64_t group = first; group < end; group++) {
      const float *grad = job->grad + group * patches->target_plane;
      stage(patches, &box, job->x + group * patches->source_plane, 1, staged);
      for (int64_t line = 0; line < box.positions; line += width)
        copy_spaced(spread + box.sources[line], patches->axes[AXES - 1].step, grad + box.targets[line], 1, width);
      for (int64_t tap = 0; tap < taps; tap++) {
        const float *x = staged + job->taps[tap];
        float sum;
        SUM(sum, i, count, spread[i] * x[i]);
        result[group * taps + tap] += sum;
      }
    }
  }
}

VECTORIZED static void add_shares(void *opaque, int64_t begin, int64_t end) {
  const WeightGrad *job = opaque;
  for (int64_t share = 1; share < job->shares; share++)
    apply_epilogue((Epilogue){job->others + (share - 1) * job->size}, job->result, begin, end - begin);
}

const char *conv_weight_grad_kernel(Call *call, const ConvWeightGradArgs *args) {
  const Tensor *grad = args->grad, *x = args->x;
  WeightGrad job = {.grad = grad->data, .x = x->data};
  const Layer *layer = &job.layer;
  const char *problem = grad->rank > 1 ? read_layer(&args->layer, x->dims, x->rank, grad->dims[1], &job.layer) : BAD_SHAPES;
  if (problem) return problem;
  if (!read_result(grad, x->rank, &job.layer)) return BAD_SHAPES;
  const Tensor shape = weight_shape(layer, x->rank);
  if (!(job.result = output_like(call, CONV_WEIGHT_GRAD_GRAD_WEIGHT, &shape))) return NO_MEMORY;
  job.size = layer->y.channels * layer->inputs * layer->elements;
  if (!grad->size) return memset(job.result, 0, (size_t)job.size * sizeof(float)), NULL;
  const int64_t most_inputs = greatest(1, least(BLOCK_DEPTH / layer->elements, 128));
  job.block_inputs = count_ranges(layer->inputs, count_ranges(layer->inputs, most_inputs));
  job.input_blocks = count_ranges(layer->inputs, job.block_inputs);
  job.output_blocks = count_ranges(layer->outputs, BLOCK_WIDTH);
  job.patches = forward_patches(&layer->window, &layer->x, &layer->y);
  const int depthwise = is_depthwise(&job.patches, layer->inputs, layer->outputs);
  const int64_t blocks = depthwise ? count_ranges(layer->groups, DEPTHWISE_GROUPS) : layer->groups * job.input_blocks * job.output_blocks;
  const int64_t threads = useful_threads(call, layer), wanted = threads > 1 ? count_ranges(4 * threads, blocks) : 1;
  plan_boxes(&job.patches, count_ranges(threads, blocks), job.block_inputs);
  job.shares = least(wanted, job.patches.boxes);
  job.taps = temporary(call, job.block_inputs * layer->elements, sizeof(int64_t));
  if (!job.taps || !(job.others = temporary(call, (job.shares - 1) * job.size, sizeof(float)))) return NO_MEMORY;
  list_taps(&job.patches, job.block_inputs, job.taps);
  const int64_t packed = panels_size(job.patches.box_positions, least(layer->outputs, BLOCK_WIDTH));
  const int64_t sums = job.block_inputs * layer->elements * sums_stride(layer->outputs);
  if (depthwise) for_tasks(call, blocks * job.shares, box_scratch(&job.patches, 2) + 2 * LANES, sum_channels, &job);
  else for_tasks(call, blocks * job.shares, box_scratch(&job.patches, job.block_inputs) + packed + sums, sum_block, &job);
  if (job.shares > 1) for_ranges(call, job.size, TASK_ELEMENTS / 4, add_shares, &job);
  return NULL;
}
