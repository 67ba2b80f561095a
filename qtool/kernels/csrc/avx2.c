/* The kernels again, for x86-64 CPUs that have AVX2 and F16C. */
#include "call.h"

#ifdef HAVE_AVX2
/* System headers come first, so that their declarations keep their own target. */
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define USE_AVX2 1
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Target avx2_target = {INSTRUCTION_SET, run_kernel};
#endif
