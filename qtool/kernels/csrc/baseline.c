/* The kernels for any CPU of the architecture: NEON on AArch64, SSE2 on x86-64. */
#include "kernels.h"

const Target baseline_target = {INSTRUCTION_SET, run_kernel};
