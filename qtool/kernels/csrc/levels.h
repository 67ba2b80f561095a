/* The values that codes stand for before scaling, and the one nearest to a quotient. */
#pragma once

#include "arguments.h"
#include "simd.h"

typedef enum { WHOLE_NUMBERS, SHORT_TABLE, LONG_TABLE } Spacing;

typedef struct {
    Spacing spacing;
    float low, high;
    /* Entry 1 of `tree` is the middle threshold, and entries 2k and 2k + 1 are k's children. */
    float table[256], tree[256];
    float even[8], odd[8]; /* a short table's entries again */
} Levels;

/* Take (low, high, table). The table is None, or 16 or 256 values in rising order. */
static void take_levels(Call *call, Levels *levels) {
    take_tuple(call, 3);
    levels->low = take_float(call);
    levels->high = take_float(call);
    levels->spacing = WHOLE_NUMBERS;
    if (take_none(call)) {
        require(call, fabsf(levels->low) <= 256 && fabsf(levels->high) <= 256, "too many levels");
        return;
    }
    size_t count = is_next(call, BUFFER) && call->next->size == 4 * 16 ? 16 : 256;
    const uint8_t *table = take_input(call, count, 4);
    if (call->error) return;
    levels->spacing = count == 16 ? SHORT_TABLE : LONG_TABLE;
    memcpy(levels->table, table, 4 * count);
    levels->tree[0] = 0;
    for (size_t node = 1, width = count; width > 1; width /= 2)
        for (size_t at = width / 2; at < count; at += width)
            levels->tree[node++] = (levels->table[at - 1] + levels->table[at]) * 0.5f;
    for (size_t i = 0; i < 8; i++)
        levels->even[i] = levels->table[2 * i], levels->odd[i] = levels->table[2 * i + 1];
}

/* The nearest level, and its place among them. Ties go to even numbers, or down a table. */
INLINE Floats nearest_level(Spacing spacing, const Levels *levels, Floats quotient, Ints *place) {
    if (spacing == WHOLE_NUMBERS) {
        Floats level = nearest(clamp(quotient, splat(levels->low), splat(levels->high)));
        *place = truncated(level - levels->low);
        return level;
    }
    if (spacing == SHORT_TABLE) {
        Ints node = 2 - (quotient > levels->tree[1]);
        node += node - (quotient > one_of_eight(levels->tree, node));
        node += node - (quotient > one_of_eight(levels->tree, node));
        Ints above = quotient > one_of_eight(levels->tree + 8, node);
        *place = node + node - above - 16;
        return pick(above, one_of_eight(levels->odd, node), one_of_eight(levels->even, node));
    }
    Floats level = {0};
    for (int lane = 0; lane < LANES; lane++) {
        int32_t node = 1;
        for (int depth = 0; depth < 8; depth++)
            node += node + (quotient[lane] > levels->tree[node]);
        (*place)[lane] = node - 256;
        level[lane] = levels->table[node - 256];
    }
    return level;
}
