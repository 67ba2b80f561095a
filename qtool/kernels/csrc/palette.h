/* Values picked from a table of each row's own, for groups whose columns are scattered. */
#pragma once

#include "arguments.h"
#include "simd.h"

INLINE void pick_row(size_t size, const uint8_t *table, size_t entries, const uint8_t *starts,
                     const uint8_t *codes, size_t columns, uint8_t *to) {
#pragma GCC unroll 4
    for (size_t c = 0; c < columns; c++) {
        size_t entry = (size_t)(uint32_t)load_int(starts + 4 * c) + codes[c];
        memcpy(to + size * c, table + size * MIN(entry, entries - 1), size);
    }
}

/* (item size, rows, entries, columns, tables, starts, codes, out) */
static void pick_entries(Call *call) {
    size_t size = take_count(call), rows = take_count(call);
    size_t entries = (size_t)take_between(call, 1, MAX_COUNT);
    size_t columns = (size_t)take_between(call, 1, MAX_COUNT);
    require(call, size == 2 || size == 4, "items take 2 or 4 bytes");
    const uint8_t *table = take_input(call, product(call, rows, entries), size);
    const uint8_t *starts = take_input(call, columns, 4), *codes = take_input(call, rows, columns);
    uint8_t *to = take_output(call, product(call, rows, columns), size);
    if (!ready(call)) return;
    for (; rows--; table += entries * size, codes += columns, to += columns * size) {
        if (size == 2) pick_row(2, table, entries, starts, codes, columns, to);
        else pick_row(4, table, entries, starts, codes, columns, to);
    }
}
