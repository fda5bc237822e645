/* The loops of depthwise.c for one instruction set. Vectors lie along the channels. */

/* With `count` constant, the sums of so many pixels stay in registers. */
TARGET INLINE void NAMED(convolve_run)(Line *line, int64_t first, int count) {
  const uintptr_t *next = line->next, *last = line->last;
  const int64_t step = line->step;
  for (int64_t channel = 0; channel < line->width; channel += FLOATS) {
    Vector sums[RUN];
    UNROLL_ALL for (int i = 0; i < count; i++) sums[i] = (Vector){0};
    for (const Link *link = line->links; link < line->links + line->link_count; link++) {
      const Vector weight = *(const Vector *)(link->weights + channel);
      const float *x = link->pixels + first * step + channel;
      if (next < last) __builtin_prefetch((const void *)*next++, 0, 2);
      if (next < last) __builtin_prefetch((const void *)*next++, 0, 2);
      UNROLL_ALL for (int i = 0; i < count; i++, x += step) {
        __asm__("" : "+r"(x)); /* or each pixel's offset gets a register of its own, and those run out */
        sums[i] += *(const Vector *)x * weight;
      }
    }
    UNROLL_ALL for (int i = 0; i < count; i++) *(Vector *)(line->own.data + (first + i) * line->own.stride + channel) = sums[i];
  }
  line->next = next;
}

TARGET static void NAMED(convolve_line)(const Line *given) {
  Line line = *given;
  for (int64_t first = 0, count; first < line.count; first += count) {
    switch (count = next_run(line.count - first, RUN)) {
#define CASE(count) case count: NAMED(convolve_run)(&line, first, count); break;
      CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#undef CASE
    }
  }
}

/* With `count` constant, the sums of so many taps stay in registers. */
TARGET INLINE void NAMED(sum_taps)(Line *line, const Link *links, int count) {
  const uintptr_t *next = line->next, *last = line->last;
  const float *pixels[TAPS_AT_ONCE];
  UNROLL_ALL for (int i = 0; i < count; i++) pixels[i] = links[i].pixels;
  for (int64_t channel = 0; channel < line->width; channel += FLOATS) {
    Vector sums[TAPS_AT_ONCE];
    UNROLL_ALL for (int i = 0; i < count; i++) sums[i] = (Vector){0};
    const float *grad = line->own.data + channel, *end = grad + line->count * line->own.stride;
    for (int64_t at = channel; grad < end; grad += line->own.stride, at += line->step) {
      UNROLL_ALL for (int i = 0; i < count; i++) sums[i] += *(const Vector *)(pixels[i] + at) * *(const Vector *)grad;
      if (next < last) __builtin_prefetch((const void *)*next++, 0, 2);
      if (next < last) __builtin_prefetch((const void *)*next++, 0, 2);
    }
    UNROLL_ALL for (int i = 0; i < count; i++) *(Vector *)(links[i].weights + channel) += sums[i];
  }
  line->next = next;
}

TARGET static void NAMED(sum_line)(const Line *given) {
  Line line = *given;
  for (int64_t first = 0, count; first < line.link_count; first += count) {
    switch (count = next_run(line.link_count - first, TAPS_AT_ONCE)) {
#define CASE(count) case count: NAMED(sum_taps)(&line, line.links + first, count); break;
      CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9)
#undef CASE
    }
  }
}
