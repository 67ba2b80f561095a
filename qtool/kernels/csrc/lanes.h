/* Rows of a matrix as the lanes of vectors, so that every sum runs in one order at any width. */
#pragma once

#include <stdlib.h>

#include "transpose.h"

/* Room for `count` vectors. Free `*memory`. Some systems lack aligned_alloc. */
static Floats *allocate_vectors(Call *call, size_t count, void **memory) {
    *memory = malloc((count + 1) * sizeof(Floats));
    if (!require(call, *memory, "not enough memory for blocks of this length")) return NULL;
    return (Floats *)((uint8_t *)*memory + -(uintptr_t)*memory % sizeof(Floats));
}

/* `columns` vectors from up to LANES rows that lie `stride` values apart. Spare lanes get 0. */
static void to_lanes(const uint8_t *from, size_t stride, size_t rows, size_t columns, Floats *to) {
    if (rows < LANES) memset(to, 0, columns * sizeof *to);
    if (rows >= LANES)
        transpose_small(4, from, (ptrdiff_t)(4 * stride), LANES, columns, (uint8_t *)to,
                        sizeof *to);
    else
        transpose_small(4, from, (ptrdiff_t)(4 * stride), rows, columns, (uint8_t *)to, sizeof *to);
}

/* One value into each of up to LANES rows. */
INLINE void from_lanes(Floats value, size_t stride, size_t rows, uint8_t *to) {
    for (size_t lane = 0; lane < MIN(rows, LANES); lane++)
        store_float(to + 4 * stride * lane, value[lane]);
}
