/* The loops of depthwise.c for one instruction set. Vectors lie along the channels.
 *
 * With `count` pixels and `taps` neighbouring taps as constants, these stay in registers, and each input is loaded once
 * for all the taps. */

TARGET INLINE void NAMED(convolve_run)(const Line *line, int64_t first, int64_t channel, int count, int taps) {
  Vector sums[LONGEST_RUN];
  UNROLL_ALL for (int i = 0; i < count; i++) sums[i] = (Vector){0};
  for (const Link *link = line->links; link < line->links + line->link_count; link += taps) {
    Vector weights[MOST_NEIGHBOURS];
    UNROLL_ALL for (int tap = 0; tap < taps; tap++) weights[tap] = *(const Vector *)(link[tap].weights + channel);
    const float *x = link->pixels + first * line->step + channel;
    UNROLL_ALL for (int at = 0; at < count + taps - 1; at++, x = walked(x, line->step)) {
      const Vector input = *(const Vector *)x;
      UNROLL_ALL for (int tap = 0; tap < taps; tap++)
        if (at >= tap && at - tap < count) sums[at - tap] += input * weights[tap];
    }
  }
  const float *own = line->own.data + first * line->own.stride + channel;
  UNROLL_ALL for (int i = 0; i < count; i++, own = walked(own, line->own.stride)) *(Vector *)own = sums[i];
}

TARGET INLINE void NAMED(sum_run)(const Line *line, int64_t first, int64_t channel, int count, int taps) {
  Vector grads[LONGEST_RUN];
  const float *own = line->own.data + first * line->own.stride + channel;
  UNROLL_ALL for (int i = 0; i < count; i++, own = walked(own, line->own.stride)) grads[i] = *(const Vector *)own;
  for (const Link *link = line->links; link < line->links + line->link_count; link += taps) {
    Vector sums[MOST_NEIGHBOURS];
    UNROLL_ALL for (int tap = 0; tap < taps; tap++) sums[tap] = (Vector){0};
    const float *x = link->pixels + first * line->step + channel;
    UNROLL_ALL for (int at = 0; at < count + taps - 1; at++, x = walked(x, line->step)) {
      const Vector input = *(const Vector *)x;
      UNROLL_ALL for (int tap = 0; tap < taps; tap++)
        if (at >= tap && at - tap < count) sums[tap] += input * grads[at - tap];
    }
    UNROLL_ALL for (int tap = 0; tap < taps; tap++) *(Vector *)(link[tap].weights + channel) += sums[tap];
  }
}

TARGET INLINE void NAMED(take_runs)(Line *line, int64_t first, int count, int taps) {
  for (int64_t channel = 0; channel < line->width; channel += FLOATS) {
    for (int64_t due = line->pace * count * FLOATS / LANES; due > 0 && line->next < line->last; due--)
      __builtin_prefetch((const void *)*line->next++, 0, 2);
    if (line->sums_weights) NAMED(sum_run)(line, first, channel, count, taps);
    else NAMED(convolve_run)(line, first, channel, count, taps);
  }
}

#define LINE_OF(taps)                                                          \
  TARGET static void NAMED(take_line_##taps)(Line line) {                      \
    for (int64_t first = 0, count; first < line.count; first += count) {       \
      count = next_run(line.count - first);                                    \
      if (count == LONGEST_RUN) NAMED(take_runs)(&line, first, 10, taps);      \
      else if (count == 7) NAMED(take_runs)(&line, first, 7, taps);            \
      else if (count == 4) NAMED(take_runs)(&line, first, 4, taps);            \
      else if (count == 5) NAMED(take_runs)(&line, first, 5, taps);            \
      else NAMED(take_runs)(&line, first, 1, taps);                            \
    }                                                                          \
  }
LINE_OF(1) LINE_OF(3) LINE_OF(5) LINE_OF(7)
#undef LINE_OF

/* By half the number of neighbours. */
static void (*const NAMED(take_line)[])(Line) = {NAMED(take_line_1), NAMED(take_line_3), NAMED(take_line_5), NAMED(take_line_7)};
