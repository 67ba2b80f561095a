/* Rounding to levels, with each column's error passed on: as in reference/feedback.py. */
#pragma once

#include "lanes.h"
#include "levels.h"
#include "sums.h"

/* A sum waits for its last term, so WAYS vectors are summed side by side. */
enum { SPAN = 256, WAYS = 4 };

/* sums[k] += factors[j] * terms[j * stride + k], for each j in turn. */
INLINE void accumulate(Floats sums[WAYS], const Loose *factors, size_t count, const Floats *terms,
                       size_t stride) {
    Floats own[WAYS];
    memcpy(own, sums, sizeof own);
#pragma GCC unroll 2
    for (size_t j = 0; j < count; j++)
#pragma GCC unroll 4
        for (size_t k = 0; k < WAYS; k++) own[k] += terms[j * stride + k] * factors[j];
    memcpy(sums, own, sizeof own);
}

/* (size, moments, order, pivots, shares) -> whether the moments are positive definite */
static void plan_feedback(Call *call) {
    size_t size = (size_t)take_between(call, 1, SPAN);
    const uint8_t *moments = take_input(call, size * size, 4);
    uint8_t *order = take_output(call, size, 1), *pivots = take_output(call, size, 4);
    uint8_t *shares = take_output(call, size * (size - 1) / 2, 4);
    size_t width = (size + WAYS * LANES - 1) / (WAYS * LANES) * WAYS;
    void *memory;
    Floats *rows = ready(call) ? allocate_vectors(call, size * width, &memory) : NULL;
    if (!rows) return;
    float left[SPAN], floors[SPAN], taken[SPAN], factors[SPAN];
    bool waiting[SPAN], definite = true;
    for (size_t i = 0; i < size; i++) {
        left[i] = load_float(moments + 4 * (i * size + i));
        floors[i] = left[i] * 0x1p-10f, waiting[i] = true;
    }
    for (size_t step = 0; definite && step < size; step++) {
        size_t column = SPAN;
        for (size_t i = 0; i < size; i++)
            if (waiting[i] && (column == SPAN || left[i] < left[column])) column = i;
        definite = left[column] > floors[column] && left[column] > 0;
        waiting[column] = false, taken[step] = left[column];
        order[size - 1 - step] = (uint8_t)column;
        store_float(pivots + 4 * column, left[column]);
        Floats *row = rows + step * width;
        memset(row, 0, width * sizeof *row);
        memcpy(row, moments + 4 * column * size, 4 * size);
        for (size_t j = 0; j < step; j++)
            factors[j] = -((const Loose *)(rows + j * width))[column] / taken[j];
        for (size_t at = 0; at < width; at += WAYS)
            accumulate(row + at, factors, step, rows + at, width);
        const Loose *own = (const Loose *)row;
        for (size_t i = 0; i < size; i++) left[i] -= own[i] / taken[step] * own[i];
    }
    for (size_t i = 0; definite && i < size; i++) {
        const Loose *row = (const Loose *)(rows + (size - 1 - i) * width);
        for (size_t j = 0; j < i; j++, shares += 4)
            store_float(shares, row[order[j]] / taken[size - 1 - i]);
    }
    free(memory);
    give_integer(call, definite);
}

enum { STEP, ZERO, OFFSET, ROLES };

typedef struct {
    Levels levels;
    size_t columns, groups;
    const uint8_t *group_of, *order;
    const Loose *shares;
    /* Vector k of a column is at [k * columns + column], but among errors at [turn * WAYS + k]. */
    Floats *values, *decoded, *places, *errors, *parameters[ROLES];
} Tile;

INLINE void round_tile(Spacing spacing, const Tile *restrict tile) {
    const Loose *shares = tile->shares;
    for (size_t turn = 0; turn < tile->columns; turn++) {
        size_t column = shares ? tile->order[turn] : turn;
        Floats targets[WAYS];
        for (size_t k = 0; k < WAYS; k++) targets[k] = tile->values[k * tile->columns + column];
        if (shares) accumulate(targets, shares, turn, tile->errors, WAYS), shares += turn;
#pragma GCC unroll 4
        for (size_t k = 0; k < WAYS; k++) {
            size_t at = k * tile->columns + column,
                   group = k * tile->groups + tile->group_of[column];
            Floats scale = tile->parameters[STEP][group], zero = tile->parameters[ZERO][group];
            Floats offset = tile->parameters[OFFSET][group];
            Floats quotient = keep(scale != 0, (targets[k] - offset) / scale) + zero;
            Ints place = {0};
            Floats level = nearest_level(spacing, &tile->levels, quotient, &place);
            Floats decoded = (level - zero) * scale + offset;
            tile->errors[turn * WAYS + k] = tile->values[at] - decoded;
            tile->decoded[at] = decoded, tile->places[at] = (Floats)place;
        }
    }
}

