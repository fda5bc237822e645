/* Which forms of the matrix product this build has, and which of them this processor runs. */
#ifndef ORT_TRAINER_PROCESSOR_H
#define ORT_TRAINER_PROCESSOR_H

/* Defining PORTABLE_FLOATS leaves only the portable form, with vectors of that size. Tests use it to run the loops of
 * processors that are not at hand. */
#if defined(__x86_64__) && !defined(PORTABLE_FLOATS)
#define HAS_X86_FORMS
#if __GNUC__ >= 11 || __clang_major__ >= 12 /* the assemblers of older ones lack the instructions */
#define HAS_BFLOAT16_FORMS
#endif
#endif

typedef struct {
  int has_avx2, has_avx512;
  int has_bfloat16; /* AVX-512 BF16 */
  int has_amx;      /* the instructions. amx.c finds out whether they may be used */
} Processor;

extern Processor processor;

#endif
