/* Fused multiply-adds in registers and nothing else: the most that one core can compute in float32. */
#include <stdint.h>

/* Enough independent sums to hide the latency of each, and few enough to stay in registers. */
#if defined(__AVX512F__)
enum { FLOATS = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { FLOATS = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { FLOATS = 4, SUMS = 24 };
#else
enum { FLOATS = 4, SUMS = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * FLOATS)));

/* The compiler can neither know these nor drop what is written to them. */
static volatile float factor = 0.999f, term = 0.001f, result;

/* Returns the number of floating-point operations done. */
int64_t multiply_and_add(int64_t rounds) {
  const Vector zero = {0}, factors = zero + factor, terms = zero + term;
  Vector sums[SUMS];
  for (int i = 0; i < SUMS; i++) sums[i] = terms * (float)i;
  for (int64_t round = 0; round < rounds; round++)
    _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factors + terms;
  Vector total = zero;
  _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) total += sums[i];
  for (int lane = 0; lane < FLOATS; lane++) result = total[lane];
  return 2 * FLOATS * SUMS * rounds;
}