static void write_places(const Floats *places, size_t rows, size_t columns, uint8_t *to) {
    int32_t by_row[LANES * SPAN + 4 * LANES];
    uint8_t bytes[LANES * SPAN + 4 * LANES];
    transpose_small(4, (const uint8_t *)places, sizeof *places, columns, LANES, (uint8_t *)by_row,
                    4 * columns);
    memset(by_row + LANES * columns, 0, 4 * sizeof(Ints));
    for (size_t i = 0; i < rows * columns; i += 4 * LANES) {
        Ints four[4];
        memcpy(four, by_row + i, sizeof four);
        store_bytes(bytes + i, to_bytes(four, 255));
    }
    memcpy(to, bytes, rows * columns);
}

/* (levels, rows, columns, groups, values, group of each column, scales, zero points, offsets,
 *  None or (order, shares), out) -> signal, noise */
static void round_groups(Call *call) {
    Tile tile = {.shares = NULL};
    take_levels(call, &tile.levels);
    size_t rows = take_count(call), columns = tile.columns = (size_t)take_between(call, 1, SPAN);
    size_t groups = tile.groups = (size_t)take_between(call, 1, SPAN);
    const uint8_t *values = take_input(call, rows, 4 * columns), *parameters[ROLES];
    tile.group_of = take_input(call, columns, 1);
    for (int role = 0; role < ROLES; role++)
        parameters[role] = role && take_none(call) ? NULL : take_input(call, rows, 4 * groups);
    if (!take_none(call)) {
        take_tuple(call, 2);
        tile.order = take_input(call, columns, 1);
        tile.shares = (const Loose *)take_input(call, columns * (columns - 1) / 2, 4);
    }
    uint8_t *out = take_output(call, rows, columns);
    for (size_t i = 0; !call->error && i < columns; i++)
        require(call, tile.group_of[i] < groups && (!tile.shares || tile.order[i] < columns),
                "an index is out of range");
    size_t vectors = WAYS * (4 * columns + ROLES * groups);
    void *memory;
    Floats *room = ready(call) ? allocate_vectors(call, vectors, &memory) : NULL;
    if (!room) return;
    memset(room, 0, vectors * sizeof *room);
    tile.values = room, tile.decoded = room + WAYS * columns;
    tile.places = room + 2 * WAYS * columns, tile.errors = room + 3 * WAYS * columns;
    for (size_t role = 0; role < ROLES; role++)
        tile.parameters[role] = room + WAYS * (4 * columns + role * groups);

    Loss loss = {0};
    for (size_t first = 0; first < rows; first += WAYS * LANES) {
        for (size_t k = 0, row = first; k < WAYS && row < rows; k++, row += LANES) {
            to_lanes(values + 4 * row * columns, columns, rows - row, columns,
                     tile.values + k * columns);
            for (int role = 0; role < ROLES; role++)
                if (parameters[role])
                    to_lanes(parameters[role] + 4 * row * groups, groups, rows - row, groups,
                             tile.parameters[role] + k * groups);
        }
        if (tile.levels.spacing == WHOLE_NUMBERS) round_tile(WHOLE_NUMBERS, &tile);
        else if (tile.levels.spacing == SHORT_TABLE) round_tile(SHORT_TABLE, &tile);
        else round_tile(LONG_TABLE, &tile);
        for (size_t k = 0, row = first; k < WAYS && row < rows; k++, row += LANES) {
            size_t at = k * columns;
            write_places(tile.places + at, MIN(LANES, rows - row), columns, out + row * columns);
            Loss part = loss_of((const Loose *)(tile.values + at),
                                (const Loose *)(tile.decoded + at), columns * LANES);
            loss.signal += part.signal, loss.noise += part.noise;
        }
    }
    free(memory);
    give_real(call, loss.signal);
    give_real(call, loss.noise);
}
