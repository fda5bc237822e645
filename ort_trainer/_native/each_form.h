/* Includes the file that LOOPS names once for each instruction set, with these defined: NAMED(name), TARGET, the type
 * Vector, and the FLOATS in one. CHOSEN(name) is then the form for this processor. */
#include "processor.h"

#define Vector NAMED(Vector)
#define DECLARE_VECTOR typedef float Vector __attribute__((vector_size(4 * FLOATS), aligned(4), may_alias));

#ifdef HAS_X86_FORMS
#define CHOSEN(name) (processor.has_avx512 ? name##_avx512 : processor.has_avx2 ? name##_avx2 : name##_portable)

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f")))
#define FLOATS 16
DECLARE_VECTOR
#include LOOPS
#undef NAMED
#undef TARGET
#undef FLOATS

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define FLOATS 8
DECLARE_VECTOR
#include LOOPS
#undef NAMED
#undef TARGET
#undef FLOATS
#else
#define CHOSEN(name) name##_portable
#endif

#define NAMED(name) name##_portable
#define TARGET
#define FLOATS 4
DECLARE_VECTOR
#include LOOPS
#undef NAMED
#undef TARGET
#undef FLOATS
#undef Vector
