/* The weighted search for groups' scales and offsets: step for step that of reference/groups.py. */
#pragma once

#include "lanes.h"
#include "levels.h"
#include "scales.h"
#include "strips.h"

typedef enum { NO_OFFSET, WHOLE_OFFSET, FREE_OFFSET } Offset;
static const char *const OFFSETS[] = {"none", "zero_point", "free"};

enum { MAX_GROUPS = 16, COVERING = 0, MIRRORED = 1, BEST = 2 };

typedef struct {
    Levels levels;
    size_t length, groups; /* values in a group, and groups in a block */
    Offset offset;
    bool negative;
    ScaleFormat format;
    float unit, lowest, highest, emphasis;
    size_t try_count, neighbour_count;
    const Loose *tries, *neighbours;
} GroupSearch;

static const Loose *take_table(Call *call, size_t width, size_t *count) {
    *count = is_next(call, BUFFER) ? call->next->size / (4 * width) : 0;
    return (const Loose *)take_input(call, *count, 4 * width);
}

static void take_group_search(Call *call, GroupSearch *search) {
    take_tuple(call, 11);
    take_levels(call, &search->levels);
    search->length = (size_t)take_between(call, 1, 1 << 24);
    search->groups = (size_t)take_between(call, 1, MAX_GROUPS);
    search->offset = (Offset)TAKE_CHOICE(call, OFFSETS);
    search->negative = take_flag(call);
    search->format = take_scale_format(call);
    search->unit = take_float(call);
    take_tuple(call, 2);
    search->lowest = (float)take_between(call, -128, 0);
    search->highest = (float)take_between(call, 0, 255);
    search->emphasis = take_float(call);
    search->tries = take_table(call, 3, &search->try_count);
    search->neighbours = take_table(call, 2, &search->neighbour_count);
}

/* Values are divided by `size`, and `mean` is taken off: they are near scale * (level - shift). */
typedef struct {
    Floats *values, *weights;
    Floats size, mean, least, most, weight, energy, nonzero;
    Floats scale, shift;
} Group;

static void normalise(const GroupSearch *search, const Loose *columns, Group *group) {
    Floats *values = group->values, *weights = group->weights;
    bool anywhere = search->offset == FREE_OFFSET && search->groups == 1;
    Floats least = anywhere ? values[0] : splat(0), most = least;
    for (size_t i = 0; i < search->length; i++)
        least = lesser(values[i], least), most = greater(values[i], most);
    Floats peak = greater(magnitude(least), magnitude(most));
    group->nonzero = (Floats)(peak > 0);
    group->size = clamp(binade(peak), splat(0x1p-100f), splat(0x1p100f));
    Floats inverse = 1 / group->size, weight = {0}, moment = {0}, energy = {0};
    peak = greater(peak * inverse, splat(0x1p-20f));
    Floats emphasis = search->emphasis / (peak * peak);
    for (size_t i = 0; i < search->length; i++) {
        Floats value = values[i] * inverse;
        Floats own = (value * value * emphasis + 1) * columns[i];
        values[i] = value, weights[i] = own;
        weight += own, moment += own * value;
    }
    Floats mean = search->offset == FREE_OFFSET ? moment / weight : splat(0);
    for (size_t i = 0; i < search->length; i++) {
        Floats value = values[i] - mean;
        values[i] = value;
        energy += weights[i] * value * value;
    }
    group->least = least * inverse - mean, group->most = most * inverse - mean;
    group->mean = mean, group->weight = weight, group->energy = energy;
}

/* Weighted sums of what rounding leaves: its square, its product with the value, and itself. */
typedef struct {
    Floats squares, products, total;
} Remainders;

INLINE Remainders remainders(Spacing spacing, bool shifted, const GroupSearch *search,
                             const Group *group, Floats inverse, Floats shift) {
    Remainders sums = {{0}, {0}, {0}};
#pragma GCC unroll 2
    for (size_t i = 0; i < search->length; i++) {
        Ints place;
        Floats value = group->values[i], rest = shifted ? value * inverse + shift : value * inverse;
        rest -= nearest_level(spacing, &search->levels, rest, &place);
        Floats weighted = rest * group->weights[i];
        sums.squares += weighted * rest, sums.products += weighted * value, sums.total += weighted;
    }
    return sums;
}

INLINE Floats at_least(float floor, Floats scale) {
    return with_sign(greater(magnitude(scale), splat(floor)), scale);
}

