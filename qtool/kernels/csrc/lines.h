/* Sums of squares over each row and each column of two matrices, in float32. */
#pragma once

#include "strips.h"

enum { LINE_AA, LINE_BB, LINE_DD, LINE_SUMS };

typedef struct {
    size_t height, width; /* a width of 0 if no sums are wanted */
    size_t row, column;   /* of the next value */
    uint8_t *rows, *columns;
} Lines;

/* Take None, or (width, rows, columns): arrays to add to, of shape [LINE_SUMS, lines]. */
static void take_lines(Call *call, Lines *lines, size_t count) {
    *lines = (Lines){0};
    if (take_none(call)) return;
    take_tuple(call, 3);
    lines->width = (size_t)take_between(call, 1, MAX_COUNT);
    lines->height = count / lines->width;
    require(call, count % lines->width == 0, "the values are not whole rows");
    lines->rows = take_output(call, lines->height, 4 * LINE_SUMS);
    lines->columns = take_output(call, lines->width, 4 * LINE_SUMS);
}

INLINE void add_to_float(uint8_t *to, float value) { store_float(to, load_float(to) + value); }

/* Add values that all lie in the current row. */
INLINE void add_within_row(const Lines *lines, const Loose *a, const Loose *b, size_t count) {
    uint8_t *columns = lines->columns + 4 * lines->column;
    size_t stride = 4 * lines->width, i = 0;
    Floats sums[LINE_SUMS] = {{0}};
    for (; i + LANES <= count; i += LANES) {
        Floats x = load_floats(a + i), y = load_floats(b + i);
        Floats terms[LINE_SUMS] = {x * x, y * y, (y - x) * (y - x)};
        for (size_t s = 0; s < LINE_SUMS; s++) {
            uint8_t *to = columns + s * stride + 4 * i;
            store_floats(to, load_floats(to) + terms[s]);
            sums[s] += terms[s];
        }
    }
    float totals[LINE_SUMS] = {0};
    for (; i < count; i++) {
        float terms[LINE_SUMS] = {a[i] * a[i], b[i] * b[i], (b[i] - a[i]) * (b[i] - a[i])};
        for (size_t s = 0; s < LINE_SUMS; s++) {
            add_to_float(columns + s * stride + 4 * i, terms[s]);
            totals[s] += terms[s];
        }
    }
    for (size_t s = 0; s < LINE_SUMS; s++) {
        for (int lane = 0; lane < LANES; lane++) totals[s] += sums[s][lane];
        add_to_float(lines->rows + 4 * (s * lines->height + lines->row), totals[s]);
    }
}

/* Add the next `count` values of both matrices. */
static void add_lines(Lines *lines, const Loose *a, const Loose *b, size_t count) {
    for (size_t done = 0; lines->width && done < count;) {
        size_t run = MIN(count - done, lines->width - lines->column);
        add_within_row(lines, a + done, b + done, run);
        done += run;
        lines->column += run;
        if (lines->column == lines->width) lines->column = 0, lines->row++;
    }
}
