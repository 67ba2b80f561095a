/* Walking a piece in memory order while knowing which block each value belongs to. */
#pragma once

#include "arguments.h"
#include "simd.h"

enum { MAX_RANK = 64 };

typedef struct {
    size_t size, block, offset;
    size_t blocks;       /* how many the piece touches */
    size_t stride;       /* of the parameters */
    size_t index, phase; /* where the walk is, along the axis and within its block */
    size_t entry;        /* what that block adds to the index of a parameter */
} Axis;

typedef struct {
    size_t rank;
    size_t count, entries; /* of values, and of blocks */
    Axis axes[MAX_RANK];   /* the last axis first */
} Grid;

/* Consecutive values of one row, and so consecutive blocks. */
typedef struct {
    size_t length;
    size_t entry; /* of the first block */
    size_t head;  /* how many of the values lie in the first block */
} Stretch;

/* Make `inner` stand for both axes, if their blocks are equal runs in memory. */
static bool merge_axes(Axis *inner, const Axis *outer) {
    if (inner->blocks == 1) {
        inner->block = outer->block * inner->size;
        inner->offset = outer->offset * inner->size;
    } else if (outer->block != 1 || inner->offset || inner->size % inner->block) {
        return false;
    }
    inner->size *= outer->size;
    inner->blocks *= outer->blocks;
    return true;
}

static void take_axis(Call *call, Axis *axis, size_t offset) {
    if (!require(call, offset < axis->block, "an offset lies outside its block")) return;
    size_t head = MIN(axis->block - offset, axis->size);
    axis->blocks = 1 + (axis->size - head + axis->block - 1) / axis->block;
    /* Only the boundaries matter. A block no larger than the axis keeps every product small. */
    axis->block = MIN(axis->block, axis->size);
    axis->offset = axis->block - head;
}

/* Take a shape and a Blocking. Axes are merged where possible, which makes rows long. */
static void take_grid(Call *call, Grid *grid) {
    Axis axes[MAX_RANK];
    size_t rank = (size_t)take(call, TUPLE)->integer;
    if (!require(call, rank <= MAX_RANK, "the rank is too high")) rank = 0;
    grid->count = grid->entries = grid->rank = 1;
    grid->axes[0] = (Axis){.size = 1, .block = 1, .blocks = 1, .stride = 1};
    for (size_t i = 0; i < rank; i++) {
        axes[i] = (Axis){.size = (size_t)take_between(call, 1, MAX_COUNT)};
        grid->count = product(call, grid->count, axes[i].size);
    }
    take_tuple(call, 2);
    take_tuple(call, rank);
    for (size_t i = 0; i < rank; i++) axes[i].block = (size_t)take_between(call, 1, INT64_MAX);
    take_tuple(call, rank);
    for (size_t i = 0; i < rank; i++) take_axis(call, &axes[i], take_count(call));
    while (rank-- && !call->error) {
        if (axes[rank].size == 1) continue;
        axes[rank].stride = grid->entries;
        grid->entries *= axes[rank].blocks;
        if (!merge_axes(&grid->axes[grid->rank - 1], &axes[rank]))
            grid->axes[grid->rank++] = axes[rank];
    }
    for (size_t i = 0; i < grid->rank; i++) grid->axes[i].phase = grid->axes[i].offset;
}

/* Move along an axis, no further than its end, from where the walk goes on in the next row. */
INLINE void advance(Grid *grid, size_t first_axis, size_t steps) {
    for (Axis *axis = grid->axes + first_axis; axis < grid->axes + grid->rank; axis++, steps = 1) {
        axis->index += steps;
        if (axis->index < axis->size) {
            axis->phase += steps;
            if (axis->phase >= axis->block) {
                axis->entry += axis->phase / axis->block * axis->stride;
                axis->phase %= axis->block;
            }
            return;
        }
        axis->index = axis->entry = 0;
        axis->phase = axis->offset;
    }
}

INLINE Stretch next_stretch(Grid *grid, size_t limit) {
    const Axis *row = grid->axes;
    Stretch stretch = {.length = MIN(limit, row->size - row->index)};
    stretch.head = MIN(stretch.length, row->block - row->phase);
    for (size_t i = 0; i < grid->rank; i++) stretch.entry += grid->axes[i].entry;
    advance(grid, 0, stretch.length);
    return stretch;
}

/* If `stretch` was a whole row, pass the following rows that lie in the same blocks, and count
 * them. They hold at most `limit` values. Narrow rows are too slow to take one by one. */
INLINE size_t skip_equal_rows(Grid *grid, Stretch stretch, size_t limit) {
    const Axis *column = &grid->axes[1];
    if (grid->rank < 2 || stretch.length != grid->axes[0].size || limit < stretch.length) return 0;
    if (!column->index || !column->phase) return 0;
    size_t rows = MIN(column->block - column->phase, column->size - column->index);
    rows = MIN(rows, limit / stretch.length);
    advance(grid, 1, rows);
    return rows;
}