INLINE Floats whole_shift(const GroupSearch *search, Floats shift) {
    return nearest(clamp(shift, splat(search->levels.low), splat(search->levels.high)));
}

/* Find the best scale and shift as if any could be stored. */
INLINE void explore_group(Spacing spacing, bool shifted, const GroupSearch *search, Group *group) {
    float low = search->levels.low, high = search->levels.high;
    Floats least = group->least, most = group->most, floor = splat(0x1p-20f), starts[2];
    if (shifted) {
        starts[COVERING] = starts[MIRRORED] = greater((most - least) / (high - low), floor);
    } else {
        Floats upright = greater(greater(most / high, least / low), floor);
        Floats mirrored = greater(greater(-least / high, -most / low), floor);
        Ints smaller = mirrored < upright;
        starts[COVERING] = search->negative ? pick(smaller, -mirrored, upright) : upright;
        starts[MIRRORED] = search->negative ? pick(smaller, upright, -mirrored) : upright;
    }
    Floats best = starts[COVERING], best_error = splat(INFINITY), ends = least + most;
    Floats best_shift = shifted ? (low + high - ends / best) * 0.5f : splat(0);
    for (const Loose *row = search->tries; row < search->tries + 3 * search->try_count; row += 3) {
        Floats scale = (row[0] == BEST ? best : starts[row[0] == MIRRORED]) * row[1];
        Floats inverse = 1 / scale, shift = {0}, drift = {0};
        if (shifted) {
            shift = (row[0] == BEST ? best_shift : (low + high - ends * inverse) * 0.5f) + row[2];
            if (search->offset == WHOLE_OFFSET) shift = whole_shift(search, shift);
        }
        Remainders sums = remainders(spacing, shifted, search, group, inverse, shift);
        if (shifted && search->offset == FREE_OFFSET) {
            drift = sums.total / group->weight;
            sums.squares -= sums.total * drift;
        }
        Floats uu = group->energy * inverse * inverse, ur = sums.products * inverse;
        Floats spread = greater(uu - (ur + ur) + sums.squares, splat(0x1p-60f));
        Floats change = clamp((ur - sums.squares) / spread, splat(-0.25f), splat(0.25f));
        Floats ratio = change + 1;
        Floats error = (change * (change * uu - (ur + ur) * ratio) + ratio * ratio * sums.squares) *
                       (scale * scale);
        Ints better = error < best_error;
        /* With multipliers, an offset cannot be above 0. */
        if (shifted && search->groups > 1) better &= group->mean <= scale * ratio * (shift - drift);
        best = pick(better, scale * ratio, best);
        best_shift = pick(better, shift - drift, best_shift);
        best_error = pick(better, error, best_error);
    }
    group->scale = best, group->shift = best_shift;
}

typedef struct {
    Floats scale, offset;
} Stored;

INLINE Floats offset_for(const Group *group, Floats scale) {
    return (group->mean - scale * group->shift) * group->size;
}

/* What a block's multipliers count in: its extreme scale and offset get the last of them. */
static Stored block_units(const GroupSearch *search, const Group *groups) {
    if (search->groups == 1) return (Stored){splat(search->unit), splat(1)};
    Floats extreme = {0}, deepest = {0};
    for (const Group *group = groups; group < groups + search->groups; group++) {
        Floats scale = group->scale * group->size;
        extreme = pick(magnitude(scale) > magnitude(extreme), scale, extreme);
        deepest = greater(-offset_for(group, group->scale), deepest);
    }
    float last = search->lowest < 0 ? search->lowest : search->highest;
    return (Stored){storable(search->format, extreme / last, true),
                    -storable(search->format, deepest / search->highest, true)};
}

INLINE Floats multiplier(const GroupSearch *search, Floats exact, float step) {
    Floats lowest = splat(search->lowest), highest = splat(search->highest);
    return clamp(nearest(clamp(exact, lowest, highest)) + step, lowest, highest);
}

