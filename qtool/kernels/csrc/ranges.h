/* The lowest and highest finite value of each block. */
#pragma once

#include "source.h"

/* The strip with zeros in place of NaNs and infinities, which are counted. */
static const Loose *only_finite(const Loose *values, size_t count, Strip *kept, int64_t *nans,
                                int64_t *infinities) {
    Ints peak = {0}, nan = {0}, infinite = {0};
    for (size_t i = 0; i < count; i += 2 * LANES)
        peak = greater_ints(peak, raise_peak((Ints)magnitude(load_floats(values + i)),
                                             load_floats(values + i + LANES)));
    if (!exceeds(peak, FLT_MAX)) return values;
    for (size_t i = 0; i < count; i += LANES) {
        Floats value = load_floats(values + i);
        nan -= value != value;
        infinite -= magnitude(value) == INFINITY;
        store_floats(kept->at + i, keep(is_finite(value), value));
    }
    *nans += total(nan);
    *infinities += total(infinite);
    return kept->at;
}

/* Only a strictly better value replaces another, so the +0 that both start from never turns -0. */
INLINE void include(float lowest, float greatest, Loose *low, Loose *high) {
    store_float(low, lowest < *low ? lowest : *low);
    store_float(high, greatest > *high ? greatest : *high);
}

INLINE void include_run(const Loose *values, size_t count, Loose *low, Loose *high) {
    if (count < LANES) {
        float lowest = 0, greatest = 0;
        for (size_t i = 0; i < count; i++) include(values[i], values[i], &lowest, &greatest);
        include(lowest, greatest, low, high);
        return;
    }
    /* The last vector may overlap the one before it. */
    Floats lowest = load_floats(values + count - LANES), greatest = lowest;
    for (size_t i = 0; i + LANES < count; i += LANES) {
        lowest = lesser(lowest, load_floats(values + i));
        greatest = greater(greatest, load_floats(values + i));
    }
    include(-highest(-lowest), highest(greatest), low, high);
}

INLINE void include_blocks(const Loose *values, size_t count, size_t block, Loose *low,
                           Loose *high) {
    for (; count >= block; count -= block, values += block)
        include_run(values, block, low++, high++);
    if (count) include_run(values, count, low, high);
}

static void include_stretch(const Loose *values, Stretch stretch, size_t block, Loose *low,
                            Loose *high) {
    if (block == 1) {
        size_t i = 0;
        for (; i + LANES <= stretch.length; i += LANES) {
            store_floats(low + i, lesser(load_floats(values + i), load_floats(low + i)));
            store_floats(high + i, greater(load_floats(values + i), load_floats(high + i)));
        }
        for (; i < stretch.length; i++) include(values[i], values[i], low + i, high + i);
        return;
    }
    include_run(values, stretch.head, low++, high++);
    values += stretch.head;
    size_t rest = stretch.length - stretch.head;
    if (block == 32) include_blocks(values, rest, 32, low, high);
    else if (block == 16) include_blocks(values, rest, 16, low, high);
    else include_blocks(values, rest, block, low, high);
}

/* Narrow rows that share their blocks are folded onto each other first, by whole vectors. */
static void include_rows(const Loose *values, size_t rows, Stretch stretch, size_t block,
                         Loose *low, Loose *high) {
    Strip lows, highs;
    memcpy(lows.at, values, 4 * rows * stretch.length);
    memset(lows.at + rows * stretch.length, 0, sizeof(Floats));
    memcpy(highs.at, lows.at, 4 * rows * stretch.length + sizeof(Floats));
    while (rows > 1) {
        size_t distance = rows / 2 * stretch.length;
        rows -= rows / 2;
        for (size_t i = 0; i < rows * stretch.length; i += LANES) {
            store_floats(lows.at + i,
                         lesser(load_floats(lows.at + i), load_floats(lows.at + i + distance)));
            store_floats(highs.at + i,
                         greater(load_floats(highs.at + i), load_floats(highs.at + i + distance)));
        }
    }
    include_stretch(lows.at, stretch, block, low, high);
    include_stretch(highs.at, stretch, block, low, high);
}

/* (source, shape, blocking, low, high) -> nans, infinities. `low` and `high` start as zeros. */
static void ranges(Call *call) {
    Source source;
    Grid grid;
    take_source(call, &source);
    take_grid(call, &grid);
    require(call, grid.count == source.count, "the blocks do not cover the values");
    Loose *low = (Loose *)take_output(call, grid.entries, 4);
    Loose *high = (Loose *)take_output(call, grid.entries, 4);
    if (!ready(call)) return;

    int64_t nans = 0, infinities = 0;
    for (size_t done = 0; done < source.count; done += STRIP) {
        Strip kept;
        size_t count = MIN(STRIP, source.count - done);
        const Loose *values =
            only_finite(read_source(&source, count), padded(count), &kept, &nans, &infinities);
        while (count) {
            Stretch stretch = next_stretch(&grid, count);
            size_t block = grid.axes[0].block, rows = 1;
            if (stretch.length < CHUNK)
                rows += skip_equal_rows(&grid, stretch, count - stretch.length);
            if (rows > 1)
                include_rows(values, rows, stretch, block, low + stretch.entry,
                             high + stretch.entry);
            else include_stretch(values, stretch, block, low + stretch.entry, high + stretch.entry);
            values += rows * stretch.length;
            count -= rows * stretch.length;
        }
    }
    give_integer(call, nans);
    give_integer(call, infinities);
}
