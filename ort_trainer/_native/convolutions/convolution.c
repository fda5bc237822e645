/* Convolution and its two gradients in up to three dimensions: checks the shapes, and chooses the algorithm. */
#include "convolutions/patches.h"

typedef struct {
  Window window;
  Images x, y;
  int64_t groups, inputs, outputs, elements; /* channels are counted within one group */
  int64_t joined; /* so many groups are computed as one, with zeros between them, since they would not fill a vector */
} Layer;

/* Completes a layer that has its `x`. */
static const char *read_layer(const LayerArgs *args, size_t rank, int64_t outputs, Layer *layer) {
  if (args->groups < 1 || !is_valid_window(&args->window) || !suits_rank(&args->window, rank)) return BAD_ATTRIBUTES;
  layer->groups = args->groups;
  layer->window = args->window;
  if (!outputs || !layer->x.channels || layer->x.channels % layer->groups || outputs % layer->groups) return BAD_SHAPES;
  layer->inputs = layer->x.channels / layer->groups;
  layer->outputs = outputs / layer->groups;
  layer->y = (Images){layer->x.batch, outputs, .plane = 1};
  layer->elements = 1;
  for (int axis = 0; axis < SPATIAL; axis++) {
    layer->y.plane *= layer->y.sizes[axis] = count_windows(&layer->window, axis, layer->x.sizes[axis]);
    layer->elements *= layer->window.kernel[axis];
  }
  const int64_t widest = greatest(layer->inputs, layer->outputs);
  layer->joined = widest == 1 ? 1 : greatest(1, PANEL / widest);
  while (layer->groups % layer->joined) layer->joined--;
  return NULL;
}

/* For the gradients. Theirs may have fewer positions than windows fit, if the layer is a transposed convolution. */
static int read_result(const Tensor *grad, size_t rank, Layer *layer) {
  const int64_t channels = layer->y.channels;
  return grad->rank == rank && read_images(grad->dims, rank, &layer->y) && layer->y.batch == layer->x.batch &&
         layer->y.channels == channels;
}

static Tensor weight_shape(const Layer *layer, size_t rank) {
  Tensor shape = {.size = layer->y.channels * layer->inputs * layer->elements, .rank = rank, .dims = {layer->y.channels, layer->inputs}};
  for (size_t axis = 2; axis < rank; axis++) shape.dims[axis] = layer->window.kernel[axis + SPATIAL - rank];
  return shape;
}

static int has_shape(const Tensor *tensor, Tensor shape) {
  return tensor->rank == shape.rank && !memcmp(tensor->dims, shape.dims, shape.rank * sizeof *shape.dims);
}

static Pass pass_over(const Call *call, const Layer *layer, const LayerArgs *args, int is_adjoint) {
  const int64_t inputs = layer->inputs * layer->joined, outputs = layer->outputs * layer->joined;
  const int64_t work = size_of(&layer->y) * (inputs * layer->elements + 2 * LANES) + layer->y.channels * inputs * layer->elements * LANES;
  return (Pass){is_adjoint ? layer->y : layer->x, is_adjoint ? layer->x : layer->y,
                .groups = layer->groups / layer->joined, .elements = layer->elements,
                .reads = is_adjoint ? outputs : inputs, .writes = is_adjoint ? inputs : outputs,
                .bfloat16 = args->bfloat16 && inputs * outputs > 1, /* a depthwise pass would gain nothing */
                .threads = least(call->threads, 1 + work / THREAD_WORK)};
}

/* Room for the weight of the joined groups, and where one output's own weights lie in that. */
static float *new_joined_weight(Call *call, const Layer *layer) {
  const int64_t size = layer->y.channels * layer->joined * layer->inputs * layer->elements;
  float *weight = temporary(call, size, sizeof(float));
  return weight ? memset(weight, 0, (size_t)size * sizeof(float)) : NULL;
}
INLINE int64_t joined_place(const Layer *layer, int64_t output) {
  return (output * layer->joined + output / layer->outputs % layer->joined) * layer->inputs * layer->elements;
}

static float *joined_weight(Call *call, const Layer *layer, float *weight) {
  if (layer->joined == 1) return weight;
  const int64_t width = layer->inputs * layer->elements;
  float *joined = new_joined_weight(call, layer);
  for (int64_t output = 0; joined && output < layer->y.channels; output++)
    memcpy(joined + joined_place(layer, output), weight + output * width, (size_t)width * sizeof(float));
  return joined;
}

static const float *rounded_bias(Call *call, const Tensor *bias) {
  float *rounded = temporary(call, bias->size, sizeof(float));
  for (int64_t i = 0; rounded && i < bias->size; i++) rounded[i] = to_bfloat16(((const float *)bias->data)[i]);
  return rounded;
}

INLINE int is_depthwise(const Pass *pass) { return pass->reads == 1 && pass->writes == 1; }

