/* Registers the kernels with ONNX Runtime, and unpacks and checks their inputs. */
#include <stdlib.h>

#include "kernel.h"
#include "runtime_api.h"

typedef struct {
  Operator operator; /* first, so that the runtime's pointer to it leads back here */
  const char *name;
  Kernel *kernel;
  /* A letter an input: f float32, l int64, h uint16, b bool. A final + admits any number of further floats. */
  const char *signature;
} Entry;

static Entry entries[] = {
    {.name = "Accumulate", .kernel = accumulate, .signature = "f+"},
    {.name = "AdamUpdate", .kernel = adam_update, .signature = "f+"},
    {.name = "SgdUpdate", .kernel = sgd_update, .signature = "f+"},
    {.name = "SquaredNorm", .kernel = squared_norm, .signature = "f+"},
    {.name = "ReluGrad", .kernel = relu_grad, .signature = "ff"},
    {.name = "GeluGrad", .kernel = gelu_grad, .signature = "ffl"},
    {.name = "Drop", .kernel = drop, .signature = "fhlf"},
    {.name = "SoftmaxGrad", .kernel = softmax_grad, .signature = "ff"},
    {.name = "LayerNormGrad", .kernel = layer_norm_grad, .signature = "fffff"},
    {.name = "BatchNormTraining", .kernel = batch_norm, .signature = "ffff"},
    {.name = "BatchNormGrad", .kernel = batch_norm_grad, .signature = "ffffff"},
    {.name = "MaskedFill", .kernel = masked_fill, .signature = "fbfl"},
    {.name = "CrossEntropy", .kernel = cross_entropy, .signature = "flll"},
    {.name = "CrossEntropyGrad", .kernel = cross_entropy_grad, .signature = "flllff"},
};

#define DECLARE(name, position, result, parameters) result(*name) parameters;
static struct { API_FUNCTIONS(DECLARE) } api;

float *new_output(Call *call, size_t index, const int64_t *dims, size_t rank) {
  static float nothing;
  void *value = NULL, *data = NULL;
  size_t count = 0;
  if (call->status || (call->status = api.KernelContext_GetOutputCount(call->context, &count)) || index >= count ||
      (call->status = api.KernelContext_GetOutput(call->context, index, dims, rank, &value)) || !value ||
      (call->status = api.GetTensorMutableData(value, &data)))
    return NULL;
  return data ? data : &nothing;
}

typedef struct {
  int64_t count, step;
  void (*body)(void *, int64_t, int64_t);
  void *arguments;
} Ranges;

static void run_range(void *opaque, size_t index) {
  const Ranges *ranges = opaque;
  const int64_t begin = (int64_t)index * ranges->step;
  ranges->body(ranges->arguments, begin, least(begin + ranges->step, ranges->count));
}

void for_ranges(Call *call, int64_t count, int64_t step, void (*body)(void *, int64_t, int64_t), void *arguments) {
  Ranges ranges = {count, step, body, arguments};
  const int64_t tasks = count_ranges(count, step);
  if (tasks == 1) run_range(&ranges, 0);
  if (tasks > 1 && !call->status)
    call->status = api.KernelContext_ParallelFor(call->context, run_range, (size_t)tasks, 0, &ranges);
}

static const char *read_input(Call *call, size_t index, char letter, Tensor *tensor) {
  void *value = NULL, *info = NULL;
  int type = TYPE_ANY;
  if ((call->status = api.KernelContext_GetInput(call->context, index, &value)) || !value ||
      (call->status = api.GetTensorMutableData(value, &tensor->data)) ||
      (call->status = api.GetTensorTypeAndShape(value, &info)))
    return "an input is missing";
  const int is_read = !(call->status = api.GetTensorElementType(info, &type)) &&
                      !(call->status = api.GetDimensionsCount(info, &tensor->rank)) && tensor->rank <= MAX_RANK &&
                      !(call->status = api.GetDimensions(info, tensor->dims, tensor->rank));
  api.ReleaseTensorTypeAndShapeInfo(info);
  if (!is_read) return "an input has too many axes";
  tensor->size = 1;
  for (size_t axis = 0; axis < tensor->rank; axis++) tensor->size *= tensor->dims[axis];
  const int wanted = letter == 'l' ? TYPE_INT64 : letter == 'h' ? TYPE_UINT16 : letter == 'b' ? TYPE_BOOL : TYPE_FLOAT;
  return type == wanted ? NULL : "an input has the wrong type";
}

static const char *read_and_run(const Entry *entry, Call *call) {
  const size_t letters = strcspn(entry->signature, "+"), count = call->input_count;
  if (count < letters || (count > letters && !entry->signature[letters])) return "it has the wrong number of inputs";
  Tensor *inputs = malloc(count * sizeof *inputs);
  if (!inputs) return NO_MEMORY;
  const char *problem = NULL;
  for (size_t index = 0; index < count && !problem; index++)
    problem = read_input(call, index, index < letters ? entry->signature[index] : 'f', &inputs[index]);
  call->inputs = inputs;
  if (!problem) problem = entry->kernel(call);
  free(inputs);
  return problem;
}

static Status compute(void *entry, void *context) {
  Call call = {.context = context};
  if ((call.status = api.KernelContext_GetInputCount(context, &call.input_count))) return call.status;
  const char *problem = read_and_run(entry, &call);
  return call.status || !problem ? call.status : api.CreateStatus(STATUS_INVALID_ARGUMENT, problem);
}

/* To the runtime, every operator takes any inputs and gives floats, and its kernel has no state. */
static Status create(const Operator *operator, const void *table, const void *info, void **kernel) {
  *kernel = (void *)operator;
  return NULL;
}
static void destroy(void *kernel) {}
static const char *name(const Operator *operator) { return ((const Entry *)operator)->name; }
static const char *cpu(const Operator *operator) { return "CPUExecutionProvider"; }
static int any_type(const Operator *operator, size_t index) { return TYPE_ANY; }
static int float_type(const Operator *operator, size_t index) { return TYPE_FLOAT; }
static int variadic(const Operator *operator, size_t index) { return ARGUMENT_VARIADIC; }
static int default_memory(const Operator *operator, size_t index) { return 0; }
static size_t one_argument(const Operator *operator) { return 1; }
static int zero(const Operator *operator) { return 0; }
static int one(const Operator *operator) { return 1; }

static const Operator common = {
    .version = API_VERSION, .name = name, .provider = cpu, .create = create, .compute = compute, .destroy = destroy,
    .input_type = any_type, .input_count = one_argument, .input_characteristic = variadic, .least_inputs = one,
    .inputs_share_type = zero, .input_memory = default_memory, .output_type = float_type,
    .output_count = one_argument, .output_characteristic = variadic, .least_outputs = one, .outputs_share_type = one,
    .first_version = one, .last_version = one,
};

/* Python calls this with its lock held, so the first call is alone. The domain lives as long as the library. */
__attribute__((visibility("default"))) Status RegisterCustomOps(void *options, const ApiBase *base) {
  static void *domain;
  if (!domain) {
    const ApiEntry *table = base->get_api(API_VERSION);
#define LOOK_UP(name, position, result, parameters) api.name = (result(*) parameters)table[position];
    API_FUNCTIONS(LOOK_UP)
    void *filling = NULL;
    Status status = api.CreateCustomOpDomain("ort_trainer.native", &filling);
    for (size_t index = 0; index < sizeof entries / sizeof *entries && !status; index++) {
      entries[index].operator = common;
      status = api.CustomOpDomain_Add(filling, &entries[index]);
    }
    if (status) return status;
    domain = filling;
  }
  return api.AddCustomOpDomain(options, domain);
}
