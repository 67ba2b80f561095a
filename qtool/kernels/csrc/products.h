/* Matrix products whose sums run in one order on every CPU, as in reference/feedback.py. */
#pragma once

#include "lanes.h"

/* Eight sums fit in registers beside their factors, and a panel fits in the L1 cache. */
enum { PRODUCT_ROWS = 4, PRODUCT_COLUMNS = 2 * LANES, PANEL_DEPTH = 256 };

INLINE void add_panel(const Loose *left[PRODUCT_ROWS], const Floats *panel, size_t depth,
                      Floats sums[PRODUCT_ROWS][2]) {
    Floats own[PRODUCT_ROWS][2];
    memcpy(own, sums, sizeof own);
#pragma GCC unroll 2
    for (size_t j = 0; j < depth; j++)
#pragma GCC unroll 4
        for (size_t i = 0; i < PRODUCT_ROWS; i++) {
            own[i][0] += panel[2 * j] * left[i][j];
            own[i][1] += panel[2 * j + 1] * left[i][j];
        }
    memcpy(sums, own, sizeof own);
}

INLINE void copy_columns(void *to, const void *from, size_t count) {
    if (count == PRODUCT_COLUMNS) memcpy(to, from, 4 * PRODUCT_COLUMNS);
    else memcpy(to, from, 4 * count);
}

/* (rows, depth, columns, left, right, out). The product is added to `out`. */
static void add_product(Call *call) {
    size_t rows = take_count(call), depth = take_count(call), columns = take_count(call);
    const Loose *left = (const Loose *)take_input(call, product(call, rows, depth), 4);
    const uint8_t *right = take_input(call, product(call, depth, columns), 4);
    uint8_t *out = take_output(call, product(call, rows, columns), 4);
    if (!ready(call)) return;
    Floats panel[2 * PANEL_DEPTH] = {{0}}, sums[PRODUCT_ROWS][2] = {{{0}}};
    for (size_t top = 0; top < depth; top += PANEL_DEPTH) {
        size_t height = MIN(PANEL_DEPTH, depth - top);
        for (size_t column = 0; column < columns; column += PRODUCT_COLUMNS) {
            size_t count = MIN(PRODUCT_COLUMNS, columns - column);
            for (size_t j = 0; j < height; j++)
                copy_columns(panel + 2 * j, right + 4 * ((top + j) * columns + column), count);
            for (size_t row = 0; row < rows; row += PRODUCT_ROWS) {
                const Loose *factors[PRODUCT_ROWS];
                for (size_t i = 0; i < PRODUCT_ROWS; i++) {
                    size_t own = MIN(row + i, rows - 1); /* spare places repeat the last row */
                    factors[i] = left + own * depth + top;
                    copy_columns(sums[i], out + 4 * (own * columns + column), count);
                }
                add_panel(factors, panel, height, sums);
                for (size_t i = 0; i < PRODUCT_ROWS && row + i < rows; i++)
                    copy_columns(out + 4 * ((row + i) * columns + column), sums[i], count);
            }
        }
    }
}
