/* Values picked from a table of each row's own, for groups whose columns are scattered. */
#pragma once

#include "arguments.h"
#include "simd.h"

/* `is_inside` says that no index needs clamping, and that four bytes can be read at each. */
INLINE void pick_row(size_t size, const uint8_t *table, size_t entries, bool is_inside,
                     const uint8_t *starts, const uint8_t *codes, size_t columns, uint8_t *to) {
    size_t c = 0;
    for (; is_inside && c + 2 * LANES <= columns; c += 2 * LANES) {
        Ints found[2];
        for (size_t k = 0, at = c; k < 2; k++, at += LANES)
            found[k] =
                gather_at(table, (load_ints(starts + 4 * at) + load_u8(codes + at)) * (int)size);
        if (size == 4) memcpy(to + 4 * c, found, sizeof found);
        else store_words(to + 2 * c, to_words((Ints[]){found[0] & 0xFFFF, found[1] & 0xFFFF}));
    }
    for (; c < columns; c++) {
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
    uint32_t last_start = 0;
    for (size_t c = 0; c < columns; c++)
        if ((uint32_t)load_int(starts + 4 * c) > last_start)
            last_start = (uint32_t)load_int(starts + 4 * c);
    for (; rows--; table += entries * size, codes += columns, to += columns * size) {
        uint8_t used_bits = 0;
        for (size_t c = 0; c < columns; c++) used_bits |= codes[c];
        size_t room = MIN(entries - (size == 2 && !rows), INT32_MAX / 4);
        bool is_inside = (uint64_t)last_start + used_bits < room;
        if (size == 2) pick_row(2, table, entries, is_inside, starts, codes, columns, to);
        else pick_row(4, table, entries, is_inside, starts, codes, columns, to);
    }
}
