/* Asks the processor for its instruction sets when the library loads. */
#include "processor.h"

Processor processor;

#ifdef HAS_X86_FORMS
#include <cpuid.h>

enum { AVX512_BF16_BIT = 5, AMX_BF16_BIT = 22, AMX_TILE_BIT = 24 };

__attribute__((constructor)) static void ask_processor(void) {
  __builtin_cpu_init();
  processor.has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifndef WITHOUT_AVX512 /* for tests */
  processor.has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
#endif
#ifdef HAS_BFLOAT16_FORMS
  unsigned last_subleaf, features, more_features, unused;
  if (!processor.has_avx512) return;
  __cpuid_count(7, 0, last_subleaf, unused, unused, features);
  __cpuid_count(7, 1, more_features, unused, unused, unused);
  (void)unused;
  processor.has_bfloat16 = last_subleaf >= 1 && more_features >> AVX512_BF16_BIT & 1;
  processor.has_amx = processor.has_bfloat16 && features >> AMX_BF16_BIT & 1 && features >> AMX_TILE_BIT & 1;
#endif
}
#endif
