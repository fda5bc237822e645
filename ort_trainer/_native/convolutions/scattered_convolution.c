/* The adjoint of a convolution with very few inputs, which would not fill a vector.
 *
 * Each pixel of the source is multiplied by the whole kernel, whose elements do fill them, and that is added to the
 * pixels under its window. */
#include "convolutions/patches.h"

enum { CHUNK = 24, BLOCK_FLOATS = 1 << 16 };

/* A task takes one sample. Its weights have the channels last, and come in blocks of the kernel's lines. */
typedef struct {
  const Pass *pass;
  const Window *window;
  Matrix weights;
  int64_t line_width, lines, block_lines;
} Job;

VECTORIZED static void add_windows(const Job *job, float *target, Range pixels, Range lines, const Matrix *products) {
  const Window *window = job->window;
  const int64_t *from = job->pass->from.sizes, *to = job->pass->to.sizes, channels = job->pass->writes, gap = window->dilations[2];
  for (int64_t row = 0; row < pixels.count; row++) {
    const int64_t pixel = pixels.first + row, position[] = {pixel / from[2] / from[1], pixel / from[2] % from[1], pixel % from[2]};
    int64_t start[SPATIAL], outer = lines.first / window->kernel[1], inner = lines.first % window->kernel[1];
    for (int axis = 0; axis < SPATIAL; axis++) start[axis] = position[axis] * window->strides[axis] - window->pads_before[axis];
    const Span inside = steps_inside(start[2], gap, window->kernel[2], to[2]);
    for (int64_t line = 0; line < lines.count; line++) {
      const int64_t depth = start[0] + outer * window->dilations[0], height = start[1] + inner * window->dilations[1];
      if (++inner == window->kernel[1]) inner = 0, outer++;
      if (depth < 0 || depth >= to[0] || height < 0 || height >= to[1]) continue;
      const int64_t at = ((depth * to[1] + height) * to[2] + start[2]) * channels;
      const float *terms = row_of(*products, row) + line * job->line_width;
      if (gap == 1) SIMD for (int64_t i = inside.begin * channels; i < inside.end * channels; i++) target[at + i] += terms[i];
      else for (int64_t tap = inside.begin; tap < inside.end; tap++)
        for (int64_t i = 0; i < channels; i++) target[at + tap * gap * channels + i] += terms[tap * channels + i];
    }
  }
}

static void scatter_sample(void *opaque, int64_t sample, float *scratch) {
  const Job *job = opaque;
  const Pass *pass = job->pass;
  const int64_t most = job->block_lines * job->line_width, size = pass->to.plane * pass->writes;
  const Panels weights = panels_as(take(&scratch, panels_size(pass->reads, most)), pass->reads, pass->bfloat16);
  const Matrix products = {scratch, skewed(most)}, source = {pass->source + sample * pass->from.plane * pass->reads, pass->reads};
  const Matrix target = {pass->target + sample * size, pass->writes};
  if (pass->bias) copy_pixels(target, (Matrix){(float *)pass->bias}, pass->to.plane, pass->writes);
  else memset(target.data, 0, (size_t)size * sizeof(float));
  for (int64_t block = 0; block * job->block_lines < job->lines; block++) {
    const Range lines = block_of(job->lines, job->block_lines, block);
    const int64_t width = lines.count * job->line_width;
    pack(weights, part_of(job->weights, 0, lines.first * job->line_width), pass->reads, width);
    for (int64_t turn = 0; turn * CHUNK < pass->from.plane; turn++) {
      const Range pixels = block_of(pass->from.plane, CHUNK, turn);
      multiply(&(Block){part_of(source, pixels.first, 0), weights, products, {0}, pixels.count, pass->reads, round_up(width, PANEL), 1});
      add_windows(job, target.data, pixels, lines, &products);
    }
  }
  if (pass->bfloat16) round_rows(target, 1, size);
  finish_rows(pass, 0, target, pass->to.plane, (Range){0, pass->writes});
}

int convolve_by_scattering(Call *call, Pass *pass, const Window *window) {
  const int64_t width = pass->elements * pass->writes;
  Job job = {pass, window, {pass->weight, width}, window->kernel[2] * pass->writes, window->kernel[0] * window->kernel[1]};
  if (pass->writes > 1) {
    if (!(job.weights.data = temporary(call, pass->reads * width, sizeof(float)))) return 0;
    for (int64_t read = 0; read < pass->reads; read++)
      transpose((Matrix){row_of(job.weights, read), pass->writes}, (Matrix){pass->weight + read * width, pass->elements}, pass->writes, pass->elements);
  }
  job.block_lines = block_size(job.lines, 1, BLOCK_FLOATS / pass->reads / job.line_width);
  const int64_t most = job.block_lines * job.line_width;
  for_tasks(call, pass->to.batch, panels_size(pass->reads, most) + CHUNK * skewed(most), scatter_sample, &job);
  return 1;
}