/* Choose among the scales and offsets that can be stored. */
INLINE Stored settle_group(Spacing spacing, bool shifted, const GroupSearch *search,
                           const Group *group, Stored units) {
    Floats exact = group->scale * group->size / units.scale, norm = 1 / group->size;
    Floats best_error = splat(INFINITY);
    Stored best = {{0}, {0}};
    for (size_t k = 0; k < search->neighbour_count; k++) {
        const Loose *row = search->neighbours + 2 * k;
        Stored stored = {search->groups > 1 ? multiplier(search, exact, row[0])
                                            : storable(search->format, exact * row[0], false),
                         {0}};
        Floats scale = at_least(0x1p-30f, (stored.scale * units.scale + 0.0f) * norm);
        Floats inverse = 1 / scale, shift = {0};
        if (search->offset == WHOLE_OFFSET) {
            shift = stored.offset = whole_shift(search, group->shift + row[1]);
        } else if (shifted) {
            Floats wanted = offset_for(group, scale) + 0.0f;
            stored.offset = search->groups > 1 ? multiplier(search, wanted / units.offset, row[1])
                                               : storable(search->format, wanted, false);
            shift = (group->mean - stored.offset * units.offset * norm) * inverse;
        }
        if (search->neighbour_count == 1) {
            best = stored;
            break;
        }
        Floats error =
            remainders(spacing, shifted, search, group, inverse, shift).squares * (scale * scale);
        Ints better = k ? error < best_error : splat_int(-1);
        best = (Stored){pick(better, stored.scale, best.scale),
                        pick(better, stored.offset, best.offset)};
        best_error = pick(better, error, best_error);
    }
    Ints nonzero = (Ints)group->nonzero;
    return (Stored){keep(nonzero, best.scale) + 0.0f, keep(nonzero, best.offset) + 0.0f};
}

/* Fills `found` for each group, and returns the block's units. */
INLINE Stored fit_block_as(Spacing spacing, bool shifted, const GroupSearch *search, Group *groups,
                           Stored *found) {
    for (size_t g = 0; g < search->groups; g++) explore_group(spacing, shifted, search, &groups[g]);
    Stored units = block_units(search, groups);
    for (size_t g = 0; g < search->groups; g++)
        found[g] = settle_group(spacing, shifted, search, &groups[g], units);
    return units;
}

static Stored fit_block(const GroupSearch *restrict search, Group *groups, Stored *found) {
    Spacing spacing = search->levels.spacing;
    if (spacing == SHORT_TABLE) return fit_block_as(SHORT_TABLE, false, search, groups, found);
    if (spacing == LONG_TABLE) return fit_block_as(LONG_TABLE, false, search, groups, found);
    if (search->offset == NO_OFFSET)
        return fit_block_as(WHOLE_NUMBERS, false, search, groups, found);
    return fit_block_as(WHOLE_NUMBERS, true, search, groups, found);
}

/* (search, rows, blocks in a row, values, weights, scales, offsets, units, offsets' units) */
static void fit_groups(Call *call) {
    GroupSearch search;
    take_group_search(call, &search);
    size_t rows = take_count(call), blocks = (size_t)take_between(call, 1, MAX_COUNT);
    size_t length = search.length * search.groups, columns = product(call, blocks, length);
    size_t groups = blocks * search.groups;
    const uint8_t *values = take_input(call, product(call, rows, columns), 4);
    const Loose *weights = (const Loose *)take_input(call, columns, 4);
    uint8_t *outputs[4];
    for (int k = 0; k < 4; k++) outputs[k] = take_output(call, rows * (k < 2 ? groups : blocks), 4);
    void *memory;
    Floats *tile = ready(call) ? allocate_vectors(call, 2 * length, &memory) : NULL;
    if (!tile) return;
    for (size_t row = 0; row < rows; row += LANES) {
        for (size_t block = 0; block < blocks; block++) {
            Group own[MAX_GROUPS];
            Stored found[MAX_GROUPS];
            to_lanes(values + 4 * (row * columns + block * length), columns, rows - row, length,
                     tile);
            for (size_t g = 0, at = 0; g < search.groups; g++, at += search.length) {
                own[g].values = tile + at, own[g].weights = tile + length + at;
                normalise(&search, weights + block * length + at, &own[g]);
            }
            Stored units = fit_block(&search, own, found);
            for (size_t g = 0; g < search.groups; g++) {
                size_t at = 4 * (row * groups + block * search.groups + g);
                from_lanes(found[g].scale, groups, rows - row, outputs[0] + at);
                from_lanes(found[g].offset, groups, rows - row, outputs[1] + at);
            }
            from_lanes(units.scale, blocks, rows - row, outputs[2] + 4 * (row * blocks + block));
            from_lanes(units.offset, blocks, rows - row, outputs[3] + 4 * (row * blocks + block));
        }
    }
    free(memory);
}