static int convolve(Call *call, const Layer *layer, Pass *pass, const Tensor *weight, const Tensor *bias) {
  if (!(pass->weight = joined_weight(call, layer, weight->data))) return 0;
  if (bias->size && !(pass->bias = pass->bfloat16 ? rounded_bias(call, bias) : bias->data)) return 0;
  if (is_depthwise(pass)) return convolve_depthwise(call, pass);
  if (pass->is_adjoint && pass->groups == 1 && pass->writes < PANEL / 2 && pass->elements >= PANEL / 2)
    return convolve_by_scattering(call, pass, &layer->window);
  return winograd_side(pass) ? convolve_by_winograd(call, pass) : convolve_directly(call, pass);
}

const char *conv_kernel(Call *call, const ConvArgs *args) {
  const Tensor *x = args->x, *weight = args->weight, *bias = args->bias;
  Layer layer;
  if (!weight->rank || !read_images(x->dims, x->rank, &layer.x)) return BAD_SHAPES;
  const char *problem = read_layer(&args->layer, x->rank, weight->dims[0], &layer);
  if (problem) return problem;
  Pass pass = pass_over(call, &layer, &args->layer, 0);
  if ((problem = read_channel_map(call, &args->norm, x, 0, &pass.map))) return problem;
  const int64_t channels = layer.y.channels;
  if (!layer.y.plane || !has_shape(weight, weight_shape(&layer, x->rank)) || !is_absent_or(bias, channels) ||
      !read_epilogue(&args->epilogue, size_of(&layer.y), &pass.epilogue))
    return BAD_SHAPES;
  pass.source = x->data;
  pass.measures = args->measures != 0;
  pass.keeps_zeros = !args->is_standardized;
  if (!(pass.target = new_images(call, CONV_Y, &layer.y, x->rank)) || !plan_forward(call, &pass, &layer.window)) return NO_MEMORY;
  if (!(layer.y.batch ? convolve(call, &layer, &pass, weight, bias) : start_measuring(call, &pass, 0))) return NO_MEMORY;
  if (!pass.measures) return NULL;
  float *mean = new_output(call, CONV_MEAN, &channels, 1), *variance = new_output(call, CONV_VARIANCE, &channels, 1);
  if (!mean || !variance) return NO_MEMORY;
  finish_moments(pass.moments, channels, channels, layer.y.batch * layer.y.plane, mean, variance);
  return NULL;
}

const char *conv_input_grad_kernel(Call *call, const ConvInputGradArgs *args) {
  const Tensor *grad = args->grad, *weight = args->weight, *bias = args->bias;
  const size_t rank = (size_t)args->x_shape->size;
  Layer layer;
  if (!weight->rank || !read_listed_images(args->x_shape, &layer.x)) return BAD_SHAPES;
  const char *problem = read_layer(&args->layer, rank, weight->dims[0], &layer);
  if (problem) return problem;
  if (!has_shape(weight, weight_shape(&layer, rank)) || !read_result(grad, rank, &layer) || !is_absent_or(bias, layer.x.channels))
    return BAD_SHAPES;
  Pass pass = pass_over(call, &layer, &args->layer, 1);
  if (!read_epilogue(&args->epilogue, size_of(&layer.x), &pass.epilogue)) return BAD_SHAPES;
  pass.source = grad->data;
  pass.keeps_zeros = args->is_forward != 0;
  if (!(pass.target = new_images(call, CONV_INPUT_GRAD_GRAD_X, &layer.x, rank))) return NO_MEMORY;
  if (!size_of(&layer.x)) return NULL;
  return plan_adjoint(call, &pass, &layer.window) && convolve(call, &layer, &pass, weight, bias) ? NULL : NO_MEMORY;
}

const char *conv_weight_grad_kernel(Call *call, const ConvWeightGradArgs *args) {
  const Tensor *grad = args->grad, *x = args->x;
  Layer layer;
  if (!grad->rank || !read_images(x->dims, x->rank, &layer.x)) return BAD_SHAPES;
  const char *problem = read_layer(&args->layer, x->rank, grad->dims[grad->rank - 1], &layer);
  if (problem) return problem;
  if (!read_result(grad, x->rank, &layer)) return BAD_SHAPES;
  Pass pass = pass_over(call, &layer, &args->layer, 0);
  if ((problem = read_channel_map(call, &args->norm, x, 0, &pass.map))) return problem;
  const Tensor shape = weight_shape(&layer, x->rank);
  float *result = output_like(call, CONV_WEIGHT_GRAD_GRAD_WEIGHT, &shape);
  if (!result) return NO_MEMORY;
  if (!grad->size) return memset(result, 0, (size_t)shape.size * sizeof(float)), NULL;
  pass.source = x->data;
  pass.target = grad->data;
  pass.weight = layer.joined == 1 ? result : new_joined_weight(call, &layer);
  if (!pass.weight || !plan_forward(call, &pass, &layer.window) ||
      !(is_depthwise(&pass) ? sum_weights_depthwise : winograd_side(&pass) ? sum_weights_by_winograd : sum_weights_directly)(call, &pass))
    return NO_MEMORY;
  const int64_t width = layer.inputs * layer.elements;
  for (int64_t output = 0; layer.joined > 1 && output < layer.y.channels; output++)
    memcpy(result + output * width, pass.weight + joined_place(&layer, output), (size_t)width * sizeof(float));
  return NULL;
}
